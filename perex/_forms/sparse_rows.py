"""A table's gradient or update, as the rows that are not zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._display import Summary
from perex._forms.base import Unfactorable, static
from perex._forms.layout import Shape
from perex._forms.rows import Rows
from perex._forms.sealed import Seal
from perex._forms.term import Term
from perex._mesh import with_automatic_axes
from perex._numerics import keep, widen
from perex._routines.repeats import sum_duplicates

_SEAL = Seal("SparseRows ids: use perex.optim.lazy or .dense()")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SparseRows(Summary):
    """An array of `shape` that is zero outside the rows `ids`, which hold `rows`.

    The ids are distinct, in order of first use. Their number is fixed when tracing, so the spare places at the
    end have the id `shape[0]` and a row of zeros. `array + sparse_rows` is a scatter-add.
    """

    sealed: Array
    rows: Array
    shape: Shape = static()

    __array_ufunc__ = None  # makes NumPy leave `array + self` to us

    @classmethod
    def from_rows(cls, ids: Array, rows: Array, num_rows: int) -> Self:
        """Sums `rows`, `[n, ...]`, by their `ids`, `[n]`. Ids outside `[0, num_rows)` are dropped."""
        rows, ids = jnp.asarray(rows), row_ids(ids, num_rows)
        ids, summed = sum_duplicates(ids, widen(rows).reshape(len(ids), -1), num_rows)
        summed = summed.reshape(len(ids), *rows.shape[1:]).astype(rows.dtype)
        return cls(_SEAL.close(ids), summed, (num_rows, *rows.shape[1:]))

    @property
    def ids(self) -> Array:
        """The row ids, as int32."""
        return _SEAL.open(self.sealed, jnp.int32)

    @property
    def dtype(self) -> Any:
        return self.rows.dtype

    def dense(self) -> Array:
        """The whole array."""
        return jnp.zeros(self.shape, self.dtype) + self

    def with_rows(self, rows: Array) -> Self:
        """Other values for the same ids."""
        return replace(self, rows=keep(self.ids < self.shape[0], rows))

    def read(self, table: Array) -> Array:
        """The rows of `table` at these ids; zeros in the spare places."""
        return jnp.asarray(table).at[self.ids].get(mode="fill", fill_value=0)

    def write(self, table: Array, rows: Array) -> Array:
        """`table` with `rows` at these ids."""
        return jnp.asarray(table).at[self.ids].set(rows.astype(table.dtype), mode="drop")

    @with_automatic_axes
    def __add__(self, other: Any) -> Any:
        if getattr(other, "shape", None) != self.shape:
            raise ValueError(f"SparseRows of shape {self.shape} add only to an array of that shape; use .dense().")
        if isinstance(other, SparseRows):
            ids, rows = jnp.concatenate([self.ids, other.ids]), jnp.concatenate([self.rows, other.rows])
            return self.from_rows(ids, rows, self.shape[0])
        table = jnp.asarray(other)
        if jnp.promote_types(table.dtype, self.dtype) != table.dtype:
            return self.write(table, self.read(table) + self.rows)
        return table.at[self.ids].add(self.rows.astype(table.dtype), mode="drop")

    __radd__ = __add__

    def __mul__(self, scale: Any) -> Self:
        if jnp.ndim(scale):
            raise ValueError("SparseRows multiply only by a scalar; use .dense().")
        return replace(self, rows=self.rows * scale)

    __rmul__ = __mul__

    def __neg__(self) -> Self:
        return self * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _summary(self) -> dict[str, object]:
        fields = {"shape": self.shape, "dtype": self.dtype, "capacity": self.sealed.shape[-1]}
        if isinstance(self.sealed, jax.Array) and not isinstance(self.sealed, jax.core.Tracer):
            fields["rows touched"] = int(jnp.sum(self.ids < self.shape[0]))
        return fields


def is_sparse(x: Any) -> bool:
    return isinstance(x, SparseRows)


def row_ids(ids: Any, num_rows: int) -> Array:
    """Ids of any integer type as int32, with `num_rows` for those out of range."""
    xp = jnp if isinstance(ids, jax.Array) else np
    ids = xp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"Ids must be integers, but their type is {ids.dtype}. Cast them with .astype(int).")
    # Compared before narrowing, so that a 64-bit id cannot wrap round to a real row.
    inside = (ids >= 0) & (ids <= min(num_rows - 1, jnp.iinfo(ids.dtype).max))
    return jnp.asarray(xp.where(inside, ids.astype("int32"), num_rows), jnp.int32)


def as_sparse_rows(terms: Sequence[Term], shape: Shape, dtype: Any) -> SparseRows:
    """The sum of `terms`, which must all pick rows along the first axis."""
    if not any(term.form.is_lookup for term in terms):
        raise Unfactorable
    ids, rows = zip(*(_whole_rows(term) for term in terms), strict=True)
    sparse = SparseRows.from_rows(jnp.concatenate(ids), jnp.concatenate(rows).reshape(-1, *shape[1:]), shape[0])
    return replace(sparse, rows=sparse.rows.astype(dtype))


def _whole_rows(term: Term) -> tuple[Array, Array]:
    term = term.whole()
    form, shape = cast(Rows, term.form), term.layout.shape
    roles = "".join(role for role, _ in term.layout.runs)
    if not form.is_lookup or not term.is_plain or roles not in ("mn", "m", "n", "kmn", "km"):
        raise Unfactorable
    # The form's rows may be parts of the table's, as after `table[ids, 0]`.
    parts, rest = divmod(len(form.ids) * form.height, shape[0])
    if rest:
        raise Unfactorable
    offsets = form.height * jnp.arange(len(form.ids), dtype=jnp.int32)[:, None]
    ids = jnp.where(form.ids < form.height, form.ids + offsets, parts * shape[0]).ravel()
    rows = widen(form.right).reshape(len(ids), 1, -1)
    if parts > 1:
        rows = jnp.where((ids[:, None] % parts == jnp.arange(parts))[..., None], rows, 0)
    return ids // parts, rows.reshape(len(ids), math.prod(shape[1:]))
