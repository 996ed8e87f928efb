"""A block-diagonal matrix whose blocks are Kronecker products."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from perex._display import html_table, path_name, text_table
from perex._forms.base import static
from perex._forms.layout import ROLES, Layout, Shape
from perex._numerics import PyTree, check_number, leading, refuse_unless, widen
from perex._routines.products import exact_einsum
from perex._stats.operator import Invertible
from perex._stats.trees import statistic, total, with_shapes


class Mean(NamedTuple):
    """A mean over examples or positions, for each of a block's K matrices."""

    value: Array  # [K, ...]
    weight: Array  # [K]: how many went into it

    def merge(self, other: "Mean") -> "Mean":
        weight = self.weight + other.weight
        share = other.weight / jnp.where(weight > 0, weight, 1)
        return Mean(self.value + leading(share, self.value) * (other.value - self.value), weight)


class Block(NamedTuple):
    """The curvature of K matrices M × N that lie in one parameter. Its numbers point into the `Kronecker`'s arrays.

    Either it has `products`, or it is diagonal in a basis and has `eigenvalues`.
    """

    leaf: int
    layout: Layout
    description: str
    # The means for the rows and for the columns, each [K, n, n] or a diagonal [K, n]. A tied weight has two pairs.
    products: tuple[tuple[int, int], ...] = ()
    eigenvalues: int | None = None  # the mean, [K, M, N]
    bases: tuple[int | None, int | None] = (None, None)  # [K, M, M] and [K, N, N], or None for the standard basis


class Outline(NamedTuple):
    structure: Any  # of the parameters
    shapes: tuple[Shape, ...]
    blocks: tuple[Block, ...]

    def descriptions(self) -> list[str]:
        """For each parameter."""
        found: list[dict[str, None]] = [{} for _ in self.shapes]
        for block in self.blocks:
            found[block.leaf][block.description] = None
        return [", ".join(of_leaf) or "zero" for of_leaf in found]


def semidefinite_eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues that are only rounding come back as zero, so that a small damping is not lost beside them."""
    values, vectors = jnp.linalg.eigh(matrix)
    noise = 2 * jnp.maximum(float(jnp.finfo(values.dtype).eps) * values[..., -1:], -values[..., :1])
    return jnp.where(values > noise, values, 0 * values), vectors


def _diagonal(factor: Array) -> Array:
    return factor if factor.ndim == 2 else jnp.diagonal(factor, axis1=1, axis2=2)


def on_both_sides(x: Array, left: Array | None, right: Array | None, *, transposed: bool = False) -> Array:
    """left · x · rightᵀ for x of [K, M, N], or `transposed`, leftᵀ · x · right. A side may be a diagonal."""
    if left is not None:
        x = (
            x * left[..., None]
            if left.ndim == 2
            else exact_einsum("kji,kjn->kin" if transposed else "kij,kjn->kin", left, x)
        )
    if right is not None:
        x = (
            x * right[:, None]
            if right.ndim == 2
            else exact_einsum("kmj,kji->kmi" if transposed else "kmj,kij->kmi", x, right)
        )
    return x


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Kronecker(Invertible):
    """A curvature matrix K with a block A ⊗ G for each weight, from `kfac`, `empirical_kfac` or `ekfac`.

    It is a pytree of arrays, so it goes through `jit` and into checkpoints. Printing it shows each parameter's block.

    Attributes:
        count: The number of examples.
    """

    count: Array
    means: list[Mean]
    bases: list[Array]
    outline: Outline = static()

    @property
    def shape(self) -> tuple[int, int]:
        size = sum(map(math.prod, self.outline.shapes))
        return size, size

    @property
    def dtype(self) -> Any:
        return jnp.result_type(jnp.float32, *(mean.value for mean in self.means))

    def _factors(self, block: Block) -> tuple[Array, Array]:
        """Several products are taken as the one that has the same partial traces as their sum."""
        pairs = [(self.means[left].value, self.means[right].value) for left, right in block.products]
        if len(pairs) == 1:
            return pairs[0]
        left = total(a * leading(_diagonal(b).sum(1), a) for a, b in pairs)
        right = total(b * leading(_diagonal(a).sum(1), b) for a, b in pairs)
        trace = _diagonal(left).sum(1)
        return left / leading(jnp.where(trace > 0, trace, 1), left), right

    def eigenpairs(self, block: Block) -> tuple[Array, list[Array | None]]:
        assert block.eigenvalues is not None
        return self.means[block.eigenvalues].value, [None if i is None else self.bases[i] for i in block.bases]

    def _by_blocks(self, v: list[Array], of_block: Callable[[Block, Array], Array], elsewhere: Any = 0) -> PyTree:
        """Maps each block's part of `v`, [K, M, N]. Entries in no block are scaled by `elsewhere`."""
        results = [x * elsewhere for x in v]
        for block in self.outline.blocks:
            layout = block.layout
            found = layout.place(layout.to_block(of_block(block, layout.to_core(layout.crop(v[block.leaf])))))
            results[block.leaf] = (
                found
                if layout.is_whole
                else jnp.where(layout.place(jnp.ones(layout.block, bool)), found, results[block.leaf])
            )
        return self.outline.structure.unflatten(results)

    def _arrays(self, v: PyTree) -> list[Array]:
        return list(map(widen, with_shapes(v, self.outline.shapes, self.outline.structure)))

    def _zeros(self) -> list[Array]:
        return [jnp.zeros(shape, self.dtype) for shape in self.outline.shapes]

    def _in_eigenbasis(self, block: Block, x: Array, gain: Callable[[Array], Array]) -> Array:
        values, bases = self.eigenpairs(block)
        return on_both_sides(on_both_sides(x, *bases, transposed=True) * gain(values), *bases)

    @statistic
    def mv(self, v: PyTree) -> PyTree:
        """The product with `v`, like params."""

        def of_block(block: Block, x: Array) -> Array:
            return (
                on_both_sides(x, *self._factors(block))
                if block.products
                else self._in_eigenbasis(block, x, lambda s: s)
            )

        return self._by_blocks(self._arrays(v), of_block)

    @statistic
    def diag(self) -> PyTree:
        """The diagonal, like params."""

        def of_block(block: Block, _: Array) -> Array:
            if block.products:
                left, right = map(_diagonal, self._factors(block))
                return left[..., None] * right[:, None]
            values, bases = self.eigenpairs(block)
            return on_both_sides(values, *(None if basis is None else basis**2 for basis in bases))

        return self._by_blocks(self._zeros(), of_block)

    @statistic
    def _dense(self) -> Array:
        unravel = ravel_pytree(self.outline.structure.unflatten(self._zeros()))[1]
        return jax.vmap(lambda x: ravel_pytree(self.mv(unravel(x)))[0])(jnp.eye(self.shape[0], dtype=self.dtype))

    def diagonalised(self) -> "Kronecker":
        """The same matrix, stored as eigenvectors and eigenvalues.

        `solve`, `logdet` and `sample` need those. Under `jit` they would find them at every call, so call this first.
        """
        if not any(block.products for block in self.outline.blocks):
            return self
        if "_found" in vars(self):
            return vars(self)["_found"]
        found = self._diagonalised()
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(found)):
            vars(self)["_found"] = found
        return found

    @statistic
    def _diagonalised(self) -> "Kronecker":
        means, bases, blocks = list[Mean](), list[Array](), []
        known: dict[Any, tuple[Array, int | None]] = {}

        def of_factor(name: Any, factor: Array) -> tuple[Array, int | None]:
            if factor.ndim == 2:
                return factor, None
            if name not in known:
                values, vectors = semidefinite_eigh(factor)
                known[name] = values, len(bases)
                bases.append(vectors)
            return known[name]

        for block in self.outline.blocks:
            numbers: tuple[int | None, int | None] = (None, None)
            if block.products:
                names = zip(*block.products, strict=True) if len(block.products) == 1 else [(block, 0), (block, 1)]
                (left, of_rows), (right, of_columns) = map(of_factor, names, self._factors(block))
                values, numbers = left[..., None] * right[:, None], (of_rows, of_columns)
            else:
                values, _ = self.eigenpairs(block)
            blocks.append(block._replace(products=(), eigenvalues=len(means), bases=numbers))
            means.append(Mean(values, jnp.full(len(values), self.count, values.dtype)))
        return Kronecker(self.count, means, bases, self.outline._replace(blocks=tuple(blocks)))

    def _solve(self, v: PyTree, damping: float | Array) -> PyTree:
        return self.diagonalised()._solve_in_eigenbasis(v, damping)

    @statistic
    def _solve_in_eigenbasis(self, v: PyTree, damping: float | Array) -> PyTree:
        def of_block(block: Block, x: Array) -> Array:
            return self._in_eigenbasis(block, x, lambda values: 1 / (values + damping))

        return self._by_blocks(self._arrays(v), of_block, 1 / damping)

    def logdet(self, damping: float | Array) -> Array:
        """log det(K + damping · I)."""
        check_number("damping", damping, positive=True)
        return self.diagonalised()._logdet(damping)

    @statistic
    def _logdet(self, damping: float | Array) -> Array:
        covered = sum(math.prod(block.layout.block) for block in self.outline.blocks)
        blocks = [jnp.log(self.eigenpairs(block)[0] + damping).sum() for block in self.outline.blocks]
        return total([*blocks, float(self.shape[0] - covered) * jnp.log(damping)])

    def sample(self, key: Array, damping: float | Array) -> PyTree:
        """A draw from N(0, (K + damping · I)⁻¹), like params.

        For a Laplace approximation from N examples with prior precision τ, pass τ / N and divide the draw by √N.
        """
        check_number("damping", damping, positive=True)
        return self.diagonalised()._sample(key, damping)

    @statistic
    def _sample(self, key: Array, damping: float | Array) -> PyTree:
        def of_block(block: Block, noise: Array) -> Array:
            values, bases = self.eigenpairs(block)
            return on_both_sides(noise * jax.lax.rsqrt(values + damping), *bases)

        keys = jax.random.split(key, len(self.outline.shapes))
        noise = [jax.random.normal(k, shape, self.dtype) for k, shape in zip(keys, self.outline.shapes, strict=True)]
        return self._by_blocks(noise, of_block, damping**-0.5)

    def merge(self, other: "Kronecker") -> Self:
        """The curvature of both sets of examples together."""
        if not isinstance(other, Kronecker) or other.outline != self.outline:
            raise ValueError("A Kronecker merges only with one from the same transform, of the same model.")
        count = self.count + other.count
        if self.bases:
            is_same = jnp.stack([(a == b).all() for a, b in zip(self.bases, other.bases, strict=True)]).all()
            message = "These have different eigenvectors. Merge the results of kfac first, and give ekfac one basis."
            count = refuse_unless(is_same, count, message).astype(count.dtype)
        return replace(self, count=count, means=[a.merge(b) for a, b in zip(self.means, other.means, strict=True)])

    def decayed(self, rate: float) -> Self:
        """The same matrix, which counts for only `rate` times as much in a merge."""
        return replace(self, means=[Mean(mean.value, mean.weight * rate) for mean in self.means])

    def _cells(self) -> list[list[object]]:
        paths = jax.tree.leaves_with_path(self.outline.structure.unflatten(range(len(self.outline.shapes))))
        descriptions = self.outline.descriptions()
        return [["parameter", "block"], *([path_name(path), descriptions[i]] for path, i in paths)]

    def __repr__(self) -> str:
        return f"Kronecker(shape={self.shape})\n{text_table(self._cells())}"

    def _repr_html_(self) -> str:
        return html_table(self._cells(), f"Kronecker(shape={self.shape})")


def core_shape(layout: Layout) -> Shape:
    return tuple(map(layout.size, ROLES))
