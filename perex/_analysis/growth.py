"""Follows facts through two traces of one function, taken at two sizes of some axis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import primitives as prims

from perex._graphs.compat import scan_counts
from perex._graphs.graph import KNOWN, Graph, Step, Value, inline


class Fact(NamedTuple):
    name: str
    step: Step | None = None  # where it became true


Facts = frozenset[Fact]
Judge = Callable[[Step, Step, list[Facts]], Facts]

RANDOM = (prims.random_bits_p, prims.random_gamma_p, prims.rng_bit_generator_p, prims.rng_uniform_p)


class Unaligned(Exception):
    """The two traces are different programs."""


def facts(*names: str) -> Facts:
    return frozenset(map(Fact, names))


def find(known: Facts, name: str) -> Fact | None:
    return next((fact for fact in known if fact.name == name), None)


def extend(known: Facts, name: str, step: Step | None) -> Facts:
    """Adds a fact, unless it was already true earlier."""
    return known if find(known, name) else known | {Fact(name, step)}


def growing_axes(a: Value, b: Value) -> list[int]:
    return [i for i, (m, n) in enumerate(zip(a.shape, b.shape, strict=False)) if m != n]


def constants_differ(a: Step, b: Step) -> bool:
    """Whether a size has been written into the step, as it is into a mean."""
    scalars = [(x.constant, y.constant) for x, y in zip(a.inputs, b.inputs, strict=True) if not x.shape]
    return any(isinstance(x, KNOWN) and not np.array_equal(x, y, equal_nan=True) for x, y in scalars)


def propagate(
    jaxprs: Sequence[object], inputs: Sequence[Facts], judge: Judge, of_constant: Callable[[Value], Facts]
) -> list[Facts]:
    """The facts of each output. `judge` gets a step from each trace and the facts of its inputs."""
    graphs: dict[int, Graph] = {}

    def walk(jaxprs: Sequence[object], inputs: Sequence[Facts]) -> list[Facts]:
        for jaxpr in jaxprs:
            if id(jaxpr) not in graphs:
                graphs[id(jaxpr)] = inline(jaxpr, rules_too=True)
        small, large = (graphs[id(jaxpr)] for jaxpr in jaxprs)
        if [s.primitive for s in small.steps] != [s.primitive for s in large.steps]:
            raise Unaligned
        env = dict(zip(small.inputs, inputs, strict=True))
        for a, b in zip(small.steps, large.steps, strict=True):
            env.update(
                zip(a.outputs, visit(a, b, [env[v] if v in env else of_constant(v) for v in a.inputs]), strict=True)
            )
        return [env[v] if v in env else of_constant(v) for v in small.outputs]

    def loop(bodies: Sequence[object], known: list[Facts], first: int, count: int) -> list[Facts]:
        while True:
            outputs, carry = walk(bodies, known), known[first : first + count]
            joined = [join(old, new) for old, new in zip(carry, outputs, strict=False)]
            if joined == carry:
                return joined + outputs[count:]
            known = known[:first] + joined + known[first + count :]

    def visit(a: Step, b: Step, known: list[Facts]) -> list[Facts]:
        p, q = a.params, b.params
        if len(a.inputs) != len(b.inputs) or len(a.outputs) != len(b.outputs):
            raise Unaligned
        if a.primitive is lax.optimization_barrier_p:
            return known
        if a.primitive is prims.scan_p and p["length"] == q["length"]:
            return loop((p["jaxpr"], q["jaxpr"]), known, *scan_counts(p))
        if a.primitive is prims.while_p:
            return loop(
                (p["body_jaxpr"], q["body_jaxpr"]), known[p["cond_nconsts"] :], p["body_nconsts"], len(a.outputs)
            )
        if a.primitive is prims.cond_p:
            branches = [walk(pair, known[1:]) for pair in zip(p["branches"], q["branches"], strict=True)]
            return [
                judge(_alone(a, i), _alone(b, i), [join(known[0], *outs)])
                for i, outs in enumerate(zip(*branches, strict=True))
            ]
        if len(a.outputs) == 1:
            return [judge(a, b, known)]
        return [judge(_alone(a, i, a.inputs), _alone(b, i, b.inputs), known) for i in range(len(a.outputs))]

    return walk(jaxprs, inputs)


def _alone(step: Step, output: int, inputs: list[Value] | None = None) -> Step:
    """The step with one output, and with `inputs` or else that output as its operands."""
    outputs = [step.outputs[output]]
    return Step(step.primitive, {**step.params, "output": output}, inputs or outputs, outputs, step.eqn, step.site)


def join(*sets: Facts) -> Facts:
    """The union, with one fact of each name."""
    return frozenset({fact.name: fact for known in reversed(sets) for fact in known}.values())
