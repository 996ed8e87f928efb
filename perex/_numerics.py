"""Array helpers that fix the precision of every statistic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree: TypeAlias = Any
P = ParamSpec("P")
T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A fact found while tracing. It holds no array, so it can leave a `jit`, a `vmap` or a `scan` as a result."""

    value: Any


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
    """`x` in float32 or wider.

    XLA may skip the cast that made a 16-bit array, for some readers and not for others. A norm would then be that of
    other numbers than are summed, so this rounds again in a way that XLA keeps.
    """
    wide = x.astype(wide_dtype(x.dtype))
    is_half = x.dtype in (jnp.bfloat16, jnp.float16)
    return jax.lax.reduce_precision(wide, exponent_bits=8, mantissa_bits=jnp.finfo(x.dtype).nmant) if is_half else wide


def toward_zero(x: Array, dtype: Any) -> Array:
    """Casts `x` so that no entry grows, which keeps a bound on its norm."""
    nearest = x.astype(dtype)
    if dtype not in (jnp.bfloat16, jnp.float16):
        return nearest
    fixed = jax.lax.stop_gradient(nearest)
    step = jnp.where(jnp.abs(widen(fixed)) > jnp.abs(x), fixed - jnp.nextafter(fixed, jnp.zeros_like(fixed)), 0)
    return nearest - step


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


def centred(x: Array, mask: Array, parts: Array | None = None) -> Array:
    """Subtracts the mean over the leading entries that `mask` keeps, and zeroes the others.

    With `parts`, a number below `len(x)` for each entry, each part has its own mean. It subtracts twice: as weights of
    gradients, what rounding left of the mean would bring in the mean gradient.
    """

    def total(y: Array) -> Array:
        return y.sum(0) if parts is None else jax.ops.segment_sum(y, parts, len(y))[parts]

    count = jnp.maximum(total(mask.astype(jnp.int32)), 1)
    for _ in range(2):
        x = keep(mask, x - total(keep(mask, x)) / (count if parts is None else leading(count, x)))
    return x


def first_where(mask: Array, x: Array) -> Array:
    """`x[argmax(mask)]`, by a sum, which needs no gather from a sharded `x`."""
    places = jnp.arange(mask.shape[0])
    is_first = places == jnp.where(mask, places, jnp.iinfo(places.dtype).max).min()
    return keep(is_first, x).sum(0).astype(x.dtype)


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


def refuse_unless(is_fine: Any, x: Array, message: str) -> Array:
    """`x`, or a `ValueError`. If `is_fine` is traced, the program stops with the message when it runs."""

    def check(flag: Any) -> Any:
        if not np.all(flag):
            raise ValueError(message)
        return flag

    def on_host(flag: Array) -> Array:
        return jax.pure_callback(check, jax.ShapeDtypeStruct((), bool), flag, vmap_method="sequential") & flag

    if not isinstance(is_fine, jax.core.Tracer):
        check(is_fine)
        return x
    flag = jnp.all(is_fine)
    return jnp.where(jax.lax.cond(flag, lambda flag: flag, on_host, flag), x, jnp.nan)


def check_count(name: str, value: Any, remedy: str = "") -> None:
    if not isinstance(value, (int, np.integer)) or value < 1:
        raise ValueError(f"{name} must be a positive int; got {value!r}. {remedy}".rstrip())
