"""A gradient that is the same all along some axes, as that of a mean over them is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, Role, static
from perex._forms.outer import Outer
from perex._numerics import abs2, widen
from perex._routines.reductions import sum_over


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Broadcast(Form):
    """T = 1, and `left` is all ones: each of the `height` rows is `right`.

    A standardised weight's gradient has two such terms beside its factors: one from the mean, and one from the
    variance, which the centred weight multiplies entry by entry.
    """

    height: int = static()

    name = "broadcast"
    is_uniform = True

    def width(self) -> int:
        return self.right.shape[-1]

    def dense(self) -> Array:
        return jnp.broadcast_to(widen(self.right), (len(self.right), self.height, self.width()))

    def contract(self, v: Array) -> Array:
        return widen(self.right[:, 0]) * widen(v).sum(1)

    def column_sums(self) -> Array:
        return self.height * widen(self.right[:, 0])

    def left_times(self, rows: Callable[[Array], Array]) -> Array:
        return rows(jnp.arange(self.height)).sum(0)[None, None]

    def along_left(self, edit: Callable[[Array], Array]) -> Form:
        ones = jnp.ones((len(self.right), 1, self.height), jnp.float32)
        return Outer(right=self.right, left=edit(ones), precision=self.precision)

    def reordered(self, role: Role, edit: Callable[[Array], Array]) -> Form:
        return self if role == "m" else self.along(role, edit)

    def mass(self) -> Array:
        return self.height * abs2(self.right).sum()

    def fold(self) -> Self:
        return replace(self, right=sum_over(widen, self.right))

    def join(self, others: Sequence[Self]) -> Self:
        return replace(self, right=sum((widen(other.right) for other in others), widen(self.right)))
