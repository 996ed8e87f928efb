"""What the optimizers that take per-example gradients share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._display import path_keys
from perex._forms.clipped import is_clipped_sum
from perex._forms.layout import Shape
from perex._forms.provenance import Source, source_of
from perex._mesh import is_stand_in
from perex._numerics import PyTree
from perex._stats.trees import flatten_deferred


def rank_record(params: PyTree) -> Array:
    """An array whose *length* records the parameters' total rank.

    An optimizer is not always shown the parameters again, and a length, unlike a value, is known
    when tracing and survives a checkpoint.
    """
    return jnp.zeros(1 + sum(jnp.ndim(x) for x in jax.tree.leaves(params) if _is_float(x)), jnp.int8)


def _is_float(x: Any) -> bool:
    return isinstance(x, (float, complex)) or (hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact))


class Shapes:
    """Checks that an optimizer's updates are `[B, *param]`, by the parameters that it was made for or is shown."""

    def __init__(self, name: str, *, takes_clipped_sums: bool = False) -> None:
        self.name, self.takes_clipped_sums = name, takes_clipped_sums
        self.seen: list[dict[tuple[str, ...], Any]] = []  # one optimizer may serve several models

    def note(self, params: PyTree) -> None:
        if _types(params) not in self.seen:
            self.seen.append(_types(params))

    def known(self, params: PyTree) -> list[dict[tuple[str, ...], Any]]:
        """The type of each parameter by its path, for each model that the updates may be of."""
        return self.seen if params is None else [_types(params)]

    def check(self, updates: PyTree, record: Array, params: PyTree) -> None:
        """Refuses an averaged gradient, even one whose first axes happen to agree."""
        message = (
            f"perex.optim.{self.name} needs each example's gradient, with leaves [B, *param.shape], but got an "
            "averaged one, one with the examples on another axis, or one of other parameters. Compute it with "
            f"{'perex.clipped_sum or ' if self.takes_clipped_sums else ''}perex.factored_grad in place of jax.grad, "
            "and put this optimizer first in any chain."
        )
        leaves, structure = jax.tree.flatten(updates, is_leaf=is_clipped_sum)
        try:
            if not (self.takes_clipped_sums and leaves and all(map(is_clipped_sum, leaves))):
                leaves, structure = flatten_deferred(updates)
        except ValueError as error:
            raise ValueError(message) from error
        got = _shapes(_types(structure.unflatten(jax.ShapeDtypeStruct(x.leaf_shape, x.dtype) for x in leaves)))
        known = list(map(_shapes, self.known(params)))
        is_known = not known or any(list(got.values()) == list(x.values()) or got.items() <= x.items() for x in known)
        if 1 + sum(map(len, got.values())) != len(record) or not is_known:
            raise ValueError(message)


def _types(params: PyTree) -> dict[tuple[str, ...], Any]:
    floats = [(path, x) for path, x in jax.tree.leaves_with_path(params) if _is_float(x)]
    return {path_keys(path): jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for path, x in floats}


def _shapes(types: dict[tuple[str, ...], Any]) -> dict[tuple[str, ...], Shape]:
    return {path: x.shape for path, x in types.items()}


def refuse_unused(extra: dict[str, Any], *names: str) -> None:
    """Optax ignores a keyword that no optimizer takes, and a mask that is ignored would let padding count."""
    for name in extra.keys() & names:
        raise TypeError(
            f"This optimizer's update takes no {name}=. Give example_mask= to the transform that makes the gradients, "
            "and scale an example's loss to weigh it."
        )


def sources(updates: PyTree) -> set[Source]:
    """What is known of the losses that the gradients are of."""
    return set(map(source_of, jax.tree.leaves(updates, is_leaf=is_stand_in)))


def in_own_dtype(result: PyTree, updates: PyTree) -> PyTree:
    """Casts to the parameters' dtypes, as `jax.grad` would, so that an optimizer's state keeps its own."""
    leaves, structure = jax.tree.flatten(updates, is_leaf=is_stand_in)

    def cast(x: Array, dtype: Any) -> Array:
        return (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)

    return structure.unflatten(
        cast(x, jax.dtypes.canonicalize_dtype(leaf.dtype))
        for x, leaf in zip(jax.tree.leaves(result), leaves, strict=True)
    )
