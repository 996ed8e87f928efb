"""Counts the steps of `while` loops that do not depend on any argument, such as those of a fixed-step ODE solver.

It runs the small part of the program that is computed from constants alone. None stands for any other value.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from perex._graphs.compat import all_equations, called_jaxpr, inner_jaxprs
from perex._graphs.graph import Graph, Step, inline, read

_MOST_BYTES = 1 << 16  # of a value that is worth computing
_MOST_TRIPS = 256  # a longer loop has too many positions for its factors to be smaller than their product
_MOST_STEPS = 400_000  # in all, which takes some seconds


class _Counter:
    def __init__(self) -> None:
        self.trips: dict[JaxprEqn, int | None] = {}
        self.graphs: dict[int, Graph] = {}
        self.steps_left = _MOST_STEPS

    def run(self, jaxpr: Any, args: list[Any]) -> list[Any]:
        if id(jaxpr) not in self.graphs:
            self.graphs[id(jaxpr)] = inline(jaxpr, rules_too=True)
        graph = self.graphs[id(jaxpr)]
        self.steps_left -= len(graph.steps)
        env = dict(zip(graph.inputs, args, strict=True))
        for step in graph.steps:
            operands = [None if isinstance(x, jax.core.Tracer) else x for x in read(env, step.inputs)]
            env.update(zip(step.outputs, self._results(step, operands) or [None] * len(step.outputs), strict=True))
        return [None if isinstance(x, jax.core.Tracer) else x for x in read(env, graph.outputs)]

    def _results(self, step: Step, args: list[Any]) -> list[Any] | None:
        name = step.primitive.name
        if name == "while":
            return self._loop(step, args)
        if name == "cond" and args[0] is not None:
            return self.run(step.params["branches"][int(args[0])], args[1:])
        if name == "select_n" and args[0] is not None and not step.inputs[0].shape:
            return [args[1 + int(args[0])]]
        if name == "optimization_barrier":
            return args
        if (jaxpr := called_jaxpr(step)) is not None:
            return self.run(jaxpr, args)
        is_pure = not step.eqn.effects and "callback" not in name
        if is_pure and all(x is not None for x in args) and all(v.nbytes <= _MOST_BYTES for v in step.outputs):
            return step.bind(args)
        self._give_up_on(step)
        return None

    def _loop(self, step: Step, args: list[Any]) -> list[Any] | None:
        p = step.params
        body_start, carry_start = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        carry = args[carry_start:]
        for trips in range(_MOST_TRIPS + 1):
            (goes_on,) = self.run(p["cond_jaxpr"], [*args[:body_start], *carry])
            if goes_on is None or self.steps_left < 0:
                break
            if not np.any(goes_on):
                before = self.trips.get(step.eqn, 0)
                self.trips[step.eqn] = None if before is None else max(before, trips)
                return carry
            carry = self.run(p["body_jaxpr"], [*args[body_start:carry_start], *carry])
        self._give_up_on(step)
        return None

    def _give_up_on(self, step: Step) -> None:
        """A loop inside a step that was not followed may take any number of steps there."""
        equations = [step.eqn, *(eqn for jaxpr in inner_jaxprs(step) for eqn in all_equations(jaxpr))]
        self.trips.update((eqn, None) for eqn in equations if eqn.primitive.name == "while")


def trip_counts(jaxpr: Any) -> dict[JaxprEqn, int]:
    """The most steps that each loop takes, for the loops whose steps could always be counted."""
    counter = _Counter()
    with jax.ensure_compile_time_eval():
        counter.run(jaxpr, [None] * len(jaxpr.in_avals))
    return {eqn: trips for eqn, trips in counter.trips.items() if trips}
