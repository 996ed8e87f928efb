"""A gradient that is stored whole."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, Notes, static
from perex._numerics import abs2, widen
from perex._routines.reductions import sum_over
from perex._tuning import current


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dense(Form):
    """M = T = 1, and `right` holds the entries."""

    history: Notes = static(default=Notes())

    name = "dense"
    is_array = True

    @property
    def kind(self) -> Hashable:
        return Dense

    def width(self) -> int:
        return self.right.shape[-1]

    def notes(self, entries: int) -> Notes:
        return self.history

    def dense(self) -> Array:
        return widen(self.right)

    def stored(self) -> Array:
        return self.right if current().products == "native" and self.right.dtype == jnp.bfloat16 else self.dense()

    def contract(self, v: Array) -> Array:
        return (self.dense() * v)[:, 0]

    def overlap(self, other: Form) -> Array | None:
        return jnp.ones((1, 1, 1), jnp.float32)

    def mass(self) -> Array:
        return abs2(self.right).sum()

    def fold(self) -> Self:
        return replace(self, right=sum_over(widen, self.right))

    def join(self, others: Sequence[Self]) -> Self:
        return replace(self, right=sum((widen(other.right) for other in others), widen(self.right)))
