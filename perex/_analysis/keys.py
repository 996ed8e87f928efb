"""Finds what a function does with its keys, and tells a raw `PRNGKey` from other unsigned integers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives as prims

from perex._graphs.compat import with_inner_equations
from perex._graphs.graph import Graph, Value, inline
from perex._numerics import is_key


def only_used_as_keys(jaxpr: Any, positions: Sequence[int]) -> list[bool]:
    """For each of these arguments, whether every step that reads it makes a key of it."""
    graph = inline(jaxpr, rules_too=True)
    return [_only_wrapped(graph, graph.inputs[i]) for i in positions]


def named(key: Any, name: str) -> Any:
    """The same key, with a mark that `uses` can find."""
    if not is_key(key):
        return checkpoint_name(key, name)
    return jax.random.wrap_key_data(checkpoint_name(jax.random.key_data(key), name), impl=jax.random.key_impl(key))


def uses(jaxpr: Any, position: int, name: str) -> tuple[bool, bool]:
    """Whether an argument reaches a key that is `named` so, and whether it reaches the outputs in any other way."""
    graph = inline(jaxpr, rules_too=True)

    def has_mark(step: Any) -> bool:
        return any(x.primitive is prims.name_p and x.params["name"] == name for x in with_inner_equations(step))

    marked, start = list(filter(has_mark, graph.steps)), graph.inputs[position : position + 1]
    reached = graph.dependents(start)
    others = Graph(graph.inputs, [step for step in graph.steps if step not in marked]).dependents(start)
    return any(not reached.isdisjoint(step.inputs) for step in marked), not others.isdisjoint(graph.outputs)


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
