"""A gradient that all examples have in common, such as that of a weight penalty."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, Notes, Role, static
from perex._numerics import abs2, widen


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Shared(Form):
    """M = T = 1. `right`, [K, 1, 1], is this example's multiple of `array`, which is stored once."""

    array: Array  # [K, 1, N]
    reason: str = static(default="")
    is_constant: bool = static(default=False)  # whether all examples are known to have the same multiple

    name = "shared"
    is_shared = True

    @property
    def kind(self) -> Hashable:
        return Shared if self.is_constant else self

    def width(self) -> int:
        return 0

    def dense(self) -> Array:
        return widen(self.right) * widen(self.array)

    def contract(self, v: Array) -> Array:
        return (self.dense() * v)[:, 0]

    def notes(self, entries: int) -> Notes:
        return Notes(self.name, self.reason)

    def times(self, scale: Array) -> Self:
        return replace(super().times(scale), is_constant=False)

    def times_shared(self, scale: Array) -> Self:
        return replace(self.times(scale), is_constant=self.is_constant)

    def join(self, others: Sequence[Self]) -> Self:
        total = sum((other.dense() for other in others), self.dense())
        return replace(self, right=jnp.ones(self.right.shape, jnp.float32), array=total)

    def along(self, role: Role, edit: Callable[[Array], Array]) -> Form:
        return replace(self, array=edit(self.array)) if role == "n" else super().along(role, edit)

    def mass(self) -> Array:
        return jnp.sum(abs2(self.right) * abs2(self.array).sum(-1, keepdims=True))

    def fold(self) -> Self:
        return replace(self, right=widen(self.right).sum(0))
