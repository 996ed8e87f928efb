"""One leaf's squared norms: a quick way, and a careful one for the examples in which that loses its digits."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.factored import Factored, scan_examples
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._numerics import abs2, wide_dtype, widen
from perex._routines.reductions import sum_both
from perex._stats.inner import cost, cross_term, overlapping, pairable
from perex._stats.trees import total

_MOST_CROSS_TERMS = 4  # for each term; with more, the program would grow with the square of the terms


class Squares(NamedTuple):
    """Sums for each example. Each array is [2, ..., B]: for the gradient as it is, and for it times `shrinking`."""

    value: Array  # the squared norm
    mass: Array  # the squared size of what was summed to get it, which bounds its rounding error
    underflow: Array  # see `_underflow`; it is not squared


def shrinking(dtype: Any) -> float:
    """A power of two that brings the square of any finite number into range, but not that of 2⁶⁴ to zero."""
    return 2.0 ** -(5 * jnp.finfo(dtype).maxexp // 8)


def uses_factors(terms: Terms) -> bool:
    """Whether norms come from the factors, rather than from multiplying them out."""
    pairs = overlapping(terms)
    if len(pairs) > _MOST_CROSS_TERMS * len(terms) or not all(pairable(a, b) for a, b in pairs):
        return False
    if any(term.form.is_product and term.size > math.prod(term.layout.block) for term in terms):
        return False
    return all(
        t.form.knows_norm if t.multiplier is None else t.form.has_squares and t.form.positions == 1 for t in terms
    )


def may_cancel(leaf: Factored) -> bool:
    """Whether the quick way squares before it sums."""
    cancels = bool(overlapping(leaf.terms)) or any(term.form.cancels for term in leaf.terms)
    return leaf.shape[0] > 0 and uses_factors(leaf.terms) and cancels


def sum_length(leaf: Factored) -> int:
    """How many numbers of one example a sum adds into each entry."""
    return sum(term.form.summands for term in leaf.terms)


def multiply_adds(terms: Terms) -> int:
    """What one example's norm takes from its factors."""
    pairs = [*((term, term) for term in terms), *overlapping(terms)]
    return sum(cost(a, b).multiply_adds for a, b in pairs)


def _mass(terms: Terms) -> Array:
    return total(t.form.mass() * (1 if t.multiplier is None else abs2(t.multiplier).max()) for t in terms)


def _of_term(term: Term) -> tuple[Array, Array]:
    if term.multiplier is None:
        return term.form.squared_norm()
    value = term.squared().dot(jnp.ones(term.layout.shape, jnp.float32))
    return value, value


def _from_factors(terms: Terms) -> tuple[Array, Array]:
    values, masses = zip(*map(_of_term, terms), strict=True)
    crossed = [cross_term(a, b) for a, b in overlapping(terms)]
    return total([*values, *crossed]), total(masses)


def _sum_of_squares(gradients: Array) -> Array:
    """[B]. Flattening first would gather a sharded parameter."""
    return abs2(gradients).sum(tuple(range(1, gradients.ndim)))


@jax.jit
def _from_entries(leaf: Factored) -> Array:
    return _sum_of_squares(leaf.wide())


def _is_stack_of_matmuls(terms: Terms) -> bool:
    term, *others = terms
    return not others and term.is_plain and term.form.transposed() is not None and term.layout.size("k") > 1


@jax.jit
def value_and_mass(leaf: Factored) -> tuple[Array, Array]:
    """The quick way: each example's squared norm, and the squared size of what was summed to get it."""
    if not leaf.terms or not leaf.shape[0]:
        return (jnp.zeros(leaf.shape[0], jnp.finfo(wide_dtype(leaf.dtype)).dtype),) * 2
    if uses_factors(leaf.terms) and _is_stack_of_matmuls(leaf.terms):
        # A scan stacks its layers outermost. Keeping that order saves a transposed copy of every factor.
        by_layer = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1)[:, :, None], leaf.terms[0].form)  # [K, B, 1, T, width]
        values, masses = jax.vmap(jax.vmap(lambda form: form.squared_norm()))(by_layer)
        return values.sum(0), masses.sum(0)
    if uses_factors(leaf.terms):
        return leaf.each(_from_factors)
    _, values = scan_examples(lambda part: (None, _from_entries(part)), leaf, leaf.chunk_size())
    return values, leaf.each(_mass)


def _underflow(dtype: Any, terms: Terms) -> Array:
    """How far a gradient can move when the smallest entries of one factor become zero, and so no longer cancel.

    It is that small number times the size of the other factor, and tells only if the squares of that one overflow.
    """

    def of_term(term: Term) -> Array:
        largest = term.form.largest().astype(dtype)
        largest = largest if term.multiplier is None else jnp.maximum(largest, jnp.abs(term.multiplier).max())
        return largest * jnp.finfo(dtype).tiny * float(term.size)

    return total(map(of_term, terms))


@jax.jit
def carefully(leaf: Factored) -> Array:
    """The arrays of `Squares`, stacked: [3, 2, B]. No sum here cancels or overflows."""
    dtype = jnp.finfo(wide_dtype(leaf.dtype)).dtype
    entries = leaf.wide() if may_cancel(leaf) or not uses_factors(leaf.terms) else None
    underflow = leaf.each(partial(_underflow, dtype)) if sum_length(leaf) > 1 else jnp.zeros(leaf.shape[0], dtype)

    def with_gain(gain: Array) -> Array:
        balanced = leaf.edited(lambda form: form.balanced(gain))
        if entries is None:
            value = mass = value_and_mass(balanced)[0]
        else:
            value, mass = _sum_of_squares(entries * gain), sum_length(leaf) * balanced.each(_mass)
        return jnp.stack(Squares(value, mass, underflow * gain))

    return jnp.stack([with_gain(gain) for gain in jnp.array([1, shrinking(dtype)], dtype)], 1)


@partial(jax.jit, static_argnums=1)
def first_pass(leaf: Factored, is_careful: bool) -> Array:
    """What `carefully` gives, but with zeros for the shrunk sums unless `is_careful`."""
    if not (is_careful and leaf.terms and leaf.shape[0]):
        value, mass = (jnp.stack([x, jnp.zeros_like(x)]) for x in value_and_mass(leaf))
    elif leaf.is_array:
        value = mass = jnp.stack(leaf.each(_squares_of_array))
    else:
        return carefully(leaf)
    return jnp.stack(Squares(value, mass, jnp.zeros_like(value)))


def _squares_of_array(terms: Terms) -> tuple[Array, Array]:
    entries = widen(terms[0].form.right)
    return sum_both(abs2(entries), abs2(entries * shrinking(entries.dtype)))
