"""Sums of gradients and of their squares over several positions, by the Hopper kernel."""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form
from perex._forms.factored import Factored
from perex._forms.rows import Rows
from perex._forms.term import Term
from perex._routines import hopper
from perex._routines.products import fits_float16, in_float16
from perex._stats.inner import overlapping
from perex._tuning import current


def _parts(leaf: Factored) -> list[tuple[Term, Term | None]] | None:
    """Each product, with the rows of a tied table that are added to it. None if the leaf has any other term."""
    products = [term for term in leaf.terms if term.form.is_product]
    rows = {term.layout: term for term in leaf.terms if term.form.is_lookup}
    parts = [(term, rows.get(term.layout)) for term in products]
    covered = len(parts) + sum(tied is not None for _, tied in parts)
    is_masked = any(tied and (term.multiplier is not None or tied.multiplier is not None) for term, tied in parts)
    return parts if covered == len(leaf.terms) and not overlapping(products) and not is_masked else None


def _factors(term: Term) -> tuple[Array, Array]:
    """[K, B, T, M] and [K, B, T, N]. A scan has stacked its layers in that order already."""
    return jnp.swapaxes(jax.vmap(lambda form: form.left_factor())(term.form), 0, 1), jnp.swapaxes(term.form.right, 0, 1)


def _in_16_bits(term: Term) -> tuple[Array, Array, Array | None]:
    """The factors as the kernel takes them, and what their product, [K, M, N], must then be multiplied by."""
    factors = _factors(term)
    if not all(fits_float16(x, term.form.precision) for x in factors):
        return *factors, None
    (left, by_row), (right, by_column) = (in_float16(x, (1, 2)) for x in factors)
    return left, right, by_row[..., None] * by_column[:, None]


def suits_kernel(leaf: Factored) -> bool:
    def suits(term: Term) -> bool:
        return term.form.positions > 1 and hopper.is_worthwhile(*jax.eval_shape(_in_16_bits, term)[:2])

    parts = _parts(leaf) if current().kernel and leaf.shape[0] else None
    return bool(parts) and all(suits(term) for term, _ in parts or ())


def kernel_sums(leaf: Factored) -> tuple[Array, Array]:
    """Σᵢ gᵢ and Σᵢ gᵢ², for a leaf that suits the kernel."""
    total = squares = jnp.zeros(leaf.leaf_shape, jnp.float32)
    for term, tied in _parts(leaf) or ():
        left, right, gain = _in_16_bits(term)
        first, second = hopper.sum_and_squares(left, right)
        if gain is not None:
            first, second = first * gain, second * gain * gain
        if tied:
            rows, crossed = jax.vmap(_with_rows)(term.form, cast(Rows, tied.form))
            first, second = rows.fold().scattered_into(first), crossed.fold().scattered_into(second)
        first, second = term.layout.to_block(first), term.layout.to_block(second)
        if term.multiplier is not None:
            first, second = term.masked(first), term.masked(term.masked(second))
        total, squares = total + term.layout.place(first), squares + term.layout.place(second)
    return total, jnp.maximum(squares, 0)


def _with_rows(form: Form, rows: Rows) -> tuple[Rows, Rows]:
    """For one example's product G and rows r: r, and (G + r)² − G² = r (2G + r), which needs G only at those rows."""
    rows = rows.unique()
    return rows, replace(rows, right=rows.right * (2 * rows.read_product(form) + rows.right))
