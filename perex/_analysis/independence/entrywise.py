"""The rule for steps that combine their operands entry by entry. Most other rules end in it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import and_, or_

import jax.numpy as jnp
import numpy as np

from perex._analysis.independence import pooled
from perex._analysis.independence.context import Context
from perex._analysis.independence.facts import (
    NOBODY,
    Fact,
    Fault,
    Shape,
    Unit,
    constant,
    faulty,
    first_fault,
    hashed,
    mix,
)
from perex._analysis.independence.numbers import evaluate, lazily
from perex._analysis.independence.tables import aligned, folded, is_symmetric, spelled_out
from perex._analysis.independence.units import CHOICES, PASSING, SUMS, unit_of
from perex._graphs.graph import Step

_POWERS = ("integer_pow", "pow", "square", "sqrt", "abs", "neg")
_KEEPING_MASKS = PASSING | CHOICES | {"mul", "sub", "max", "min"}


def entrywise(context: Context, step: Step, operands: Sequence[Fact]) -> Fact:
    name, shape, dtype = step.primitive.name, step.outputs[0].shape, step.outputs[0].aval.dtype
    operands = [x if x.shape == shape else aligned(x, range(len(x.shape)), shape, step) for x in operands]
    if all(x.constant is not None for x in operands):
        value = evaluate(step, [x.constant for x in operands])
        if value is not None:
            return constant(shape, value[()])
    if (test := pooled.nan_test(step, operands)) is not None:
        return test
    result = combined(context, step, name, [with_growth(context, step, i, x) for i, x in enumerate(operands)])
    if result.fault:
        return _with_offset(name, operands, _with_any(name, operands, result))
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    is_flag = dtype == np.bool_ or (
        all(x.is_flag for x in operands) and (name in PASSING or name in ("mul", "max", "min"))
    )
    # A mask that was worked out from the size of the batch is judged by its values.
    is_known_mask = dtype == np.bool_ and all(x.known or x.constant is not None for x in operands)
    if is_known_mask and not result.unit.is_plain:
        result = replace(result, unit=Unit(), blame=result.blame or Fault("size", step))
    return replace(
        result,
        has_gradient=result.has_gradient and is_inexact and name != "stop_gradient",
        is_flag=is_flag,
        is_tally=name in (*PASSING, "max", "clamp") and any(x.is_tally for x in operands),
        known=lazily(lambda *values: evaluate(step, values), operands),
        factors=frozenset() if is_flag else result.factors,
    )


def with_growth(context: Context, step: Step, role: int, fact: Fact) -> Fact:
    """Notes whether a constant is another for a batch of one."""
    if fact.constant is None:
        return fact
    growth = context.growth(step, role, fact.constant)
    return fact if growth == 1 else replace(fact, unit=Unit(growth, step=step))


def combined(context: Context, step: Step, name: str, operands: Sequence[Fact]) -> Fact:
    """The fact of `name` applied to operands that all have the result's shape. An unknown name is not linear."""
    shape = operands[0].shape
    if fault := first_fault(operands):
        return faulty(shape, fault)
    if any(x.pool for x in operands):
        return pooled.combined(context, step, name, operands, combined)
    data = [x for x in operands if x.is_data]
    owner = common_owner(data) if data else operands[0].owner
    if owner is None and name in SUMS:
        return pooled.combined(context, step, name, operands, combined)
    if owner is None:
        is_square = len({tuple(x.owner_axes) for x in data}) > 1
        return faulty(shape, Fault("pairs" if is_square else "reorders", step))
    unit = unit_of(context, step, name, operands)
    if isinstance(unit, Fault):
        return faulty(shape, unit)
    given, operands = operands, _on_common_axes(operands, data)
    result = Fact(
        shape,
        owner,
        _tag(name, step, operands),
        frozenset().union(*(x.varies for x in operands)),
        has_gradient=any(x.has_gradient for x in operands),
        unit=unit,
        blame=next((x.blame for x in operands if x.blame), None),
        is_random=any(x.is_random for x in operands),
        may_be_mask=name in _KEEPING_MASKS and all(x.may_be_mask or x.is_flag for x in given),
    )
    if data and any(x.tag.size > 1 for x in operands if not x.is_data) and _breaks_symmetry(context, data, result):
        return faulty(shape, next((x.blame for x in given if x.blame and not x.is_data), Fault("place", step)))
    return replace(result, factors=_factors(name, step, given, result)) if data else result


def common_owner(data: Sequence[Fact]) -> np.ndarray | None:
    owner = data[0].owner
    for other in (x.owner for x in data[1:]):
        if other is not owner and not (other.shape == owner.shape and (other == owner).all()):
            if not ((other == owner) | (other == NOBODY) | (owner == NOBODY)).all():
                return None
            owner = np.maximum(owner, other)
    return owner


def _on_common_axes(operands: Sequence[Fact], data: Sequence[Fact]) -> Sequence[Fact]:
    """Spells out the operands wherever a difference between entries could be one between examples."""
    if not data:
        axes = {axis for x in operands for axis in x.table_axes}
        return [spelled_out(x, axes) for x in operands] if len(axes) == 1 else [folded(x, axes) for x in operands]
    axes = {axis for x in data for axis in x.table_axes}
    others = set(range(len(operands[0].shape))) - axes
    operands = [x if x.is_data else spelled_out(folded(x, others), axes) for x in operands]
    spelled = {axis for x in operands for axis, n in enumerate(x.tag.shape) if n > 1}
    return [spelled_out(x, spelled) for x in operands] if spelled else operands


def _tag(name: str, step: Step, operands: Sequence[Fact]) -> np.ndarray:
    tags = [x.tag for x in operands]
    if name in PASSING:
        return tags[0]
    if name in SUMS:
        return np.asarray(tags[0] - tags[1] if name == "sub" else reduce(np.add, tags))
    if name in ("mul", "div") and operands[1].constant is not None:
        return np.asarray(tags[0] * np.uint64(hashed(name, tags[1].item())))
    if name == "mul" and operands[0].constant is not None:
        return np.asarray(tags[1] * np.uint64(hashed(name, tags[0].item())))
    total = np.uint64(hashed(name, step.params.get("y")))
    for i, tag in enumerate(tags):
        total = total + tag * np.uint64(hashed(i))
    return mix(np.asarray(total))


def _breaks_symmetry(context: Context, data: Sequence[Fact], result: Fact) -> bool:
    return not is_symmetric(result, context.examples) and all(is_symmetric(x, context.examples) for x in data)


def _factors(name: str, step: Step, operands: Sequence[Fact], result: Fact) -> frozenset[int]:
    """A weight goes on scaling a value through products, powers and choices, and through the terms of a sum."""
    if name == "div":
        return operands[0].weights | _inverted(operands[1].weights)
    if name == "rsqrt" or (name == "integer_pow" and step.params["y"] < 0):
        return _inverted(operands[0].weights)
    if name in ("mul", *CHOICES, *_POWERS):
        return frozenset().union(*(x.weights for x in (operands[1:] if name == "select_n" else operands)))
    if name not in SUMS and name not in PASSING:
        return frozenset()
    # A sum of weights is a weight of its own, which has only the factors of all its terms.
    is_weight = not (result.varies or result.has_gradient)
    return reduce(and_ if is_weight else or_, (x.factors for x in operands if x.is_data))


def _inverted(factors: frozenset[int]) -> frozenset[int]:
    return frozenset(-tag for tag in factors)


def _with_any(name: str, operands: Sequence[Fact], result: Fact) -> Fact:
    """`flags.any() & shared` still ends a loop no sooner than the flags do."""
    assert result.fault
    is_kept = name in PASSING or (name == "and" and sum(not x.is_shared for x in operands) == 1)
    return result if is_kept else replace(result, fault=result.fault._replace(any_of=None))


def _with_offset(name: str, operands: Sequence[Fact], result: Fact) -> Fact:
    """Follows `arange(B) * C + y` to its gather, through the steps with which JAX wraps negative indices."""
    if name == "add" and not first_fault(operands):
        start, own = sorted(operands, key=lambda x: x.is_data)
        return replace(result, offset=(start, own)) if start.known and own.is_data else result
    source = operands[1] if name == "select_n" else operands[0] if name in PASSING else None
    is_wrapped = name != "select_n" or all(x.fault for x in operands)
    return replace(result, offset=source.offset) if source and is_wrapped else result


def joined(context: Context, step: Step, operands: Sequence[Fact], shape: Shape, varies: frozenset[int]) -> Fact:
    """The result of a step that is not known to be linear, from its aligned operands. It also `varies` on new axes."""
    result = combined(context, step, f"{step.primitive.name}()", operands)
    if result.fault:
        return result
    has_gradient = result.has_gradient and any(jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in step.outputs)
    return replace(
        result, varies=result.varies | {axis for axis in varies if shape[axis] > 1}, has_gradient=has_gradient
    )


def summed(context: Context, step: Step, fact: Fact, axes: Sequence[int]) -> Fact:
    """The sum over `axes`. Over several examples, that is a pool."""
    shape = tuple(n for axis, n in enumerate(fact.shape) if axis not in axes)
    length = math.prod(fact.shape[axis] for axis in axes)
    if fact.fault:
        return faulty(shape, fact.fault)
    if fact.is_shared and not shape and (values := fact.values()) is not None:
        return constant((), np.sum(values) * (length // max(values.size, 1)))
    if fact.is_shared:
        growth = context.growth(step, "length", length)
        is_uniform = not set(axes).intersection([*fact.varies, *fact.table_axes])
        unit = fact.unit._replace(growth=fact.unit.growth * growth if is_uniform else math.nan, step=step)
        fact = replace(fact, unit=fact.unit if growth == 1 else unit, constant=None)
    return pooled.summed(context, step, fact, axes, shape)
