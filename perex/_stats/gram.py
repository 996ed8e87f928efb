"""Inner products between all pairs of examples."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from perex._chunks import chunk_size
from perex._forms.base import higher
from perex._forms.examples import map_examples
from perex._forms.factored import Factored, scan_examples
from perex._forms.mixture import mix, unmixed
from perex._forms.sums import Terms
from perex._forms.tiles import over_tiles
from perex._numerics import PyTree, first_where, wide_dtype
from perex._routines.products import product
from perex._stats.inner import cost, inner, pairable
from perex._stats.trees import SMALL_BYTES, as_matrix, flatten, statistic, total
from perex._tuning import current

_WRITES_FOR_EACH_PAIR = 3  # of positions: the products of the left factors, of the right ones, and of the two
_SMALL_BYTES_FOR_EACH_EXAMPLE = 16  # a leaf this small beside the batch spends a product of its own on its result


def _by_rows(factored: list[tuple[Factored, Factored]], small: list[tuple[Factored, Factored]]) -> Array:
    """A few rows of the result at a time, for all these leaves, so that their sum stays in the cache."""
    mine, theirs = zip(*factored, *small, strict=True)
    flat = [as_matrix(side) for side in zip(*small, strict=True)]
    precision = higher(*(leaf.precision for both in small for leaf in both))

    def pair(xs: Terms, ys: Terms) -> Array:
        products = (inner(x, y) for x in xs for y in ys if x.layout.meets(y.layout))
        return total([*products] or [jnp.zeros((), jnp.float32)])

    def all_pairs(a: Factored, b: Factored) -> Array:
        return a.each(lambda xs: b.each(lambda ys: pair(xs, ys)))

    def rows(chunk: tuple[list[Factored], list[Array]]) -> tuple[None, Array]:
        parts, matrices = chunk
        products = [product("ip,jp->ij", x.conj(), flat[1], precision) for x in matrices]
        return None, total([*map(all_pairs, parts, theirs), *products])

    positions = sum(cost(x, y).position_pairs for a, b in factored for x in a.terms for y in b.terms)
    each = (2 * positions + 1) * theirs[0].shape[0] * wide_dtype(mine[0].dtype).itemsize
    # Every chunk reads all of the other side, so it should not be much smaller than that.
    budget = max(current().working_bytes, sum(b.nbytes for b in theirs))
    return scan_examples(rows, (list(mine[: len(factored)]), flat[:1]), chunk_size(mine[0].shape[0], each, budget))[1]


def cost_of_entries(leaf: Factored) -> int:
    """What multiplying a batch out takes, in multiply-adds."""
    writing = current().memory_cost * math.prod(leaf.leaf_shape)
    return leaf.shape[0] * (sum(term.multiply_adds for term in leaf.terms) + writing)


@jax.jit
def _from_entries(*sides: Factored) -> Array:
    """The product of one batch with itself, or of two."""

    def of_tiles(*tiles: Factored) -> tuple[None, Array]:
        matrices = [as_matrix([tile]) for tile in tiles]
        return None, product("ip,jp->ij", matrices[0].conj(), matrices[-1], higher(*(x.precision for x in sides)))

    return over_tiles(of_tiles, sides, sum(side.shape[0] for side in sides))[1]


def _factors_win(a: Factored, b: Factored) -> bool:
    if (a.is_array and b.is_array) or not all(pairable(x, y) for x in a.terms for y in b.terms):
        return False
    pairs = a.shape[0] * b.shape[0]
    by_entries = pairs * math.prod(a.leaf_shape) + cost_of_entries(a) + (0 if b is a else cost_of_entries(b))
    return _cost_of_factors(a, b) < by_entries


def _cost_of_factors(a: Factored, b: Factored) -> int:
    costs = [cost(x, y) for x in a.terms for y in b.terms]
    writing = _WRITES_FOR_EACH_PAIR * current().memory_cost
    return a.shape[0] * b.shape[0] * sum(c.multiply_adds + writing * c.position_pairs for c in costs)


def is_cheaper_than(leaf: Factored, multiply_adds: int) -> bool:
    """Whether the factors give the leaf's Gram matrix for less."""
    return _factors_win(leaf, leaf) and _cost_of_factors(leaf, leaf) < multiply_adds


def _of_mixtures(a: Factored, b: Factored) -> Array:
    """From the Gram matrix of their members."""
    (rows, row_weights), (columns, column_weights) = (unmixed(leaf) or (leaf, None) for leaf in (a, b))
    found = gram_of_leaves([rows], [rows if b is a else columns])
    found = found if row_weights is None else mix(row_weights.conj(), found)
    return found if column_weights is None else mix(column_weights, found.T).T


def _members_win(a: Factored, b: Factored) -> bool:
    rows, columns = ((unmixed(leaf) or [leaf])[0] for leaf in (a, b))
    is_mixed = rows is not a or columns is not b
    return (
        is_mixed
        and _factors_win(rows, columns)
        and _cost_of_factors(rows, columns) < cost_of_entries(a) + cost_of_entries(b)
    )


def gram_of_leaves(leaves: list[Factored], others: list[Factored]) -> Array:
    shape = leaves[0].shape[0], others[0].shape[0]
    parts = [jnp.zeros(shape, jnp.result_type(*(wide_dtype(leaf.dtype) for leaf in leaves)))]
    factored, small = [], []
    for a, b in zip(leaves, others, strict=True):
        if not (a.terms and b.terms and all(shape)):
            continue
        if _members_win(a, b):
            parts.append(_of_mixtures(a, b))
        elif _factors_win(a, b):
            factored.append((a, b))
        elif a.example_bytes <= max(SMALL_BYTES, _SMALL_BYTES_FOR_EACH_EXAMPLE * max(shape)):
            small.append((a, b))
        else:
            parts.append(_from_entries(a) if b is a else _from_entries(a, b))
    return total([*parts, _by_rows(factored, small)] if factored or small else parts)


@statistic
def gram(g: PyTree, other: PyTree | None = None) -> Array:
    """The inner products ⟨gᵢ, otherⱼ⟩ of two batches of gradients.

    See Pruthi et al., "Estimating Training Data Influence by Tracing Gradient Descent" (2020).

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        other: Gradients of the same parameters. By default, `g`.

    Returns:
        The matrix, `[B, B']`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.gram(g, g[:1]).tolist()
        [[25.0], [3.0]]
    """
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
