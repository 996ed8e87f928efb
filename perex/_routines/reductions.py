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
_LONGEST_PRODUCT = 1 << 12  # a product adds in sequence where a reduction adds in a tree, so a long one loses digits
_QUICKER_AS_PRODUCT = range(1 << 12, (1 << 18) + 1)  # entries, in all examples together
_FUSES_SUMS_RIGHTLY = (0, 11, 2)
_FEWEST_ENTRIES_FOR_SLABS = 1 << 17
_FEWEST_ROWS_FOR_GPU_SLABS, _FEWEST_ENTRIES_FOR_GPU_SLABS = 1 << 10, 1 << 21


def unfused(sums: Array) -> Array:
    """The same sums, which a CPU's compiler cannot fuse with the steps that read them.

    jaxlib 0.10.2 gets `u - (p * u).sum(-1, keepdims=True)` wrong if `u` has a leading axis that `p` lacks. That is the
    backward pass of a normalisation, for several cotangents.
    """
    if jax.__version_info__ >= _FUSES_SUMS_RIGHTLY or not jnp.issubdtype(sums.dtype, jnp.floating):
        return sums
    kind = jnp.finfo(sums.dtype)
    return jax.lax.reduce_precision(sums, kind.nexp, kind.nmant)


def quick_sum(x: Array, axes: Sequence[int] | None = None, examples: int = FEW, *, fuses: bool = False) -> Array:
    """`x.sum(axes)`, for an array that will be mapped over about so many `examples`.

    On a CPU, XLA hands a reduction to other threads, and up to a megabyte, waking them is most of its
    time. A product with ones is then up to eight times quicker. Unless it `fuses`, a reduction is `unfused`.
    """
    axes = range(x.ndim) if axes is None else list(map(int, axes))
    summed = sorted(i for i in axes if x.shape[i] > 1)
    shape = [n for i, n in enumerate(x.shape) if i not in axes]
    if not summed:
        return x.reshape(shape) if x.size else x.sum(tuple(axes))
    length = math.prod(x.shape[i] for i in summed)
    are_adjacent = math.prod(x.shape[summed[0] : summed[-1] + 1]) == length
    suits_product = are_adjacent and length <= _LONGEST_PRODUCT and x.size * examples in _QUICKER_AS_PRODUCT
    if not (current().sums_by_products and suits_product):
        sums = jax.lax.reduce_sum(x, tuple(axes))
        return sums if fuses else unfused(sums)
    x = x.reshape(math.prod(x.shape[: summed[0]]), length, -1)  # [before, length, after]
    dot = partial(jax.lax.dot_general, precision=jax.lax.Precision.HIGHEST)
    if x.shape[2] == 1:
        return dot(x, jax.lax.full([length], 1, x.dtype), (([1], [0]), ([], []))).reshape(shape)
    return dot(_ones_with_example_axis(x[:, :, 0]), x, (([1], [1]), ([0], [0]))).reshape(shape)


def _ones_with_example_axis(like: Array) -> Array:
    """Ones that `vmap` maps along with `like`.

    With constant ones, it would make one large matmul of all examples, for which XLA first transposes the other
    operand. With ones that seem to depend on the example, it makes a batch of matmuls, which read it in place.
    """
    return jnp.where(like == 0, 1, 1).astype(like.dtype)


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
        finish, is_large = _by_matmul, len(x) == 1 or x.size > _FEWEST_ENTRIES_FOR_SLABS
    else:
        finish = partial(jnp.sum, axis=0)
        is_large = len(x) >= _FEWEST_ROWS_FOR_GPU_SLABS and x.size > _FEWEST_ENTRIES_FOR_GPU_SLABS
    if current().devices > 1:  # slabs would split the devices' examples, and a matmul would flatten a sharded parameter
        return widen(fun(*arrays)).sum(0)
    if not is_large:
        return finish(widen(fun(*arrays)))
    end = min(len(x), FEW * slab)
    slabs = ((jax.lax.slice_in_dim(y, i, i + slab) for y in arrays) for i in range(0, end, slab))
    total = reduce(jnp.add, (widen(fun(*parts)) for parts in slabs))
    total = total[0] if slab == 1 else finish(total)
    return total if end == len(x) else total + sum_over(fun, *(y[end:] for y in (x, *vectors)))


def _by_matmul(x: Array) -> Array:
    rows = x.reshape(len(x), math.prod(x.shape[1:]))
    return exact_einsum("b,bp->p", jnp.ones(len(x), x.dtype), rows).reshape(x.shape[1:])
