"""Finds the outputs that are only inputs handed back, as `nnx.scan` and `nnx.remat` hand back a module's state."""

import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives as prims

from perex._graphs.compat import scan_counts
from perex._graphs.graph import Graph, Step, Value, inline

_COPIES = ("copy", "optimization_barrier", "reduce_precision", "pvary", "sharding_constraint", "name")


def origins(graph: Graph) -> dict[Value, Value]:
    """For each value that equals an input of the graph, that input."""
    found = {v: (v, tuple(range(len(v.shape)))) for v in graph.inputs}  # with the order of its axes
    for step in graph.steps:
        if step.primitive is prims.transpose_p and step.inputs[0] in found:
            source, order = found[step.inputs[0]]
            found[step.outputs[0]] = source, tuple(np.take(order, step.params["permutation"]).tolist())
        for output, operand in _handed_back(step):
            if operand in found:
                found[output] = found[operand]
    return {v: source for v, (source, order) in found.items() if list(order) == sorted(order)}


def _handed_back(step: Step) -> list[tuple[Value, Value]]:
    if step.primitive.name in _COPIES and (step.primitive is not prims.reduce_precision_p or keeps_precision(step)):
        return list(zip(step.outputs, step.inputs, strict=True))
    if step.primitive is not prims.scan_p:
        return []
    body, (consts, carried) = inline(step.params["jaxpr"], rules_too=True), scan_counts(step.params)
    inside = origins(body)
    places = [body.inputs.index(inside[v]) if v in inside else -1 for v in body.outputs]
    return [
        (step.outputs[i], step.inputs[place])
        for i, place in enumerate(places)
        if (place == consts + i if i < carried else place >= consts + carried)
    ]


def keeps_precision(step: Step) -> bool:
    """Whether a `reduce_precision` rounds to the type that its operand has anyway, as those of `remat` do."""
    info = jnp.finfo(step.inputs[0].aval.dtype)
    return bool(step.params["exponent_bits"] >= info.nexp and step.params["mantissa_bits"] >= info.nmant)
