"""Inner products between all pairs of examples."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from perex._chunks import chunk_size
from perex._forms.base import higher
from perex._forms.factored import Factored, map_examples, scan_examples
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._forms.tiles import over_tiles
from perex._numerics import PyTree, first_where, wide_dtype
from perex._routines.products import product
from perex._stats.inner import inner, pairable
from perex._stats.trees import SMALL_BYTES, as_matrix, flatten, statistic, total
from perex._tuning import current


def _by_rows(factored: list[tuple[Factored, Factored]], small: list[tuple[Factored, Factored]]) -> Array:
    """A few rows of the result at a time, for all these leaves, so that their sum stays in the cache."""
    mine, theirs = zip(*factored, *small, strict=True)
    flat = [as_matrix(side) for side in zip(*small, strict=True)]
    precision = higher(*(leaf.precision for both in small for leaf in both))

    def pair(xs: Terms, ys: Terms) -> Array:
        return total(inner(x, y) for x in xs for y in ys)

    def all_pairs(a: Factored, b: Factored) -> Array:
        return a.each(lambda xs: b.each(lambda ys: pair(xs, ys)))

    def rows(chunk: tuple[list[Factored], list[Array]]) -> tuple[None, Array]:
        parts, matrices = chunk
        products = [product("ip,jp->ij", x.conj(), flat[1], precision) for x in matrices]
        return None, total([*map(all_pairs, parts, theirs), *products])

    positions = sum(_position_pairs(x, y) for a, b in factored for x in a.terms for y in b.terms)
    each = (2 * positions + 1) * theirs[0].shape[0] * wide_dtype(mine[0].dtype).itemsize
    # Every chunk reads all of the other side, so it should not be much smaller than that.
    budget = max(current().working_bytes, sum(b.nbytes for b in theirs))
    return scan_examples(rows, (list(mine[: len(factored)]), flat[:1]), chunk_size(mine[0].shape[0], each, budget))[1]


def _position_pairs(x: Term, y: Term) -> int:
    return x.layout.size("k") * x.form.positions * y.form.positions if x.layout.meets(y.layout) else 0


def _pair_cost(x: Term, y: Term) -> int:
    return _position_pairs(x, y) * (min(x.form.width(), y.form.width()) + 3 * current().memory_cost)


def _multiplying_cost(leaf: Factored) -> int:
    products = sum(t.cost if t.form.name == "rows" else t.cost and t.form.positions * _entries(t) for t in leaf.terms)
    return leaf.shape[0] * (products + current().memory_cost * leaf.example_bytes // 4)


def _entries(term: Term) -> int:
    return term.layout.size("k") * term.layout.size("m") * term.layout.size("n")


@jax.jit
def _multiplied_out(*sides: Factored) -> Array:
    """The product of one batch with itself, or of two."""

    def of_tiles(*tiles: Factored) -> tuple[None, Array]:
        matrices = [as_matrix([tile]) for tile in tiles]
        return None, product("ip,jp->ij", matrices[0].conj(), matrices[-1], higher(*(x.precision for x in sides)))

    return over_tiles(of_tiles, sides, sum(side.shape[0] for side in sides))[1]


def _factors_win(a: Factored, b: Factored) -> bool:
    if (a.is_array and b.is_array) or not all(pairable(x, y) for x in a.terms for y in b.terms):
        return False
    pairs = a.shape[0] * b.shape[0]
    dense = pairs * a.example_bytes // 4 + _multiplying_cost(a) + (0 if b is a else _multiplying_cost(b))
    return pairs * sum(_pair_cost(x, y) for x in a.terms for y in b.terms) < dense


def gram_of_leaves(leaves: list[Factored], others: list[Factored]) -> Array:
    shape = leaves[0].shape[0], others[0].shape[0]
    parts = [jnp.zeros(shape, jnp.result_type(*(wide_dtype(leaf.dtype) for leaf in leaves)))]
    factored, small = [], []
    for a, b in zip(leaves, others, strict=True):
        if not (a.terms and b.terms and all(shape)):
            continue
        if _factors_win(a, b):
            factored.append((a, b))
        elif a.example_bytes <= max(SMALL_BYTES, 16 * max(shape)):  # a product of its own would be mostly overhead
            small.append((a, b))
        else:
            parts.append(_multiplied_out(a) if b is a else _multiplied_out(a, b))
    return total([*parts, _by_rows(factored, small)] if factored or small else parts)


@statistic
def gram(g: PyTree, other: PyTree | None = None) -> Array:
    """`[B, B']`: ⟨gᵢ, otherⱼ⟩, for two batches of the same parameters. `other` defaults to `g`."""
    leaves, structure = flatten(g)
    if other is None:
        return gram_of_leaves(leaves, leaves)
    others, other_structure = flatten(other)
    if structure != other_structure or [x.leaf_shape for x in leaves] != [x.leaf_shape for x in others]:
        raise ValueError("The two trees must be gradients of the same parameters, with equal structure and shapes.")
    return gram_of_leaves(leaves, others)


def shifted(leaf: Factored) -> Factored:
    """Subtracts one example's gradient from all, factor by factor.

    Centring removes any common shift, and after this one it no longer subtracts nearly equal numbers.
    """
    references = map_examples(lambda x: first_where(leaf.valid, x), leaf.terms)

    def subtract(terms: Terms) -> Terms:
        return tuple(replace(t, form=t.form.minus(r.form)) for t, r in zip(terms, references, strict=True))

    return leaf.with_terms(subtract).zeroed(leaf.valid)
