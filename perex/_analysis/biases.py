"""Tells a bias from other parameters whose gradient is a sum over positions, such as a scale."""

from perex._graphs.compat import called_jaxpr
from perex._graphs.graph import Graph, Value, inline

_REARRANGING = {
    "reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "split", "unstack", "concatenate",
    "convert_element_type", "copy", "name", "reduce_precision", "sharding_constraint", "pvary",
}  # fmt: skip


def is_only_added(graph: Graph, v: Value) -> bool:
    """Whether the function does nothing with `v` but rearrange it and add it to other arrays."""
    for step, place in graph.uses.get(v, []):
        name = step.primitive.name
        if name in _REARRANGING:
            followed = [(graph, out) for out in step.outputs]
        elif name == "optimization_barrier":
            followed = [(graph, step.outputs[place])]
        elif name == "scan":
            followed = [(step.body, step.body.inputs[place])]
        elif name == "cond" and place:
            followed = [(branch, branch.inputs[place - 1]) for branch in step.branches]
        elif (jaxpr := called_jaxpr(step)) is not None:
            body = inline(jaxpr)
            followed = [(body, body.inputs[place])]
        elif name in ("add", "sub"):
            continue
        else:
            return False
        if not all(is_only_added(*pair) for pair in followed):
            return False
    return v not in graph.outputs
