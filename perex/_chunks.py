"""Runs a function over a leading axis a few entries at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
    divisors = (n for n in range(size, size // 2, -devices) if total % n == 0)
    return next(divisors, size)


def merges_itself(x: Any) -> bool:
    """Whether `x` is one of perex's results, such as `Moments`, whose arrays do not simply add."""
    return type(x).__module__.startswith("perex.") and hasattr(x, "merge")


def add(a: PyTree, b: PyTree) -> PyTree:
    """Two results of one kind, taken together."""

    def of_leaves(x: Any, y: Any) -> Any:
        return x.merge(y) if merges_itself(x) else jnp.add(x, y)

    return jax.tree.map(of_leaves, a, b, is_leaf=merges_itself)


class _Chunking(NamedTuple):
    """Each chunk takes an equal share from every device, so that a sharded axis stays sharded."""

    total: Any  # an int, or a symbolic length
    steps: Any
    shards: int
    share: int

    @classmethod
    def of(cls, total: Any, size: int) -> "_Chunking":
        shards, steps = math.gcd(current().devices, size), (total + size - 1) // size
        is_symbolic = jax.export.is_symbolic_dim(total)
        return cls(total, steps, shards, size // shards if is_symbolic else math.ceil(total / (steps * shards)))

    @property
    def padded(self) -> Any:
        return self.steps * self.shards * self.share

    def split(self, x: Array) -> Array:
        """[total, ...] to [steps, chunk, ...]."""
        if jax.export.is_symbolic_dim(self.total):
            x = x[jnp.minimum(jnp.arange(self.padded), x.shape[0] - 1)]
        elif len(x) < self.padded:
            x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (self.padded - self.total, *x.shape[1:]))])
        x = x.reshape(self.shards, self.steps, self.share, *x.shape[1:])
        return jnp.swapaxes(x, 0, 1).reshape(self.steps, self.shards * self.share, *x.shape[3:])

    def join(self, y: Array) -> Array:
        y = y.reshape(self.steps, self.shards, self.share, *y.shape[2:])
        y = jnp.swapaxes(y, 0, 1).reshape(self.padded, *y.shape[3:])
        return y[jnp.arange(self.total)] if jax.export.is_symbolic_dim(self.total) else y[: self.total]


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
    total = jax.tree.leaves(xs)[0].shape[0]
    if not jax.export.is_symbolic_dim(total) and size >= total:
        part, stacked = fun(xs, None)
        return first(part), stacked
    chunking = _Chunking.of(total, size)
    real = None if chunking.padded == total else jnp.arange(chunking.padded) < jnp.asarray(total)
    chunks = jax.tree.map(chunking.split, (xs, real))
    traced_once = jax.jit(lambda chunk: fun(*chunk))

    def step(merged: PyTree, chunk: Any) -> tuple[PyTree, PyTree]:
        part, stacked = traced_once(chunk)
        return merge(merged, part), stacked

    result_type = jax.eval_shape(lambda chunks: first(traced_once(jax.tree.map(lambda x: x[0], chunks))[0]), chunks)
    merged, stacked = jax.lax.scan(step, jax.tree.map(zeros, result_type), chunks)
    return merged, jax.tree.map(chunking.join, stacked)


def map_chunks(fun: Callable[[PyTree], PyTree], xs: PyTree, size: int) -> PyTree:
    """Concatenates `fun(chunk)` over chunks of at most `size` entries."""
    return scan_chunks(lambda chunk, _: (None, fun(chunk)), xs, size)[1]
