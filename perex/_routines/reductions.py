"""Sums over axes. An accelerator takes plain reductions; XLA's CPU backend is quicker with other spellings."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._numerics import leading, widen
from perex._routines.products import exact_einsum
from perex._tuning import current

FEW = 8  # arrays that one loop reads side by side at full speed


def quick_sum(x: Array, axes: Sequence[int] | None = None, examples: int = FEW) -> Array:
    """`x.sum(axes)`, for an array that will be mapped over about so many `examples`.

    On a CPU, XLA hands a reduction to other threads, and up to a megabyte, waking them is most of its
    time. A product with ones is then up to eight times quicker.
    """
    axes = range(x.ndim) if axes is None else list(map(int, axes))
    long, shape = sorted(i for i in axes if x.shape[i] > 1), [n for i, n in enumerate(x.shape) if i not in axes]
    if not long:
        return x.reshape(shape) if x.size else x.sum(tuple(axes))
    n = math.prod(x.shape[i] for i in long)
    adjacent = math.prod(x.shape[long[0] : long[-1] + 1]) == n
    # A product adds in sequence where a reduction adds in a tree, so a long one would lose digits.
    if not (current().sums_by_products and adjacent and n <= 1 << 12 and 1 << 12 <= x.size * examples <= 1 << 18):
        return jax.lax.reduce_sum(x, tuple(axes))
    x = x.reshape(math.prod(x.shape[: long[0]]), n, -1)
    dot = partial(jax.lax.dot_general, precision=jax.lax.Precision.HIGHEST)
    if x.shape[2] == 1:
        return dot(x, jax.lax.full([n], 1, x.dtype), (([1], [0]), ([], []))).reshape(shape)
    # Ones that seem to differ between examples keep the product batched, so that `x` is not transposed.
    ones = jnp.where(x[:, :, 0] == 0, 1, 1).astype(x.dtype)
    return dot(ones, x, (([1], [1]), ([0], [0]))).reshape(shape)


def sum_both(x: Array, y: Array) -> tuple[Array, Array]:
    """The sums of two arrays that are computed from the same ones, which an accelerator then reads once."""
    if current().sums_by_products or x.size <= 1:
        return quick_sum(x), quick_sum(y)

    def together(x: Array, y: Array) -> tuple[Array, Array]:
        zero = np.zeros((), x.dtype)
        return jax.lax.reduce((x, y), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(x.ndim))

    # A CPU would add a joint sum in sequence, and lose digits that an accelerator's tree keeps.
    return jax.lax.platform_dependent(x, y, cpu=lambda x, y: (x.sum(), y.sum()), default=together)


def sum_over(fun: Callable[..., Array], x: Array, *vectors: Array) -> Array:
    """Σᵢ fun(x[i], *vectors[i]), widened, for a `fun` that works entry by entry and broadcasts.

    XLA's CPU reduction over a first axis is slow, and before a long one on a GPU it writes `fun(x)` out. On both it
    fuses a few additions with `fun` into one pass. So a large `x` is cut into a few slabs that are added first.
    """
    arrays, slab = (x, *(leading(vector, x) for vector in vectors)), max(len(x) // FEW, 1)
    finish: Callable[[Array], Array]
    if current().sums_by_products:
        finish, is_large = _by_matmul, len(x) == 1 or x.size > 1 << 17
    else:
        finish, is_large = partial(jnp.sum, axis=0), len(x) >= 1024 and x.size > 1 << 21
    if not is_large or current().devices > 1:
        return finish(widen(fun(*arrays)))
    end = min(len(x), FEW * slab)
    slabs = ((jax.lax.slice_in_dim(y, i, i + slab) for y in arrays) for i in range(0, end, slab))
    total = reduce(jnp.add, (widen(fun(*parts)) for parts in slabs))
    total = total[0] if slab == 1 else finish(total)
    return total if end == len(x) else total + sum_over(fun, *(y[end:] for y in (x, *vectors)))


def _by_matmul(x: Array) -> Array:
    rows = x.reshape(len(x), math.prod(x.shape[1:]))
    return exact_einsum("b,bp->p", jnp.ones(len(x), x.dtype), rows).reshape(x.shape[1:])
