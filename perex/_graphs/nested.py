"""Runs a loop or a branch again, with each step of its bodies run in some other way."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import primitives as prims

from perex._graphs.graph import Step, scan_parts

CONTROL_FLOW = (prims.cond_p, prims.while_p, prims.scan_p)


def rebuilt(step: Step, args: Sequence[Any], run: Callable[..., list[Any]]) -> Sequence[Any]:
    """The results of a `CONTROL_FLOW` step, each of whose bodies is run by `run(jaxpr, *args)`."""
    p = step.params
    if step.primitive is prims.cond_p:
        return lax.switch(args[0], [partial(run, branch) for branch in p["branches"]], *args[1:])
    if step.primitive is prims.while_p:
        body_start, carry_start = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        return lax.while_loop(
            lambda carry: run(p["cond_jaxpr"], *args[:body_start], *carry)[0],
            lambda carry: run(p["body_jaxpr"], *args[body_start:carry_start], *carry),
            list(args[carry_start:]),
        )
    constants, start, sliced = scan_parts(step, args)

    def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = run(p["jaxpr"], *constants, *carry, *xs)
        return outputs[: len(carry)], outputs[len(carry) :]

    carry, stacked = lax.scan(body, start, sliced, p["length"], p["reverse"], p["unroll"])
    return [*carry, *stacked]
