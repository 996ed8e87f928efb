"""Inner products between all pairs of examples."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._chunks import chunk_size, scan_chunks, working_bytes
from perex._forms.factored import Factored, map_examples, scan_examples
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._numerics import PyTree, einsum, wide_dtype
from perex._stats.inner import inner, pairable
from perex._stats.trees import flatten, statistic, total

# Writing and reading one number takes about as long as this many multiply-adds.
_MEMORY_COST = 40


def _from_factors(a: Factored, b: Factored) -> Array:
    def pair(mine: Terms, theirs: Terms) -> Array:
        return total(inner(x, y) for x in mine for y in theirs)

    def rows(part: Factored) -> tuple[None, Array]:
        return None, part.each(lambda mine: b.each(lambda theirs: pair(mine, theirs)))

    positions = max(x.form.positions * y.form.positions * x.layout.size("k") for x in a.terms for y in b.terms)
    each = 3 * positions * b.shape[0] * wide_dtype(a.dtype).itemsize
    return scan_examples(rows, a, chunk_size(a.shape[0], each))[1]


def _pair_cost(x: Term, y: Term) -> int:
    if not x.layout.meets(y.layout):
        return 0
    width = min(x.form.width(), y.form.width())
    return x.layout.size("k") * x.form.positions * y.form.positions * (width + _MEMORY_COST)


def _multiplying_cost(leaf: Factored) -> int:
    products = sum(t.cost if t.form.name == "rows" else t.cost and t.form.positions * _entries(t) for t in leaf.terms)
    return leaf.shape[0] * (products + _MEMORY_COST * leaf.example_bytes // 4)


def _entries(term: Term) -> int:
    return term.layout.size("k") * term.layout.size("m") * term.layout.size("n")


def _product(a: Factored, b: Factored | None) -> Array:
    x = a.wide().reshape(a.shape[0], -1)
    return einsum("ip,jp->ij", x.conj(), x if b is None else b.wide().reshape(b.shape[0], -1))


def _multiplied_out(a: Factored, b: Factored | None) -> Array:
    """Multiplies out a few columns of the parameter at a time, for all examples."""
    sides = [a] if b is None else [a, b]
    layouts = {term.layout for side in sides for term in side.terms}
    sliceable = all(t.shared is None and t.form.name not in ("shared", "dense") for side in sides for t in side.terms)
    layout = layouts.pop()
    columns = layout.size("n")
    each = sum(side.shape[0] for side in sides) * a.example_bytes // columns
    width = max(n for n in range(1, columns + 1) if columns % n == 0 and (n <= 32 or n * each <= working_bytes()))
    if layouts or not sliceable or width == columns:
        return _product(a, b)
    shape = (layout.size("k"), layout.size("m"), width)
    narrow = layout.of(shape, zip(("k", "m", "n"), shape, strict=True))

    def block(start: Array, _: object) -> tuple[Array, None]:
        def cut(term: Term) -> Term:
            return Term(term.form.along("n", lambda x: lax.dynamic_slice_in_dim(x, start[0], width, -1)), narrow)

        first, *second = (replace(side, terms=tuple(map(cut, side.terms)), leaf_shape=shape) for side in sides)
        return _product(first, second[0] if second else None), None

    return scan_chunks(block, jnp.arange(0, columns, width), 1)[0]


@jax.jit
def leaf_gram(a: Factored, b: Factored | None = None) -> Array:
    other = a if b is None else b
    pairs = a.shape[0] * other.shape[0]
    if not (a.terms and other.terms and pairs):
        return jnp.zeros((a.shape[0], other.shape[0]), wide_dtype(a.dtype))
    if all(pairable(x, y) for x in a.terms for y in other.terms):
        dense = pairs * a.example_bytes // 4 + _multiplying_cost(a) + (0 if b is None else _multiplying_cost(b))
        if pairs * sum(_pair_cost(x, y) for x in a.terms for y in other.terms) < dense:
            return _from_factors(a, other)
    return _multiplied_out(a, b)


@statistic
def gram(g: PyTree, other: PyTree | None = None) -> Array:
    """`[B, B']`: ⟨gᵢ, otherⱼ⟩, for two batches of the same parameters. `other` defaults to `g`."""
    leaves, structure = flatten(g)
    if other is None:
        return total(map(leaf_gram, leaves))
    others, other_structure = flatten(other)
    if structure != other_structure or [x.leaf_shape for x in leaves] != [x.leaf_shape for x in others]:
        raise ValueError("The two trees must be gradients of the same parameters, with equal structure and shapes.")
    return total(map(leaf_gram, leaves, others))


def shifted(leaf: Factored) -> Factored:
    """Subtracts one example's gradient from all, factor by factor.

    Centring removes any common shift, and after this one it no longer subtracts nearly equal numbers.
    """
    references = map_examples(lambda x: x[jnp.argmax(leaf.valid)], leaf.terms)

    def subtract(terms: Terms) -> Terms:
        return tuple(replace(t, form=t.form.minus(r.form)) for t, r in zip(terms, references, strict=True))

    return replace(leaf, terms=leaf.each(subtract, out_terms=True)).zeroed(leaf.valid)
