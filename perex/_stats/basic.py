"""Statistics that are linear in the gradients."""

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.factored import is_factored
from perex._numerics import PyTree
from perex._stats.bounded import needs_check, sums
from perex._stats.trees import flatten, flatten_deferred, like_params, statistic, total


@statistic
def dense(g: PyTree) -> PyTree:
    """Every gradient as an array: leaves `[B, *leaf.shape]`, in the parameters' dtype."""
    return jax.tree.map(lambda x: x.dense() if is_factored(x) else x, g, is_leaf=is_factored)


@statistic
def sum(g: PyTree, weights: Array | None = None) -> PyTree:
    """Σᵢ wᵢ gᵢ, like params. `weights` is `[B]`, and defaults to ones."""
    leaves, structure = flatten_deferred(g)
    if weights is not None:
        weights = jnp.asarray(weights)
        if weights.shape != leaves[0].shape[:1]:
            raise ValueError(
                f"weights must have shape {leaves[0].shape[:1]}, one for each example; got {weights.shape}."
            )
        weights = jnp.where(leaves[0].valid, weights, 0)
    return structure.unflatten(sums(leaves, weights))


@statistic
def mean(g: PyTree) -> PyTree:
    """The mean over the examples that are not masked, like params; zero if there are none."""
    leaves, structure = flatten_deferred(g)
    if any(map(needs_check, leaves)):
        return structure.unflatten(x / jnp.maximum(leaves[0].count, 1) for x in sums(leaves, None))
    return structure.unflatten(leaf.mean() for leaf in leaves)


@statistic
def dot(g: PyTree, v: PyTree) -> Array:
    """`[B]`: ⟨gᵢ, v⟩ = Σ conj(gᵢ) v, for `v` like params."""
    leaves, structure = flatten(g)
    return total(leaf.dot(x) for leaf, x in zip(leaves, like_params(v, leaves, structure), strict=True))
