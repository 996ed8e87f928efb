"""Sums the rows of repeated ids, in a fixed order."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._numerics import keep, mix_bits
from perex._routines.products import is_half, product
from perex._tuning import current, without_rounding

_BLOCK = 8  # rows that one pass of the sum by sorting adds up


def sum_duplicates(ids: Array, rows: Array, height: int) -> tuple[Array, Array]:
    """Returns the distinct ids in order of first use, and their summed rows.

    `ids` lie in [0, height], where `height` is no row. There are min(len(ids), height) results;
    those left over have the id `height` and zero rows.
    """
    if not (len(ids) and height):
        return ids[:0], rows[:0]
    by_sorting = partial(_sum_by_sorting, height=height)
    if not current().hashes_ids:
        return by_sorting(ids, rows)
    return lax.platform_dependent(ids, rows, cpu=partial(_sum_by_scattering, height=height), default=by_sorting)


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


def _sum_by_scattering(ids: Array, rows: Array, height: int) -> tuple[Array, Array]:
    """Only a CPU's scatter-add takes repeated ids in a fixed order."""
    size, slots = min(len(ids), height), places_among_distinct(ids, height)
    distinct = jnp.full(size, height, ids.dtype).at[slots].set(ids, mode="drop")
    return distinct, jnp.zeros((size, rows.shape[1]), rows.dtype).at[slots].add(rows, mode="drop")


@partial(jax.jit, static_argnames="height")
def _sum_by_sorting(ids: Array, rows: Array, height: int) -> tuple[Array, Array]:
    """Sorts the ids into runs, and gathers each run's rows. No row is scattered or copied."""
    size, places = min(len(ids), height), jnp.arange(len(ids), dtype=jnp.int32)
    ids, order = lax.sort((ids, places), num_keys=1)
    begins_run = ((places == 0) | (ids != jnp.roll(ids, 1))) & (ids < height)
    _, starts = lax.sort((jnp.where(begins_run, order, len(ids)), places), num_keys=1)  # runs, in order of first use
    starts, is_real = starts[:size], places[:size] < begins_run.sum()
    return jnp.where(is_real, ids[starts], height), keep(is_real, _sums_to_end_of_run(ids, rows, order, starts))


def _sums_to_end_of_run(ids: Array, rows: Array, order: Array, starts: Array) -> Array:
    """For each of `starts`, a place in the sorted `ids`: the sum of `rows[order]` from there while the id lasts.

    The places are cut into blocks. What lies past the first block is the same problem again, with a row for each block.
    """
    block = len(ids) if len(ids) <= _BLOCK**2 else _BLOCK

    def within_block(starts: Array) -> Array:
        places = starts[:, None] + jnp.arange(block, dtype=jnp.int32)  # [starts, block]
        is_near = (places // block == places[:, :1] // block) & (places < len(ids))
        is_same = is_near & (ids.at[places].get(mode="clip") == ids[starts][:, None])
        picked = rows[order[jnp.where(is_same, places, places[:, :1])]]  # a place that is left out reads no new row
        return jnp.where(is_same[..., None], picked, 0).sum(1)

    if block == len(ids):
        return within_block(starts)
    heads = jnp.arange(0, len(ids), _BLOCK, dtype=jnp.int32)
    blocks = heads // _BLOCK
    from_heads = _sums_to_end_of_run(ids[::_BLOCK], lax.optimization_barrier(within_block(heads)), blocks, blocks)
    following = jnp.minimum(starts // _BLOCK + 1, len(heads) - 1)
    goes_on = (following * _BLOCK > starts) & (ids[following * _BLOCK] == ids[starts])
    return within_block(starts) + keep(goes_on, lax.optimization_barrier(from_heads)[jnp.where(goes_on, following, 0)])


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
