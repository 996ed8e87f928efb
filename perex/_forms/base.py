"""What every form provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from perex._numerics import abs2, widen
from perex._routines.products import like_factor, product

Role = Literal["k", "m", "n"]
Side = Literal["left", "right"]
OTHER_SIDE: dict[Side, Side] = {"left": "right", "right": "left"}


class Unfactorable(Exception):
    """An operation has no exact counterpart on a form's factors."""


def static(**kwargs: Any) -> Any:
    """A dataclass field that belongs to the pytree's structure."""
    return field(metadata={"static": True}, **kwargs)


class Notes(NamedTuple):
    """What `explain` tells of a term or a sum of terms."""

    origin: str = "dense"  # the forms that it was recognised as, even if it was then multiplied out
    reason: str = ""  # why it is dense, if that was no choice
    multiply_adds: int = 0  # what multiplying it out takes, or has taken


@dataclass(frozen=True, eq=False)
class Form(ABC):
    """One example's K matrices of size M×N, each a sum over T positions: Σₜ leftₜ ⊗ rightₜ.

    Forms differ in how they store `left`. They have no batch axis: a batch of them is the same
    pytree under `jax.vmap`. Every array starts with the axis K.

    Code outside the forms never asks for their class. It asks the questions below, which a new form answers too.
    """

    right: Array  # [K, T, N]
    precision: Precision = field(default=Precision.HIGHEST, kw_only=True, metadata={"static": True})  # the model's own

    name: ClassVar[str]
    is_array: ClassVar[bool] = False  # `right` holds the entries themselves
    is_product: ClassVar[bool] = False  # a matmul of two stored factors multiplies it out
    is_lookup: ClassVar[bool] = False  # it is zero outside a few rows, and has the methods of `Rows`
    is_uniform: ClassVar[bool] = False  # all rows are the same
    is_shared: ClassVar[bool] = False  # each example has only a multiple of what all of them share

    @property
    def positions(self) -> int:
        return self.right.shape[-2]

    @property
    def kind(self) -> Hashable:
        """Forms of one kind can be joined."""
        return type(self), self.precision

    @property
    def has_factors(self) -> bool:
        """Whether each example has a left and a right factor of its own."""
        return not (self.is_array or self.is_shared)

    @property
    def knows_norm(self) -> bool:
        """Whether `squared_norm` works, and so saves multiplying out."""
        return True

    @property
    def summands(self) -> int:
        """How many rounded numbers a sum adds into each entry."""
        return self.positions if self.cancels else 1

    @property
    def has_squares(self) -> bool:
        """Whether `squared` works."""
        return self.positions == 1

    @property
    def rounding_unit(self) -> float:
        """The relative error in each entry of a factor that `times_rounded` has scaled."""
        return 0.0

    @property
    def gram_error(self) -> float:
        """The error in `squared_norm` beyond that of float32, relative to the size of what was summed."""
        return 0.0

    @property
    def cancels(self) -> bool:
        """Whether `squared_norm` squares before it sums, and so can lose every digit."""
        return self.positions > 1

    @abstractmethod
    def width(self) -> int:
        """The numbers that one position of one matrix takes in a product of factors."""

    def multiply_adds(self, entries: int) -> int:
        """What multiplying out one matrix of so many entries takes."""
        return self.positions * self.width()

    def notes(self, entries: int) -> Notes:
        """For one matrix of so many entries."""
        return Notes(self.name)

    @abstractmethod
    def dense(self) -> Array:
        """The matrices, [K, M, N]."""

    def stored(self) -> Array:
        """`dense`, but in the type of the model's own gradient where that is quicker."""
        return self.dense()

    def column_sums(self) -> Array:
        """Σₘ G[k, m, n], as [K, N]."""
        return self.dense().sum(1)

    @abstractmethod
    def contract(self, v: Array) -> Array:
        """Σₘ G[k, m, n] v[k, m, n], as [K, N]."""

    def dot(self, v: Array) -> Array:
        """⟨self, v⟩, for `v` of [K, M, N]."""
        return self.conj().contract(v).sum()

    def overlap(self, other: "Form") -> Array | None:
        """⟨leftₜ, other.leftₛ⟩ as [K, T, S], or None if only `other` knows how."""
        return None

    def left_factor(self) -> Array:
        """[K, T, M], for a form that is a product."""
        raise Unfactorable

    def by_activation(self) -> "dict[Side, Form]":
        """The positions whose activation is on the left, and those where it is on the right. Empty if unknown."""
        return {}

    @property
    def is_sum(self) -> bool:
        """Whether it has no activation but 1, as the gradient of a bias has."""
        return self.is_array

    @property
    def may_have_padding(self) -> bool:
        """Whether a position with a cotangent of zero is likely to be padding."""
        return self.positions > 1

    def transposed(self) -> "Form | None":
        """The transposed matrices, if the factors can simply trade places."""
        return None

    def scattered_into(self, total: Array) -> Array:
        """`total`, [K, M, N], plus the matrices."""
        return widen(total) + self.dense()

    def narrowed(self, role: Role, start: Array, width: int, skipped: Array | None) -> "Form":
        """So many rows or columns from `start` on, of which the first `skipped` are zero."""

        def cut(x: Array) -> Array:
            x = jax.lax.dynamic_slice_in_dim(x, start, width, -1)
            return x if skipped is None else jnp.where(jnp.arange(width) >= skipped, x, 0)

        return self.along(role, cut)

    def at_entries(self, core: Array) -> Array:
        """For a lookup: the entries of `core`, [K, M, N], that go with those of `right`."""
        raise Unfactorable

    def respaced(self, old: range, new: range, height: int) -> "Form":
        """Moves the rows `old` to `new` in matrices of `height`, and drops the others. Only a lookup can."""
        raise Unfactorable

    def left_times(self, rows: Callable[[Array], Array]) -> Array:
        """Σₘ left[k, t, m] R[m, d] as [K, T, D], for a matrix R given by a function from m to its rows."""
        raise Unfactorable

    def along_left(self, edit: Callable[[Array], Array]) -> "Form":
        raise Unfactorable

    def along(self, role: Role, edit: Callable[[Array], Array]) -> "Form":
        """Applies a linear `edit` of the last axis to one index of the matrices.

        Along "k", the edit may only pick and reorder entries.
        """
        if role == "k":
            return jax.tree.map(lambda x: jnp.moveaxis(edit(jnp.moveaxis(x, 0, -1)), -1, 0), self)
        return replace(self, right=edit(self.right)) if role == "n" else self.along_left(edit)

    def reordered(self, role: Role, edit: Callable[[Array], Array]) -> "Form":
        """`along`, for an edit that only changes the order of the entries."""
        return self.along(role, edit)

    def without(self, rows: Array, columns: Array) -> Self:
        """Zeroes the factors of the columns, [N], and of the rows, [M], as far as the form has them."""
        return replace(self, right=jnp.where(columns, 0, self.right))

    def times(self, scale: Array) -> Self:
        """Multiplies by a scalar, or by one number for each matrix, [K, 1, 1]."""
        return replace(self, right=widen(self.right) * scale)

    def times_shared(self, scale: Array) -> Self:
        """`times`, for a scale that is the same for all examples."""
        return self.times(scale)

    def times_rounded(self, scale: Array) -> Self:
        """`times`, with the scaled factor rounded to exactly what a product will take."""
        return self.times(scale)

    def underflow(self, scale: Array) -> Array:
        """The squared relative error that `times_rounded` adds by leaving the range of a factor's type."""
        return jnp.zeros((), jnp.float32)

    def balanced(self, gain: Array) -> Self:
        """`times`, with all of the size in one factor, whose squares then overflow only if the gradient's do."""
        return replace(self, right=widen(self.right) * gain)

    def rounded(self) -> Self:
        """Rounds the factor that takes a scale, after `consolidated` has rounded the other, as a product would.

        This is a step of its own so that XLA can fuse it into each reader, and need not write that factor twice.
        """
        return self

    def consolidated(self) -> Self:
        """The same matrices, with sums and roundings done now that could otherwise differ from one use to the next."""
        return self

    def conj(self) -> Self:
        return jax.tree.map(jnp.conj, self)

    def real(self) -> Self:
        return replace(self, right=self.right.real)

    def squared(self) -> "Form":
        """The form whose entries are |G|², if it `has_squares`."""
        return jax.tree.map(lambda x: like_factor(abs2(x), x), self)

    def mass(self) -> Array:
        """Σₜ ‖leftₜ‖² ‖rightₜ‖²: the squared norm if no position cancelled another."""
        overlap = self.overlap(self)
        assert overlap is not None
        return jnp.sum(jnp.diagonal(overlap, axis1=1, axis2=2).real * abs2(self.right).sum(-1))

    def largest(self) -> Array:
        """The size of the largest entry of any factor."""
        factors = [x for x in jax.tree.leaves(self) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return jnp.stack([jnp.abs(widen(x)).max(initial=0) for x in factors]).max()

    def squared_norm(self) -> tuple[Array, Array]:
        """‖G‖², and the size of what was summed to get it, which bounds its rounding error."""
        mass = self.mass()
        return mass, mass

    def inner(self, other: "Form") -> Array:
        """⟨self, other⟩, for two forms of the same K, M and N."""
        overlap = self.overlap(other)
        if overlap is None:
            return other.inner(self).conj()
        return jnp.sum(overlap * pairs(self.right, other.right, higher(self.precision, other.precision)))

    def inner_within_example(self, other: "Form") -> Array:
        """`inner` with another term of the same gradient. No product rounds an operand that is not a factor."""
        return other.inner_within_example(self).conj() if other.is_lookup and self.is_product else self.inner(other)

    def stack(self) -> Self:
        """Takes an extra leading axis of every array as more matrices."""
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self)

    def fold(self) -> Self:
        """Sums over an extra leading axis of every array, by taking it as more positions."""
        return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1).reshape(x.shape[1], -1, *x.shape[3:]), self)

    def over_batch(self) -> "Form":
        """`fold`, where the extra axis is the batch."""
        return self.fold()

    def join(self, others: Sequence[Self]) -> Self:
        """Adds forms of the same kind."""
        arrays = zip(*map(jax.tree.leaves, (self, *others)), strict=True)
        return jax.tree.unflatten(jax.tree.structure(self), [jnp.concatenate(parts, axis=1) for parts in arrays])

    def without_history(self) -> Self:
        """Forgets what was known of its positions, for a batch whose examples differ in that."""
        return self

    def zeros(self) -> Self:
        """Matrices of zeros, in arrays of the same shapes."""
        return replace(self, right=jnp.zeros_like(self.right)) if self.is_shared else jax.tree.map(jnp.zeros_like, self)

    def minus(self, other: Self) -> Self:
        """self − other, with factors that are small where the two are close."""
        return replace(self, right=like_factor(widen(self.right) - widen(other.right), self.right))


def higher(*precisions: Precision) -> Precision:
    return max(precisions, key=lambda precision: precision.value, default=Precision.HIGHEST)


def pairs(a: Array, b: Array, precision: Precision) -> Array:
    """The inner products of all positions: [K, T, X] and [K, S, X] to [K, T, S]."""
    return product("ktx,ksx->kts", a.conj(), b, precision)
