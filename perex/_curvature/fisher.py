"""The true Fisher information as an operator."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree

from perex._calling.combining import CONCATENATE, MEAN
from perex._calling.cotangents import Given
from perex._calling.job import Job
from perex._calling.likelihoods import FisherRoots
from perex._calling.microbatch import Microbatch, Seeded, flat
from perex._calling.transform import Bound
from perex._curvature.kronecker import semidefinite_eigh
from perex._forms.base import static
from perex._forms.factored import is_factored
from perex._numerics import PyTree, refuse_unless, wide_dtype, widen
from perex._routines.products import exact_einsum
from perex._stats.covariance import Covariance
from perex._stats.moments import mean_of_squares
from perex._stats.operator import Invertible, check_rank
from perex._stats.trees import statistic, total, with_shapes
from perex._tracing.storage import Storage

MOST_DIRECT = 2048  # the rank or the size up to which solves and eigenvalues take no iteration
_MOST_ITERATIONS = 1000
_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class Diagonal:
    """The statistic for cotangents that are `FisherRoots`."""

    samples: int

    def __call__(self, batch: Microbatch) -> PyTree:
        count = batch.total.astype(float) * self.samples

        def of_some(leaves: list[Seeded], seeds: int) -> list[Array]:
            return [mean_of_squares(leaf.with_equal_squares(seeds), count) for leaf in leaves]

        return batch.fill(batch.sum_over_seeds(of_some))


@dataclass(frozen=True)
class _Product:
    roots: FisherRoots

    def __call__(self, batch: Microbatch, v: PyTree) -> PyTree:
        def paired_with_v(cotangents: Array) -> Array:
            leaves = jax.tree.leaves(batch.fill(batch.pull(cotangents)), is_leaf=is_factored)
            return total(leaf.dot(x).sum() for leaf, x in zip(leaves, jax.tree.leaves(v), strict=True))

        # The backward pass is linear in its cotangents, and its transpose is J. That needs no forward-mode rule.
        z = widen(batch.outputs[0])
        pushed = jax.grad(paired_with_v)(jnp.zeros_like(z))
        cotangents = jax.vmap(self.roots.times)(z, batch.keys, pushed) / jnp.maximum(batch.total, 1)
        return batch.fill([leaf.sum() for leaf in batch.pull(cotangents)])


def product_job(roots: FisherRoots, output: Any) -> Job:
    given = Given(jax.ShapeDtypeStruct(output.shape, output.dtype))
    return Job(_Product(roots), MEAN, given, Storage(compacts=False))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fisher(Invertible):
    """The Fisher information (1/B) Σᵢ Jᵢᵀ Hᵢ Jᵢ, held as the parameters and the batch.

    A product runs the model, in microbatches. If the rank or the size is at most 2,048, `solve` and `eigh` are direct.
    Otherwise they iterate, and stop with an error if they do not converge.
    """

    diagonal: Bound
    product: Bound
    roots: FisherRoots = static()

    @property
    def _types(self) -> PyTree:
        plan = self.diagonal.plan
        return plan.structure.fill(
            [jax.ShapeDtypeStruct(g.shape, wide_dtype(g.dtype)) for g in plan.trace.types.gradients]
        )

    @property
    def _rank(self) -> int:
        return self.diagonal.size * self.roots.rank(self.diagonal.plan.trace.types.output)

    @property
    def shape(self) -> tuple[int, int]:
        size = sum(x.size for x in jax.tree.leaves(self._types))
        return size, size

    @property
    def count(self) -> Array:
        """The number of examples that are not masked."""
        mask = self.diagonal.mask
        return jnp.int32(self.diagonal.size) if mask is None else mask.sum(dtype=jnp.int32)

    def _like_params(self, v: PyTree) -> PyTree:
        types, structure = jax.tree.flatten(self._types)
        arrays = with_shapes(v, [x.shape for x in types], structure)
        return structure.unflatten(x.astype(like.dtype) for x, like in zip(arrays, types, strict=True))

    def _unravel(self, x: Array) -> PyTree:
        return ravel_pytree(jax.tree.map(jnp.zeros_like, self._types))[1](x)

    @statistic
    def mv(self, v: PyTree) -> PyTree:
        """The product with `v`, like params. It costs about one `jvp` and one `vjp`, however many classes there are."""
        return self.product.run(self._like_params(v)).result

    @statistic
    def diag(self) -> PyTree:
        """The diagonal, like params, as from `fisher_diag`."""
        return self.diagonal.run().result

    def _times_columns(self, columns: Array) -> Array:
        def of_column(x: Array) -> Array:
            return ravel_pytree(self.mv(self._unravel(x)))[0]

        return lax.map(of_column, columns.T, batch_size=_COLUMNS_AT_ONCE if self.shape[0] <= MOST_DIRECT else None).T

    @statistic
    def _dense(self) -> Array:
        return self._times_columns(jnp.eye(self.shape[0], dtype=jnp.result_type(*jax.tree.leaves(self._types))))

    def _of_roots(self) -> Covariance:
        """The same matrix, from the gradient of every root."""
        roots = self.diagonal.with_job(statistic=Microbatch.each_seed, combiner=CONCATENATE, returns="factors")
        leaves = flat(roots.run().result)
        if not self.roots.samples:  # a covariance is a mean over the roots too
            leaves = [leaf.times(jnp.full(self._rank, (self._rank / self.diagonal.size) ** 0.5)) for leaf in leaves]
        return Covariance(roots.plan.structure.fill(leaves), None, centered=False)

    @property
    def _has_few_roots(self) -> bool:
        return 0 < self._rank <= min(MOST_DIRECT, self.shape[0])

    @statistic
    def _solve(self, v: PyTree, damping: float | Array) -> PyTree:
        if self._has_few_roots:
            return self._of_roots().solve(v, damping)
        b = ravel_pytree(self._like_params(v))[0]
        if self.shape[0] <= MOST_DIRECT:
            values, vectors = semidefinite_eigh(self.dense())
            return self._unravel(
                exact_einsum("ik,k->i", vectors, exact_einsum("ik,i->k", vectors, b) / (values + damping))
            )

        def damped(x: Array) -> Array:
            return self._times_columns(x[:, None])[:, 0] + damping * x

        tolerance = self._tolerance(b.dtype)
        x, _ = jax.scipy.sparse.linalg.cg(damped, b, tol=tolerance / 1000, maxiter=_MOST_ITERATIONS)
        message = "Conjugate gradients did not converge for the Fisher. Raise the damping, or solve with perex.kfac."
        return self._unravel(
            refuse_unless(jnp.linalg.norm(damped(x) - b) <= tolerance * jnp.linalg.norm(b), x, message)
        )

    def _tolerance(self, dtype: Any) -> float:
        """A residual that the model's own products can reach."""
        output = self.diagonal.plan.trace.types.output.dtype
        return max(float(jnp.finfo(dtype).eps) ** (1 / 3), 4 * float(jnp.finfo(output).eps))

    def eigh(self, k: int) -> tuple[Array, PyTree]:
        """The `k` largest eigenvalues, descending, and unit eigenvectors with leaves `[k, ...]`."""
        check_rank(k, min(self._rank, self.shape[0]))
        return _eigh(self, k=int(k))

    @statistic
    def eigenvalues(self) -> Array:
        """Every eigenvalue that can differ from zero, descending. The rank or the size must be at most 2,048."""
        if self._has_few_roots:
            return self._of_roots().eigenvalues()
        if self.shape[0] > MOST_DIRECT:
            raise ValueError(f"Both the size and the rank are past the limit of {MOST_DIRECT:,}. Use eigh(k).")
        return semidefinite_eigh(self.dense())[0][::-1]

    def _summary(self) -> dict[str, object]:
        return {"shape": self.shape, "batch": self.diagonal.size, "likelihood": self.roots.likelihood}


def _top(matrix: Fisher, k: int) -> tuple[Array, PyTree]:
    if matrix._has_few_roots:
        return matrix._of_roots().eigh(k)
    if matrix.shape[0] <= max(MOST_DIRECT, 5 * k):  # LOBPCG needs a larger matrix than that
        values, vectors = (x[..., ::-1][..., :k] for x in semidefinite_eigh(matrix.dense()))
    else:
        dtype = jnp.result_type(*jax.tree.leaves(matrix._types))
        start = jax.random.normal(jax.random.key(0), (matrix.shape[0], k), dtype)
        # Its own test of convergence grows with the size of the matrix.
        stop = matrix._tolerance(dtype) / (1000 * matrix.shape[0])
        values, vectors, _ = lobpcg_standard(matrix._times_columns, start, _MOST_ITERATIONS // 4, stop)
        residuals = jnp.linalg.norm(matrix._times_columns(vectors) - vectors * values, axis=0)
        message = "The eigenvectors of the Fisher did not converge. Ask for fewer, or use a smaller batch."
        values = refuse_unless(residuals.max() <= matrix._tolerance(dtype) * values[0], values, message)
    return values, jax.vmap(matrix._unravel)(vectors.T)


_eigh = statistic(_top, "k")
