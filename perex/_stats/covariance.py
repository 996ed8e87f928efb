"""Covariance matrices as operators on parameter trees."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from perex._chunks import chunk_size, map_chunks
from perex._forms.base import higher, static
from perex._forms.factored import Factored, scan_examples
from perex._numerics import PyTree, centred, keep, widen
from perex._routines.products import exact_einsum, product, summing_error
from perex._stats import basic
from perex._stats.gram import gram_of_leaves, shifted
from perex._stats.moments import mean_of_squares, moments
from perex._stats.operator import Invertible, Operator, check_rank
from perex._stats.trees import as_matrix, flatten, flatten_deferred, like_params, statistic
from perex._tuning import without_rounding


def _truncation(leaf: Factored) -> float:
    """What an accelerator's matmuls lose of this leaf's Gram matrix. The allowance is twice the usual loss."""
    errors = (
        summing_error(t.form.right.dtype, t.form.precision, t.form.width()) for t in leaf.terms if not t.form.is_array
    )
    return max(errors, default=0.0) / 2


def _noise(leaves: list[Factored], gram: Array) -> Array:
    """How far rounding may have moved the eigenvalues of a Gram matrix."""
    return (2 * float(jnp.finfo(gram.dtype).eps) + max(map(_truncation, leaves))) * jnp.abs(gram).sum(1).max()


def _size(g: PyTree) -> int:
    return sum(math.prod(leaf.leaf_shape) for leaf in flatten_deferred(g)[0])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class CrossCovariance(Operator):
    """(1/B) Σ (fᵢ − f̄)(gᵢ − ḡ)ᴴ, held as the two batches of gradients. It passes through `jit`."""

    left: PyTree
    right: PyTree
    centered: bool = static(default=True)
    parts: Array | None = None  # [B], if examples are centred only among those with the same number

    @property
    def _other(self) -> PyTree:
        return self.left if self.right is None else self.right

    @property
    def shape(self) -> tuple[int, int]:
        """The size of the matrix."""
        return _size(self.left), _size(self._other)

    @property
    def count(self) -> Array:
        """The number of examples that are not masked."""
        return flatten_deferred(self.left)[0][0].count

    def _weights(self, x: Array) -> Array:
        """Centres one number for each example, if the matrix is centred."""
        valid = flatten_deferred(self.left)[0][0].valid
        return centred(x, valid, self.parts) if self.centered else keep(valid, x)

    @statistic
    def mv(self, v: PyTree) -> PyTree:
        """The product with `v`, which is like the (second function's) parameters."""
        return basic.sum(self.left, self._weights(basic.dot(self._other, v)) / jnp.maximum(self.count, 1))

    @statistic
    def diag(self) -> PyTree:
        """The diagonal, like params."""
        (left, structure), (right, _) = flatten(self.left), flatten(self._other)
        if [x.leaf_shape for x in left] != [x.leaf_shape for x in right]:
            raise ValueError("diag and trace need both functions' parameters to have the same shapes. Use mv or dense.")

        def entries(a: Factored, b: Factored) -> Array:
            mean_a, mean_b = (basic.mean(x) if self.centered else 0 for x in (a, b))

            def chunk(parts: tuple[Factored, Factored]) -> tuple[Array, None]:
                x, y = parts
                return keep(x.valid, (x.wide() - mean_a) * (y.wide() - mean_b).conj()).sum(0), None

            return scan_examples(chunk, (a, b), a.chunk_size())[0] / jnp.maximum(self.count, 1)

        return structure.unflatten(map(entries, left, right))

    @statistic
    def _dense(self) -> Array:
        sides = [flatten(g)[0] for g in (self.left, self._other)]
        left, right = (self._weights(widen(as_matrix(leaves))) for leaves in sides)
        precision = higher(*(leaf.precision for leaves in sides for leaf in leaves))
        return product("ip,iq->pq", left, right.conj(), precision) / jnp.maximum(self.count, 1)

    def _summary(self) -> dict[str, object]:
        return {"shape": self.shape, "batch": flatten_deferred(self.left)[0][0].shape[0], "centered": self.centered}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Covariance(CrossCovariance, Invertible):
    """(1/B) Σ (gᵢ − ḡ)(gᵢ − ḡ)ᴴ, or without centring the empirical Fisher. It is never formed."""

    @statistic
    def diag(self) -> PyTree:
        """The diagonal, like params."""
        if self.centered:
            return moments(self.left).variance
        leaves, structure = flatten(self.left)
        return structure.unflatten(mean_of_squares(leaf, self.count) for leaf in leaves)

    def _gram(self) -> tuple[list[Factored], Array]:
        """Gradients with this covariance, and their Gram matrix over B. It is not centred yet."""
        leaves = flatten(self.left)[0]
        leaves = [shifted(leaf) for leaf in leaves] if self.centered else leaves
        return leaves, gram_of_leaves(leaves, leaves) / jnp.maximum(self.count, 1)

    def _span(self, leaves: list[Factored], gram: Array) -> "_Span":
        n = jnp.maximum(self.count, 1)
        values, vectors = jnp.linalg.eigh(self._weights(self._weights(gram).T).T)
        values, vectors = values[::-1], vectors[:, ::-1]
        real = values > _noise(leaves, gram)
        scale = jnp.where(real, jax.lax.rsqrt(jnp.where(real, values, 1) * n), 0)
        return _Span(leaves, jnp.where(real, values, 0), self._weights(vectors) * scale)

    @statistic
    @without_rounding()
    def _solve(self, v: PyTree, damping: float | Array) -> PyTree:
        leaves, structure = flatten(self.left)
        span = self._span(*self._gram())
        # The part of v outside the span is divided by the damping, so project twice to leave nothing else in it.
        rest, inside = like_params(v, leaves, structure), jnp.zeros_like(span.values)
        for _ in range(2):
            part = span.coordinates(rest)
            rest, inside = [r - x for r, x in zip(rest, span.combine(part), strict=True)], inside + part
        # With as many independent gradients as parameters, all that is left is rounding.
        outside = jnp.where(jnp.sum(span.values > 0) < min(self.shape[0], 2**31 - 1), 1 / damping, 0)
        solved = span.combine(inside / (span.values + damping))
        return structure.unflatten(x + r * outside for x, r in zip(solved, rest, strict=True))

    @statistic
    @without_rounding()
    def solve_weighted(self, weights: Array, damping: Array) -> PyTree:
        """`solve` for v = (1/B) Σ wᵢ gᵢ, or with centring (1/B) Σ wᵢ (gᵢ − ḡ), which lies in the span."""
        leaves, gram = self._gram()
        weights, size = self._weights(weights).astype(jnp.result_type(weights, gram)), len(gram)

        def directly() -> Array:
            matrix = self._weights(self._weights(gram).T).T + damping * jnp.eye(size, dtype=gram.dtype)
            return self._weights(jnp.linalg.solve(matrix, weights)) / jnp.maximum(self.count, 1)

        def within_the_span() -> Array:
            """Leaves out the directions that are only rounding, which so small a damping would blow up."""
            span = self._span(leaves, gram)
            coordinates = span.values * exact_einsum("ik,i->k", span.basis.conj(), weights) / (span.values + damping)
            return exact_einsum("ik,k->i", span.basis, coordinates)

        # With more examples than parameters the matrix is singular, whatever the damping.
        is_direct = size <= self.shape[0] and damping > _noise(leaves, gram)
        coefficients = jax.lax.cond(is_direct, directly, within_the_span)
        return flatten_deferred(self.left)[1].unflatten(basic.sum(leaves, coefficients))

    def eigh(self, k: int) -> tuple[Array, PyTree]:
        """The `k` largest eigenvalues, descending, and unit eigenvectors with leaves `[k, ...]`.

        Past the matrix's rank, values and vectors are zero.
        """
        check_rank(k, min(flatten_deferred(self.left)[0][0].shape[0], self.shape[0]))
        return _eigh(self, k)

    def eigenvalues(self) -> Array:
        """`[B]`: every eigenvalue that can differ from zero, descending."""
        return _eigenvalues(self)


@dataclass(frozen=True)
class _Span:
    """The eigenvectors of a covariance: number k is Σᵢ basis[i, k] gᵢ."""

    leaves: list[Factored]
    values: Array
    basis: Array

    def coordinates(self, v: list[Array]) -> Array:
        return exact_einsum("ik,i->k", self.basis.conj(), basic.dot(self.leaves, v))

    def combine(self, coordinates: Array) -> list[Array]:
        return basic.sum(self.leaves, exact_einsum("ik,k->i", self.basis, coordinates))


@without_rounding()
def _top(matrix: Covariance, k: int) -> tuple[Array, PyTree]:
    span = matrix._span(*matrix._gram())
    size = chunk_size(k, sum(leaf.nbytes for leaf in span.leaves))
    vectors = map_chunks(jax.vmap(lambda weights: basic.sum(span.leaves, weights)), span.basis.T[:k], size)
    return span.values[:k], flatten_deferred(matrix.left)[1].unflatten(vectors)


_eigh = statistic(_top, "k")
_eigenvalues = statistic(without_rounding()(lambda matrix: matrix._span(*matrix._gram()).values))


def covariance(g: PyTree, *, centered: bool = True) -> Covariance:
    """The covariance (1/B) Σᵢ (gᵢ − ḡ)(gᵢ − ḡ)ᴴ, as an operator.

    See Dangel et al., "ViViT: Curvature Access Through the Generalized Gauss-Newton's Low-Rank Structure" (2022).

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        centered: False leaves ḡ out, which gives the empirical Fisher.

    Returns:
        The `Covariance`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> float(perex.stats.covariance(g).trace())
        5.0
    """
    flatten_deferred(g)
    return Covariance(g, None, centered)
