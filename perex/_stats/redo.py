"""Replaces a quick result by a careful one, in the rare case that it has lost its digits."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._forms.base import Form
from perex._forms.examples import map_examples
from perex._forms.factored import is_factored
from perex._mesh import manual_axes, vary
from perex._numerics import PyTree
from perex._tuning import Tuning, current, pinned

Update = Callable[..., PyTree]

_LOOKAHEAD = 256  # blocks that one step searches. Searching all of them would take time in the square of their number.


class _Progress(NamedTuple):
    next_block: Array
    blocks_left: Array  # that hold a lost example
    result: PyTree


def redo(lost: Array, quick: PyTree, update: Update, leaves: PyTree, *args: Any) -> PyTree:
    """Folds `update(result, part, number, *args)` into `quick`, for the examples that are `lost`.

    `part` holds block `number` of each device's share of `leaves`, and a block is a few examples. The careful and the
    quick result are one function, so `quick` gives the derivative. `update` may also get a block with no lost example.
    """
    return _redo(update, current(), lost, quick, lax.stop_gradient((leaves, args)))


def redo_whole(lost: Array, quick: PyTree, careful: Callable[..., PyTree], *args: Any) -> PyTree:
    """`careful(*args)` if `lost`, a scalar, and otherwise `quick`."""
    return redo(lost[None], quick, lambda _, part, number, *args: careful(*args), (), *args)


def blocks(x: Array, size: int, axis: int = 0) -> Array:
    """Cuts the examples along `axis` into [devices, blocks, examples], for parts of `size` examples in all."""
    shards = math.gcd(current().devices, x.shape[axis])
    return x.reshape(*x.shape[:axis], shards, x.shape[axis] // size, size // shards, *x.shape[axis + 1 :])


def map_alike(fun: Callable[[PyTree], Array], trees: list[PyTree]) -> tuple[list[int], Array]:
    """Stacks `fun(tree)`, in an order that it also returns. Trees that are alike share one compiled copy of `fun`."""
    kinds: dict[Any, list[int]] = defaultdict(list)
    for i, tree in enumerate(trees):
        arrays, structure = jax.tree.flatten(tree)
        kinds[structure, *map(jax.typeof, arrays)].append(i)

    def of_kind(members: list[int]) -> Array:
        if len(members) == 1:
            return fun(trees[members[0]])[None]
        return lax.map(fun, jax.tree.map(lambda *xs: jnp.stack(xs), *(trees[i] for i in members)))

    return [i for members in kinds.values() for i in members], jnp.concatenate(list(map(of_kind, kinds.values())))


def _is_product(x: Any) -> bool:
    return isinstance(x, Form) and x.is_product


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
    on_device = examples // shards
    return shards * max(n for n in range(1, max(1, min(most, on_device)) + 1) if on_device % n == 0)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _redo(update: Update, tuning: Tuning, lost: Array, quick: PyTree, operands: Any) -> PyTree:
    # Unlike `cond`, a loop keeps `quick` in place, and is still skipped under `vmap`.

    def step(progress: _Progress) -> _Progress:
        number, held = _next_pending(pending, progress.next_block), stored
        if not tuning.fits_cache:  # XLA would move what is the same in every step out of the loop, and always do it
            number, held = lax.optimization_barrier((number, held))
        leaves, args = restore(held)

        def block(x: Array) -> Array:
            if math.gcd(tuning.devices, len(lost)) == 1:
                return lax.dynamic_slice_in_dim(x, number * size, size, allow_negative_indices=False)
            return lax.dynamic_index_in_dim(blocks(x, size), number, 1, keepdims=False).reshape(size, *x.shape[1:])

        result = update(progress.result, map_examples(block, leaves), number, *args)
        result = jax.tree.map(
            lambda x, like: vary(x.astype(like.dtype), manual_axes([jax.typeof(like)])), result, quick
        )
        return _Progress(number + 1, progress.blocks_left - pending[number], result)

    with pinned(tuning):  # a derivative traces this again, after the call's own context has ended
        size, (stored, restore) = _part_size(len(lost), operands[0]), _as_stored(operands)
        pending = blocks(lost, size).any((0, 2))
        count = pending.sum(dtype=jnp.int32)
        start = _Progress(jnp.zeros_like(count), count, quick)
        return lax.while_loop(lambda progress: progress.blocks_left > 0, step, start).result


def _next_pending(pending: Array, start: Array) -> Array:
    """The first pending block from `start` on, or the last one that was searched."""
    width = min(len(pending), _LOOKAHEAD)
    first = jnp.minimum(start, len(pending) - width)
    numbers = first + jnp.arange(width, dtype=jnp.int32)
    is_candidate = lax.dynamic_slice_in_dim(pending, first, width) & (numbers >= start)
    return jnp.where(is_candidate, numbers, numbers[-1]).min()


@_redo.defjvp
def _redo_jvp(update: Update, tuning: Tuning, primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    return _redo(update, tuning, *primals), tangents[1]
