"""What may happen to a sum over examples.

It may be scaled, shifted and summed further. As one number it may go through any function, or divide another sum if it
is a count. Anything else gives a loss whose gradient is no combination of the examples' own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import cast

import numpy as np

from perex._analysis.independence.context import Context
from perex._analysis.independence.facts import NOBODY, Cause, Fact, Fault, Pool, Shape, Unit, faulty, hashed, shared
from perex._analysis.independence.tables import aligned, by_example, compressed, single_owner
from perex._analysis.independence.units import CHOICES, PASSING, SUMS, unit_of
from perex._graphs.graph import Step

Combine = Callable[[Context, Step, str, Sequence[Fact]], Fact]

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_GUARDS = ("max", "clamp")  # as in `maximum(count, 1)`


def summed(context: Context, step: Step, fact: Fact, axes: Sequence[int], shape: Shape) -> Fact:
    repeats = np.uint64(math.prod(fact.shape[axis] for axis in axes if axis not in fact.table_axes))
    kept = iter(range(len(shape)))
    axis_map = [None if axis in axes else next(kept) for axis in range(len(fact.shape))]
    varies = frozenset(to for axis, to in enumerate(axis_map) if to is not None and axis in fact.varies)
    if fact.pool:
        pool = fact.pool._replace(parts=fact.pool.parts * repeats, ragged=fact.pool.ragged and math.prod(shape) > 1)
        return _pooled(fact, shape, pool, varies)
    owner = single_owner(fact.owner, axes)
    if owner is None:
        is_ragged = any(axis not in axes for axis in fact.table_axes)
        pool = _pool(by_example(fact, fact.tag, context.examples) * repeats, step, is_ragged)
        return _pooled(replace(fact, factors=fact.weights), shape, pool, varies)
    own_tags = np.where((fact.owner == NOBODY) & (owner != NOBODY), np.uint64(0), fact.tag)
    tag = compressed(np.asarray(own_tags.sum(tuple(axes), keepdims=True) * repeats))
    is_flag = fact.is_flag and math.prod(shape) == fact.size
    is_tally = fact.is_tally or ((fact.is_flag or fact.may_be_mask) and not fact.varies.isdisjoint(axes))
    return aligned(
        replace(fact, owner=owner, tag=tag, is_flag=is_flag, is_tally=is_tally, factors=fact.weights),
        axis_map,
        shape,
        step,
    )


def _pool(parts: np.ndarray, step: Step, ragged: bool) -> Pool:
    return Pool(parts, step, hashed(parts.tobytes()), ragged=ragged)


def _pooled(like: Fact, shape: Shape, pool: Pool, varies: frozenset[int]) -> Fact:
    kept = {name: getattr(like, name) for name in ("has_gradient", "unit", "blame", "factors", "root")}
    return shared(shape, pool.identity, varies, pool=pool, **kept)


def as_pool(context: Context, step: Step, fact: Fact) -> Fact:
    """A value of examples, taken as a part of a sum over them."""
    if not fact.is_data:
        return fact
    pool = _pool(by_example(fact, fact.tag, context.examples), step, ragged=bool(fact.table_axes))
    return _pooled(replace(fact, factors=fact.weights), fact.shape, pool, fact.varies.difference(fact.table_axes))


def combined(context: Context, step: Step, name: str, operands: Sequence[Fact], otherwise: Combine) -> Fact:
    """A step on operands of which some are pools, or a sum of the values of different examples."""
    shape, data = operands[0].shape, [x for x in operands if x.is_data]
    pools = [x for x in operands if x.pool]
    if (divided := _over_count(name, step, operands)) is not None:
        return otherwise(context, step, *divided)
    flows_back = pools and any(x.owner_axes and x.owner.max() - x.owner.min() + 1 >= context.examples for x in data)
    if data and (flows_back or not (name in SUMS or name == "concatenate")):
        return faulty(shape, Fault("mixes", _pool_of(pools[0]).step))
    operands = [as_pool(context, step, x) for x in operands]
    pools = [x for x in operands if x.pool]
    # A term with no gradient changes only the loss's value, whatever it is a function of.
    if name in SUMS and any(x.has_gradient for x in pools):
        operands = [x if x.has_gradient or not x.pool else replace(x, pool=None, unit=Unit()) for x in operands]
        pools = [x for x in operands if x.pool]
    if all(_pool_of(x).stage == "sum" for x in pools) and _is_linear(name, operands):
        return _linear(context, step, name, operands, pools)
    return _function(step, name, operands, pools)


def nan_test(step: Step, operands: Sequence[Fact]) -> Fact | None:
    """The fact of `isnan(total)`, or of that `&` any other flag, which matters only if the total is NaN already."""
    if step.primitive.name == "and":
        return next((x for x in operands if x.pool and x.pool.stage == "is NaN"), None)
    total = operands[0]
    if step.primitive.name != "ne" or step.inputs[0] is not step.inputs[1] or not total.pool or total.size > 1:
        return None
    if total.pool.stage != "sum" or not total.has_gradient:
        return None
    return replace(total, pool=total.pool._replace(stage="is NaN"), has_gradient=False)


def _pool_of(fact: Fact) -> Pool:
    return cast(Pool, fact.pool)


def _is_count(fact: Fact, stage: str) -> bool:
    """Whether this is one number without a gradient, perhaps broadcast, to which every example adds alike."""
    pool = fact.pool
    is_number = not (fact.varies or fact.has_gradient or fact.unit.divisor)
    return bool(pool and pool.stage == stage and is_number and not pool.ragged and (pool.parts == pool.parts[0]).all())


def _over_count(name: str, step: Step, operands: Sequence[Fact]) -> tuple[str, list[Fact]] | None:
    """For a step that divides by a count, or guards against a count of zero: that step without the count."""
    if name == "select_n" and _is_count(operands[0], "comparison"):
        identity = _pool_of(operands[0]).identity
        cases = [x for x in operands[1:] if x.constant is None]
        if all(identity in (x.unit.divisor, x.pool and x.pool.identity) for x in cases):
            return name, [shared(operands[0].shape, identity, ()), *operands[1:]]
    if name not in ("mul", "div"):
        return None
    for count, other in [operands[::-1]] if name == "div" else [operands, operands[::-1]]:
        is_other_sum = other.is_data or (other.pool and other.pool.identity != (count.pool and count.pool.identity))
        if is_other_sum and _is_count(count, "sum" if name == "div" else "reciprocal"):
            growth = 1 / count.unit.growth if name == "div" else count.unit.growth
            identity = _pool_of(count).identity
            return "mul", [
                other,
                shared(
                    count.shape, identity, (), unit=Unit(growth, identity, count.factors, step=_pool_of(count).step)
                ),
            ]
    return None


def _is_linear(name: str, operands: Sequence[Fact]) -> bool:
    pooled = [i for i, x in enumerate(operands) if x.pool]
    if name in ("mul", "div", "select_n"):
        is_ragged = any(x.pool and x.pool.ragged for x in operands)
        if is_ragged and any(x.varies or x.table_axes for x in operands if not x.pool):
            return False  # that would weigh examples by their place
        return {"mul": len(pooled) == 1, "div": pooled == [0], "select_n": 0 not in pooled}[name]
    is_guard = name in _GUARDS and len(pooled) == 1 and _is_count(operands[pooled[0]], "sum")
    return is_guard or name in PASSING or name in SUMS or name in CHOICES or name == "neg"


def _linear(context: Context, step: Step, name: str, operands: Sequence[Fact], pools: Sequence[Fact]) -> Fact:
    shape, first = operands[0].shape, _pool_of(pools[0])
    unit = pools[0].unit if name in _GUARDS else unit_of(context, step, name, operands)
    if isinstance(unit, Fault):
        return faulty(shape, unit)
    signs = [-1 if name == "neg" or (name == "sub" and x is operands[1]) else 1 for x in pools]
    parts = reduce(np.add, (_pool_of(x).parts * np.uint64(sign % 2**64) for x, sign in zip(pools, signs, strict=True)))
    if name in ("mul", "div"):
        (other,) = (x for x in operands if not x.pool)
        parts = parts * np.uint64(hashed(name, other.tag.flat[0].item()))
    is_ragged = any(_pool_of(x).ragged for x in pools)
    if name == "concatenate":
        is_ragged |= any((_pool_of(x).parts != _pool_of(x).parts[0]).any() for x in pools)
    pool = first._replace(parts=parts, ragged=is_ragged, is_lopsided=_is_lopsided(context, name, operands, unit))
    pool = pool if len(pools) == 1 else pool._replace(identity=hashed(parts.tobytes()))
    like = replace(
        pools[0],
        has_gradient=any(x.has_gradient for x in operands),
        unit=unit._replace(shifted=False),  # a shared term beside a sum is a term of its own
        blame=next((x.blame for x in operands if x.blame), None),
        factors=frozenset().union(*(x.factors for x in pools)),
    )
    return _pooled(like, shape, pool, frozenset().union(*(x.varies.union(x.table_axes) for x in operands)))


def _is_lopsided(context: Context, name: str, operands: Sequence[Fact], unit: Unit) -> bool:
    """Each example's gradient has all of a shared term, so the batch must have it once for each example's share."""
    terms = [x for x in operands if x.is_shared and x.has_gradient] if name in SUMS else []
    fair = Unit(unit.growth * (context.examples if unit.divisor is None else 1))
    return any(x.pool and x.pool.is_lopsided for x in operands) or not all(x.unit.matches(fair) for x in terms)


def _function(step: Step, name: str, operands: Sequence[Fact], pools: Sequence[Fact]) -> Fact:
    shape, pool = operands[0].shape, _pool_of(pools[0])
    is_one_number = not any(x.varies or _pool_of(x).ragged for x in pools)
    if not is_one_number or len({_pool_of(x).identity for x in pools}) > 1:
        cause: Cause = (
            "statistic" if all((_pool_of(x).parts == _pool_of(x).parts[0]).all() for x in pools) else "reorders"
        )
        return faulty(shape, Fault("reorders" if pool.ragged else cause, step))
    source, stage, growth = pools[0], "function", 1.0
    if _is_count(source, "sum") and len(pools) == 1:
        if name in _COMPARISONS:
            stage = "comparison"
        elif (name == "div" and operands[1].pool) or (name == "integer_pow" and step.params["y"] == -1):
            stage, growth = "reciprocal", (operands[0].unit.growth if name == "div" else 1) / source.unit.growth
    elif pool.stage != "sum" and name in PASSING:
        stage, growth = pool.stage, source.unit.growth
    has_gradient = any(x.has_gradient for x in operands)
    like = replace(source, has_gradient=has_gradient, unit=source.unit._replace(growth=growth))
    varies = frozenset().union(*(x.varies.union(x.table_axes) for x in operands))
    return _pooled(like, shape, pool._replace(stage=stage), varies)  # type: ignore[arg-type]
