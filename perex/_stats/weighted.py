"""Moments of gradients that count unequally, as sequences do in a mean over their tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._forms.factored import Factored, scan_examples
from perex._numerics import PyTree, abs2, leading, usual_promotion, wide_dtype
from perex._stats import moments as plain
from perex._stats.moments import Moments, distance, mean_of_squares, most_cancellation
from perex._stats.redo import redo_whole
from perex._stats.trees import flatten, statistic
from perex._tuning import without_rounding


class WeightedMoments(NamedTuple):
    """`Moments` with weights wᵢ: `mean` is Σ wᵢ gᵢ / Σ wᵢ, and `variance` the like average of |gᵢ − mean|²."""

    count: Array  # type: ignore[assignment]  # the examples whose weight is not zero
    mean: PyTree
    variance: PyTree
    weight: Array  # Σ wᵢ
    squared_weight: Array  # Σ wᵢ²

    def _equivalent(self) -> Moments:
        """With as many examples of equal weight as would give a mean this precise (Kish 1965)."""
        return Moments(self.weight**2 / jnp.where(self.weight > 0, self.squared_weight, 1), self.mean, self.variance)

    @property
    def second_moment(self) -> PyTree:
        """The weighted mean of |gᵢ|², like params."""
        return self._equivalent().second_moment

    @property
    def noise_scale(self) -> Array:
        """That of `Moments`, for the effective number of examples, (Σ wᵢ)² / Σ wᵢ²."""
        return self._equivalent().noise_scale

    def noise_and_signal(self) -> tuple[Array, Array]:
        """Estimates of tr Σ and ‖G‖², for the effective number of examples."""
        return self._equivalent().noise_and_signal()

    @usual_promotion
    def merge(self, other: "WeightedMoments") -> "WeightedMoments":
        """The moments of both sets of examples together."""
        if not isinstance(other, WeightedMoments):
            raise TypeError(plain.UNLIKE_MERGE)
        mean, variance = plain.pooled((self.weight, other.weight), self, other)
        weight, squared_weight = self.weight + other.weight, self.squared_weight + other.squared_weight
        return WeightedMoments(self.count + other.count, mean, variance, weight, squared_weight)


def check_weights(weights: Array | None) -> None:
    is_known = weights is not None and not isinstance(weights, jax.core.Tracer)
    if weights is not None and (jnp.iscomplexobj(weights) or (is_known and not (np.asarray(weights) >= 0).all())):
        raise ValueError("The weights of a mean must be real and not negative. For any others, use perex.stats.sum.")


def usable_weights(leaves: list[Factored], weights: Array) -> Array:
    """The weights in a floating-point type, and zero for masked examples."""
    weights, size = jnp.asarray(weights), leaves[0].shape[:1]
    if weights.shape != size:
        raise ValueError(f"weights must have shape {size}, one for each example; got {weights.shape}.")
    return jnp.where(leaves[0].valid, weights.astype(wide_dtype(weights.dtype)), 0)


def shares_of(weights: Array) -> Array:
    return weights / jnp.where(weights.sum() > 0, weights.sum(), 1)


@statistic
def _weighted_moments(g: PyTree, weights: Array) -> WeightedMoments:
    leaves, structure = flatten(g)
    weights = usable_weights(leaves, weights)
    # A sequence of nothing but padding has a weight of zero, and a gradient of 0 / 0.
    leaves, shares = [leaf.masked(weights != 0) for leaf in leaves], shares_of(weights)
    means = [leaf.sum(shares) for leaf in leaves]
    squares = [mean_of_squares(leaf.times(jnp.sqrt(shares)), jnp.int32(1)) for leaf in leaves]
    variances = [jnp.maximum(x - abs2(mean), 0) for x, mean in zip(squares, means, strict=True)]
    lost = [(abs2(m) > most_cancellation(x) * v).any() for x, m, v in zip(leaves, means, variances, strict=True)]
    variances = redo_whole(jnp.stack(lost).any(), variances, _careful_variances, leaves, shares)
    mean, variance = structure.unflatten(means), structure.unflatten(variances)
    return WeightedMoments(leaves[0].count, mean, variance, weights.sum(), (weights**2).sum())


@without_rounding()
def _careful_variances(leaves: list[Factored], shares: Array) -> list[Array]:
    def of_leaf(leaf: Factored) -> Array:
        mean = leaf.sum(shares)

        def chunk(part: tuple[Factored, Array]) -> tuple[Array, None]:
            gradients = part[0].wide()
            return (leading(jnp.where(part[0].valid, part[1], 0), gradients) * distance(gradients, mean)).sum(0), None

        return scan_examples(chunk, (leaf, shares), leaf.chunk_size())[0]

    return list(map(of_leaf, leaves))


def moments(g: PyTree, weights: Array | None = None) -> Moments | WeightedMoments:
    """The count, the mean ḡ and the variance (1/B) Σᵢ |gᵢ − ḡ|² of the gradients that are not masked.

    See Dangel et al., "BackPACK: Packing More into Backprop" (2020).

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        weights: `[B]`, not negative. For a loss that is a mean over tokens, each example's number of tokens gives the
            mean that `jax.grad` does.

    Returns:
        `Moments`, or with weights, `WeightedMoments`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.moments(g).variance.tolist()
        [1.0, 4.0]
    """
    check_weights(weights)
    return plain.moments(g) if weights is None else _weighted_moments(g, weights)
