"""Products of factors. This module alone decides their casts and their precision.

An accelerator multiplies 16-bit numbers over ten times as fast as float32 at the highest precision. So there, factors
are multiplied as the model multiplies them, and only the sums are float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import Precision

from perex._numerics import wide_dtype, widen
from perex._tuning import current

# For the small algebra on results, such as a B × B eigenproblem, which is no product of factors.
exact_einsum = partial(jnp.einsum, precision=Precision.HIGHEST)

Multiply = Callable[..., Array]

_FLOAT32_BITS = 23
_FLOAT16_TOP = 2**14  # twice this is still finite in float16


def is_half(dtype: Any) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def operand_bits(dtype: Any, precision: Precision) -> int | None:
    """The mantissa bits with which a factor enters a product, or None if it is widened and loses nothing."""
    tuning = current()
    if tuning.products == "highest":
        return None
    if is_half(dtype):
        return int(jnp.finfo(dtype).nmant)
    return dict(tuning.float32_bits).get(precision) if wide_dtype(dtype) in (jnp.float32, jnp.complex64) else None


def rounding_unit(dtype: Any, precision: Precision) -> float:
    """The most relative error in a number that is rounded to be such a factor."""
    bits = operand_bits(dtype, precision)
    return 0.0 if bits is None or current().products == "split" else 2.0 ** -(bits + 1)


def summing_error(dtype: Any, precision: Precision, length: int) -> float:
    """The relative error to allow for in an inner product of two such factors, beyond that of float32.

    Tensor cores truncate their running sum after every 32 bytes of input. This is one unit in the last place for each
    time, which is twice what an H100 lost on sums of 16,384 squares.
    """
    if operand_bits(dtype, precision) is None:
        return 0.0
    return length * (2 if is_half(dtype) else 4) / 32 * 2.0**-_FLOAT32_BITS


def rounded(x: Array, dtype: Any, precision: Precision) -> Array:
    """`x` as a factor of `dtype` that a product takes as it is, whichever way the hardware would round."""
    bits = operand_bits(dtype, precision)
    if not rounding_unit(dtype, precision) or (is_half(dtype) and x.dtype == dtype):
        return x
    assert bits is not None
    x = _with_bits(widen(x), bits)
    return x.astype(dtype) if is_half(dtype) and not jnp.iscomplexobj(x) else x


def like_factor(x: Array, factor: Array) -> Array:
    """Casts `x`, which was computed from a factor or will multiply one, to keep the product in bfloat16.

    float16 lacks the range for that. `x` then stays float32, which an accelerator multiplies to as many digits.
    """
    narrows = current().products == "native" and factor.dtype == jnp.bfloat16 and x.dtype == jnp.float32
    return x.astype(jnp.bfloat16) if narrows else x


def fits_float16(x: Array, precision: Precision) -> bool:
    """Whether a product would keep no more of this float32 factor's digits than `in_float16` does."""
    return current().products == "native" and x.dtype == jnp.float32 and operand_bits(x.dtype, precision) == 10


def in_float16(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """A TF32 factor in half the bytes, and the power of two that each column must be multiplied by to restore it.

    float16 has the digits of TF32 but not the range, so each column's largest entry over `axes` is brought near the
    top. Entries lose digits only below 2⁻²⁸ of that one. Tangents have no such bound: do not differentiate this.
    """
    largest = jnp.abs(x).max(axes, keepdims=True)
    exponent_only = lax.bitcast_convert_type(largest, jnp.uint32) >> _FLOAT32_BITS << _FLOAT32_BITS
    power = lax.bitcast_convert_type(exponent_only, jnp.float32) / _FLOAT16_TOP
    power = jnp.maximum(power, jnp.finfo(jnp.float32).tiny)
    return (x * (1 / power)).astype(jnp.float16), power.squeeze(axes)


def product(spec: str, a: Array, b: Array, precision: Precision, *, stored: bool = False) -> Array:
    """`jnp.einsum(spec, a, b)`, summed in float32 or wider. `precision` is that of the model's own product.

    A result that is to be `stored` comes back in bfloat16 if both operands are.
    """
    return with_operands(partial(jnp.einsum, spec), a, b, precision, stored=stored)


def times_matrix(x: Array, matrix: Array, precision: Precision) -> Array:
    """A factor, [K, ..., i], times a matrix, [i, r].

    K is made a batch axis of the product, so that XLA leaves the layers of a scan outermost and copies no factor.
    """
    matrices = jnp.broadcast_to(like_factor(matrix, x), (len(x), *matrix.shape))
    return (
        product("k...i,kir->k...r", x, matrices, precision)
        if len(x) > 1
        else product("...i,ir->...r", x, matrices[0], precision)
    )


def with_operands(multiply: Multiply, a: Array, b: Array, precision: Precision, *, stored: bool = False) -> Array:
    """`product`, for any bilinear function that takes `precision` and `preferred_element_type`."""
    mode = current().products
    if mode == "highest":
        return multiply(widen(a), widen(b), precision=Precision.HIGHEST)
    if mode == "native":
        return _native(multiply, a, b, precision, stored)
    in_bfloat16 = jnp.bfloat16 in (a.dtype, b.dtype) and jnp.result_type(widen(a), widen(b)) == jnp.float32
    if not in_bfloat16 and not (is_half(a.dtype) and a.dtype == b.dtype):
        a, b = widen(a), widen(b)
    lefts, rights = (_pieces(x, jnp.bfloat16 if in_bfloat16 else x.dtype, precision) for x in (a, b))
    # The pairs that are left out are smaller than float32's rounding.
    pairs = [(x, y) for i, x in enumerate(lefts) for y in rights[: max(len(lefts), len(rights)) - i]]
    return reduce(jnp.add, (_native(multiply, x, y, precision, False) for x, y in reversed(pairs)))


def _native(multiply: Multiply, a: Array, b: Array, precision: Precision, stored: bool) -> Array:
    if not (is_half(a.dtype) and a.dtype == b.dtype):
        rounds = operand_bits(jnp.float32, precision) is not None
        return multiply(widen(a), widen(b), precision=precision if rounds else Precision.HIGHEST)
    result = a.dtype if stored and a.dtype == jnp.bfloat16 else jnp.float32
    return multiply(a, b, precision=Precision.DEFAULT, preferred_element_type=result)


def _pieces(x: Array, dtype: Any, precision: Precision) -> list[Array]:
    """Factors of `dtype` that a product takes as they are, and whose sum is `x`. The largest comes first.

    Below the highest precision, two pieces are enough: what they leave out is as little as a tensor core's sum loses.
    """
    bits = operand_bits(dtype, precision)
    if bits is None or (is_half(dtype) and x.dtype == dtype):
        return [x]
    rest, pieces = widen(x), []
    for _ in range(math.ceil((_FLOAT32_BITS + 1) / (bits + 1)) if precision == Precision.HIGHEST else 2):
        piece = _with_bits(rest, bits)
        pieces.append(piece.astype(dtype))
        rest = rest - piece
    return pieces


def _with_bits(x: Array, bits: int) -> Array:
    """Rounds to so many mantissa bits. XLA may drop a cast to a narrow type and back, but never this."""
    if jnp.iscomplexobj(x):
        return lax.complex(_with_bits(x.real, bits), _with_bits(x.imag, bits))
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=bits)
