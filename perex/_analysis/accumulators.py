"""Finds the arrays that a loop or a branch only adds to, as it does to the gradient of a weight that it uses."""

from perex._graphs.compat import scan_counts
from perex._graphs.graph import Graph, Step, Value, inline


def accumulators(step: Step) -> dict[int, int]:
    """For each operand of a `scan`, `while` or `cond` that is only added to: the number of the output with the sum."""
    name, p = step.primitive.name, step.params
    if name == "cond":
        outputs = [
            {_end_of_sum(graph, graph.inputs[i]) for graph in step.branches} for i in range(len(step.inputs) - 1)
        ]
        return {i + 1: end for i, (end, *others) in enumerate(outputs) if end is not None and not others}
    if name == "scan":
        body, (first, carried) = step.body, scan_counts(p)
    elif name == "while":
        body, first, carried = inline(p["body_jaxpr"]), p["cond_nconsts"] + p["body_nconsts"], len(step.outputs)
    else:
        return {}
    starts = body.inputs[first - p.get("cond_nconsts", 0) :]
    return {first + i: i for i in range(carried) if _end_of_sum(body, starts[i]) == i}


def _end_of_sum(graph: Graph, v: Value) -> int | None:
    """The one output that is `v` plus other terms, if nothing else reads `v` or a partial sum."""
    while v not in graph.outputs:
        uses = graph.uses.get(v, [])
        if len(uses) != 1:
            return None
        ((step, place),) = uses
        if step.primitive.name in ("add", "add_any") or (step.primitive.name == "scatter-add" and place == 0):
            output = 0 if step.outputs[0].shape == v.shape else None
        else:
            output = step.remembered(accumulators).get(place)
        if output is None:
            return None
        v = step.outputs[output]
    return graph.outputs.index(v) if graph.outputs.count(v) == 1 and v not in graph.uses else None
