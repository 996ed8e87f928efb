"""Finds collectives over the axes of a `shard_map` or `vmap` around the transform.

perex maps the function over one device's examples, so such a collective would pair the examples at the same place on
different devices. The check reads the gradient's own graph, which has the collectives of the backward pass too.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from perex._graphs.compat import inner_jaxprs, named_axes
from perex._graphs.graph import Graph, Step, Value, inline

_HARMLESS = ("pvary", "pbroadcast", "axis_index")  # these move no data


def across_devices(graph: Graph, own: Iterable[Value], outputs: Iterable[Value], axis_name: Any) -> Step | None:
    """The first collective over another axis than `axis_name` that takes data of examples towards `outputs`."""
    return next(_found(graph, set(own), list(outputs), {axis_name}), None)


def _found(graph: Graph, own: set[Value], outputs: list[Value], allowed: set[Any]) -> Iterator[Step]:
    varying, live = graph.dependents(own), set(outputs)
    steps = []
    for step in reversed(graph.steps):
        if not live.isdisjoint(step.outputs):
            live.update(step.inputs)
            steps.append(step)
    for step in reversed(steps):
        if varying.isdisjoint(step.inputs):
            continue
        if set(named_axes(step)) - allowed and step.primitive.name not in _HARMLESS:
            yield step
        bound = (
            set(step.params["mesh"].axis_names) - set(step.params["mesh"].manual_axes)
            if step.primitive.name == "shard_map"
            else set()
        )
        for inner in map(inline, inner_jaxprs(step)):
            is_aligned = step.primitive.name != "scan" and len(inner.inputs) == len(step.inputs)
            inside = (
                {x for x, v in zip(inner.inputs, step.inputs, strict=True) if v in varying}
                if is_aligned
                else set(inner.inputs)
            )
            yield from _found(inner, inside, inner.outputs, allowed | bound)
