"""The rules for steps that only move entries: reshapes, slices, pads and joins."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from perex._analysis.independence.context import Context
from perex._analysis.independence.entrywise import combined, with_growth
from perex._analysis.independence.facts import NOBODY, Fact, Fault, Shape, all_axes, faulty, first_fault, hashed, mix
from perex._analysis.independence.numbers import lazily
from perex._analysis.independence.tables import aligned, compressed, expanded, is_symmetric, spelled_out, tidied
from perex._analysis.independence.units import unit_of
from perex._graphs.graph import Step

_MOST_SHARED = 1 << 18  # entries of a shared value's table, past which it is not worth following

Edit = Callable[..., np.ndarray]  # of tables that have their full length on the axes concerned


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries before and after a reshape, without those of length 1."""
    before, after = sorted(all_axes(old)), sorted(all_axes(new))
    while before:
        mine, theirs = [before.pop(0)], [after.pop(0)]
        while (m := math.prod(old[i] for i in mine)) != (n := math.prod(new[i] for i in theirs)):
            (mine if m < n else theirs).append((before if m < n else after).pop(0))
        yield mine, theirs


def _reshaped_table(x: np.ndarray, old: Shape, new: Shape) -> np.ndarray:
    lengths = [1] * len(new)
    for mine, theirs in _groups(old, new):
        if any(x.shape[axis] > 1 for axis in mine):
            x = expanded(x, old, mine)
            for axis in theirs:
                lengths[axis] = new[axis]
    return compressed(x.reshape(lengths))


def reshaped(fact: Fact, shape: Shape, step: Step) -> Fact:
    if fact.fault or not fact.size:
        offset = fact.offset and (reshaped(fact.offset[0], shape, step), reshaped(fact.offset[1], shape, step))
        return (
            replace(aligned(fact, [None] * len(fact.shape), shape, step), offset=offset)
            if fact.fault
            else _empty(fact, shape)
        )
    groups = [(mine, theirs) for mine, theirs in _groups(fact.shape, shape)]
    owner = _reshaped_table(fact.owner, fact.shape, shape)
    # While the examples lie along one axis, an entry's place among its example's entries says how it differs.
    is_regular = fact.tag.size == 1 and len(fact.owner_axes) == sum(n > 1 for n in owner.shape) == 1
    for mine, theirs in groups:
        is_tiled = (
            not fact.is_data
            and not fact.varies.issuperset(mine)
            and math.prod(shape[i] for i in theirs) <= _MOST_SHARED
        )
        if len(mine) + len(theirs) > 2 and not is_regular and (is_tiled or set(mine).intersection(fact.table_axes)):
            fact = fact if fact.pool else spelled_out(fact, mine)
    varies = {axis for mine, theirs in groups if fact.varies.intersection(mine) for axis in theirs}
    known = lazily(lambda x: _reshaped_table(x, fact.shape, shape), [fact]) if fact.known else None
    result = fact.like(shape, owner=owner, tag=_reshaped_table(fact.tag, fact.shape, shape), known=known)
    # An axis with one entry for each example has nothing left to differ in.
    result = replace(result, varies=frozenset(axis for axis in varies if not _is_batch_axis(result, axis)))
    return tidied(result)


def _is_batch_axis(fact: Fact, axis: int) -> bool:
    return fact.owner_axes == [axis] and fact.owner.max() - fact.owner.min() + 1 == fact.shape[axis]


def _empty(fact: Fact, shape: Shape) -> Fact:
    nobody = np.full((1,) * len(shape), NOBODY, np.int32)
    return Fact(shape, nobody, np.zeros(nobody.shape, np.uint64))


def edited(
    context: Context, step: Step, fact: Fact, axes: Sequence[int], shape: Shape, edit: Edit, *detail: object
) -> Fact:
    """Picks, repeats or reorders entries along `axes`. `detail` tells this edit from others."""
    if fact.fault or not math.prod(shape):
        return faulty(shape, fact.fault) if fact.fault else _empty(fact, shape)
    if fact.pool and fact.pool.ragged:
        return faulty(shape, Fault("picks", step))
    known = lazily(lambda x: compressed(edit(expanded(x, fact.shape, axes))), [fact]) if fact.known else None
    if set(axes).isdisjoint(fact.table_axes):
        is_same = fact.varies.isdisjoint(axes)
        tag = fact.tag if is_same else mix(fact.tag + np.uint64(hashed(*detail)))
        pool = (
            fact.pool if is_same or not fact.pool else fact.pool._replace(identity=hashed(fact.pool.identity, *detail))
        )
        return fact.like(shape, tag=tag, varies=fact.varies & all_axes(shape), known=known, pool=pool)
    fact = spelled_out(fact, axes)
    owner, tag = (edit(expanded(x, fact.shape, axes)) for x in (fact.owner, fact.tag))
    return blamed(context, step, [fact], tidied(fact.like(shape, owner=owner, tag=tag, known=known)))


def blamed(context: Context, step: Step, operands: Sequence[Fact], result: Fact) -> Fact:
    """Notes the step if it is the first to treat examples differently. A loop over them all makes up for that."""
    if result.blame or not result.is_data or is_symmetric(result, context.examples):
        return result
    return replace(result, blame=Fault("picks", step))


def sliced(context: Context, step: Step, fact: Fact, parts: Sequence[slice]) -> Fact:
    picked = [range(n)[part] for n, part in zip(fact.shape, parts, strict=True)]
    axes = [axis for axis, n in enumerate(fact.shape) if picked[axis] != range(n)]
    index = tuple(part if axis in axes else slice(None) for axis, part in enumerate(parts))
    detail = [(part.start, part.step) for part in (picked[axis] for axis in axes)]
    return edited(context, step, fact, axes, tuple(map(len, picked)), lambda x: x[index], *detail)


def entry(context: Context, step: Step, fact: Fact, axis: int, index: int) -> Fact:
    """`fact` at one index of an axis, without that axis."""
    parts = [slice(index, index + 1) if i == axis else slice(None) for i in range(len(fact.shape))]
    return reshaped(sliced(context, step, fact, parts), fact.shape[:axis] + fact.shape[axis + 1 :], step)


def concatenated(context: Context, step: Step, operands: Sequence[Fact], axis: int) -> Fact:
    lengths = [x.shape[axis] for x in operands]
    shape = (*operands[0].shape[:axis], sum(lengths), *operands[0].shape[axis + 1 :])
    columns = tuple(operands) if axis == len(shape) - 1 and set(lengths) == {1} else ()
    operands = [x for x in operands if x.shape[axis]] or operands[:1]
    if len(operands) == 1:
        return operands[0]
    if fault := first_fault(operands):
        return replace(faulty(shape, fault), columns=columns)
    operands = [with_growth(context, step, 0, x) for x in operands]

    def join(*tables: np.ndarray) -> np.ndarray:
        common = np.broadcast_shapes(*((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in tables))
        sizes = ((*common[:axis], fact.shape[axis], *common[axis + 1 :]) for fact in operands)
        return compressed(
            np.concatenate([np.broadcast_to(x, size) for x, size in zip(tables, sizes, strict=True)], axis)
        )

    known = lazily(join, operands)
    if not _must_spell_out(operands, axis) or any(x.pool for x in operands):
        as_one = [replace(x, shape=shape, constant=None if x.constant != 0 else x.constant) for x in operands]
        result = combined(context, step, "concatenate", [_without_axis(x, axis) for x in as_one])
        is_flag = all(x.is_flag for x in operands)
        return replace(result, varies=result.varies | {axis}, known=known, columns=columns, is_flag=is_flag)
    unit = unit_of(context, step, "concatenate", operands)
    if isinstance(unit, Fault):
        return faulty(shape, unit)
    spelled = {axis, *(i for x in operands for i in x.table_axes)}
    operands = [spelled_out(x, spelled) for x in operands]
    result = Fact(
        shape,
        join(*(x.owner for x in operands)),
        join(*(x.tag for x in operands)),
        frozenset().union(*(x.varies for x in operands)),
        has_gradient=any(x.has_gradient for x in operands),
        unit=unit,
        blame=next((x.blame for x in operands if x.blame), None),
        known=known,
        is_flag=all(x.is_flag for x in operands),
        is_random=any(x.is_random for x in operands),
        factors=frozenset().union(*(x.factors for x in operands)),
    )
    return replace(blamed(context, step, operands, tidied(result)), columns=columns)


def _without_axis(fact: Fact, axis: int) -> Fact:
    """Drops what the tables say along an axis, for a pool, which keeps no tables."""
    if fact.is_data or fact.tag.shape[axis] == 1:
        return fact
    return replace(fact, tag=fact.tag.sum(axis, keepdims=True), known=None)


def _must_spell_out(operands: Sequence[Fact], axis: int) -> bool:
    """Whether the joined axis may run over examples."""
    data = [x for x in operands if x.is_data]
    if not data:
        is_small = sum(x.shape[axis] for x in operands) <= _MOST_SHARED
        return is_small and any(axis not in x.varies and x.shape[axis] > 1 for x in operands)
    same_owners = all(x.owner.shape == data[0].owner.shape and (x.owner == data[0].owner).all() for x in data)
    return not same_owners or any(axis in x.table_axes for x in data)


def padded(context: Context, step: Step, fact: Fact, filler: Fact) -> Fact:
    for axis, (low, high, interior) in enumerate(step.params["padding_config"]):
        low, high, interior, n = int(low), int(high), int(interior), fact.shape[axis]
        if interior and n > 1:
            if axis in fact.owner_axes:
                return faulty(step.outputs[0].shape, Fault("reorders", step))
            n += (n - 1) * interior
            fact = aligned(
                fact, [None if i == axis else i for i in range(len(fact.shape))], _with(fact.shape, axis, n), step
            )
            fact = replace(fact, varies=fact.varies | {axis})
        if low > 0 or high > 0:
            ends = (aligned(filler, [], _with(fact.shape, axis, max(length, 0)), step) for length in (low, high))
            fact = concatenated(context, step, list(itertools.chain([next(ends)], [fact], ends)), axis)
        if low < 0 or high < 0:
            part = slice(max(-low, 0), fact.shape[axis] - max(-high, 0))
            fact = sliced(context, step, fact, [part if i == axis else slice(None) for i in range(len(fact.shape))])
    return fact


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
