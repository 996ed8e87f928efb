"""Runs an optimizer's update on the touched rows, at once or a chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._forms.sparse_rows import is_sparse
from perex._mesh import manual_axes
from perex._optim.rowwise import Rows, own_rows
from perex._tuning import current

_CHUNK_BYTES = 1 << 18  # of one array's rows, so that those of all arrays stay in a core's cache
_LEAST_CHUNKS = 4


class Leaves(NamedTuple):
    """What an update takes, as flat lists."""

    gradients: list[Any]
    state: list[Array]
    weights: list[Array] | None


Result = tuple[list[Any], list[Array]]  # the steps, and the new state


@dataclass(frozen=True)
class RowUpdate:
    """An update that is proved to work row by row. A spare place is like an untouched row: real, with no gradient."""

    update: Callable[[Leaves], Result]  # on arrays
    rows_of_state: list[Rows | None]

    def on_whole_tables(self, leaves: Leaves) -> Result:
        """Updates every row, and keeps the touched ones."""
        gradients = leaves.gradients
        steps, new = self.update(leaves._replace(gradients=[g.dense() if is_sparse(g) else g for g in gradients]))
        blocks = _read(gradients, own_rows(gradients), steps), _read(gradients, self.rows_of_state, new)
        return self._written(leaves, *blocks, read=blocks[1])

    def at_once(self, leaves: Leaves) -> Result:
        gradients = leaves.gradients
        weights = leaves.weights and _read(gradients, own_rows(gradients), leaves.weights)
        weights, state = lax.optimization_barrier((weights, _read(gradients, self.rows_of_state, leaves.state)))
        blocks = [_as_block(g.rows, g.axes) if is_sparse(g) else g for g in gradients]
        return self._written(leaves, *self.update(Leaves(blocks, state, weights)), read=state)

    def _written(self, leaves: Leaves, steps: list[Array], state: list[Array], read: list[Array]) -> Result:
        """Each write waits for what was `read` of its array, or XLA would copy the array first."""

        def write(of: Rows | None, old: Array, new: Array, earlier: Array) -> Array:
            if of is None:
                return new
            rows = leaves.gradients[of.table].after(_as_rows(earlier, of.axes))
            return rows.scattered(lax.scatter, old, _as_rows(new, of.axes), of.axes)

        pairs = zip(leaves.gradients, steps, strict=True)
        steps = [g.with_rows(_as_rows(x, g.axes)) if is_sparse(g) else x for g, x in pairs]
        return steps, list(map(write, self.rows_of_state, leaves.state, state, read))

    def in_chunks(self, leaves: Leaves) -> Result:
        """For an update that pools no rows. On a CPU, a row is written back while it is still in the cache."""
        tables = [i for i, g in enumerate(leaves.gradients) if is_sparse(g)]
        with_state = {of.table for of in self.rows_of_state if of}
        long = [i for i in tables if i in with_state and _chunks(leaves.gradients[i]) >= _LEAST_CHUNKS]
        if not (long and current().fits_cache and current().devices == 1) or manual_axes(
            map(jax.typeof, jax.tree.leaves(leaves))
        ):
            return self.at_once(leaves)
        return self._looped(long, leaves)

    def _looped(self, long: list[int], leaves: Leaves) -> Result:
        """Goes through the `long` tables until their ids are spare. XLA drops what `at_once` gives for them."""
        steps, state = self.at_once(leaves)
        long = [i for i in long if steps[i].dtype == leaves.gradients[i].dtype]  # steps take the gradients' place
        of_long = [j for j, of in enumerate(self.rows_of_state) if of and of.table in long]
        if not long:
            return steps, state
        count = max(_chunks(leaves.gradients[i]) for i in long)
        sizes = {i: -(-len(leaves.gradients[i].rows) // count) for i in long}

        def chunk(number: Array, carry: tuple[dict[int, Array], dict[int, Array]]) -> Any:
            rows, arrays = carry
            places = {i: number * size + jnp.arange(size) for i, size in sizes.items()}
            parts = {i: replace(leaves.gradients[i], rows=rows[i]).part(places[i]) for i in long}
            steps, state = self.at_once(
                Leaves(_with(leaves.gradients, parts), _with(leaves.state, arrays), leaves.weights)
            )
            rows = {i: rows[i].at[places[i]].set(steps[i].rows, mode="drop", unique_indices=True) for i in long}
            return rows, {j: state[j] for j in of_long}

        def unless_spare(number: Array, carry: Any) -> Any:
            return lax.cond(number < needed, chunk, lambda _, same: same, number, carry)

        needed = _largest(jnp.stack([-(-leaves.gradients[i].touched // size) for i, size in sizes.items()]))
        start = {i: leaves.gradients[i].rows for i in long}, {j: leaves.state[j] for j in of_long}
        rows, arrays = lax.fori_loop(0, count, unless_spare, start)
        return _with(steps, {i: replace(steps[i], rows=rows[i]) for i in long}), _with(state, arrays)


@jax.custom_batching.custom_vmap
def _largest(x: Array) -> Array:
    """Under `vmap` it is the largest of all, since a branch that differs between them would copy the tables."""
    return x.max()


_largest.def_vmap(lambda size, is_mapped, x: (_largest(x), False))


def _chunks(gradient: Any) -> int:
    return gradient.rows.size * gradient.dtype.itemsize // _CHUNK_BYTES


def _with(items: list[Any], changed: dict[int, Any]) -> list[Any]:
    return [changed.get(i, x) for i, x in enumerate(items)]


def _read(gradients: list[Any], rows: list[Rows | None], arrays: list[Array]) -> list[Array]:
    pairs = zip(rows, arrays, strict=True)
    return [x if of is None else _as_block(gradients[of.table].read(x, of.axes), of.axes) for of, x in pairs]


def _as_block(rows: Array, axes: tuple[int, ...]) -> Array:
    """An optimizer sees the touched rows as a table of the same rank: they lie along the first indexed axis."""
    return jnp.expand_dims(jnp.moveaxis(rows, 0, axes[0]), axes[1:])


def _as_rows(block: Array, axes: tuple[int, ...]) -> Array:
    return jnp.moveaxis(jnp.squeeze(block, axes[1:]), axes[0], 0)
