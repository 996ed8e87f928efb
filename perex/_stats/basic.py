"""Statistics that are linear in the gradients."""

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.factored import Factored, is_factored
from perex._forms.provenance import with_mask
from perex._numerics import PyTree
from perex._stats.bounded import needs_check, sums
from perex._stats.trees import flatten, flatten_deferred, like_params, statistic, total
from perex._stats.weighted import check_weights, shares_of, usable_weights


@statistic
def dense(g: PyTree) -> PyTree:
    """Every gradient as an array: leaves `[B, *leaf.shape]`, in the parameters' dtype."""
    return jax.tree.map(lambda x: as_array(x) if is_factored(x) else x, g, is_leaf=is_factored)


def as_array(leaf: Factored) -> Array:
    """A leaf with nothing deferred has no masked example."""
    return leaf.dense() if leaf.deferred is None else with_mask(leaf.dense(), leaf.valid)


@statistic
def sum(g: PyTree, weights: Array | None = None) -> PyTree:
    """Σᵢ wᵢ gᵢ, like params. `weights` is `[B]`, and defaults to ones."""
    leaves, structure = flatten_deferred(g)
    if weights is not None:
        weights = usable_weights(leaves, weights)
    return structure.unflatten(sums(leaves, weights))


def mean(g: PyTree, weights: Array | None = None) -> PyTree:
    """The mean over the examples that are not masked, like params; zero if there are none.

    With `weights`, `[B]`, it is Σ wᵢ gᵢ / Σ wᵢ. For a loss that is a mean over tokens, each example's number of tokens
    gives the gradient that `jax.grad` does.
    """
    check_weights(weights)
    return _mean(g, weights)


@statistic
def _mean(g: PyTree, weights: Array | None) -> PyTree:
    leaves, structure = flatten_deferred(g)
    if weights is not None:
        shares = shares_of(usable_weights(leaves, weights))
        return structure.unflatten(sums([leaf.with_deferred_mask(shares != 0) for leaf in leaves], shares))
    if any(map(needs_check, leaves)):
        return structure.unflatten(x / jnp.maximum(leaves[0].count, 1) for x in sums(leaves, None))
    return structure.unflatten(leaf.mean() for leaf in leaves)


@statistic
def dot(g: PyTree, v: PyTree) -> Array:
    """`[B]`: ⟨gᵢ, v⟩ = Σ conj(gᵢ) v, for `v` like params."""
    leaves, structure = flatten(g)
    return total(leaf.dot(x) for leaf, x in zip(leaves, like_params(v, leaves, structure), strict=True))
