"""Turns a `while` loop that sums a weight's gradient into a `scan`, out of which the factors can be stacked."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from perex._analysis.accumulators import accumulators
from perex._analysis.trip_counts import trip_counts
from perex._graphs.compat import all_equations, inner_jaxprs
from perex._graphs.graph import Graph, Step, inline
from perex._graphs.nested import CONTROL_FLOW, rebuilt


def with_counted_loops(jaxpr: Any) -> Any:
    """A function that computes what `jaxpr` does, with such scans, or None if it has no such loop."""
    if not any(eqn.primitive.name == "while" for eqn in all_equations(jaxpr)) or not _sums_in_loop(inline(jaxpr)):
        return None
    counts = trip_counts(jaxpr)
    return partial(_run, counts, jaxpr) if counts else None


def _sums_matrix(step: Step) -> bool:
    return step.primitive.name == "while" and any(
        len(step.inputs[i].shape) > 1 and jnp.issubdtype(step.inputs[i].aval.dtype, jnp.inexact)
        for i in accumulators(step)
    )


def _sums_in_loop(graph: Graph) -> bool:
    bodies = (inline(jaxpr) for step in graph.steps if step.primitive in CONTROL_FLOW for jaxpr in inner_jaxprs(step))
    return any(map(_sums_matrix, graph.steps)) or any(map(_sums_in_loop, bodies))


def _run(counts: dict[Any, int], jaxpr: Any, *args: Any) -> list[Any]:
    return inline(jaxpr)(*args, bind=partial(_bind, counts))


def _bind(counts: dict[Any, int], step: Step, args: list[Any]) -> Sequence[Any]:
    if step.primitive not in CONTROL_FLOW or not _sums_in_loop(Graph([], [step])):
        return step.bind(args)
    run, p = partial(_run, counts), step.params
    if step.eqn not in counts or not _sums_matrix(step):
        return rebuilt(step, args, run)
    body_start, carry_start = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return run(p["cond_jaxpr"], *args[:body_start], *carry)[0]

    def body(carry: list[Any]) -> list[Any]:
        return run(p["body_jaxpr"], *args[body_start:carry_start], *carry)

    def one_step(carry: list[Any], _: None) -> tuple[list[Any], None]:
        return lax.cond(goes_on(carry), body, lambda carry: carry, carry), None

    # The count follows the very steps that the loop takes, so it could be off only by a rounding in a solver's time.
    # That would add one short step.
    return lax.scan(one_step, args[carry_start:], length=counts[step.eqn] + 1)[0]
