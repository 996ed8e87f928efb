"""Sketches: each parameter is projected from both sides, to a small matrix.

The longest axis of a leaf gives the sketch's columns, and all its other axes together give the rows. That depends on
the leaf's shape alone, so any two forms of one gradient get the same sketch.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._analysis.keys import named
from perex._forms.factored import Factored, scan_examples
from perex._forms.layout import Shape
from perex._forms.mixture import mix, unmixed
from perex._forms.rows import Rows
from perex._forms.term import Term
from perex._numerics import PyTree, check_count, wide_dtype
from perex._routines.products import product, times_matrix
from perex._stats.signs import PROJECTION_KEY, WORD, axes_by_role, hashed_signs, is_separable, salts_for, sign_table
from perex._stats.trees import flatten, statistic, total


@dataclass(frozen=True)
class _Projection:
    shape: Shape
    rank: int
    salts: Array

    @property
    def column_axis(self) -> int:
        return max(range(len(self.shape)), key=lambda axis: (self.shape[axis], axis))

    @property
    def row_axes(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis != self.column_axis]

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.shape[self.column_axis]

    @property
    def gain(self) -> float:
        return 1 / self.rank if self.rows > self.rank else self.rank**-0.5

    def signs(self, axis: int, places: Array) -> Array:
        """If there are no more rows than the rank, they are kept as they are."""
        if axis != self.column_axis and self.rows <= self.rank:
            coordinates = np.unravel_index(np.arange(self.rows), [self.shape[i] for i in self.row_axes])
            return (places[..., None] == coordinates[self.row_axes.index(axis)]).astype(jnp.float32)
        return hashed_signs(self.salts, jnp.arange(math.ceil(self.rank / WORD)), axis, places)[..., : self.rank]

    def table(self, window: tuple[range, ...], axes: list[int], index: Array | None = None) -> Array:
        """[entries, rank] for some axes of a window, or just at `index`."""
        index = jnp.arange(math.prod(len(window[axis]) for axis in axes)) if index is None else index
        return sign_table(self.signs, window, axes, index)

    def of_array(self, term: Term) -> Array:
        window, x = tuple(map(range, self.shape)), jnp.moveaxis(term.dense(stored=True), self.column_axis, -1)
        columns = _times(x.reshape(1, self.rows, -1), self.table(window, [self.column_axis]), term)[0]
        return product("er,es->rs", self.table(window, self.row_axes), columns, term.form.precision)

    def of_factors(self, term: Term) -> Array:
        form, window, axes = term.form, term.layout.window, axes_by_role(term.layout)
        table, column = partial(self.table, window), self.column_axis
        is_left = column in axes["m"]
        own_axes = axes["m" if is_left else "n"]
        beside = [axis for axis in own_axes if axis != column]  # row axes in the factor that has the columns
        rows = _times(form.right, table(axes["n"]), term) if is_left else form.left_times(partial(table, axes["m"]))
        rows = rows * table(axes["k"])[:, None]  # [K, T, rank]
        lengths = [len(window[axis]) for axis in own_axes]
        if is_left and form.is_lookup:
            places = dict(zip(own_axes, jnp.unravel_index(cast(Rows, form).ids, lengths), strict=True))
            rows = math.prod((table([axis], places[axis]) for axis in beside), start=rows)
            return product("ktr,kts->rs", rows, table([column], places[column]), form.precision)
        own = form.left_factor() if is_left else form.right
        own = jnp.moveaxis(own.reshape(*own.shape[:2], *lengths), 2 + own_axes.index(column), -1)
        columns = _times(own.reshape(*own.shape[:2], -1, own.shape[-1]), table([column]), term)  # [K, T, beside, rank]
        return (product("ktr,ktes->ers", rows, columns, form.precision) * table(beside)[..., None]).sum(0)

    def takes_factors(self, term: Term) -> bool:
        is_product = term.form.is_product or term.form.is_lookup
        return is_product and is_separable(term) and self.column_axis not in axes_by_role(term.layout)["k"]


def _times(x: Array, signs: Array, term: Term) -> Array:
    return times_matrix(x, signs, term.form.precision)


@partial(jax.jit, static_argnums=2)
def _of_leaf(leaf: Factored, salts: Array, rank: int) -> Array:
    size, entries = leaf.shape[0], math.prod(leaf.leaf_shape)
    if entries <= rank**2:
        return leaf.wide().reshape(size, entries)
    projection = _Projection(leaf.leaf_shape, rank, salts)
    if not leaf.terms or not size:
        return jnp.zeros((size, min(projection.rows, rank) * rank), wide_dtype(leaf.dtype))
    if mixture := unmixed(leaf):
        return mix(mixture[1], _of_leaf(mixture[0], salts, rank))

    def of_term(term: Term) -> Array:
        if term.is_multiple:
            return projection.of_array(term.unit()) * term.form.right.reshape(())
        return projection.of_factors(term) if projection.takes_factors(term) else projection.of_array(term)

    def of_some(part: Factored) -> tuple[None, Array]:
        return None, part.each(lambda terms: total(map(of_term, terms)).ravel() * projection.gain)

    multiplies_out = not all(projection.takes_factors(term) or term.is_multiple for term in leaf.terms)
    return scan_examples(of_some, leaf, leaf.chunk_size() if multiplies_out else size)[1]


def _sketch(g: PyTree, key: Array, rank: int) -> Array:
    leaves, _ = flatten(g)
    return jnp.concatenate(
        [_of_leaf(leaf, salts, rank) for leaf, salts in zip(leaves, salts_for(leaves, key), strict=True)], 1
    )


_compiled = statistic(_sketch, "rank")


def sketch(g: PyTree, key: Array, *, rank: int) -> Array:
    """A short vector for each gradient, whose inner products are unbiased estimates of ⟨gᵢ, gⱼ⟩.

    A weight's part is Pᵀ gᵢ Q / rank, for matrices of random signs with `rank` columns. It comes from the factors, at
    rank · (m + n) for each position. A leaf with at most rank² entries is kept whole. See Choe et al., "What is Your
    Data Worth to GPT? LLM-Scale Data Valuation with Influence Functions" (2024).

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        key: The same key gives the same sketch for any batch of the same parameters, on any device.
        rank: Each leaf takes at most rank² numbers.

    Returns:
        The sketches, `[B, D]`.

    Examples:
        >>> perex.stats.sketch({"w": jnp.ones((5, 64, 64)), "b": jnp.ones((5, 10))}, jax.random.key(0), rank=8).shape
        (5, 74)
    """
    check_count("rank", rank, "Under jit, mark it static.")
    return _compiled(g, named(key, PROJECTION_KEY), rank=int(rank))
