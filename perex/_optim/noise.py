"""The keys of DP-SGD's noise, which must never repeat or be guessed."""

import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from perex._display import path_keys
from perex._numerics import PyTree, is_key, keep
from perex._stats.trees import statistic
from perex._tuning import current

_FINGERPRINT_ENTRIES = 1 << 16
_BLOCK_ENTRIES = 1 << 13


def seed_data(key: Any) -> Array:
    """The raw data of a key. An int keeps all its bits, where `jax.random.key` may keep only 32."""
    if not isinstance(key, (int, np.integer)):
        data = jax.random.key_data(key if is_key(key) else jax.random.wrap_key_data(key))
        if data.ndim != 1:
            raise ValueError(f"key must be one key or an int, but it is an array of {data.shape[:-1]} keys.")
        return data
    number = int(key)
    if not 0 <= number < 2**64:
        number = int.from_bytes(hashlib.sha256(str(number).encode()).digest()[:8])
    words = np.array(divmod(number, 2**32), np.uint32)
    return jnp.resize(words, jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape)


def _as_key(words: Sequence[Array]) -> Array:
    """A threefry key that depends on every word. Other generators split too weakly for this."""
    key = jax.random.wrap_key_data(jnp.stack(words[:2]), impl="threefry2x32")
    for word in words[2:]:
        key = jax.random.fold_in(key, word)
    return key


def fingerprint(params: PyTree) -> Array:
    """A hash of the bits of the smallest parameters, which is the same however they are sharded."""
    arrays = [jnp.asarray(x) for x in jax.tree.leaves(params) if isinstance(x, (jax.Array, np.ndarray, float))]
    total, entries = jnp.zeros((), jnp.uint32), 0
    for x in sorted((x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact) and x.size), key=jnp.size):
        if entries and entries + x.size > _FINGERPRINT_ENTRIES:
            break
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x).real.astype(jnp.float32), jnp.uint32)
        total, entries = total + bits.sum(dtype=jnp.uint32), entries + x.size
    return total


def advance(data: Array, count: Array, seed: Array, start: Array) -> tuple[Array, Array]:
    """The key for this call's noise, and the data to store for the next.

    The stored key moves on at every call, so a reset `count` repeats nothing. A state of zeros has no secret left, so
    it falls back on the `seed`. Either way a run begins again at count 0, and is then told from the last by `start`,
    a fingerprint of the parameters, which the noise has changed since.
    """
    is_zeroed = (data == 0).all()
    words = list(jnp.where(is_zeroed, seed, data))
    key = _as_key([*words, is_zeroed.astype(jnp.uint32), count.astype(jnp.uint32), jnp.where(count == 0, start, 0)])
    for_noise, following = jax.random.split(key)
    return for_noise, jax.random.bits(following, data.shape, jnp.uint32)


@statistic
def with_noise(sums: PyTree, deviation: Array, key: Array) -> PyTree:
    """Adds Gaussian noise to each real coordinate. Parameters of other names get other noise, also from one key."""

    def of_leaf(path: Any, x: Array) -> Array:
        return _with_noise(x, deviation, jax.random.fold_in(key, zlib.crc32(repr(path_keys(path)).encode())))

    return jax.tree.map_with_path(of_leaf, sums)


@jax.jit
def _with_noise(x: Array, deviation: Array, key: Array) -> Array:
    """Each row has a key of its own, so the noise is the same however many rows are drawn at a time."""
    gain, width = deviation.astype(x.dtype) * (2**0.5 if jnp.iscomplexobj(x) else 1), x.shape[-1:]

    def of_row(number: Array) -> Array:
        return gain * jax.random.normal(jax.random.fold_in(key, number), width, x.dtype)

    def of_rows(numbers: Array) -> Array:
        return jax.vmap(of_rows)(numbers) if numbers.ndim else of_row(numbers)

    rows = math.prod(x.shape[:-1])
    block = max(_BLOCK_ENTRIES // max(math.prod(width), 1), 1)
    if rows <= block or not current().fits_cache or current().devices > 1:
        return x + of_rows(jnp.arange(rows, dtype=jnp.uint32).reshape(x.shape[:-1]))

    # On a CPU, drawing takes several times the memory of what is drawn.
    def add_block(i: Array, total: Array) -> Array:
        start = jnp.minimum(i * block, rows - block)  # the last block overlaps the one before
        numbers = start + jnp.arange(block)
        fresh = keep(numbers >= i * block, of_rows(numbers.astype(jnp.uint32)))
        return lax.dynamic_update_slice_in_dim(total, lax.dynamic_slice_in_dim(total, start, block) + fresh, start, 0)

    return lax.fori_loop(0, math.ceil(rows / block), add_block, x.reshape(rows, *width)).reshape(x.shape)
