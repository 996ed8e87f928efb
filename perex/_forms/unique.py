"""Sums the rows of repeated ids, in a fixed order."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def sum_duplicates(ids: Array, rows: Array, height: int) -> tuple[Array, Array]:
    """Returns the distinct ids in rising order and their summed rows.

    `ids` lie in [0, height], where `height` is no row. There are min(len(ids), height) results;
    those left over have the id `height` and zero rows.
    """
    size = min(len(ids), height)
    order = _stable_argsort(ids, height)
    ids = ids[order]
    starts = jnp.concatenate([jnp.ones(1, bool), ids[1:] != ids[:-1]])
    slots = jnp.where(ids < height, jnp.cumsum(starts, dtype=jnp.int32) - 1, size)
    distinct = jnp.full(size, height, ids.dtype).at[slots].set(ids, mode="drop")
    empty = jnp.zeros((size, rows.shape[1]), rows.dtype)
    summed = lax.platform_dependent(empty, rows, order, slots, cpu=_sum_in_sequence, default=_sum_in_pairs)
    return distinct, summed


def _sum_in_sequence(empty: Array, rows: Array, order: Array, slots: Array) -> Array:
    slot_of_row = jnp.zeros_like(slots).at[order].set(slots, unique_indices=True)
    return empty.at[slot_of_row].add(rows, mode="drop")


def _sum_in_pairs(empty: Array, rows: Array, order: Array, slots: Array) -> Array:
    """An accelerator's scatter-add takes repeated ids in any order, so sum them before it."""

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where((a[0] == b[0])[:, None], a[1] + b[1], b[1])

    _, running = lax.associative_scan(combine, (slots, rows[order]))
    last = jnp.concatenate([slots[1:] != slots[:-1], jnp.ones(1, bool)])
    return empty.at[jnp.where(last, slots, len(empty))].set(running, mode="drop")


def _stable_argsort(ids: Array, largest: int) -> Array:
    """A radix sort on words that pack a digit with a position.

    XLA sorts one array several times faster than it sorts keys with values.
    """
    position_bits = max(1, (len(ids) - 1).bit_length())
    digit_bits = 32 - position_bits
    positions = lax.iota(jnp.uint32, len(ids))
    order = positions.astype(jnp.int32)
    for shift in range(0, largest.bit_length(), digit_bits):
        words = (ids[order].astype(jnp.uint32) >> shift) << position_bits | positions
        ranks = jax.lax.sort(words, is_stable=False) & ((1 << position_bits) - 1)
        order = order[ranks.astype(jnp.int32)]
    return order
