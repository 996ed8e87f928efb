"""Array helpers that fix the precision of every statistic."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree: TypeAlias = Any
P = ParamSpec("P")
T = TypeVar("T")

FEW = 8  # arrays that one loop reads side by side at full speed

# A GPU would otherwise round float32 operands to TF32, which breaks the clipping bound.
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


def usual_promotion(fun: Callable[P, T]) -> Callable[P, T]:
    """Keeps a user's strict promotion settings to the user's own code."""

    @wraps(fun)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return fun(*args, **kwargs)

    return wrapped


def wide_dtype(dtype: Any) -> Any:
    """The type in which values of `dtype` are accumulated: float32 or wider."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) and jnp.dtype(dtype).itemsize >= 4 else jnp.dtype("float32")


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x.dtype))


def abs2(x: Array) -> Array:
    """|x|², real and widened."""
    x = widen(x)
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def safe_sqrt(x: Array) -> Array:
    """A square root whose derivative at zero is zero. NaN stays NaN."""
    zero = x <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def leading(vector: Array, like: Array) -> Array:
    """Reshapes `vector` to broadcast along the leading axes of `like`."""
    return vector.reshape(vector.shape + (1,) * (like.ndim - vector.ndim))


def keep(mask: Array, x: Array) -> Array:
    """Zeroes the leading entries of `x` where `mask` is False, even if they hold NaN."""
    return jnp.where(leading(mask, x), x, jnp.zeros_like(x))


def centred(x: Array, mask: Array) -> Array:
    """Subtracts the mean over the leading entries that `mask` keeps, and zeroes the others.

    It does so twice: as weights of gradients, what rounding left of the mean would bring in the mean gradient.
    """
    for _ in range(2):
        x = keep(mask, x - keep(mask, x).sum(0) / jnp.maximum(mask.sum(), 1))
    return x


def first_where(mask: Array, x: Array) -> Array:
    """`x[argmax(mask)]`, by a sum, which needs no gather from a sharded `x`."""
    return keep(mask & (jnp.cumsum(mask) == 1), x).sum(0).astype(x.dtype)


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
    if jax.default_backend() != "cpu" or not adjacent or n > 1 << 12 or not 1 << 12 <= x.size * examples <= 1 << 18:
        return jax.lax.reduce_sum(x, tuple(axes))
    x = x.reshape(math.prod(x.shape[: long[0]]), n, -1)
    dot = partial(jax.lax.dot_general, precision=jax.lax.Precision.HIGHEST)
    if x.shape[2] == 1:
        return dot(x, jax.lax.full([n], 1, x.dtype), (([1], [0]), ([], []))).reshape(shape)
    # Ones that seem to differ between examples keep the product batched, so that `x` is not transposed.
    ones = jnp.where(x[:, :, 0] == 0, 1, 1).astype(x.dtype)
    return dot(ones, x, (([1], [1]), ([0], [0]))).reshape(shape)


def sum_over(fun: Callable[..., Array], x: Array, *vectors: Array) -> Array:
    """Σᵢ fun(x[i], *vectors[i]), widened, for a `fun` that works entry by entry and broadcasts.

    XLA's CPU reduction over a first axis is slow, but it fuses a few additions with `fun` into one pass.
    So a large `x` is cut into a few slabs that are added first, and a matmul sums the rest.
    """
    arrays, slab = (x, *(leading(vector, x) for vector in vectors)), max(len(x) // FEW, 1)
    if len(x) and jax.device_count() == 1 and (len(x) == 1 or x.size > 1 << 17):
        end = min(len(x), FEW * slab)
        slabs = ((jax.lax.slice_in_dim(y, i, i + slab) for y in arrays) for i in range(0, end, slab))
        total = reduce(jnp.add, (widen(fun(*parts)) for parts in slabs))
        total = total[0] if slab == 1 else _by_matmul(total)
        return total if end == len(x) else total + sum_over(fun, *(y[end:] for y in (x, *vectors)))
    return _by_matmul(widen(fun(*arrays)))


def _by_matmul(x: Array) -> Array:
    return einsum("b,bp->p", jnp.ones(len(x), x.dtype), x.reshape(len(x), math.prod(x.shape[1:]))).reshape(x.shape[1:])


def mix_bits(x: Array) -> Array:
    """Hashes uint32 values with the finaliser of Austin Appleby's MurmurHash3."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check_number(name: str, value: Any, *, positive: bool = False, finite: bool = True) -> None:
    """Checks a scalar setting, as far as its value is known."""
    is_number = isinstance(value, (int, float, np.number, np.ndarray, jax.Array)) and not np.ndim(value)
    if is_number and isinstance(value, jax.core.Tracer):
        return
    if not (is_number and (value > 0 if positive else value >= 0) and not (finite and np.isinf(value))):
        kind = ("a finite " if finite else "a ") + ("positive number" if positive else "number ≥ 0")
        raise ValueError(f"{name} must be {kind}; got {value!r}.")


def check_count(name: str, value: Any, remedy: str = "") -> None:
    if not isinstance(value, (int, np.integer)) or value < 1:
        raise ValueError(f"{name} must be a positive int; got {value!r}. {remedy}".rstrip())
