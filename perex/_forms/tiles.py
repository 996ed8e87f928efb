"""Multiplies out a large parameter one tile at a time, so that each stays in the cache while it is used."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._chunks import add
from perex._forms.base import Role
from perex._forms.factored import Factored
from perex._forms.layout import ROLES, Layout, Shape
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._mesh import zeros
from perex._numerics import PyTree, wide_dtype
from perex._tuning import current

_LEAST_WIDTH = 32  # a narrower matmul is bound by reading its other factor


@dataclass(frozen=True)
class _Tiling:
    """A tile takes `depth` of the K matrices, and `width` of their rows or columns."""

    layout: Layout
    role: Role
    depth: int
    width: int

    @classmethod
    def of(cls, layout: Layout, entries: int) -> "_Tiling":
        """Tiles of at most so many entries, cut along the longer side."""
        matrices, rows, columns = map(layout.size, ROLES)
        divisors = [d for d in range(1, matrices + 1) if matrices % d == 0]
        depth = max(d for d in divisors if d == 1 or d * rows * columns <= entries)
        longer, shorter = max(rows, columns), min(rows, columns)
        across = math.ceil(longer / max(entries // shorter, _LEAST_WIDTH))
        return cls(layout, "m" if rows >= max(columns, 2) else "n", depth, math.ceil(longer / across))

    @property
    def across(self) -> int:
        return math.ceil(self.layout.size(self.role) / self.width)

    @property
    def count(self) -> int:
        return self.layout.size("k") // self.depth * self.across

    @property
    def shape(self) -> Shape:
        return self.depth, *(self.width if role == self.role else self.layout.size(role) for role in ROLES[1:])

    def corner(self, number: Array) -> list[Array]:
        """A short last tile starts early, and overlaps the one before."""
        start = jnp.minimum(number % self.across * self.width, self.layout.size(self.role) - self.width)
        return [number // self.across * self.depth, *(start * (role == self.role) for role in ROLES[1:])]

    def cut(self, leaf: Factored, number: Array) -> Factored:
        """The overlap is zero."""
        corner, layout = self.corner(number), Layout.of(self.shape, zip(ROLES, self.shape, strict=True))
        start = corner[ROLES.index(self.role)]
        is_exact = self.layout.size(self.role) % self.width == 0
        overlap = None if is_exact else number % self.across * self.width - start

        def tile(term: Term) -> Term:
            matrices = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, corner[0], self.depth), term.form)
            return Term(matrices.narrowed(self.role, start, self.width, overlap), layout)

        return replace(leaf, terms=leaf.each(lambda terms: tuple(map(tile, terms))), leaf_shape=self.shape)


def _with_left_factors(terms: Terms) -> Terms:
    """Writes out the patches of a convolution once, rather than for each tile."""
    return tuple(t.edited(lambda form: form.along("m", lambda x: x)) if t.form.is_product else t for t in terms)


def over_tiles(
    fun: Callable[..., tuple[PyTree, PyTree]], leaves: Sequence[Factored], examples: int
) -> tuple[PyTree, PyTree]:
    """`fun(*leaves)` for gradients of one parameter, from tiles of which `examples` fit the cache.

    `fun` returns arrays like the parameter, which are zero where every gradient is, and values that
    add up over the parameter's entries.
    """
    terms = [term for leaf in leaves for term in leaf.terms]
    layouts = {term.layout for term in terms}
    # A tile would cut across the shards of a weight.
    if len(layouts) != 1 or not all(term.is_plain for term in terms) or current().shards_weights:
        return fun(*leaves)
    (layout,), itemsize = layouts, wide_dtype(leaves[0].dtype).itemsize
    tiling = _Tiling.of(layout, current().working_bytes * current().devices // (2 * itemsize * max(examples, 1)))
    if tiling.count == 1:
        return fun(*leaves)
    leaves = [replace(leaf, terms=leaf.each(_with_left_factors)) for leaf in leaves]
    of_tile = jax.jit(lambda number: fun(*(tiling.cut(leaf, number) for leaf in leaves)))

    def step(so_far: tuple[PyTree, PyTree], number: Array) -> tuple[tuple[PyTree, PyTree], None]:
        tiles, sums = of_tile(number)
        placed = jax.tree.map(lambda x, y: lax.dynamic_update_slice(x, y, tiling.corner(number)), so_far[0], tiles)
        return (placed, add(so_far[1], sums)), None

    tiles, sums = jax.tree.map(zeros, jax.eval_shape(of_tile, jnp.int32(0)))
    core = tuple(map(layout.size, ROLES))
    start = jax.tree.map(lambda x: jnp.broadcast_to(x[:1, :1, :1], core), tiles), sums
    # Backwards, so that the zeros of an overlap are written over.
    (whole, sums), _ = lax.scan(step, start, jnp.arange(tiling.count, dtype=jnp.int32), reverse=True)
    return jax.tree.map(lambda x: layout.place(layout.to_block(x)), whole), sums
