"""The gradient of a stack of experts, where each token adds to its own expert's matrix."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, pairs, static
from perex._forms.outer import Outer
from perex._numerics import abs2, widen
from perex._routines.experts import sum_by_expert
from perex._routines.products import like_factor
from perex._routines.reductions import quick_sum


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Routed(Outer):
    """The M rows are `count` blocks of m. `left`, [K, T, m], holds the one block of each position that is not zero."""

    experts: Array  # [K, T]
    count: int = static()

    name = "routed"

    @property
    def kind(self) -> Hashable:
        return Routed, self.count, self.precision

    @property
    def has_squares(self) -> bool:
        return False

    def left_factor(self) -> Array:
        is_chosen = self.experts[..., None] == jnp.arange(self.count)  # [K, T, count]
        return jnp.where(is_chosen[..., None], self.left[:, :, None], 0).reshape(*self.experts.shape, -1)

    def transposed(self) -> None:
        return None

    def _multiplied_out(self, stored: bool) -> Array:
        return Outer(right=self.right, left=self.left_factor(), precision=self.precision)._multiplied_out(stored)

    def overlap(self, other: Form) -> Array | None:
        if other.kind != self.kind:
            return super().overlap(other)
        other = cast(Routed, other)
        same_expert = self.experts[:, :, None] == other.experts[:, None, :]
        return jnp.where(same_expert, pairs(self.left, other.left, self.precision), 0)

    def mass(self) -> Array:
        return quick_sum(self._with_underflow(abs2(self.left).sum(-1), abs2(self.right).sum(-1)))

    def without(self, rows: Array, columns: Array) -> Self:
        is_dropped = rows.reshape(self.count, -1).at[self.experts].get(mode="clip")  # [K, T, m]
        return replace(self, left=jnp.where(is_dropped, 0, self.left), right=jnp.where(columns, 0, self.right))

    def minus(self, other: Self) -> Self:
        # Where the experts agree, this is the difference of any product. Elsewhere it is a⊗g + (−b)⊗h.
        agree = (self.experts == other.experts)[..., None]
        right = like_factor(widen(self.right) - jnp.where(agree, widen(other.right), 0), self.right)
        left = like_factor(jnp.where(agree, widen(self.left), 0) - widen(other.left), self.left)
        return replace(self, right=right, uses=()).join([replace(other, left=left)])

    def over_batch(self) -> Form:
        folded = self.without_history().fold()
        return BatchRouted(
            folded.right, folded.left, experts=folded.experts, count=self.count, precision=self.precision
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BatchRouted(Routed):
    """The sum over a batch. It is multiplied out once, so it can take a ragged product, which `vmap` cannot map."""

    def _multiplied_out(self, stored: bool) -> Array:
        def of_matrix(arrays: tuple[Array, Array, Array]) -> Array:
            return sum_by_expert(*arrays, self.count, self.precision).reshape(-1, self.right.shape[-1])

        return jax.lax.map(of_matrix, (self.left, self.right, self.experts))
