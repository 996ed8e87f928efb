"""A matmul's weight gradient: activations ⊗ cotangents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from perex._forms.base import OTHER_SIDE, Form, Notes, Side, higher, pairs, static
from perex._numerics import abs2, widen
from perex._routines.products import like_factor, product, rounded, rounding_unit, summing_error, times_matrix
from perex._routines.reductions import quick_sum, sum_both
from perex._tuning import current


class Use(NamedTuple):
    """A run of positions that come from one use of the weight: `tokens` of them at each of a scan's `steps`."""

    activation: Side  # the other factor is the cotangent
    tokens: int
    steps: int = 1
    is_sum: bool = False  # whether the activation is a 1 that stands for a plain sum over positions

    @property
    def positions(self) -> int:
        return self.steps * self.tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Outer(Form):
    """Both factors are stored. The activation is on the left for `x @ w`, and on the right for `x @ w.T`."""

    left: Array  # [K, T, M]
    # The positions in order. It is empty where they have no such meaning, as in a sum over examples.
    uses: tuple[Use, ...] = static(default=(), kw_only=True)

    name = "outer"
    is_product = True

    def left_factor(self) -> Array:
        return self.left

    def transposed(self) -> "Outer | None":
        uses = tuple(use._replace(activation=OTHER_SIDE[use.activation]) for use in self.uses)
        return Outer(right=self.left, left=self.right, precision=self.precision, uses=uses)

    def width(self) -> int:
        return self.left.shape[-1] + self.right.shape[-1]

    def multiply_adds(self, entries: int) -> int:
        return self.positions * entries

    def notes(self, entries: int) -> Notes:
        return Notes(self.name, multiply_adds=self.multiply_adds(entries))

    def by_activation(self) -> dict[Side, Form]:
        sides = np.repeat([use.activation for use in self.uses], [use.positions for use in self.uses])
        if len(set(sides)) < 2:
            return {self.uses[0].activation: self} if self.uses else {}

        def part(side: Side) -> Form:
            left, right = (x[:, np.flatnonzero(sides == side)] for x in (self.left_factor(), self.right))
            uses = tuple(use for use in self.uses if use.activation == side)
            return Outer(right=right, left=left, precision=self.precision, uses=uses)

        return {side: part(side) for side in OTHER_SIDE}

    @property
    def is_sum(self) -> bool:
        return any(use.is_sum for use in self.uses)

    def fold(self) -> Self:
        steps = len(self.right)
        if len(self.uses) == 1:
            return replace(super().fold(), uses=(self.uses[0]._replace(steps=steps * self.uses[0].steps),))
        return replace(super().fold(), uses=self.uses * steps)

    def without_history(self) -> Self:
        return replace(self, uses=())

    def over_batch(self) -> Form:
        return self.without_history().fold()

    def join(self, others: Sequence[Self]) -> Self:
        forms = (self, *others)
        uses = tuple(use for form in forms for use in form.uses) if all(form.uses for form in forms) else ()
        return replace(super().join(others), uses=uses)

    def dense(self) -> Array:
        return self._multiplied_out(stored=False)

    def stored(self) -> Array:
        return self._multiplied_out(stored=True)

    def _multiplied_out(self, stored: bool) -> Array:
        left, right = self.left, self.right
        if self.positions == 1:
            return jnp.swapaxes(widen(left), 1, 2) * widen(right)
        if left.dtype != right.dtype and 1 in (left.shape[-1], right.shape[-1]) and not current().sums_by_products:
            return jnp.sum(widen(left)[..., None] * widen(right)[:, :, None], axis=1)  # one factor is already summed
        return product("ktm,ktn->kmn", left, right, self.precision, stored=stored)

    def contract(self, v: Array) -> Array:
        left = self.left_factor()
        return jnp.sum(product("ktm,kmn->ktn", left, like_factor(v, left), self.precision) * widen(self.right), axis=1)

    def left_sums(self) -> Array:
        """Σₘ left[k, t, m], as [K, T]."""
        return widen(self.left).sum(-1)

    def column_sums(self) -> Array:
        return jnp.sum(self.left_sums()[..., None] * widen(self.right), axis=1)

    def overlap(self, other: Form) -> Array | None:
        if not other.is_product:
            return None
        return pairs(self.left_factor(), other.left_factor(), higher(self.precision, other.precision))

    def left_times(self, rows: Callable[[Array], Array]) -> Array:
        left = self.left_factor()
        return times_matrix(left, rows(jnp.arange(left.shape[-1])), self.precision)

    def along_left(self, edit: Callable[[Array], Array]) -> Form:
        return Outer(right=self.right, left=edit(self.left_factor()), precision=self.precision, uses=self.uses)

    @property
    def _left_is_smaller(self) -> bool:
        """Of two equal factors over several positions this takes the left, often the input of several weights."""
        return self.left.size < self.right.size + (self.positions > 1)

    @property
    def _scaled_side(self) -> Side:
        """An accelerator scales the smaller factor, because it has to write the scaled one out."""
        return "left" if self._left_is_smaller and not current().fits_cache else "right"

    def _scaled(self, scale: Array) -> tuple[Array, Array]:
        """The factor that takes a scale, as it is and scaled in float32 or wider."""
        factor = getattr(self, self._scaled_side)
        by_matrix = jnp.reshape(scale, (-1,) + (1,) * (factor.ndim - 1)) if jnp.ndim(scale) else scale
        return factor, widen(factor) * by_matrix

    def times(self, scale: Array) -> Self:
        factor, scaled = self._scaled(scale)
        return self._with_factor(self._scaled_side, like_factor(scaled, factor))

    def times_rounded(self, scale: Array) -> Self:
        factor, scaled = self._scaled(scale)
        return self._with_factor(self._scaled_side, rounded(scaled, factor.dtype, self.precision))

    def underflow(self, scale: Array) -> Array:
        factor, scaled = self._scaled(scale)
        if factor.dtype != jnp.float16:
            return super().underflow(scale)
        most = (float(jnp.finfo(jnp.float16).smallest_subnormal) / 2) ** 2
        squares = abs2(scaled)
        return jnp.minimum(squares, most).sum() / jnp.maximum(squares.sum(), jnp.finfo(squares.dtype).tiny)

    def consolidated(self) -> Self:
        form = self._with_rounded(OTHER_SIDE[self._scaled_side])
        # XLA would otherwise compute a factor afresh in each matmul that reads it. Stacks and images are stored anyway.
        is_read_often = self.positions > 1 and self.left.shape[:-1] == (1, self.positions) and self.rounding_unit
        return jax.tree.map(lax.optimization_barrier, form) if is_read_often else form

    def balanced(self, gain: Array) -> Self:
        left = widen(self.left)
        # Images have no axis of positions, so they get one size for each matrix.
        first_axis = 2 if left.ndim == 3 else 1
        largest = jnp.abs(left).max(tuple(range(first_axis, left.ndim)), keepdims=True)
        right = widen(self.right) * largest.reshape(len(left), -1, 1) * gain
        return replace(self, left=left / jnp.where(largest > 0, largest, 1), right=right)

    def rounded(self) -> Self:
        return self._with_rounded(self._scaled_side)

    def _with_rounded(self, side: Side) -> Self:
        factor = getattr(self, side)
        return self._with_factor(side, rounded(factor, factor.dtype, self.precision))

    def _with_factor(self, side: Side, factor: Array) -> Self:
        return replace(self, left=factor) if side == "left" else replace(self, right=factor)

    @property
    def rounding_unit(self) -> float:
        return max(rounding_unit(x.dtype, self.precision) for x in (self.left, self.right))

    @property
    def gram_error(self) -> float:
        if self.positions == 1:  # the norm takes no matmul
            return 0.0
        n = self.right.shape[-1]
        sides = (self.left, self.width() - n), (self.right, n)
        return sum(summing_error(x.dtype, self.precision, length) for x, length in sides)

    def without(self, rows: Array, columns: Array) -> Self:
        form = super().without(rows, columns)
        return replace(form, left=jnp.where(rows, 0, self.left)) if self.left.ndim == 3 else form

    def real(self) -> Self:
        imaginary = replace(self, left=self.left.imag, right=-self.right.imag)
        return replace(self, left=self.left.real, right=self.right.real).join([imaginary])

    def mass(self) -> Array:
        return quick_sum(self._with_underflow(abs2(self.left_factor()).sum(-1), abs2(self.right).sum(-1)))

    def squared_norm(self) -> tuple[Array, Array]:
        if self.positions == 1:
            a, b = abs2(self.left_factor()).sum(-1), abs2(self.right).sum(-1)
        else:
            a, b = cast(Array, self.overlap(self)), pairs(self.right, self.right, self.precision)
        return sum_both((a * b).real, self._with_underflow(jnp.abs(a), jnp.abs(b)))

    def _with_underflow(self, left: Array, right: Array) -> Array:
        """left · right, allowing for squares that underflowed, which a huge other factor would bring back."""
        info, n = jnp.finfo(left.dtype), self.right.shape[-1]
        lost = float(info.tiny) / float(info.eps)
        return (left + (self.width() - n) * lost) * (right + n * lost)

    def minus(self, other: Self) -> Self:
        # a⊗g − b⊗h = a⊗(g − h) + (a − b)⊗h
        apart = like_factor(widen(self.left) - widen(other.left), self.left)
        return replace(super().minus(other), uses=()).join([replace(other, left=apart)])
