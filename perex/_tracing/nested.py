"""Runs a loop or a branch again, with each step of its bodies run in some other way."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import primitives as prims

from perex._tracing.compat import scan_counts
from perex._tracing.graph import Graph, Step

Bind = Callable[[Step, list[Any]], Sequence[Any]]
CONTROL_FLOW = (prims.cond_p, prims.while_p, prims.scan_p)


def run_with(bind: Bind, graph: Graph, *args: Any) -> list[Any]:
    env = dict(zip(graph.inputs, args, strict=True))
    for step in graph.steps:
        env.update(zip(step.outputs, bind(step, [env.get(v, v.constant) for v in step.inputs]), strict=True))
    return [env.get(v, v.constant) for v in graph.outputs]


def rebuilt(step: Step, args: Sequence[Any], run: Callable[..., list[Any]]) -> Sequence[Any]:
    """The results of a `CONTROL_FLOW` step, each of whose bodies is run by `run(jaxpr, *args)`."""
    p = step.params
    if step.primitive is prims.cond_p:
        return lax.switch(args[0], [partial(run, branch) for branch in p["branches"]], *args[1:])
    if step.primitive is prims.while_p:
        i, j = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        return lax.while_loop(
            lambda carry: run(p["cond_jaxpr"], *args[:i], *carry)[0],
            lambda carry: run(p["body_jaxpr"], *args[i:j], *carry),
            list(args[j:]),
        )
    i, n = scan_counts(p)

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = run(p["jaxpr"], *args[:i], *carry, *xs)
        return outputs[:n], outputs[n:]

    carry, ys = lax.scan(body, list(args[i : i + n]), list(args[i + n :]), p["length"], p["reverse"], p["unroll"])
    return [*carry, *ys]
