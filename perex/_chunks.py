"""Runs a function over a leading axis a few entries at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._mesh import zeros
from perex._numerics import PyTree
from perex._tuning import current


def chunk_size(total: int, bytes_each: int, budget: int | None = None) -> int:
    """The most entries that fit `budget` on each device, preferring a divisor of `total`."""
    devices = current().devices
    size = max(1, (budget or current().working_bytes) // max(bytes_each, 1)) * devices
    if size >= total:
        return max(total, 1)
    return next((n for n in range(size, size // 2, -devices) if total % n == 0), size)


def add(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, a, b)


def scan_chunks(
    fun: Callable[[PyTree, Array | None], tuple[PyTree, PyTree]],
    xs: PyTree,
    size: int,
    merge: Callable[[PyTree, PyTree], PyTree] = add,
    first: Callable[[PyTree], PyTree] = lambda part: part,
) -> tuple[PyTree, PyTree]:
    """Calls `fun(chunk, real)` on chunks of at most `size` entries.

    `fun` returns a value to merge over chunks, starting from zeros, and one to concatenate. A short
    last chunk is filled with repeats, which `real` marks False; `real` is None if there are none.
    If what is merged has another type than the result, `first` gives the result of one chunk alone.
    """
    total = len(jax.tree.leaves(xs)[0])
    if size >= total:
        part, stacked = fun(xs, None)
        return first(part), stacked
    # Each chunk takes an equal share from every device, so a sharded axis stays sharded.
    shards = math.gcd(current().devices, size)
    steps = -(-total // size)
    share = -(-total // (steps * shards))
    padded = steps * shards * share

    def split(x: Array) -> Array:
        if len(x) < padded:
            x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (padded - total, *x.shape[1:]))])
        x = x.reshape(shards, steps, share, *x.shape[1:])
        return jnp.swapaxes(x, 0, 1).reshape(steps, shards * share, *x.shape[3:])

    def join(y: Array) -> Array:
        y = y.reshape(steps, shards, share, *y.shape[2:])
        return jnp.swapaxes(y, 0, 1).reshape(padded, *y.shape[3:])[:total]

    chunks = jax.tree.map(split, (xs, jnp.arange(padded) < total if padded > total else None))
    traced_once = jax.jit(lambda chunk: fun(*chunk))

    def step(merged: PyTree, chunk: Any) -> tuple[PyTree, PyTree]:
        part, stacked = traced_once(chunk)
        return merge(merged, part), stacked

    result_type = jax.eval_shape(lambda chunks: first(traced_once(jax.tree.map(lambda x: x[0], chunks))[0]), chunks)
    merged, stacked = jax.lax.scan(step, jax.tree.map(zeros, result_type), chunks)
    return merged, jax.tree.map(join, stacked)


def map_chunks(fun: Callable[[PyTree], PyTree], xs: PyTree, size: int) -> PyTree:
    """Concatenates `fun(chunk)` over chunks of at most `size` entries."""
    return scan_chunks(lambda chunk, _: (None, fun(chunk)), xs, size)[1]
