"""The rules for gathers and scatters.

An index may be anything along an axis that lies within one example. Along an axis that runs over examples, it must be
known, as `arange(B)` is.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import lax

from perex._analysis.independence.context import Context
from perex._analysis.independence.entrywise import combined, summed
from perex._analysis.independence.facts import NOBODY, Fact, Fault, Shape, Unit, faulty, first_fault, mix
from perex._analysis.independence.moves import blamed, entry
from perex._analysis.independence.numbers import lazily
from perex._analysis.independence.tables import aligned, compressed, expanded, folded, single_owner, spelled_out, tidied
from perex._graphs.graph import Step


class Access(NamedTuple):
    """How the entries of a gather's result, or of a scatter's updates, lie in the array that is indexed."""

    shape: Shape  # of the result or the updates
    starts: dict[int, Fact]  # for each indexed axis of the array, its index, on the axes of `shape`
    along: dict[int, int]  # for each axis of the array that a window or a batch of indices runs along, that of `shape`
    clamps: bool  # whether an index out of range is moved inside, rather than dropped


def access(context: Context, step: Step, array: Fact, indices: Fact, shape: Shape) -> Access:
    numbers = step.params["dimension_numbers"]
    # A gather and a scatter list the same things in the same order, under other names.
    window_axes, collapsed, indexed, array_batch, indices_batch = numbers
    points = [axis for axis in range(len(shape)) if axis not in window_axes]
    spanned = [axis for axis in range(len(array.shape)) if axis not in (*collapsed, *array_batch)]
    along = dict(zip(spanned, window_axes, strict=True))
    along.update((axis, points[i]) for axis, i in zip(array_batch, indices_batch, strict=True))

    def column(i: int) -> Fact:
        last = len(indices.shape) - 1
        whole = indices.columns[i] if indices.columns else indices
        found = entry(context, step, whole, last, 0 if indices.columns else i)
        if whole.offset:
            parts = (entry(context, step, x, last, 0) for x in whole.offset)
            start, own = (aligned(x, points, shape, step) for x in parts)
            return replace(aligned(found, points, shape, step), offset=(start, own))
        return aligned(found, points, shape, step)

    clamps = step.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    return Access(shape, {axis: column(i) for i, axis in enumerate(indexed)}, along, clamps)


def window_access(step: Step, starts: Sequence[Fact], array: Shape, shape: Shape) -> Access:
    """That of `dynamic_slice` and `dynamic_update_slice`."""
    moving = {axis: aligned(start, [], shape, step) for axis, start in enumerate(starts) if shape[axis] < array[axis]}
    return Access(shape, moving, {axis: axis for axis in range(len(shape))}, clamps=True)


def _places(where: Access, array: Shape, axis: int) -> tuple[np.ndarray, np.ndarray] | None:
    """For each entry, its place on one axis of the array and whether that is in range. None if it is not known."""
    rank, start = len(where.shape), where.starts.get(axis)
    window = where.shape[where.along[axis]] if axis in where.along else 1
    within = np.arange(window).reshape([-1 if i == where.along.get(axis) else 1 for i in range(rank)])
    if start is None:
        return within, np.ones((1,) * rank, bool)
    values = (start.offset[0] if start.offset else start).values()
    if values is None:
        return None
    moved = np.clip(values.astype(np.int64), 0, array[axis] - window)
    return moved + within, (moved == values) | where.clamps


def gathered(context: Context, step: Step, array: Fact, where: Access) -> Fact:
    shape, rank = where.shape, len(where.shape)
    if array.fault:
        return faulty(shape, array.fault)
    if array.pool and array.pool.ragged:
        return faulty(shape, Fault("picks", step))
    places = {axis: _places(where, array.shape, axis) for axis in array.table_axes}
    unknown = [axis for axis, found in places.items() if found is None]
    owner = single_owner(array.owner, unknown)
    if owner is None or not all(
        _stays_inside(array, axis, places[axis]) for axis in places if _has_offset(where, axis)
    ):
        return faulty(shape, Fault("reorders", step))
    followed = [axis for axis in places if axis not in unknown]
    source = spelled_out(folded(replace(array, owner=owner), unknown), [a for a in followed if a in where.starts])
    found = {axis: place for axis, place in places.items() if place is not None}

    def read(x: np.ndarray) -> np.ndarray:
        index = tuple(found[axis][0] if n > 1 else np.zeros((1,) * rank, int) for axis, n in enumerate(x.shape))
        return np.asarray(x[index]).reshape(np.broadcast_shapes((1,) * rank, *(i.shape for i in index)))

    inside = math.prod((found[axis][1] for axis in followed), start=np.ones((1,) * rank, bool)).astype(bool)
    varies = frozenset(to for axis, to in where.along.items() if axis in source.varies and shape[to] > 1)
    result = tidied(
        source.like(shape, owner=np.where(inside, read(source.owner), NOBODY), tag=read(source.tag), varies=varies)
    )
    # Any other index is an operand like the array: it must belong to the same example, and be alike for all.
    others = [
        start.offset[1] if start.offset and axis in followed else start
        for axis, start in where.starts.items()
        if start.offset or not (axis in followed or (start.is_shared and axis not in source.varies))
    ]
    if others:
        others = [_by_value(x) for x in others]
        result = _selected(context, step, result, others)
    known = lazily(lambda x, *_: _read_known(x, array.shape, where), [array, *where.starts.values()])
    return blamed(context, step, [array], replace(result, known=known, is_flag=array.is_flag))


def _has_offset(where: Access, axis: int) -> bool:
    return axis in where.starts and where.starts[axis].offset is not None


def _stays_inside(array: Fact, axis: int, places: tuple[np.ndarray, np.ndarray] | None) -> bool:
    """Whether each start is the first of several entries of one example, so that a label in range picks one of them."""
    if places is None or array.owner_axes != [axis]:
        return False
    owner, starts = np.concatenate([[NOBODY], array.owner.ravel(), [NOBODY]]), places[0].ravel() + 1
    return bool(((owner[starts - 1] != owner[starts]) & (owner[starts + 1] == owner[starts])).all())


def _by_value(index: Fact) -> Fact:
    """A known index is judged by its values, whatever sizes it was computed from."""
    if not index.is_shared or index.values() is None:
        return index
    return replace(spelled_out(index, index.varies if len(index.varies) == 1 else ()), unit=Unit(), constant=None)


def _selected(context: Context, step: Step, fact: Fact, indices: Sequence[Fact]) -> Fact:
    """Picking by an index is linear in what is picked from, as `select_n` is in its cases."""
    index = indices[0] if len(indices) == 1 else combined(context, step, "index", indices)
    return combined(context, step, "select_n", [index, replace(fact, constant=None)])


def _read_known(values: np.ndarray, array: Shape, where: Access) -> np.ndarray | None:
    places = [
        _places(where, array, axis) if n > 1 else (np.zeros((1,) * len(where.shape), int), True)
        for axis, n in enumerate(values.shape)
    ]
    if not places or any(found is None or not np.all(found[1]) for found in places):
        return None
    return compressed(np.asarray(values[tuple(found[0] for found in places if found)]))


def scattered(context: Context, step: Step, array: Fact, updates: Fact, where: Access, *, adds: bool) -> Fact:
    """A scatter that overwrites is followed as one that keeps both values, which can only find more dependence."""
    shape = array.shape
    if fault := first_fault([array, updates, *where.starts.values()]):
        return faulty(shape, fault)
    places = {axis: _places(where, shape, axis) for axis in range(len(shape))}
    points = [axis for axis in range(len(where.shape)) if axis not in where.along.values()]
    movers = [updates, *where.starts.values()]
    is_spread = any(axis in x.owner_axes for x in movers for axis in points)
    is_one_example = any(x.is_data and not x.owner_axes for x in movers) and not (
        array.is_data and not array.owner_axes
    )
    moved_axes = (
        {
            axis
            for axis in range(len(shape))
            if axis in where.starts or where.shape[where.along.get(axis, 0)] != shape[axis] or axis not in where.along
        }
        if where.shape
        else set(range(len(shape)))
    )
    followed = [
        axis
        for axis in sorted(moved_axes)
        if places[axis] is not None
        and (is_spread or is_one_example or axis in array.table_axes or where.along.get(axis) in updates.table_axes)
    ]
    others = [_by_value(start) for axis, start in where.starts.items() if axis not in followed]
    updates = _selected(context, step, updates, others) if others else updates
    placed = _placed(context, step, updates, where, shape, {axis: places[axis] for axis in followed}, moved_axes)  # type: ignore[misc]
    if placed is None and adds:  # as in a count of the tokens that each expert gets
        total = summed(context, step, updates, range(len(updates.shape)))
        placed = replace(aligned(total, [], shape, step), varies=frozenset(range(len(shape))))
    if placed is None:
        return faulty(shape, Fault("reorders", step))
    fills_zeros = placed.is_data and not array.pool and not ((placed.owner != NOBODY) & (array.tag != 0)).any()
    result = combined(context, step, "add" if adds or fills_zeros else "concatenate", [array, placed])
    return result if result.fault else blamed(context, step, [array], tidied(result))


def _placed(
    context: Context,
    step: Step,
    updates: Fact,
    where: Access,
    shape: Shape,
    followed: dict[int, tuple[np.ndarray, np.ndarray]],
    moved_axes: set[int],
) -> Fact | None:
    """The updates at their places in an array of `shape`. None if those of several examples may meet."""
    if updates.fault or updates.pool:
        return replace(aligned(updates, [None] * len(updates.shape), shape, step), varies=frozenset(range(len(shape))))
    spread = {axis for places, _ in followed.values() for axis, n in enumerate(places.shape) if n > 1}
    updates = spelled_out(updates, spread)
    kept = {axis: to for axis, to in where.along.items() if axis not in moved_axes and to in updates.table_axes}
    index = {axis: found[0] for axis in kept if (found := _places(where, shape, axis))}
    index |= {axis: places for axis, (places, _) in followed.items()}
    inside = math.prod((x for _, x in followed.values()), start=np.ones((1,) * len(where.shape), bool)).astype(bool)
    size = expanded(np.zeros((1,) * len(shape), bool), shape, index).shape
    owner, tag, inside, *places = np.broadcast_arrays(
        updates.owner, mix(updates.tag + np.uint64(1)), inside, *index.values()
    )
    by_axis = dict(zip(index, places, strict=True))
    target = tuple(
        by_axis[axis][inside] if axis in by_axis else np.zeros(inside.sum(), int) for axis in range(len(shape))
    )
    flat = np.ravel_multi_index(target, size) if shape else np.zeros(inside.sum(), int)
    owners, tags = np.full(math.prod(size), NOBODY, np.int32), np.zeros(math.prod(size), np.uint64)
    np.maximum.at(owners, flat, owner[inside])
    np.add.at(tags, flat, tag[inside])
    if not ((owners[flat] == owner[inside]) | (owner[inside] == NOBODY)).all():
        return None
    varies = {axis for axis, to in where.along.items() if to in updates.varies} | (moved_axes - set(followed))
    varies = {axis for axis in varies if shape[axis] > 1}
    placed = updates.like(shape, owner=compressed(owners.reshape(size)), tag=compressed(tags.reshape(size)))
    return replace(placed, varies=frozenset(varies), constant=None, is_flag=False)
