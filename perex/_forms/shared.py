"""A gradient that all examples have in common, such as that of a weight penalty."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, Role, static
from perex._numerics import abs2, widen


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Shared(Form):
    """M = T = 1. `right`, [K, 1, 1], is this example's multiple of `shared`, which is stored once."""

    shared: Array  # [K, 1, N]
    reason: str = static(default="")

    name = "shared"

    @property
    def kind(self) -> Hashable:
        return self

    def width(self) -> int:
        return 0

    def dense(self) -> Array:
        return widen(self.right) * widen(self.shared)

    def contract(self, v: Array) -> Array:
        return (self.dense() * v)[:, 0]

    def overlap(self, other: Form) -> Array | None:
        return None

    def along(self, role: Role, edit: Callable[[Array], Array]) -> Form:
        return replace(self, shared=edit(self.shared)) if role == "n" else super().along(role, edit)

    def mass(self) -> Array:
        return jnp.sum(abs2(self.right) * abs2(self.shared).sum(-1, keepdims=True))

    def fold(self) -> Self:
        return replace(self, right=widen(self.right).sum(0))
