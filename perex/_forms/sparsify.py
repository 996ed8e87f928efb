"""Turns the terms of a table's gradient into `SparseRows`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from perex._forms.base import Unfactorable
from perex._forms.layout import Layout, Shape, spread
from perex._forms.rows import Rows
from perex._forms.sparse_rows import SparseRows
from perex._forms.term import Term
from perex._numerics import widen

Axes = tuple[int, ...]


def as_sparse_rows(terms: Sequence[Term], shape: Shape, dtype: Any) -> SparseRows:
    """The sum of `terms`, which must be lookups along common axes, or fill a few fixed rows."""
    lookups = [_indexed_axes(term.layout) for term in terms if term.form.is_lookup]
    axes = tuple(sorted(set.intersection(*lookups))) if lookups else ()
    if not axes or not all(term.is_plain for term in terms) or math.prod(shape[axis] for axis in axes) >= 2**31 - 1:
        raise Unfactorable
    parts = [(_looked_up if term.form.is_lookup else _fixed)(term, axes) for term in terms]
    sparse = SparseRows.along(axes, shape, *map(jnp.concatenate, zip(*parts, strict=True)))
    return replace(sparse, rows=sparse.rows.astype(dtype))


def _indexed_axes(layout: Layout) -> set[int]:
    """Those along which each position of a lookup has just one place."""
    by_axis = [{role for role, _ in runs} for runs in layout.runs_by_axis()]
    with_ids = [axis for axis, roles in enumerate(by_axis) if roles - {"n"}]
    last = max(with_ids, default=0)
    axes = {axis for axis in range(last + 1) if "n" not in by_axis[axis] and (layout.shape[axis] > 1 or axis == last)}
    # After `table[ids, columns]`, the rows of a tall table are still what an optimizer should see.
    *others, width = layout.shape
    picks_entries = len(axes) == len(layout.shape) > 1
    return axes - {last} if picks_entries and width <= math.prod(others) else axes


def _flat(places: Sequence[Any], shape: Shape, axes: Sequence[int]) -> Array:
    """The row-major index over some axes."""
    index = jnp.int32(0)
    for axis in axes:
        index = index * shape[axis] + places[axis]
    return index


def _with_window(rows: Array, layout: Layout, others: Sequence[int]) -> Array:
    """Pads rows that fill the block on the `others` axes to the whole table's."""
    rows = rows.reshape(len(rows), *(layout.block[axis] for axis in others))
    for i, axis in enumerate(others, 1):
        rows = spread(rows, i, layout.window[axis], layout.shape[axis])
    return rows


def _looked_up(term: Term, axes: Axes) -> tuple[Array, Array]:
    """An id and a whole row for each position."""
    form, layout, shape = cast(Rows, term.form), term.layout, term.layout.shape
    matrices, positions, columns = form.right.shape
    rows, others = widen(form.right).reshape(-1, columns), [axis for axis in range(len(shape)) if axis not in axes]
    # The digits of k, m and n give each entry's place along each axis: [positions, 1], [columns], or both.
    index = {
        "k": jnp.repeat(jnp.arange(matrices), positions)[:, None],
        "m": form.ids.reshape(-1, 1),
        "n": jnp.arange(columns),
    }
    places: list[Any] = []
    for runs, window in reversed(list(zip(layout.runs_by_axis(), layout.window, strict=True))):
        place: Any = window.start
        stride = window.step
        for role, size in reversed(runs):
            index[role], digit = jnp.divmod(index[role], size) if layout.size(role) > size else (0, index[role])  # type: ignore[assignment]
            place, stride = place + stride * digit, stride * size
        places.insert(0, place)
    height = math.prod(shape[axis] for axis in axes)
    ids = jnp.where(form.ids.reshape(-1, 1) < form.height, _flat(places, shape, axes), height).ravel().astype(jnp.int32)
    if all(layout.share("n")[axis] == layout.block[axis] for axis in others):
        return ids, _with_window(rows, layout, others)
    row_shape = [shape[axis] for axis in others]
    if math.prod(row_shape) > height * columns:  # such rows would be mostly zeros, and soon outgrow the table
        raise Unfactorable
    whole = jnp.zeros((len(rows), math.prod(row_shape)), rows.dtype)
    whole = whole.at[jnp.arange(len(rows))[:, None], _flat(places, shape, others)].set(rows, mode="drop")
    return ids, whole.reshape(len(rows), *row_shape)


def _fixed(term: Term, axes: Axes) -> tuple[Array, Array]:
    """For a term such as that of `table[3]`."""
    layout = term.layout
    if not term.form.is_array or all(layout.block[axis] == layout.shape[axis] for axis in axes):
        raise Unfactorable
    grid = jnp.meshgrid(*(jnp.array(layout.window[axis], jnp.int32) for axis in axes), indexing="ij")
    ids = _flat(dict(zip(axes, grid, strict=True)), layout.shape, axes).ravel()  # type: ignore[arg-type]
    rows = jnp.moveaxis(widen(term.block()), axes, range(len(axes))).reshape(len(ids), -1)
    return ids, _with_window(rows, layout, [axis for axis in range(len(layout.shape)) if axis not in axes])
