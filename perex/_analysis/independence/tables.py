"""Moves the tables of a fact between axes, and makes them longer or shorter."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from perex._analysis.independence.facts import NOBODY, Fact, Fault, Shape, faulty, hashed, mix
from perex._graphs.graph import Step

MOST_ENTRIES = 1 << 22  # of one table

AxisMap = Sequence[int | None]  # for each axis of an operand, the axis of the result; None for one that is used up


class TooLarge(Exception):
    """The proof would take too long for this batch, but may not for a smaller one."""


def expanded(x: np.ndarray, shape: Shape, axes: Iterable[int]) -> np.ndarray:
    """The table with its full length on `axes`."""
    axes = set(axes)
    lengths = [n if axis in axes else x.shape[axis] for axis, n in enumerate(shape)]
    if math.prod(lengths) > MOST_ENTRIES:
        raise TooLarge
    return np.broadcast_to(x, lengths)


def compressed(x: np.ndarray) -> np.ndarray:
    """The table with length 1 on every axis along which it agrees."""
    if not x.size:
        return np.full((1,) * x.ndim, NOBODY).astype(x.dtype)
    for axis, n in enumerate(x.shape):
        if n > 1 and (x == (first := x.take([0], axis))).all():
            x = first
    return x


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape([-1 if i == axis else 1 for i in range(rank)])


def _folded(tag: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """A hash of the tags along `axes`, in their order."""
    for axis in axes:
        if tag.shape[axis] > 1:
            places = mix(np.arange(1, tag.shape[axis] + 1, dtype=np.uint64))
            tag = mix(tag + _along(places, axis, tag.ndim)).sum(axis, keepdims=True)
    return tag


def folded(fact: Fact, axes: Iterable[int]) -> Fact:
    """Forgets how the tags differ along `axes`, but not that they do."""
    axes = [axis for axis in axes if fact.tag.shape[axis] > 1]
    return replace(fact, tag=_folded(fact.tag, axes), varies=fact.varies.union(axes)) if axes else fact


def spelled_out(fact: Fact, axes: Iterable[int]) -> Fact:
    """Writes into the tags how entries differ along `axes`: by their values if those are known, or else by place."""
    axes = sorted(fact.varies.intersection(axes))
    if not axes:
        return fact
    values = None if fact.is_data else fact.values()
    if values is not None:
        bits = np.asarray(values, np.complex128 if values.dtype.kind == "c" else np.float64)
        tag = mix((bits.real + np.pi * bits.imag).view(np.uint64))
        tag = _folded(tag, [axis for axis in range(tag.ndim) if axis not in axes and fact.tag.shape[axis] == 1])
        return replace(fact, tag=compressed(tag), varies=fact.varies.difference(axes))
    tag = expanded(fact.tag, fact.shape, axes)
    for axis in axes:
        tag = mix(tag + _along(mix(_places(fact, axis) + np.uint64(1)), axis, tag.ndim))
    return replace(fact, tag=tag, varies=fact.varies.difference(axes))


def _places(fact: Fact, axis: int) -> np.ndarray:
    """Counts along an axis. On one that several examples were flattened into, each counts its own entries."""
    places = np.arange(fact.shape[axis], dtype=np.uint64)
    if fact.owner_axes == [axis]:
        order = np.argsort(fact.owner.ravel(), kind="stable")
        owners = fact.owner.ravel()[order]
        places[order] = places - np.searchsorted(owners, owners).astype(np.uint64)
    return places


def tidied(fact: Fact) -> Fact:
    """Shortens the tables. Tags that are the same for every example need not be spelled out."""
    fact = replace(fact, owner=compressed(fact.owner), tag=compressed(fact.tag))
    tag_axes = [axis for axis, n in enumerate(fact.tag.shape) if n > 1]
    return folded(fact, tag_axes) if fact.owner_axes and set(tag_axes).isdisjoint(fact.owner_axes) else fact


def single_owner(owner: np.ndarray, axes: Iterable[int]) -> np.ndarray | None:
    """The one owner along `axes`, or None if there are several."""
    axes = tuple(axis for axis in axes if owner.shape[axis] > 1)
    if not axes:
        return owner
    top = owner.max(axes, keepdims=True)
    return top if ((owner == top) | (owner == NOBODY)).all() else None


def aligned(fact: Fact, axis_map: AxisMap, shape: Shape, step: Step) -> Fact:
    """`fact` on the axes of a result of `shape`, each entry of which reads all along the axes that are used up."""
    if fact.fault:
        return faulty(shape, fact.fault)
    used = [axis for axis, to in enumerate(axis_map) if to is None]
    owner = single_owner(fact.owner, used)
    if owner is None:
        return faulty(shape, Fault("mixes", step))
    kept = sorted((to, axis) for axis, to in enumerate(axis_map) if to is not None)

    def moved(x: np.ndarray) -> np.ndarray:
        lengths = [1] * len(shape)
        for to, axis in kept:
            lengths[to] = x.shape[axis]
        return x.transpose([axis for _, axis in kept] + used).reshape(lengths)

    def known() -> np.ndarray | None:
        values = fact.values()
        return None if values is None else moved(values)

    reads_several = any(fact.shape[axis] != 1 for axis in used)
    return fact.like(
        shape,
        owner=moved(owner),
        tag=moved(_folded(fact.tag, used)),
        varies=frozenset(to for to, axis in kept if axis in fact.varies),
        known=known if fact.known and not reads_several else None,
        constant=None if reads_several else fact.constant,
    )


def by_example(fact: Fact, tag: np.ndarray, examples: int) -> np.ndarray:
    """[B]: the sum of a table of tags over each example's entries of the tables."""
    owner, tag = np.broadcast_arrays(fact.owner, tag)
    sums = np.zeros(examples + 1, np.uint64)  # the last is for NOBODY
    np.add.at(sums, owner.ravel(), tag.ravel())
    return sums[:examples]


def is_symmetric(fact: Fact, examples: int) -> bool:
    """Whether every example has the same part in a value."""
    parts = fact.pool.parts if fact.pool else by_example(fact, mix(fact.tag + np.uint64(hashed("entry"))), examples)
    return bool((parts == parts[0]).all())
