"""Multiplies the gradients of a few queries by (K + damping · I)⁻¹, and keeps them factored where it can.

In KFAC's eigenbasis that scales entry (i, j) of a weight by 1 / (xᵢ yⱼ + damping). Such a matrix has a low rank, to any
precision, so a query's factors grow by that rank and no more.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._curvature.kronecker import Block, Kronecker, core_shape
from perex._forms.factored import Factored
from perex._forms.outer import Outer
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._numerics import PyTree, widen
from perex._routines.products import exact_einsum
from perex._stats.trees import flatten

_MOST_CANCELLATION = 64  # in the sum over the rank, which then loses at most two digits
_ERROR = 100  # in each entry, in units of the last place


def _low_rank(values: np.ndarray, damping: float, most_rank: int) -> tuple[np.ndarray, np.ndarray] | None:
    """U [r, M] and V [r, N] whose product is 1 / (values + damping) in every entry, or None if r would be too large.

    This is Gaussian elimination on 1 / (xy + λ), with pivots (s, λ / s). What it leaves is the matrix itself times
    p(x) q(y), where p = Π (s − x) / (s + x), and q is alike. Each pivot is where one of them is largest.
    """
    tolerance, values = _ERROR * float(np.finfo(values.dtype).eps), values.astype(np.float64)
    i, j = np.unravel_index(values.argmax(), values.shape)
    x, y = values[:, j], values[i] / (values[i, j] or 1)
    p, q = np.sign(x), np.sign(y)
    rows, columns = [1 - p, p], [np.full_like(y, 1 / damping), (1 - q) / damping]  # where x or y is zero
    while np.abs(p).max() * np.abs(q).max() > tolerance / 2:
        if len(rows) >= most_rank:
            return None
        in_rows = np.abs(p).max() >= np.abs(q).max()
        s = x[np.abs(p).argmax()] if in_rows else damping / y[np.abs(q).argmax()]
        rows.append(p * 2 * s / (s + x))
        columns.append(q / (s * y + damping))
        p, q = p * (s - x) / (s + x), q * (s * y - damping) / (s * y + damping)
    u, v, damped = np.array(rows), np.array(columns), values + damping
    # EKFAC's values are no such product, and then this fails.
    is_exact = np.abs(u.T @ v * damped - 1).max() <= tolerance
    return (u, v) if is_exact and (np.abs(u).T @ np.abs(v) * damped).max() <= _MOST_CANCELLATION else None


@jax.jit
def _scaled_in_basis(leaf: Factored, bases: list[Array | None], scales: list[Array]) -> Factored:
    def of_factor(x: Array, basis: Array | None, scale: Array) -> Array:
        """[1, T, n] to [1, T · r, n]."""
        x = widen(x) if basis is None else exact_einsum("kti,kij->ktj", widen(x), basis)
        x = (x[:, :, None] * scale).reshape(1, -1, x.shape[-1])
        return x if basis is None else exact_einsum("ktj,kij->kti", x, basis)

    def of_example(terms: Terms) -> Terms:
        (term,) = terms
        left, right = map(of_factor, (term.form.left_factor(), term.form.right), bases, scales)
        return (Term(Outer(right, left, precision=jax.lax.Precision.HIGHEST), term.layout),)

    return leaf.with_terms(of_example)


def _factored(leaf: Factored, block: Block, curvature: Kronecker, damping: float) -> Factored | None:
    if len(leaf.terms) != 1 or not block.layout.is_whole or core_shape(block.layout)[0] > 1:
        return None
    (term,), (values, bases) = leaf.terms, curvature.eigenpairs(block)
    if not (term.form.is_product and term.is_plain and term.layout == block.layout):
        return None
    most_rank = math.prod(leaf.leaf_shape) // (2 * term.size)
    scales = _low_rank(np.asarray(values[0]), damping, most_rank)
    return None if scales is None else _scaled_in_basis(leaf, bases, [jnp.asarray(x, values.dtype) for x in scales])


def preconditioned(queries: PyTree, curvature: Any, damping: float) -> list[Factored]:
    """`curvature` is anything with a `solve`."""
    leaves, structure = flatten(queries)
    found: dict[int, Factored] = {}
    if isinstance(curvature, Kronecker):
        curvature = curvature.diagonalised()
        if curvature.outline.shapes == tuple(leaf.leaf_shape for leaf in leaves):
            results = ((x.leaf, _factored(leaves[x.leaf], x, curvature, damping)) for x in curvature.outline.blocks)
            found = {i: leaf for i, leaf in results if leaf is not None}
    others = [i for i in range(len(leaves)) if i not in found]

    @jax.jit
    def solve(leaves: list[Factored], curvature: Any) -> list[Array]:
        def of_query(arrays: list[Array]) -> list[Array]:
            solved = jax.tree.leaves(curvature.solve(structure.unflatten(arrays), damping))
            return [solved[i] for i in others]

        return jax.vmap(of_query)([leaf.wide() for leaf in leaves])

    found.update(zip(others, map(Factored.of, solve(leaves, curvature)), strict=True))
    return [found[i] for i in range(len(leaves))]
