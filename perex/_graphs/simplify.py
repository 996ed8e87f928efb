"""Finds the results of a loop's body that need not be stored at every step."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np
from jax.extend.core import primitives as prims

from perex._graphs.fingerprint import parameter
from perex._graphs.graph import KNOWN, Graph, Step, Value

_VIEWS = (prims.reshape_p, prims.squeeze_p, prims.transpose_p, prims.broadcast_in_dim_p, prims.slice_p)


def without_repeats(graph: Graph) -> Graph:
    """Keeps one of the steps that do the same to the same values."""
    same: dict[Value, Value] = {}
    first: dict[Hashable, Step] = {}

    def name(v: Value) -> Hashable:
        return (v.aval, np.asarray(v.constant).tobytes()) if isinstance(v.constant, KNOWN) and not v.shape else v

    for step in graph.steps:
        step = replace(step, inputs=[same.get(v, v) for v in step.inputs])
        settings = parameter([*step.params.items()], exact=True), step.eqn.ctx
        key = step if step.eqn.effects else (step.primitive, settings, *map(name, step.inputs))
        same.update(zip(step.outputs, first.setdefault(key, step).outputs, strict=True))
    return Graph(graph.inputs, list(first.values()), [same.get(v, v) for v in graph.outputs])


def views_of(graph: Graph, values: Iterable[Value]) -> dict[Value, Value]:
    """For each value that only rearranges one of `values`, that one."""
    found = {v: v for v in values}
    for step in graph.steps:
        if step.primitive in _VIEWS and step.inputs[0] in found:
            found[step.outputs[0]] = found[step.inputs[0]]
    return found
