"""A lookup's table gradient: a few rows and their ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, Role, Side, static
from perex._numerics import abs2, widen
from perex._routines import products
from perex._routines.repeats import places_among_distinct, sum_duplicates, sum_duplicates_in_place
from perex._tuning import current

_LEAST_SPARSITY = 8  # rows for each position, from which it pays to number the ids afresh


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rows(Form):
    """`left` is one-hot. An id equal to `height` is no row, and its `right` is zero."""

    ids: Array  # [K, T]
    height: int = static()
    distinct: bool = static(default=False)  # whether no id stands twice in a matrix

    name = "rows"
    is_lookup = True

    @property
    def cancels(self) -> bool:
        return False

    @property
    def has_squares(self) -> bool:
        return True

    def width(self) -> int:
        return self.right.shape[-1] + 1

    def dense(self) -> Array:
        return self.scattered_into(jnp.zeros((len(self.ids), self.height, self.right.shape[-1]), jnp.float32))

    def scattered_into(self, total: Array) -> Array:
        """A 16-bit `total` keeps its type, and each of its rows is added to once."""
        is_narrow = total.dtype == jnp.bfloat16
        rows, dtype = (self.unique(), total.dtype) if is_narrow else (self, jnp.result_type(total, widen(self.right)))
        add = jax.vmap(lambda table, ids, rows: table.at[ids].add(rows, mode="drop"))
        return add(total.astype(dtype), rows.ids, widen(rows.right).astype(dtype))

    def read(self, v: Array) -> Array:
        """The rows of `v`, [K, M, X], at this form's ids: [K, T, X]."""
        return jax.vmap(lambda v, ids: v.at[ids].get(mode="fill", fill_value=0))(v, self.ids)

    def at_entries(self, core: Array) -> Array:
        if len(core) == 1:  # a plain lookup, which a sparse gradient can move before the steps that made `core`
            return core[0].at[self.ids].get(mode="clip")
        return self.read(core)

    def read_product(self, product: Form) -> Array:
        """`read` of a product of the same sizes, without multiplying out its other rows."""
        pick = jax.vmap(lambda left, ids: left.at[:, ids].get(mode="clip"))
        picked = pick(product.left_factor(), self.ids)  # [K, S, T]
        return products.product("kst,ksn->ktn", picked, product.right, product.precision)

    def contract(self, v: Array) -> Array:
        return jnp.sum(self.read(v) * widen(self.right), axis=1)

    def overlap(self, other: Form) -> Array | None:
        if other.is_lookup:
            return (self.ids[:, :, None] == cast(Rows, other).ids[:, None, :]).astype(jnp.float32)
        if other.is_product:
            pick = jax.vmap(lambda left, ids: left.at[:, ids].get(mode="clip").T)
            return widen(pick(other.left_factor(), self.ids))
        return None

    def inner_within_example(self, other: Form) -> Array:
        if other.is_product and other.rounding_unit:
            return jnp.sum(widen(self.right).conj() * self.read_product(other))
        return self.inner(other)

    def narrowed(self, role: Role, start: Array, width: int, skipped: Array | None) -> Form:
        if role != "m":
            return super().narrowed(role, start, width, skipped)
        first = start if skipped is None else start + skipped
        return self.moved(self.ids - start, (self.ids >= first) & (self.ids < start + width), width)

    def by_activation(self) -> dict[Side, Form]:
        return {"left": self}

    def zeros(self) -> Self:
        return replace(self, right=jnp.zeros_like(self.right), ids=jnp.full_like(self.ids, self.height))

    def left_times(self, rows: Callable[[Array], Array]) -> Array:
        return rows(self.ids)

    def respaced(self, old: range, new: range, height: int) -> Self:
        number, rest = jnp.divmod(self.ids - old.start, old.step)
        kept = (rest == 0) & (number >= 0) & (number < len(old))
        return self.moved(new.start + number * new.step, kept, height)

    def moved(self, ids: Array, kept: Array, height: int) -> Self:
        """Gives the `kept` positions new `ids` in a table of `height`, and drops the others."""
        right = jnp.where(kept[..., None], self.right, 0)
        return replace(self, ids=jnp.where(kept, ids, height), right=right, height=height)

    def packed(self) -> Self:
        """The same rows in a table with no more rows than positions, if that is much smaller."""
        if self.height < _LEAST_SPARSITY * self.positions:
            return self
        ids = jax.vmap(lambda ids: places_among_distinct(ids, self.height))(self.ids)
        return replace(self, ids=ids, height=self.positions)

    def unique(self) -> Self:
        """The same matrices, with no id twice."""
        if self.distinct:
            return self
        if self.positions > current().few_ids:
            ids, rows = jax.vmap(lambda i, r: sum_duplicates(i, r, self.height))(self.ids, widen(self.right))
        else:
            ids, rows = sum_duplicates_in_place(self.ids, self.right, self.height, self.precision)
        return replace(self, ids=ids, right=rows, distinct=True)

    def consolidated(self) -> Self:
        return self.unique()

    def without_history(self) -> Self:
        return replace(self, distinct=False)

    def fold(self) -> Self:
        return super().fold().without_history()

    def join(self, others: Sequence[Self]) -> Self:
        if all(other.ids is self.ids for other in others):  # as after normalising a table before the lookup
            return replace(self, right=sum((widen(other.right) for other in others), widen(self.right)))
        return super().join(others).without_history()

    def squared(self) -> Self:
        unique = self.unique()
        return replace(unique, right=abs2(unique.right))

    def mass(self) -> Array:
        return abs2(self.right).sum()

    def squared_norm(self) -> tuple[Array, Array]:
        return self.unique().mass(), self.mass()

    def minus(self, other: Self) -> Self:
        same = (self.ids == other.ids)[..., None]
        mine, theirs = widen(self.right), widen(other.right)
        apart = replace(other, right=jnp.where(same, 0, -theirs))
        return replace(self, right=jnp.where(same, mine - theirs, mine)).join([apart])
