"""Statistics that are linear in the gradients."""

import jax
import jax.numpy as jnp
from jax import Array

from perex import _chunks
from perex._forms.clipped import is_clipped_sum
from perex._forms.factored import Factored, is_factored
from perex._forms.provenance import note_mean, with_mask
from perex._forms.sparse_rows import holds_sparse, is_sparse
from perex._numerics import PyTree
from perex._stats.bounded import needs_check, sums
from perex._stats.regroup import weighted_sums
from perex._stats.trees import flatten, flatten_deferred, like_params, statistic, total
from perex._stats.weighted import check_weights, shares_of, usable_weights


@statistic
def dense(g: PyTree) -> PyTree:
    """Multiplies every gradient out.

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.

    Returns:
        A tree with leaves `[B, *leaf.shape]`, in the parameters' dtype.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.dense(perex.factored_grad(lambda w, x: (x @ w).sum())(jnp.ones(2), g)).tolist()
        [[3.0, 4.0], [1.0, 0.0]]
    """
    return jax.tree.map(lambda x: as_array(x) if is_factored(x) else x, g, is_leaf=is_factored)


def as_array(leaf: Factored) -> Array:
    """A leaf with nothing deferred has no masked example."""
    return leaf.dense() if leaf.deferred is None else with_mask(leaf.dense(), leaf.valid)


@statistic
def sum(g: PyTree, weights: Array | None = None) -> PyTree:
    """The weighted sum Σᵢ wᵢ gᵢ.

    It also gives the plain arrays of a total from `clipped_sum`, and adds up sparse gradients that `scan` has stacked.

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        weights: `[B]`, or `[G, B]` for G sums. By default, ones.

    Returns:
        A tree like params, or for G sums, with leaves `[G, *leaf.shape]`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.sum(g).tolist(), perex.stats.sum(g, jnp.array([[1, -1], [0, 2]])).tolist()
        ([4.0, 4.0], [[2.0, 4.0], [2.0, 0.0]])
    """
    if any(map(is_clipped_sum, jax.tree.leaves(g, is_leaf=is_clipped_sum))):
        return _of_clipped_sums(g, weights)
    if holds_sparse(g):
        return _of_stacked(g, weights)
    leaves, structure = flatten_deferred(g)
    if weights is not None and jnp.shape(weights)[1:] == leaves[0].shape[:1]:
        return structure.unflatten(weighted_sums(g, jnp.asarray(weights)))
    return structure.unflatten(sums(leaves, None if weights is None else usable_weights(leaves, weights)))


def _of_stacked(g: PyTree, weights: Array | None) -> PyTree:
    """The results of `sparse_grad` for several microbatches."""
    if weights is not None or any(x.sealed.ndim != 2 for x in jax.tree.leaves(g, is_leaf=is_sparse) if is_sparse(x)):
        raise ValueError("The sum of sparse gradients takes those that one scan has stacked, and no weights.")
    return jax.tree.map(lambda x: x.summed() if is_sparse(x) else x.sum(0), g, is_leaf=is_sparse)


def _of_clipped_sums(g: PyTree, weights: Array | None) -> PyTree:
    """`scan` or `vmap` may have stacked several."""
    if weights is not None:
        raise ValueError("A clipped sum has no examples left to weight. Multiply the losses by the weights instead.")
    return jax.tree.map(lambda x: x.total.sum(tuple(range(x.sealed.ndim))), g, is_leaf=is_clipped_sum)


def add(a: PyTree, b: PyTree) -> PyTree:
    """Takes the results for two batches together, as microbatches and `accumulate` do.

    Arrays add. So do clipped sums, which keep their bound, and sparse rows. `Moments` merge.

    Args:
        a: A tree of results.
        b: Another of the same kind.

    Returns:
        A tree like `a`.

    Examples:
        >>> clip = perex.clipped_sum(lambda w, x: (w * x).mean(), max_norm=1.0)
        >>> totals = [clip(0.0, jnp.array(x))[1] for x in ([5.0, 0.5], [3.0])]
        >>> float(perex.stats.sum(perex.stats.add(*totals)))
        2.5
    """
    if any(map(is_factored, jax.tree.leaves((a, b), is_leaf=is_factored))):
        raise TypeError("Per-example gradients do not add. Join two batches with perex.stats.concatenate.")
    return _chunks.add(a, b)


def mean(g: PyTree, weights: Array | None = None) -> PyTree:
    """The mean Σᵢ wᵢ gᵢ / Σᵢ wᵢ over the examples that are not masked. It is zero if there are none.

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        weights: `[B]`, not negative. For a loss that is a mean over tokens, each example's number of tokens gives the
            mean that `jax.grad` does.

    Returns:
        A tree like params.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.mean(g).tolist()
        [2.0, 2.0]
    """
    check_weights(weights)
    return jax.tree.map(note_mean, _mean(g, weights))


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
    """Each gradient's inner product with one vector, ⟨gᵢ, v⟩ = Σ conj(gᵢ) v.

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        v: A tree like params.

    Returns:
        The products, `[B]`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.dot(g, jnp.array([1.0, 1.0])).tolist()
        [7.0, 1.0]
    """
    leaves, structure = flatten(g)
    return total(leaf.dot(x) for leaf, x in zip(leaves, like_params(v, leaves, structure), strict=True))
