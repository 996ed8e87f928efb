"""What covariances, the Fisher and Kronecker blocks have in common."""

from typing import Any

import jax
import numpy as np
from jax import Array

from perex._display import Summary, format_bytes
from perex._numerics import PyTree, check_number
from perex._stats.trees import total

MOST_DENSE_ENTRIES = 2**28


class Operator(Summary):
    """A matrix that acts on trees like params, and is never formed. It is a pytree, so it passes through `jit`."""

    @property
    def shape(self) -> tuple[int, int]:
        """The size of the matrix."""
        raise NotImplementedError

    def mv(self, v: PyTree) -> PyTree:
        """The product with `v`, which is like params."""
        raise NotImplementedError

    def diag(self) -> PyTree:
        """The diagonal, like params."""
        raise NotImplementedError

    def trace(self) -> Array:
        """The sum of the diagonal."""
        return total(x.sum() for x in jax.tree.leaves(self.diag()))

    def dense(self) -> Array:
        """The matrix, in `ravel_pytree` order. More than 2²⁸ entries are refused."""
        rows, columns = self.shape
        if rows * columns > MOST_DENSE_ENTRIES:
            raise ValueError(
                f"The matrix is {rows:,} × {columns:,} ({format_bytes(4 * rows * columns)} in float32), past the "
                f"limit of {MOST_DENSE_ENTRIES:,} entries. Use mv, diag, trace or solve, which never form it, "
                "or take the matrix of one layer."
            )
        return self._dense()

    def _dense(self) -> Array:
        raise NotImplementedError


class Invertible(Operator):
    """An operator that is positive semidefinite."""

    def solve(self, v: PyTree, damping: float | Array) -> PyTree:
        """(M + damping · I)⁻¹ v, like params, for a damping above zero."""
        check_number("damping", damping, positive=True)
        return self._solve(v, damping)

    def _solve(self, v: PyTree, damping: float | Array) -> PyTree:
        raise NotImplementedError


def check_rank(k: Any, most: int) -> None:
    if not isinstance(k, (int, np.integer)) or not 0 < k <= most:
        raise ValueError(f"k must be an int from 1 to {most}, the most that the rank can be; got {k!r}.")
