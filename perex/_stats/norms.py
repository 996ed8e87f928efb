"""Each example's norm over many leaves, and a bound on it that allows for rounding.

All leaves go through each step together, as one array. XLA would otherwise copy the arithmetic on every leaf's norm
into every kernel that uses their sum.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from perex._forms.factored import Factored
from perex._numerics import PyTree, safe_sqrt
from perex._stats.inner import overlapping
from perex._stats.leaf_norms import Squares, carefully, first_pass, may_cancel, shrinking, sum_length, uses_factors
from perex._stats.redo import blocks, map_alike, redo
from perex._stats.trees import SMALL_BYTES, as_matrix, flatten_deferred, statistic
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


class _Totals:
    """Takes numbers for each leaf, [leaves, B], to the groups, with the deferred masks and scales applied."""

    def __init__(self, groups: list[list[Factored]]) -> None:
        deferred = [leaf.deferred for group in groups for leaf in group]
        self.members = np.repeat(np.eye(len(groups), dtype=bool), list(map(len, groups)), 1)  # [groups, leaves]
        self.kept = self.scale = None
        if any(deferred):
            ones = jnp.ones(groups[0][0].shape[0], bool)
            self.kept = jnp.stack([x.kept if x else ones for x in deferred])
            self.scale = jnp.stack([ones if x is None or x.scale is None else jnp.abs(x.scale) for x in deferred])

    def scaled(self, squares: Array) -> Array:
        """The scale is applied twice, since its square may underflow."""
        return (
            squares
            if self.kept is None or self.scale is None
            else jnp.where(self.kept, squares * self.scale * self.scale, 0)
        )

    def by_group(self, x: Array) -> Array:
        if len(self.members) == len(x):
            return x
        return jnp.where(self.members[..., None], x, 0).sum(1) if len(self.members) > 1 else x.sum(0, keepdims=True)

    def root(self, scaled_squares: Array, shrunk_squares: Array) -> Array:
        """Each group's norm. Where its square overflows, that of the shrunk gradient serves."""
        squares = self.by_group(scaled_squares)
        fits = jnp.isfinite(squares)
        large = lax.stop_gradient(jnp.sqrt(self.by_group(self.scaled(shrunk_squares)))) / shrinking(squares.dtype)
        return jnp.where(fits, safe_sqrt(jnp.where(fits, squares, 0)), large)


def measure(groups: list[list[Factored]], *, as_summed: bool = False) -> Norms:
    """The norms of each group of leaves. `as_summed` takes the factors as a clipped sum will read them."""
    groups = list(map(_with_vectors_joined, groups))
    given, totals = [leaf for group in groups for leaf in group], _Totals(groups)
    stored = [leaf.raw() for leaf in given]
    leaves = [leaf.rounded() for leaf in stored] if as_summed else stored

    # The quick way, and the examples that it has lost.
    are_careful = _careful_at_once(leaves)
    found = jnp.stack(list(map(first_pass, leaves, are_careful)), 2)  # [3, 2, leaves, B]
    quick, info = Squares(*found[:, 0]), jnp.finfo(found.dtype)
    truncation = _truncation(leaves, found.dtype)
    error = _cancellation_error(leaves, quick, truncation)
    has_overflowed = ~jnp.isfinite(totals.scaled(quick.mass if as_summed else quick.value + error).sum(0))
    most_error = _MOST_ERROR_IF_ROUNDED if truncation.any() else _MOST_ERROR
    allowed = most_error * totals.by_group(totals.scaled(quick.value)) + float(info.tiny) ** 0.5
    has_cancelled = (totals.by_group(totals.scaled(error)) > allowed).any(0) & any(map(may_cancel, leaves))
    lost = has_overflowed | has_cancelled

    # The careful way for those.
    found = _with_careful(lost, found, stored, are_careful, as_summed)
    plain, shrunk = Squares(*found[:, 0]), Squares(*found[:, 1])
    value = totals.scaled(jnp.maximum(plain.value, 0))
    error = jnp.where(lost, 0, totals.scaled(error)) + (truncation * value if truncation.any() else 0)
    norm, at_most = totals.root(value, shrunk.value), totals.root(value + error, shrunk.value)

    # Adding up positions that cancel leaves a rounding error in proportion to their own size and their number.
    summed = totals.root(totals.scaled(jnp.where(has_overflowed, plain.mass, quick.mass)), shrunk.mass)
    longest = np.array([max(map(sum_length, group)) for group in groups], value.dtype)[:, None]
    slack = _NOISE * jnp.maximum(summed - norm, 0) + longest * jnp.maximum(summed - _ORDINARY_MASS * norm, 0)
    return Norms(
        value=norm,
        bound=norm + lax.stop_gradient(at_most - norm + float(info.eps) * slack),
        underflow=lax.stop_gradient(totals.by_group(jnp.where(has_overflowed, plain.underflow, 0))),
        squares_by_leaf=dict(zip(given, jnp.where(lost, 0, value), strict=True)),
    )


def _with_vectors_joined(leaves: list[Factored]) -> list[Factored]:
    """Takes biases and other small dense leaves as one, which saves several kernels for each.

    On several devices they may be sharded, and joining would gather them.
    """
    small = [x for x in leaves if x.example_bytes <= SMALL_BYTES and x.is_array]
    if len(small) < 2 or current().devices > 1:
        return leaves
    return [*(x for x in leaves if x not in small), Factored.of(as_matrix(small))]


def _truncation(leaves: Sequence[Factored], dtype: Any) -> np.ndarray:
    """[leaves, 1]: the error that an accelerator's matmuls leave in a squared norm, relative to what was summed."""

    def of_leaf(leaf: Factored) -> float:
        # A cross term takes what examples share in two pieces, and so leaves out the square of a rounding error.
        crossed = 2 * leaf.rounding_unit**2 if overlapping(leaf.terms) else 0
        return crossed + max((term.form.gram_error for term in leaf.terms), default=0)

    errors = [of_leaf(leaf) if uses_factors(leaf.terms) else 0 for leaf in leaves]
    return np.array(errors, dtype)[:, None]


def _cancellation_error(leaves: Sequence[Factored], quick: Squares, truncation: np.ndarray) -> Array:
    """[leaves, B]: the error in the quick squared norms that comes from cancellation."""
    multiplies = [uses_factors(x.terms) and any(term.form.is_product for term in x.terms) for x in leaves]
    inexact = np.logical_or(list(map(may_cancel, leaves)), multiplies)[:, None]
    noise = _NOISE * float(jnp.finfo(quick.value.dtype).eps) + truncation
    return jnp.where(inexact, noise * jnp.maximum(quick.mass - quick.value, 0), 0)


def _careful_at_once(leaves: list[Factored]) -> list[bool]:
    """Which leaves guard against overflow in the first pass, because the loop for lost examples would cost more.

    For the loop to read them, an accelerator would have to write its arrays out in order, and the CPU would have to
    keep a copy of every factor. Small copies cost less than the extra sums.
    """
    if not current().fits_cache:
        return [leaf.is_array for leaf in leaves]
    simple = [uses_factors(leaf.terms) and not may_cancel(leaf) for leaf in leaves]
    copied = sum(x.nbytes for x in jax.tree.leaves(list(compress(leaves, simple))))
    if sum(leaf.is_array for leaf in leaves) > 1:  # each would write its squares out twice
        simple = [
            is_simple and leaf.example_bytes > SMALL_BYTES for is_simple, leaf in zip(simple, leaves, strict=True)
        ]
    return [is_simple and copied > _MOST_BYTES_COPIED for is_simple in simple]


def _with_careful(lost: Array, found: Array, leaves: list[Factored], done: list[bool], as_summed: bool) -> Array:
    """[3, 2, leaves, B]: `carefully` for the examples that are lost, and what was `found` for the others."""
    looped = np.flatnonzero([bool(x.terms and x.shape[0]) and not skip for x, skip in zip(leaves, done, strict=True)])
    if not len(looped):
        return found
    exact = redo(lost, found, partial(_recomputed, looped, as_summed), [leaves[i] for i in looped])
    # The loop also measures the neighbours of a lost example. They must not depend on it, even by a rounding.
    return jnp.where(lost, exact, found)


def _recomputed(places: np.ndarray, as_summed: bool, found: Array, parts: list[Factored], number: Array) -> Array:
    """Writes the careful sums for block `number` of the leaves at `places`."""
    order, exact = map_alike(lambda part: carefully(part.rounded() if as_summed else part).astype(found.dtype), parts)
    by_block = blocks(found, exact.shape[3], axis=3)  # [3, 2, leaves, devices, blocks, examples]
    block = jnp.moveaxis(exact, 0, 2).reshape(*found.shape[:2], len(parts), by_block.shape[3], -1)
    block = lax.dynamic_index_in_dim(by_block, number, 4, keepdims=False).at[:, :, places[order]].set(block)
    return lax.dynamic_update_index_in_dim(by_block, block, number, 4).reshape(found.shape)


@statistic
def leaf_norms(g: PyTree) -> PyTree:
    """Each example's norm for each leaf by itself. It is quicker than a call of `norm` for each.

    Args:
        g: Per-example gradients.

    Returns:
        A tree with the parameters' structure, and leaves `[B]`.

    Examples:
        >>> perex.stats.leaf_norms({"a": jnp.array([[3.0, 4.0]]), "b": jnp.array([-2.0])})
        {'a': Array([5.], dtype=float32), 'b': Array([2.], dtype=float32)}
    """
    leaves, structure = flatten_deferred(g)
    return structure.unflatten(measure([[leaf] for leaf in leaves]).value)


@statistic
def norm(g: PyTree) -> Array:
    """Each example's L2 norm over all leaves, ‖gᵢ‖.

    See Li et al., "Large Language Models Can Be Strong Differentially Private Learners" (2022).

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.

    Returns:
        The norms, `[B]`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.norm(g).tolist()
        [5.0, 1.0]
    """
    return measure([flatten_deferred(g)[0]]).value[0]
