"""What per-example gradients remember of where they came from, also when they are plain arrays."""

import collections
import math
import weakref
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._mesh import StandIn
from perex._numerics import leading

# How the loss of a batch is made of the examples' own: as a multiple of their sum, as a sum over a count of tokens, as
# a function of such a number, or as a sum beside a shared term that the batch weighs otherwise than one example does.
Pooling = Literal["sum", "count", "function", "lopsided"]

# The signs of the first zeros of a masked example. Arithmetic does not give zeros these signs.
_SIGNS = np.array([int(bit) for bit in f"{0x9E3779B9:032b}"], bool)


class Source(NamedTuple):
    """What an optimizer must know about the loss."""

    pooling: Pooling = "sum"
    interacts: bool = False  # whether the examples exchanged data through `axis_name`


_ARRAYS: dict[Source, weakref.WeakValueDictionary[int, Any]] = collections.defaultdict(weakref.WeakValueDictionary)
_MEANS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def remember(x: Any, source: Source) -> Any:
    """An array has no place for its source, so for one this holds for the very same object, and not across `jit`."""
    if isinstance(x, StandIn):
        return replace(x, source=source)  # type: ignore[type-var]
    if source != Source():
        _ARRAYS[source][id(x)] = x
    return x


def source_of(x: Any) -> Source:
    known = (source for source, arrays in _ARRAYS.items() if arrays.get(id(x)) is x)
    return getattr(x, "source", None) or next(known, Source())


def note_mean(x: Array) -> Array:
    """Lets `grad_stats` refuse to add up this very array, a mean over examples."""
    _MEANS[id(x)] = x
    return x


def is_mean(x: Any) -> bool:
    return _MEANS.get(id(x)) is x


def with_mask(x: Array, valid: Array) -> Array:
    """Writes the mask into gradients, [B, ...], that are zero for masked examples, as the signs of those zeros."""
    size = math.prod(x.shape[1:])
    if not jnp.issubdtype(x.dtype, jnp.floating) or size < 2:
        return x
    rows, signs = x.reshape(len(x), size), _SIGNS[:size]
    head = rows[:, : len(signs)]
    # A real example's zeros are made positive, in a way that keeps their derivative.
    sign = jax.lax.stop_gradient(jnp.where((head == 0) & (jnp.signbit(head) != (~valid[:, None] & signs)), -1, 1))
    flipped = jax.lax.stop_gradient(head * sign.astype(x.dtype))
    head = _with_derivative_of(flipped, head)
    return rows.at[:, : len(signs)].set(head).reshape(x.shape)


@jax.custom_jvp
def _with_derivative_of(value: Array, other: Array) -> Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def valid_of(arrays: list[Array]) -> Array:
    """[B]: False for the examples that `with_mask` marked in all of these gradients."""
    heads = [x.reshape(len(x), math.prod(x.shape[1:]))[:, : len(_SIGNS)] for x in arrays]
    heads = [x for x in heads if jnp.issubdtype(x.dtype, jnp.floating) and x.shape[1] > 1]
    if not heads:
        return jnp.ones(len(arrays[0]), bool)
    head, signs = jnp.concatenate(heads, 1), np.concatenate([_SIGNS[: x.shape[1]] for x in heads])
    is_negative_zero = (head == 0) & jnp.signbit(head)
    marked = ((head == 0) & (is_negative_zero == signs)).all(1)
    # Gradients from elsewhere may have zeros of any sign, and then no mark is believed.
    return ~marked | (is_negative_zero & ~leading(marked, head)).any()
