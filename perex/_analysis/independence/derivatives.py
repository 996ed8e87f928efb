"""Follows a custom derivative rule, which may mix examples though the function's own steps do not."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from perex._analysis.independence.context import Context
from perex._analysis.independence.entrywise import common_owner
from perex._analysis.independence.facts import Fact, Fault, Unit, faulty, first_fault, hashed, shared
from perex._graphs.graph import Graph, Step, inline

Follow = Callable[[Context, Graph, Sequence[Fact]], list[Fact]]


def with_rule(
    context: Context, step: Step, operands: list[Fact], results: list[Fact], follow: Follow | None
) -> list[Fact]:
    """`results`, which are those of the call's own steps, with what its rule adds. Without `follow` that is trusted."""
    differentiable = {i: x for i, x in enumerate(operands) if isinstance(x, Fact) and x.has_gradient}
    if not differentiable:
        return results
    moving = tuple(i for i, x in differentiable.items() if x.is_data)
    outputs = tuple(i for i, v in enumerate(step.outputs) if jnp.issubdtype(v.aval.dtype, jnp.inexact))
    if follow is None or not moving or first_fault(results) or step.eqn.effects:
        # The steps may stop their own gradient, which says nothing of the rule's.
        return [replace(x, has_gradient=i in outputs) for i, x in enumerate(results)]
    key, is_forward = (id(step), moving, outputs), step.primitive.name == "custom_jvp_call"
    if key not in context.graphs:
        context.graphs[key] = step, _traced(step, moving, outputs, is_forward)
    rule = context.graphs[key][1]
    ends = [operands[i] for i in moving], [results[i] for i in outputs]
    given, expected = ends if is_forward else ends[::-1]
    # All examples share the cotangent of a sum over them.
    vectors = [shared(x.shape, hashed("cotangent"), x.varies) if x.pool else x for x in given]
    found = follow(context.for_rules(), rule, [replace(x, unit=Unit(), has_gradient=False) for x in operands + vectors])
    units = [x.unit for x in given + expected]
    faults = (_judge(step, x, of, units) for x, of in zip(found, expected, strict=True) if not of.is_shared)
    if fault := next(filter(None, faults), None):
        return [faulty(x.shape, fault) for x in results]
    used = outputs if is_forward else _with_used_cotangents(rule, outputs)
    return [replace(x, has_gradient=x.has_gradient or i in used) for i, x in enumerate(results)]


def _with_used_cotangents(rule: Graph, outputs: Sequence[int]) -> list[int]:
    """A fused loss may also return its count of tokens, whose cotangent it ignores."""
    cotangents = rule.inputs[len(rule.inputs) - len(outputs) :]
    return [i for i, v in zip(outputs, cotangents, strict=True) if v in rule.uses or v in rule.outputs]


def _traced(step: Step, moving: Sequence[int], outputs: Sequence[int], is_forward: bool) -> Graph:
    """From the step's operands and some tangents or cotangents, to the others."""

    def derivative(args: list[Any], vectors: list[Any]) -> Any:
        def call(*xs: Any) -> list[Any]:
            found = step.bind([dict(zip(moving, xs, strict=True)).get(i, x) for i, x in enumerate(args)])
            return [found[i] for i in outputs]

        primals = [args[i] for i in moving]
        return jax.jvp(call, primals, vectors)[1] if is_forward else jax.vjp(call, *primals)[1](vectors)

    vectors = [step.inputs[i] for i in moving] if is_forward else [step.outputs[i] for i in outputs]
    return inline(jax.make_jaxpr(derivative)([v.aval for v in step.inputs], [v.aval for v in vectors]))


def _judge(step: Step, found: Fact, of: Fact, units: Sequence[Unit]) -> Fault | None:
    """A value's derivative must belong to the same examples. It may depend on the batch only if the function does."""
    if found.fault:
        return found.fault
    if found.pool and not of.pool:
        return Fault("mixes", found.pool.step)
    if found.unit.divisor and not any(unit.divisor for unit in units):
        return Fault("mixes", found.unit.step)
    if not found.unit.is_plain and all(unit.is_plain for unit in units):
        return Fault("size", found.unit.step)
    is_moved = found.is_data and of.is_data and common_owner([found, of]) is None
    return Fault("reorders", step) if is_moved else None
