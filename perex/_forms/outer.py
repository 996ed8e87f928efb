"""A matmul's weight gradient: activations ⊗ cotangents."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, pairs
from perex._numerics import abs2, einsum, quick_sum, widen


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Outer(Form):
    left: Array  # [K, T, M]

    name = "outer"

    def unfolded(self) -> Array:
        """The left factor as [K, T, M]."""
        return self.left

    def swapped(self) -> "Outer":
        """The transposed matrices."""
        return Outer(right=self.unfolded(), left=self.right)

    def width(self) -> int:
        return self.left.shape[-1] + self.right.shape[-1]

    def dense(self) -> Array:
        left, right = widen(self.unfolded()), widen(self.right)
        if self.positions == 1:
            return jnp.swapaxes(left, 1, 2) * right
        return einsum("ktm,ktn->kmn", left, right)

    def contract(self, v: Array) -> Array:
        return jnp.sum(einsum("ktm,kmn->ktn", widen(self.unfolded()), v) * widen(self.right), axis=1)

    def overlap(self, other: Form) -> Array | None:
        return pairs(self.unfolded(), other.unfolded()) if isinstance(other, Outer) else None

    def left_times(self, rows: Callable[[Array], Array]) -> Array:
        left = widen(self.unfolded())
        return einsum("ktm,md->ktd", left, rows(jnp.arange(left.shape[-1])))

    def along_left(self, edit: Callable[[Array], Array]) -> Form:
        return Outer(right=self.right, left=edit(self.unfolded()))

    def real(self) -> Self:
        imaginary = replace(self, left=self.left.imag, right=-self.right.imag)
        return replace(self, left=self.left.real, right=self.right.real).join([imaginary])

    def mass(self) -> Array:
        return self._product(abs2(self.unfolded()).sum(-1), abs2(self.right).sum(-1))

    def squared_norm(self) -> tuple[Array, Array]:
        if self.positions == 1:
            a, b = abs2(self.unfolded()).sum(-1), abs2(self.right).sum(-1)
        else:
            a, b = cast(Array, self.overlap(self)), pairs(self.right, self.right)
        return quick_sum(a * b).real, self._product(jnp.abs(a), jnp.abs(b))

    def _product(self, left: Array, right: Array) -> Array:
        """Σ left · right, allowing for squares that underflowed, which a huge other factor would bring back."""
        info, n = jnp.finfo(left.dtype), self.right.shape[-1]
        lost = float(info.tiny) / float(info.eps)
        return quick_sum((left + (self.width() - n) * lost) * (right + n * lost))

    def minus(self, other: Self) -> Self:
        # a⊗g − b⊗h = a⊗(g − h) + (a − b)⊗h
        return super().minus(other).join([replace(other, left=widen(self.left) - widen(other.left))])
