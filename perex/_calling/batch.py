"""Decides which arguments are the batch and which are random keys."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._analysis.keys import only_used_as_keys
from perex._calling.arguments import Arguments, Slot
from perex._numerics import is_key


def looks_like_key(x: Any) -> bool:
    """A scalar key, or what may be a raw `PRNGKey`."""
    return (is_key(x) and not x.ndim) or (getattr(x, "shape", None) in ((2,), (4,)) and x.dtype == jnp.uint32)


def mark_keys(arguments: Arguments, batch_positions: list[int], trace: Callable[[], Any]) -> None:
    """Marks the keys outside the batch, scalar ones anywhere, and raw ones that are used as nothing but keys."""
    for slot in arguments.slots:
        slot.is_key |= is_key(slot.value) and (slot.value.ndim == 0 or slot.position not in batch_positions)
    raw = [(i, slot) for i, slot in enumerate(arguments.slots) if looks_like_key(slot.value) and not slot.is_key]
    if raw:
        for (_, slot), flag in zip(raw, only_used_as_keys(trace(), [i for i, _ in raw]), strict=True):
            slot.is_key = flag


def mark_batch(arguments: Arguments, indices: list[int]) -> int:
    """Marks the arrays that have one entry for each example, and returns how many that is."""
    batch: list[Slot] = []
    for slot in (slot for i in indices for slot in arguments.of(i) if not slot.is_key):
        if isinstance(slot.value, numbers.Number) or (slot.traced and not slot.value.ndim):
            raise ValueError(
                f"The batch includes {slot.name}, which is a scalar and has no batch axis. Pass a value that all "
                "examples share by keyword, or list the batched arguments in batch_argnums. If it is an item of "
                "a list of examples, convert the list with np.asarray."
            )
        if slot.traced:
            slot.batched = True
            batch.append(slot)
    if not batch:
        raise ValueError(
            "The call has no batched array. Pass the data by position: keyword arguments are shared by all "
            "examples. To differentiate with respect to the data, name it in both argnums and batch_argnums."
        )
    for slot in batch:
        if slot.value.shape[0] != batch[0].value.shape[0]:
            raise ValueError(
                f"Batch sizes differ: {batch[0].name} has {batch[0].value.shape[0]} examples, but {slot.name} has "
                f"{slot.value.shape[0]}. Every positional argument outside argnums is split along axis 0. Pass what "
                "all examples share by keyword, or set argnums and batch_argnums."
            )
    return batch[0].value.shape[0]


def checked_mask(mask: Any, size: int) -> Array:
    mask = jnp.asarray(mask)
    if mask.shape != (size,) or (size != 0 and jnp.issubdtype(mask.dtype, jnp.inexact)):
        raise ValueError(
            f"example_mask must be {size} booleans, one for each example, but it is {mask.dtype}{list(mask.shape)}. "
            "To weight examples, multiply their losses by the weights."
        )
    return mask.astype(bool)


def split_key(key: Array, size: int) -> Array:
    """One key for each example. An array of keys, as in a stack of layers, is split key by key."""
    if is_key(key) and key.ndim:
        return jax.vmap(lambda k: split_key(k, size), out_axes=1)(key)
    return jax.random.split(key, size)
