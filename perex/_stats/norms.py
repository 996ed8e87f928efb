"""Each example's norm, and a bound on it that allows for rounding."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from perex._forms.broadcast import Broadcast
from perex._forms.factored import Factored, scan_examples
from perex._forms.outer import Outer
from perex._forms.shared import Shared
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._numerics import PyTree, abs2, safe_sqrt, wide_dtype, widen
from perex._routines.reductions import sum_both
from perex._stats.inner import all_pairable, cross_term, overlapping
from perex._stats.redo import blocks, redo
from perex._stats.trees import SMALL_BYTES, as_matrix, flatten_deferred, statistic, total
from perex._tuning import current

# The relative rounding error in a squared norm past which it is computed again, by multiplying out.
_MOST_ERROR = 2e-4
_MOST_ERROR_IF_ROUNDED = 1e-3  # where the factors are themselves only good to three or four digits
# Positions that do not cancel, but overlap by chance, sum to up to this many times the norm. Rounding in a sum of
# that size is the ordinary rounding of float32.
_ORDINARY_MASS = 4
_MOST_BYTES_COPIED = 4 << 20
_NOISE = 4  # the units in the last place that a short sum loses


class Norms(NamedTuple):
    value: Array  # [groups, B]
    bound: Array  # holds for the gradient as it is later summed, rounding included
    underflow: Array  # what can be added to that, at any scale, by entries of a scaled factor that become zero
    squares_by_leaf: dict[Factored, Array]  # [B], but for small dense leaves; zero where factors alone gave no digits


def uses_factors(terms: Terms) -> bool:
    """Whether norms come from the factors, rather than from multiplying them out."""
    return all_pairable(terms) and all(t.shared is None or t.form.positions == 1 for t in terms)


def multiply_adds(terms: Terms) -> int:
    """What one example's norm takes from its factors."""

    def of_pair(a: Term, b: Term) -> int:
        if all(x.shared is None and not isinstance(x.form, (Shared, Broadcast)) for x in (a, b)):
            return min(a.cost * b.form.positions, b.cost * a.form.positions)
        # An array that examples share meets every entry of the other term.
        is_product = (
            a.shared is not None or b.shared is not None or isinstance(a.form, Shared) != isinstance(b.form, Shared)
        )
        return max(x.products or x.cost for x in (a, b)) if is_product else max(a.cost, b.cost)

    return sum(of_pair(a, b) for a, b in [*zip(terms, terms, strict=True), *overlapping(terms)])


def _mass(term: Term) -> Array:
    return term.form.mass() * (1 if term.shared is None else abs2(term.shared).max())


def _own(term: Term) -> tuple[Array, Array]:
    if term.shared is None:
        return term.form.squared_norm()
    squared = term.squared()
    assert squared is not None
    value = squared.dot(jnp.ones(term.layout.shape, jnp.float32))
    return value, value


def _from_factors(terms: Terms) -> tuple[Array, Array]:
    values, masses = zip(*map(_own, terms), strict=True)
    crossed = [cross_term(a, b) for a, b in overlapping(terms)]
    return total([*values, *crossed]), total(masses)


@jax.jit
def _multiplied_out(leaf: Factored) -> Array:
    return abs2(leaf.wide()).reshape(leaf.shape[0], -1).sum(1)


def _shrinking(dtype: Any) -> float:
    """A power of two that brings the square of any finite number into range, but not that of 2⁶⁴ to zero."""
    return 2.0 ** -(5 * jnp.finfo(dtype).maxexp // 8)


def _underflow(dtype: Any, terms: Terms) -> Array:
    """How far a gradient can move when the smallest entries of one factor become zero, and so no longer cancel.

    It is that small number times the size of the other factor, and tells only if the squares of that one overflow.
    """

    def of_term(term: Term) -> Array:
        factors = [x for x in jax.tree.leaves(term) if jnp.issubdtype(x.dtype, jnp.inexact)]
        largest = jnp.stack([jnp.abs(widen(x)).max(initial=0).astype(dtype) for x in factors]).max()
        return largest * jnp.finfo(dtype).tiny * float(term.cost)

    return total(map(of_term, terms))


@jax.jit
def _carefully(leaf: Factored) -> Array:
    """[3, 2, B]: the squared norm, the squared size of what was summed, and `_underflow`; as they are, and shrunk."""
    gains = jnp.array([1, _shrinking(wide_dtype(leaf.dtype))], jnp.finfo(wide_dtype(leaf.dtype)).dtype)
    needs_entries = _may_cancel(leaf) or not uses_factors(leaf.terms)
    entries = leaf.wide().reshape(leaf.shape[0], -1) if needs_entries else None
    underflow = (
        leaf.each(partial(_underflow, gains.dtype)) if _sum_length(leaf) > 1 else jnp.zeros(leaf.shape[0], gains.dtype)
    )

    def with_gain(gain: Array) -> Array:
        balanced = leaf.edited(lambda form: form.balanced(gain))
        if entries is None:
            return jnp.stack([*[value_and_mass(balanced)[0]] * 2, underflow * gain])
        mass = _sum_length(leaf) * balanced.each(lambda terms: total(map(_mass, terms)))
        return jnp.stack([abs2(entries * gain).sum(1), mass, underflow * gain])

    return jnp.stack([with_gain(gain) for gain in gains], 1)


def _recomputed(places: np.ndarray, as_summed: bool, found: Array, parts: list[Factored], number: Array) -> Array:
    """Writes the careful sums for block `number` of the leaves at `places`."""
    exact = jnp.stack([_carefully(part.rounded() if as_summed else part) for part in parts], 2).astype(found.dtype)
    by_block = blocks(found, exact.shape[3], axis=3)  # [3, 2, leaves, devices, blocks, examples]
    block = exact.reshape(*exact.shape[:3], by_block.shape[3], -1)
    if len(places) < found.shape[2]:
        block = lax.dynamic_index_in_dim(by_block, number, 4, keepdims=False).at[:, :, places].set(block)
    return lax.dynamic_update_index_in_dim(by_block, block, number, 4).reshape(found.shape)


@jax.jit
def value_and_mass(leaf: Factored) -> tuple[Array, Array]:
    """Each example's squared norm, and the size of what was summed to get it."""
    if not leaf.terms or not leaf.shape[0]:
        return (jnp.zeros(leaf.shape[0], jnp.finfo(wide_dtype(leaf.dtype)).dtype),) * 2
    first = leaf.terms[0]
    if len(leaf.terms) == 1 and first.shared is None and first.form.name == "outer" and first.layout.size("k") > 1:
        # A scan stacks its layers outermost. Keeping that order saves a transposed copy of every factor.
        by_layer = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1)[:, :, None], first.form)
        values, masses = jax.vmap(jax.vmap(lambda form: form.squared_norm()))(by_layer)
        return values.sum(0), masses.sum(0)
    if uses_factors(leaf.terms):
        return leaf.each(_from_factors)
    _, values = scan_examples(lambda part: (None, _multiplied_out(part)), leaf, leaf.chunk_size())
    return values, leaf.each(lambda terms: total(map(_mass, terms)))


def _may_cancel(leaf: Factored) -> bool:
    cancels = bool(overlapping(leaf.terms)) or any(term.form.cancels for term in leaf.terms)
    return leaf.shape[0] > 0 and uses_factors(leaf.terms) and cancels


def _truncation(leaves: Sequence[Factored], dtype: Any) -> np.ndarray:
    """[leaves, 1]: the error that an accelerator's matmuls leave in a squared norm, relative to what was summed."""

    def of_leaf(leaf: Factored) -> float:
        # A cross term takes what examples share in two pieces, and so leaves out the square of a rounding error.
        crossed = 2 * leaf.rounding_unit**2 if overlapping(leaf.terms) else 0
        return crossed + max((term.form.gram_error for term in leaf.terms), default=0)

    errors = [of_leaf(leaf) if uses_factors(leaf.terms) else 0 for leaf in leaves]
    return np.array(errors, dtype)[:, None]


def _cancellation_error(leaves: Sequence[Factored], value: Array, mass: Array) -> Array:
    """[leaves, B]: the error in `value_and_mass` that comes from cancellation."""
    multiplies = [uses_factors(x.terms) and any(isinstance(t.form, Outer) for t in x.terms) for x in leaves]
    inexact = np.logical_or(list(map(_may_cancel, leaves)), multiplies)[:, None]
    noise = _NOISE * float(jnp.finfo(value.dtype).eps) + _truncation(leaves, value.dtype)
    return jnp.where(inexact, noise * jnp.maximum(mass - value, 0), 0)


def _with_vectors_joined(leaves: list[Factored]) -> list[Factored]:
    """Takes biases and other small dense leaves as one, which saves several kernels for each."""
    small = [x for x in leaves if x.example_bytes <= SMALL_BYTES and x.is_array]
    return [*(x for x in leaves if x not in small), Factored.of(as_matrix(small))] if len(small) > 1 else leaves


def _weights(leaves: list[Factored]) -> tuple[Array, Array] | None:
    """What is deferred, for each leaf: which examples are kept, and their scales. Both are [leaves, B]."""
    if all(leaf.deferred is None for leaf in leaves):
        return None
    ones = jnp.ones(leaves[0].shape[0], bool)
    kept = [x.deferred.kept if x.deferred else ones for x in leaves]
    scales = [ones if x.deferred is None or x.deferred.scale is None else jnp.abs(x.deferred.scale) for x in leaves]
    return jnp.stack(kept), jnp.stack(scales)


def measure(groups: list[list[Factored]], *, as_summed: bool = False) -> Norms:
    """The norms of each group of leaves. `as_summed` takes the factors as a clipped sum will read them.

    All leaves go through each step together, as one array: XLA would otherwise copy the arithmetic on
    every leaf's norm into every kernel that uses their sum.
    """
    groups = list(map(_with_vectors_joined, groups))
    given = [leaf for group in groups for leaf in group]
    stored, weights = [leaf.raw() for leaf in given], _weights(given)
    leaves = [leaf.rounded() for leaf in stored] if as_summed else stored
    member = np.repeat(np.eye(len(groups), dtype=bool), list(map(len, groups)), 1)[..., None]

    def weighted(squares: Array) -> Array:
        """The scale is applied twice, since its square may underflow."""
        return squares if weights is None else jnp.where(weights[0], squares * weights[1] * weights[1], 0)

    def by_group(x: Array) -> Array:
        return jnp.where(member, x, 0).sum(-2) if len(groups) > 1 else x.sum(-2, keepdims=True)

    at_once = _careful_at_once(leaves)
    found = jnp.stack(list(map(_first_pass, leaves, at_once)), 2)  # [3, 2, leaves, B], as `_carefully` orders them
    value, mass, _ = found[:, 0]
    info, truncated = jnp.finfo(value.dtype), _truncation(leaves, value.dtype)
    error = _cancellation_error(leaves, value, mass)
    most = _MOST_ERROR_IF_ROUNDED if truncated.any() else _MOST_ERROR
    has_overflowed = ~jnp.isfinite(weighted(mass if as_summed else value + error).sum(0))
    has_cancelled = by_group(weighted(error)) > most * by_group(weighted(value)) + float(info.tiny) ** 0.5
    lost = has_overflowed | (has_cancelled.any(0) & any(map(_may_cancel, leaves)))
    found = _with_careful(lost, found, stored, at_once, as_summed)
    (value, shrunk_value), (careful_mass, shrunk_mass), (underflow, _) = found
    mass = jnp.where(has_overflowed, careful_mass, mass)
    value = weighted(jnp.maximum(value, 0))
    error = jnp.where(lost, 0, weighted(error)) + (truncated * value if truncated.any() else 0)

    def root(squares: Array, shrunk: Array) -> Array:
        fits, gain = jnp.isfinite(squares), 1 / _shrinking(squares.dtype)
        large = lax.stop_gradient(jnp.sqrt(by_group(weighted(shrunk)))) * gain
        return jnp.where(fits, safe_sqrt(jnp.where(fits, squares, 0)), large)

    size = root(by_group(value), shrunk_value)
    at_most, summed = root(by_group(value + error), shrunk_value), root(by_group(weighted(mass)), shrunk_mass)
    # Adding up positions that cancel leaves a rounding error in proportion to their own size and their number.
    longest = np.array([max(map(_sum_length, group)) for group in groups], value.dtype)[:, None]
    slack = _NOISE * jnp.maximum(summed - size, 0) + longest * jnp.maximum(summed - _ORDINARY_MASS * size, 0)
    bound = size + lax.stop_gradient(at_most - size + float(info.eps) * slack)
    underflow = lax.stop_gradient(by_group(jnp.where(has_overflowed, underflow, 0)))
    return Norms(size, bound, underflow, dict(zip(given, jnp.where(lost, 0, value), strict=True)))


def _careful_at_once(leaves: list[Factored]) -> list[bool]:
    """Which leaves guard against overflow in the first pass, because the loop for lost examples would cost more.

    For the loop to read them, an accelerator would have to write its arrays out in order, and the CPU would have to
    keep a copy of every factor. Small copies cost less than the extra sums.
    """
    if not current().fits_cache:
        return [leaf.is_array for leaf in leaves]
    simple = [uses_factors(leaf.terms) and not _may_cancel(leaf) for leaf in leaves]
    copied = sum(x.nbytes for x in jax.tree.leaves(list(compress(leaves, simple))))
    return [is_simple and copied > _MOST_BYTES_COPIED for is_simple in simple]


@partial(jax.jit, static_argnums=1)
def _first_pass(leaf: Factored, is_careful: bool) -> Array:
    """[3, 2, B]: what `_carefully` gives, but with zeros for the shrunk sums unless `is_careful`."""
    if is_careful and leaf.terms and leaf.shape[0] and not leaf.is_array:
        return _carefully(leaf)
    if is_careful and leaf.terms and leaf.shape[0]:
        value = mass = jnp.stack(leaf.each(_squares_of_array))
    else:
        value, mass = (jnp.stack([x, jnp.zeros_like(x)]) for x in value_and_mass(leaf))
    return jnp.stack([value, mass, jnp.zeros_like(value)])


def _with_careful(lost: Array, found: Array, leaves: list[Factored], done: list[bool], as_summed: bool) -> Array:
    """[3, 2, leaves, B]: `_carefully` for the examples that are lost, and what was `found` for the others."""
    looped = np.flatnonzero([bool(x.terms and x.shape[0]) and not skip for x, skip in zip(leaves, done, strict=True)])
    if not len(looped):
        return found
    exact = redo(lost, found, partial(_recomputed, looped, as_summed), [leaves[i] for i in looped])
    # The loop also measures the neighbours of a lost example. They must not depend on it, even by a rounding.
    return jnp.where(lost, exact, found)


def _squares_of_array(terms: Terms) -> tuple[Array, Array]:
    entries = widen(terms[0].form.right)
    return sum_both(abs2(entries), abs2(entries * _shrinking(entries.dtype)))


def _sum_length(leaf: Factored) -> int:
    """How many numbers of one example a sum adds into each entry."""
    return sum(term.form.positions if term.form.cancels else 1 for term in leaf.terms)


@statistic
def norm(g: PyTree) -> Array:
    """`[B]`: the L2 norm of each example's gradient, over all leaves of `g`."""
    return measure([flatten_deferred(g)[0]]).value[0]
