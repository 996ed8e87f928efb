"""Tells a raw `PRNGKey` from two unsigned integers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives as prims

from perex._tracing.graph import Graph, Value, inline


def only_used_as_keys(jaxpr: Any, positions: Sequence[int]) -> list[bool]:
    """For each of these arguments, whether every step that reads it makes a key of it."""
    graph = inline(jaxpr, rules_too=True)
    return [_only_wrapped(graph, graph.inputs[i]) for i in positions]


def _only_wrapped(graph: Graph, v: Value) -> bool:
    for step in graph.steps:
        for at in (i for i, x in enumerate(step.inputs) if x is v):
            if step.primitive is prims.scan_p:
                bodies = [(inline(step.params["jaxpr"], rules_too=True), at)]
            elif step.primitive is prims.cond_p:
                bodies = [(inline(branch, rules_too=True), at - 1) for branch in step.params["branches"]]
            elif jnp.issubdtype(step.outputs[0].aval.dtype, jax.dtypes.prng_key) and len(step.inputs) == 1:
                continue
            else:
                return False
            if not all(body.inputs[i].shape == v.shape and _only_wrapped(body, body.inputs[i]) for body, i in bodies):
                return False
    return True
