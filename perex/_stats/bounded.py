"""Sums clipped gradients on an accelerator, so that rounding never lets one pass its limit.

A scaled factor must be rounded to 16 bits or TF32 before the matmul that sums it. No estimate of that error is both
safe and tight, so it is checked: the Gram matrix of the rounded factor gives the norm of exactly what will be summed.
The rare example that has grown past its limit, or shrunk too far, is multiplied out and scaled in float32 instead.
Whether it is depends on that example alone, so no example changes what another adds.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._forms.factored import Deferred, Factored
from perex._numerics import abs2
from perex._stats.leaf_norms import value_and_mass
from perex._stats.redo import redo, redo_whole
from perex._stats.trees import total
from perex._tuning import Tuning, current, pinned

# In rounding units. Rounding moves the norm of an ordinary factor by up to half a unit either way: just beside a power
# of two, a scale leaves every entry as it was. So the scale is lowered by a little more than that.
_MARGIN = 0.56
_MOST_SHRINKING = 1.2

_sum = jax.jit(Factored.sum)  # leaves that are alike are traced once
_zeroed = jax.jit(Factored.zeroed)


def needs_check(leaf: Factored) -> bool:
    """Whether the leaf was clipped, and its scale would be rounded."""
    return bool(leaf.is_clipped and leaf.rounding_unit and leaf.shape[0])


def sums(leaves: Sequence[Factored], weights: Array | None) -> list[Array]:
    """Σᵢ wᵢ gᵢ for each leaf."""
    checked = [leaf if weights is None else _weighted(leaf, weights) for leaf in leaves if needs_check(leaf)]
    found = iter(_checked_sums(current(), checked) if checked else ())
    return [next(found) if needs_check(leaf) else _sum(leaf, weights) for leaf in leaves]


def _clipping(leaf: Factored) -> tuple[Array, Array, Array]:
    """Which examples are kept, their scales, and their allowed squared norms."""
    deferred = cast(Deferred, leaf.deferred)
    return deferred.kept, cast(Array, deferred.scale), cast(Array, deferred.allowed)


def _weighted(leaf: Factored, weights: Array) -> Factored:
    _, scale, allowed = _clipping(leaf)
    deferred = replace(cast(Deferred, leaf.deferred), scale=scale * weights, allowed=allowed * abs2(weights))
    return replace(leaf, deferred=deferred)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _checked_sums(tuning: Tuning, leaves: list[Factored]) -> list[Array]:
    with pinned(tuning):
        # An example that is not finite fails the check too, so no factor is copied to zero it unless there is one.
        scaled = _scaled(leaves)
        passed = _passes_check(leaves, scaled)
        return redo_whole(~passed.all(), list(map(_sum, scaled)), _careful_sums, leaves, passed)


@_checked_sums.defjvp
def _checked_sums_jvp(tuning: Tuning, primals: tuple[list[Factored]], tangents: tuple[list[Factored]]) -> tuple:
    with pinned(tuning):
        _, tangent = jax.jvp(lambda leaves: [leaf.settled().sum() for leaf in leaves], primals, tangents)
    return _checked_sums(tuning, *primals), tangent


def _margin_unit(leaves: list[Factored]) -> float:
    return max(leaf.rounding_unit for leaf in leaves)


def _scales(leaves: list[Factored]) -> Array:
    """[leaves, B]: what the factors are multiplied by. A scale of 1 rounds nothing, and needs no margin."""
    kept, scale, _ = (jnp.stack(x) for x in zip(*map(_clipping, leaves), strict=True))
    return jnp.where(kept, jnp.where(scale == 1, 1, scale * (1 - _MARGIN * _margin_unit(leaves))), 0)


def _scaled(leaves: list[Factored]) -> list[Factored]:
    return list(map(_times_rounded, leaves, _scales(leaves)))


@jax.jit
def _times_rounded(leaf: Factored, scales: Array) -> Factored:
    return leaf.raw().edited(lambda form, scale: form.times_rounded(scale), scales)


def _passes_check(leaves: list[Factored], scaled: list[Factored]) -> Array:
    """[B]: whether rounding has left each example's norm just under its limit."""
    scale, allowed = _scales(leaves), jnp.stack([_clipping(leaf)[2] for leaf in leaves])  # [leaves, B]
    # This has the same error as the norm before scaling, for which the scale has already allowed.
    value = jnp.stack([value_and_mass(leaf)[0] for leaf in scaled])
    underflow = jnp.stack([_underflow(leaf.raw(), s) for leaf, s in zip(leaves, scale, strict=True)])
    # Each group has its own limit, and so have leaves that other calls clipped, which shows in their scales.
    groups = np.array([cast(Deferred, leaf.deferred).group for leaf in leaves])
    together = (groups[:, None] == groups)[..., None] & (scale[:, None] == scale)  # [leaves, leaves, B]
    size, limit, lost = (
        jnp.sqrt(jnp.where(together, x, 0).sum(1)) for x in (jnp.abs(value), allowed, underflow * allowed)
    )
    in_range = (size + lost <= limit) & (size - lost >= limit * (1 - _MOST_SHRINKING * _margin_unit(leaves)))
    is_exact = (scale == 1) | ((scale == 0) & jnp.isfinite(value))
    return (is_exact | in_range).all(0)


def _careful_sums(leaves: list[Factored], passed: Array) -> list[Array]:
    failed = [leaf.with_deferred_mask(~passed) for leaf in leaves]
    pending = jnp.stack([_clipping(leaf)[0] for leaf in failed]).any(0)
    return redo(pending, [_sum(_zeroed(leaf, passed)) for leaf in _scaled(leaves)], _add_exactly, failed)


@jax.jit
def _underflow(leaf: Factored, scale: Array) -> Array:
    return leaf.each(lambda terms, s: total(term.form.underflow(s) for term in terms), scale)


def _add_exactly(totals: list[Array], parts: list[Factored], number: Array) -> list[Array]:
    return [x + part.wide().sum(0) for x, part in zip(totals, parts, strict=True)]
