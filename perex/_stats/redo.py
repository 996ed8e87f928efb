"""Replaces a quick result by a careful one, in the rare case that it has lost its digits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._forms.factored import is_factored, map_examples
from perex._forms.outer import Outer
from perex._mesh import manual_axes, vary
from perex._numerics import PyTree
from perex._tuning import Tuning, current, pinned

Update = Callable[..., PyTree]


def redo(lost: Array, quick: PyTree, update: Update, leaves: PyTree, *args: Any) -> PyTree:
    """Folds `update(result, part, number, *args)` into `quick`, for the examples that are `lost`.

    `part` holds block `number` of each device's share of `leaves`, and a block is a few examples. The careful and the
    quick result are one function, so `quick` gives the derivative.
    """
    return _redo(update, current(), lost, quick, lax.stop_gradient((leaves, args)))


def redo_whole(lost: Array, quick: PyTree, careful: Callable[..., PyTree], *args: Any) -> PyTree:
    """`careful(*args)` if `lost`, a scalar, and otherwise `quick`."""
    return redo(lost[None], quick, lambda _, part, number, *args: careful(*args), (), *args)


def blocks(x: Array, size: int, axis: int = 0) -> Array:
    """Cuts the examples along `axis` into [devices, blocks, examples], for parts of `size` examples in all."""
    shards = math.gcd(current().devices, x.shape[axis])
    return x.reshape(*x.shape[:axis], shards, x.shape[axis] // size, size // shards, *x.shape[axis + 1 :])


def _is_product(x: Any) -> bool:
    return isinstance(x, Outer)


def _as_stored(tree: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Flattens the factors of products, layers first as a scan stores them, and gives the function that undoes it.

    With axes to choose from, XLA copies a factor into the order that the loop likes, even if the loop never runs.
    A sharded batch cannot be merged into another axis.
    """
    if current().devices > 1 or current().fits_cache:
        return tree, lambda tree: tree

    def flat(factor: Array) -> Array:
        return jnp.swapaxes(factor, 0, 1).ravel()

    def shaped(factor: Array, like: Array) -> Array:
        return jnp.swapaxes(factor.reshape(like.shape[1], like.shape[0], *like.shape[2:]), 0, 1)

    def each_factor(edit: Callable[..., Array], *trees: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, *xs: jax.tree.map(edit, x, *xs) if _is_product(x) else x, *trees, is_leaf=_is_product
        )

    return each_factor(flat, tree), lambda stored: each_factor(shaped, stored, tree)


def _part_size(examples: int, leaves: PyTree) -> int:
    shards = math.gcd(current().devices, examples)
    each = sum(leaf.example_bytes for leaf in jax.tree.leaves(leaves, is_leaf=is_factored) if is_factored(leaf))
    most = min(current().careful_bytes, current().working_bytes) // max(each, 1)
    return shards * next(n for n in range(max(1, min(most, examples // shards)), 0, -1) if examples // shards % n == 0)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _redo(update: Update, tuning: Tuning, lost: Array, quick: PyTree, operands: Any) -> PyTree:
    # Unlike `cond`, a loop keeps `quick` in place, and is still skipped under `vmap`.

    def step(state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        pending, result = state
        number, held = jnp.argmax(pending), stored
        if not tuning.fits_cache:  # XLA would move what is the same in every step out of the loop, and always do it
            number, held = lax.optimization_barrier((number, held))
        leaves, args = restore(held)

        def block(x: Array) -> Array:
            if math.gcd(tuning.devices, len(lost)) == 1:
                return lax.dynamic_slice_in_dim(x, number * size, size, allow_negative_indices=False)
            return lax.dynamic_index_in_dim(blocks(x, size), number, 1, keepdims=False).reshape(size, *x.shape[1:])

        result = update(result, map_examples(block, leaves), number, *args)
        result = jax.tree.map(
            lambda x, like: vary(x.astype(like.dtype), manual_axes([jax.typeof(like)])), result, quick
        )
        return pending.at[number].set(False), result

    with pinned(tuning):  # a derivative traces this again, after the call's own context has ended
        size, (stored, restore) = _part_size(len(lost), operands[0]), _as_stored(operands)
        return lax.while_loop(lambda state: state[0].any(), step, (blocks(lost, size).any((0, 2)), quick))[1]


@_redo.defjvp
def _redo_jvp(update: Update, tuning: Tuning, primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    return _redo(update, tuning, *primals), tangents[1]
