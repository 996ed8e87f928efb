"""Sums the rows of repeated ids, in a fixed order."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._numerics import mix_bits
from perex._routines.products import is_half, product
from perex._tuning import current, without_rounding


def sum_duplicates(ids: Array, rows: Array, height: int) -> tuple[Array, Array]:
    """Returns the distinct ids in order of first use, and their summed rows.

    `ids` lie in [0, height], where `height` is no row. There are min(len(ids), height) results;
    those left over have the id `height` and zero rows.
    """
    size, slots = min(len(ids), height), places_among_distinct(ids, height)
    distinct = jnp.full(size, height, ids.dtype).at[slots].set(ids, mode="drop")
    empty = jnp.zeros((size, rows.shape[1]), rows.dtype)
    return distinct, lax.platform_dependent(empty, rows, slots, cpu=_sum_in_sequence, default=_sum_in_pairs)


def sum_duplicates_in_place(ids: Array, rows: Array, height: int, precision: lax.Precision) -> tuple[Array, Array]:
    """For a few ids, [K, T], and their rows, [K, T, N]: each id's first use gets the sum, and the others no row."""
    same = ids[:, :, None] == ids[:, None, :]
    first = ~jnp.tril(same, -1).any(-1)
    picks = (same & first[..., None]).astype(rows.dtype if is_half(rows.dtype) else jnp.bfloat16)
    with without_rounding():  # the model adds these rows up with no matmul, and so loses no digit of them
        return jnp.where(first, ids, height), product("kts,ksn->ktn", picks, rows, precision)


def places_among_distinct(ids: Array, height: int) -> Array:
    """Numbers the distinct ids in order of first use. The id `height` gets min(len(ids), height)."""
    first = _first_uses_by_hashing(ids[None])[0] if current().hashes_ids else _first_uses_by_sorting(ids)
    is_new = (first == jnp.arange(len(ids), dtype=jnp.int32)) & (ids < height)
    return jnp.where(ids < height, jnp.cumsum(is_new, dtype=jnp.int32)[first] - 1, min(len(ids), height))


def _sum_in_sequence(empty: Array, rows: Array, slots: Array) -> Array:
    return empty.at[slots].add(rows, mode="drop")


def _sum_in_pairs(empty: Array, rows: Array, slots: Array) -> Array:
    """An accelerator's scatter-add takes repeated ids in any order, so sum them before it."""

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return b[0], jnp.where((a[0] == b[0])[:, None], a[1] + b[1], b[1])

    order = jnp.argsort(slots, stable=True)
    slots, running = lax.associative_scan(combine, (slots[order], rows[order]))
    last = jnp.concatenate([slots[1:] != slots[:-1], jnp.ones(1, bool)])
    return empty.at[jnp.where(last, slots, len(empty))].set(running, mode="drop")


def _first_uses_by_sorting(ids: Array) -> Array:
    """For each place, the first place with the same id."""
    places = jnp.arange(len(ids), dtype=jnp.int32)
    ids, order = lax.sort((ids, places), num_keys=1)
    run_starts = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), places, 0))
    return places.at[order].set(order[run_starts], unique_indices=True)


@jax.custom_batching.custom_vmap
def _first_uses_by_hashing(ids: Array) -> Array:
    """The same, for each row of `ids`. On a CPU, hashing is several times quicker than a sort.

    The first place in each bucket settles its id. Ids that collided with it try again with another hash.
    """
    n = ids.shape[1]
    places, buckets = jnp.arange(n, dtype=jnp.int32), 1 << (4 * n).bit_length()

    def of_row(salt: Array, ids: Array, first: Array) -> Array:
        bucket = (mix_bits(ids.astype(jnp.uint32) ^ salt) & (buckets - 1)).astype(jnp.int32)
        table = jnp.full(buckets, n - 1, jnp.int32).at[jnp.where(first < 0, bucket, buckets)].min(places, mode="drop")
        winner = table[bucket]
        return jnp.where((first < 0) & (ids[winner] == ids), winner, first)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        salt, first = state
        found = (
            of_row(salt, ids[0], first[0])[None] if len(ids) == 1 else jax.vmap(of_row, (None, 0, 0))(salt, ids, first)
        )
        return mix_bits(salt + 1), found

    return lax.while_loop(lambda state: (state[1] < 0).any(), attempt, (jnp.uint32(0), jnp.full_like(ids, -1)))[1]


@_first_uses_by_hashing.def_vmap
def _as_more_rows(size: int, is_mapped: list[bool], ids: Array) -> tuple[Array, bool]:
    """One loop serves all rows. `checkify` cannot go through a loop that is mapped."""
    return _first_uses_by_hashing(ids.reshape(size * ids.shape[1], ids.shape[2])).reshape(ids.shape), True
