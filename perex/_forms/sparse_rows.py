"""A table's gradient or update, as the rows that are not zero."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._display import Summary
from perex._forms.base import static
from perex._forms.layout import Shape
from perex._forms.sealed import Seal
from perex._mesh import with_automatic_axes
from perex._numerics import keep, widen
from perex._routines.repeats import sum_duplicates
from perex._tuning import current

_SEAL = Seal("SparseRows ids: use perex.optim.lazy, perex.optim.global_norm, perex.stats.add, rows / 2 or .dense()")
_CACHED_BYTES = 1 << 22  # a smaller table is likely to be in the cache
_LINE_BYTES = 64
_MOST_LINES = 8  # of one row; the processor itself fetches ahead along a longer one


class _NamesTheRemedy(type):
    """A map over updates and parameters together, as in `eqx.apply_updates`, fails with this in its message."""

    def __repr__(cls) -> str:
        return "<class 'perex.SparseRows', which optax.apply_updates adds to the parameters>"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SparseRows(Summary, metaclass=_NamesTheRemedy):
    """An array of `shape` that is zero outside the rows `ids`, which hold `rows`.

    The ids are distinct, in order of first use. Their number is fixed when tracing, so the spare places at the end have
    the id `height` and a row of zeros. `array + sparse_rows` is a scatter-add.

    Attributes:
        rows: `[capacity, ...]`, followed by the table's other axes.
        axes: The axes that ids count along, in row-major order. They are `(0,)` for an ordinary table, `(0, 1)` for a
            stack of tables, and `(1,)` for columns.
    """

    sealed: Array
    rows: Array
    shape: Shape = static()
    axes: tuple[int, ...] = static(default=(0,))

    __array_ufunc__ = None  # makes NumPy leave `array + self` to us

    @classmethod
    def from_rows(cls, ids: Array, rows: Array, num_rows: int) -> Self:
        """Sums `rows`, `[n, ...]`, by their `ids`, `[n]`. Ids outside `[0, num_rows)` are dropped."""
        return cls.along((0,), (num_rows, *np.shape(rows)[1:]), ids, jnp.asarray(rows))

    @classmethod
    def along(cls, axes: tuple[int, ...], shape: Shape, ids: Array, rows: Array) -> Self:
        height = math.prod(shape[axis] for axis in axes)
        ids, summed = sum_duplicates(row_ids(ids, height), jax.lax.collapse(widen(rows), 1), height)
        return cls(_SEAL.close(ids), summed.reshape(len(ids), *rows.shape[1:]).astype(rows.dtype), shape, axes)

    @property
    def ids(self) -> Array:
        """The row ids, as int32."""
        return _SEAL.open(self.sealed, jnp.int32)

    @property
    def height(self) -> int:
        """The number of rows in the table."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def touched(self) -> Array:
        """The number of places that are not spare."""
        return jnp.sum(self.ids < self.height)

    @property
    def dtype(self) -> Any:
        return self.rows.dtype

    def dense(self) -> Array:
        """The whole array."""
        return jnp.zeros(self.shape, self.dtype) + self

    def with_rows(self, rows: Array) -> Self:
        """Other values for the same ids."""
        return replace(self, rows=keep(self.ids < self.height, rows))

    def part(self, places: Array) -> Self:
        """The rows at some places. Those past the capacity are spare, but repeat the last row."""
        ids = self.ids.at[places].get(mode="fill", fill_value=self.height)
        return replace(self, sealed=_SEAL.close(ids), rows=self.rows.at[places].get(mode="clip"))

    def after(self, x: Array) -> Self:
        """The same array, whose ids XLA can use only after it has computed the first entry of each row of `x`.

        A CPU's compiler drops barriers, so `x` chooses between two ids for the spare places, both past the end.
        """
        choice = (x.reshape(len(x), math.prod(x.shape[1:]))[:, :1] == 0).all()
        return replace(self, sealed=_SEAL.close(self.ids + (choice & (self.ids >= self.height))))

    def _prefetched(self, table: Array, axes: tuple[int, ...]) -> Self:
        """Reads one entry from each cache line of the rows first, so that a CPU waits for many of them at once."""
        is_worthwhile = table.size * table.dtype.itemsize > _CACHED_BYTES and current().fits_cache
        if not is_worthwhile or axes != tuple(range(len(axes))) or current().devices > 1:
            return self
        table = table.reshape(self.height, -1)
        columns = jnp.arange(0, table.shape[1], _LINE_BYTES // table.dtype.itemsize)[:_MOST_LINES]
        return self.after(table.at[self.ids[:, None], columns].get(mode="clip").ravel())

    def _dimensions(self, table: Array, axes: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
        """Each id's place along the axes, [capacity, axes], and the axes of rows that are not the first."""
        places, rest = [], self.ids
        for axis in self.axes[:0:-1]:
            rest, place = jnp.divmod(rest, self.shape[axis])
            places.append(place)
        return jnp.stack([rest, *places[::-1]], 1), tuple(range(1, 1 + table.ndim - len(axes)))

    def read(self, table: Array, axes: tuple[int, ...] | None = None) -> Array:
        """The rows of `table`, whose `axes` are as long as this one's. The spare places get some real row."""
        table, axes = jnp.asarray(table), axes or self.axes
        places, window = self._prefetched(table, axes)._dimensions(table, axes)
        sizes = [1 if axis in axes else n for axis, n in enumerate(table.shape)]
        return jax.lax.gather(table, places, jax.lax.GatherDimensionNumbers(window, axes, axes), sizes, mode="clip")

    def scattered(
        self, scatter: Callable[..., Array], table: Array, rows: Array, axes: tuple[int, ...] | None = None
    ) -> Array:
        """`table`, with `rows` put at these ids by `lax.scatter` or `lax.scatter_add`."""
        table, axes = jnp.asarray(table), axes or self.axes
        places, window = self._dimensions(table, axes)
        # The spare ids repeat, but they are dropped.
        numbers = jax.lax.ScatterDimensionNumbers(window, axes, axes)
        return scatter(table, places, rows.astype(table.dtype), numbers, unique_indices=True, mode="drop")

    def merge(self, other: Any) -> Any:
        return self + other

    def summed(self) -> Self:
        """The sum of several that `scan` or `vmap` has stacked."""
        return self.along(self.axes, self.shape, self.ids.ravel(), jax.lax.collapse(self.rows, 0, self.sealed.ndim))

    def trimmed(self) -> Self:
        """Outside `jit`: the same array, with a capacity of the least power of two that holds it."""
        capacity = min(1 << max(int(self.touched) - 1, 0).bit_length(), self.height)
        ids = jnp.pad(self.ids[:capacity], (0, max(capacity - len(self.rows), 0)), constant_values=self.height)
        rows = (
            jnp.zeros_like(self.rows, shape=(capacity, *self.rows.shape[1:]))
            .at[: len(self.rows)]
            .set(self.rows[:capacity])
        )
        return replace(self, sealed=_SEAL.close(ids), rows=rows)

    @with_automatic_axes
    def __add__(self, other: Any) -> Any:
        if self.sealed.ndim != 1:
            raise ValueError("These SparseRows were stacked by scan or vmap. Add them up with perex.stats.sum.")
        if getattr(other, "shape", None) != self.shape or getattr(other, "axes", self.axes) != self.axes:
            raise ValueError(f"SparseRows of shape {self.shape} add only to an array of that shape; use .dense().")
        if isinstance(other, SparseRows):
            ids, rows = jnp.concatenate([self.ids, other.ids]), jnp.concatenate([self.rows, other.rows])
            return self.along(self.axes, self.shape, ids, rows)
        table = jnp.asarray(other)
        if jnp.promote_types(table.dtype, self.dtype) != table.dtype:
            return self.scattered(jax.lax.scatter, table, self.read(table) + self.rows)
        return self.scattered(jax.lax.scatter_add, table, self.rows)

    __radd__ = __add__

    def __mul__(self, scale: Any) -> Self:
        return replace(self, rows=self.rows * _scalar(scale))

    __rmul__ = __mul__

    def __truediv__(self, scale: Any) -> Self:
        return self.with_rows(self.rows / _scalar(scale))

    def __neg__(self) -> Self:
        return self * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _summary(self) -> dict[str, object]:
        fields = {"shape": self.shape, "dtype": self.dtype, "capacity": self.sealed.shape[-1]}
        if isinstance(self.sealed, jax.Array) and not isinstance(self.sealed, jax.core.Tracer):
            fields["rows touched"] = int(self.touched)
        return fields


def _scalar(x: Any) -> Any:
    if jnp.ndim(x):
        raise ValueError("SparseRows multiply and divide only by a scalar; use .dense().")
    return x


def holds_sparse(tree: Any) -> bool:
    return any(map(is_sparse, jax.tree.leaves(tree, is_leaf=is_sparse)))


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
