"""Lookups whose backward rule is one scatter-add."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from perex._forms.sparse_rows import row_ids
from perex._mesh import manual_axes, vary
from perex._numerics import safe_sqrt, wide_dtype, widen


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _take(table: Array, ids: Array, height: int) -> Array:
    return table.at[ids].get(mode="fill", fill_value=0)


def _take_forward(table: Array, ids: Array, height: int) -> tuple[Array, Array]:
    return _take(table, ids, height), ids


def _take_backward(height: int, ids: Array, cotangent: Array) -> tuple[Array, None]:
    rows = widen(cotangent)  # a bfloat16 sum stalls at 256
    table = jnp.zeros((height, *rows.shape[ids.ndim :]), rows.dtype)
    return table.at[ids].add(rows, mode="drop").astype(cotangent.dtype), None


_take.defvjp(_take_forward, _take_backward)


def _is_padding(ids: Any, padding_id: int | None) -> Any:
    info = jnp.iinfo(ids.dtype)
    possible = padding_id is not None and info.min <= padding_id <= info.max
    return ids == np.asarray(padding_id, ids.dtype) if possible else np.zeros(ids.shape, bool)


def _lookup(table: ArrayLike, ids: Any, padding_id: int | None) -> tuple[Array, Array]:
    table, ids = jnp.asarray(table), ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if not table.ndim or not jnp.issubdtype(table.dtype, jnp.inexact):
        raise TypeError(
            f"The table must be a floating-point array [rows, ...], but it is {table.dtype}{list(table.shape)}."
        )
    rows, padding = row_ids(ids, len(table)), jnp.asarray(_is_padding(ids, padding_id))
    table = vary(table, manual_axes([jax.typeof(rows)]))
    found = _take(table, jnp.where(padding, len(table), rows), len(table))
    wrong = (rows == len(table)) & ~padding
    return jnp.where(jnp.expand_dims(wrong, range(wrong.ndim, found.ndim)), jnp.nan, found), padding


def embedding_lookup(table: ArrayLike, ids: ArrayLike, *, padding_id: int | None = None) -> Array:
    """`table[ids]`, with gradients summed in float32 or wider.

    Args:
        table: `[rows, ...]`.
        ids: Integers of any shape. One outside `[0, rows)` reads NaN and trains nothing: negative ids do not wrap
            round.
        padding_id: An id that reads zeros and trains nothing. It may lie outside the table, as −1 does.

    Returns:
        The rows, `[*ids.shape, ...]`.

    Examples:
        >>> perex.embedding_lookup(jnp.array([[1.0], [2.0]]), jnp.array([1, -1]), padding_id=-1).tolist()
        [[2.0], [0.0]]
    """
    return _lookup(table, ids, padding_id)[0]


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    combiner: Literal["sum", "mean", "sqrtn"] = "sum",
    padding_id: int | None = None,
) -> Array:
    """A weighted sum of rows, Σₜ wₜ · table[idsₜ], over the last axis of `ids`.

    Args:
        table: `[rows, ...]`.
        ids: As for `embedding_lookup`.
        weights: One for each id. By default, ones.
        combiner: `"mean"` divides by Σ wₜ and `"sqrtn"` by √(Σ wₜ²), both without the padding.
        padding_id: An id to leave out. A bag of nothing but padding is zero.

    Returns:
        One row for each bag, `[*ids.shape[:-1], ...]`.

    Examples:
        >>> table, ids = jnp.array([[1.0], [3.0]]), jnp.array([0, 1, -1])
        >>> perex.embedding_bag(table, ids, combiner="mean", padding_id=-1).tolist()
        [2.0]
    """
    if combiner not in ("sum", "mean", "sqrtn"):
        raise ValueError(f"combiner must be 'sum', 'mean' or 'sqrtn'; got {combiner!r}.")
    rows, padding = _lookup(table, ids, padding_id)
    if not padding.ndim or (weights is not None and np.shape(weights) != padding.shape):
        raise ValueError(
            f"ids need a last axis that runs over each bag, and weights the same shape; got {padding.shape} "
            f"and {None if weights is None else np.shape(weights)}."
        )
    w = jnp.where(padding, 0, 1 if weights is None else jnp.asarray(weights)).astype(wide_dtype(rows.dtype))
    w, axis = jnp.expand_dims(w, range(w.ndim, rows.ndim)), w.ndim - 1
    total = jnp.sum(widen(rows) * w, axis)
    if combiner != "sum":
        size = w.sum(axis) if combiner == "mean" else safe_sqrt(jnp.sum(w * w, axis))
        total = total / jnp.where(size == 0, 1, size)
    return total.astype(rows.dtype)
