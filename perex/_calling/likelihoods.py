"""The cotangents that make up the true Fisher information.

With outputs z and a likelihood whose Fisher in z is Σₛ cₛcₛᵀ, that in the parameters is Σₛ (Jᵀcₛ)(Jᵀcₛ)ᵀ: one backward
pass for each cₛ. Drawing c from the model instead gives the same in expectation.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.cotangents import Cotangents
from perex._numerics import check_count, usual_promotion, widen
from perex._routines.reductions import unfused

Likelihood = Literal["categorical", "bernoulli", "gaussian"]

MOST_EXACT_OUTPUTS = 2**14
_CLASSES_IN_A_BLOCK = 128


def _exact(likelihood: Likelihood, z: Array, seed: Array) -> Array:
    if likelihood == "categorical":
        return _cholesky_column(jax.nn.softmax(z), seed)
    chosen = (jnp.arange(z.size) == seed).reshape(z.shape).astype(z.dtype)
    return chosen * jnp.sqrt(jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)) if likelihood == "bernoulli" else chosen


def _cholesky_column(p: Array, seed: Array) -> Array:
    """diag(p) − ppᵀ has rank C − 1. Column j sets class j against the classes after it."""
    classes = jnp.arange(p.shape[-1])
    positions = jnp.arange(p.size // len(classes)).reshape(*p.shape[:-1], 1)
    position, j = jnp.divmod(seed, len(classes) - 1)
    own, later = unfused(jnp.where(classes == j, p, 0).sum(-1, keepdims=True)), jnp.where(classes > j, p, 0)
    rest = unfused(later.sum(-1, keepdims=True))
    length = jnp.sqrt(own * (rest / jnp.where(rest == 0, 1, own + rest)))
    direction = jnp.where(classes == j, 1, -later / jnp.where(rest == 0, 1, rest))
    return jnp.where(positions == position, length * direction, 0)


def _sampled(likelihood: Likelihood, z: Array, key: Array) -> Array:
    if likelihood == "categorical":
        drawn, p = _by_inversion(key, z)
        return jax.nn.one_hot(drawn, z.shape[-1], dtype=z.dtype) - p
    if likelihood == "bernoulli":
        return jax.random.bernoulli(key, jax.nn.sigmoid(z)) - jax.nn.sigmoid(z)
    return jax.random.normal(key, z.shape, z.dtype)


def _by_inversion(key: Array, z: Array) -> tuple[Array, Array]:
    """Draws a class with one random number, where `jax.random.categorical` takes one for each. Also gives the softmax.

    It finds a block of classes first, and then a class within it, so that no running sum is as large as `z`.
    """
    classes, shifted = z.shape[-1], z - z.max(-1, keepdims=True)
    size = min(classes, _CLASSES_IN_A_BLOCK)
    padded = jnp.pad(jnp.exp(shifted), [(0, 0)] * (z.ndim - 1) + [(0, -classes % size)])
    running = jnp.cumsum(padded.reshape(*z.shape[:-1], -1, size).sum(-1), axis=-1)  # [..., blocks]
    total = running[..., -1:]
    level = (1 - jax.random.uniform(key, total.shape, z.dtype)) * total
    is_before = running < level
    places = size * is_before.sum(-1, keepdims=True) + jnp.arange(size)  # [..., size]
    in_block = jnp.take_along_axis(z, places, -1, mode="fill", fill_value=-jnp.inf) - z.max(-1, keepdims=True)
    within = jnp.cumsum(jnp.exp(in_block), axis=-1)
    rest = level - jnp.where(is_before, running, 0).max(-1, keepdims=True)
    return places[..., 0] + jnp.sum(within < jnp.minimum(rest, within[..., -1:]), axis=-1), jnp.exp(shifted) / total


@dataclass(frozen=True)
class FisherRoots(Cotangents):
    """A seed is the number of a column cₛ, or of a sample."""

    likelihood: Likelihood
    samples: int | None

    is_loss = False

    def count(self, output: Any) -> int:
        if not self.samples and output.size > MOST_EXACT_OUTPUTS:
            raise ValueError(
                f"The exact Fisher takes one backward pass for each of an example's {output.size:,} outputs "
                f"{output.shape}, past the limit of {MOST_EXACT_OUTPUTS:,}. Pass samples=1, and call the result with "
                "sample_key=."
            )
        return self.rank(output)

    def rank(self, output: Any) -> int:
        """The most that the rank of one example's Fisher can be."""
        redundant = math.prod(output.shape[:-1]) if self.likelihood == "categorical" else 0
        return self.samples or output.size - redundant

    @usual_promotion
    def objective(self, out: Array, seed: Array, key: Array | None) -> Array:
        z = widen(jax.lax.stop_gradient(out))
        if self.likelihood == "categorical" and (not z.ndim or z.shape[-1] < 2):
            raise ValueError(
                f"A categorical likelihood needs two or more classes on the last axis, but an example's output "
                f"has shape {z.shape}. For one logit, use likelihood='bernoulli'."
            )
        if key is None:
            return jnp.sum(widen(out) * _exact(self.likelihood, z, seed))
        return jnp.sum(widen(out) * jnp.where(seed < 0, 0, _sampled(self.likelihood, z, jax.random.fold_in(key, seed))))

    def times(self, z: Array, key: Array | None, u: Array) -> Array:
        """Σₛ cₛ ⟨cₛ, u⟩ for one example's output `z`, or the mean over the samples. It takes no pass for each class."""
        if key is not None and self.samples:
            roots = jax.vmap(lambda s: _sampled(self.likelihood, z, jax.random.fold_in(key, s)))(
                jnp.arange(self.samples)
            )
            return jnp.mean(jax.vmap(lambda c: c * unfused(jnp.sum(c * u)))(roots), axis=0)
        if self.likelihood == "categorical":
            p = jax.nn.softmax(z)
            return p * (u - unfused(jnp.sum(p * u, axis=-1, keepdims=True)))
        return u * jax.nn.sigmoid(z) * jax.nn.sigmoid(-z) if self.likelihood == "bernoulli" else u

    def __post_init__(self) -> None:
        if self.likelihood not in get_args(Likelihood):
            raise ValueError(f"likelihood must be 'categorical', 'bernoulli' or 'gaussian'; got {self.likelihood!r}.")
        if self.samples is not None:
            check_count("samples", self.samples, "None gives the exact result.")

    def checked_key(self, sample_key: Array | None) -> Array | None:
        """The key, if one is needed."""
        if self.samples and sample_key is None:
            raise TypeError("A sampled Fisher needs a key: call it with sample_key=jax.random.key(0).")
        return sample_key if self.samples else None
