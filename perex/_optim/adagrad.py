"""Row-wise Adagrad."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from perex._numerics import PyTree, abs2, check_number, leading, wide_dtype
from perex._optim.lazy import lazy


def row_shape(x: Any) -> tuple[int, ...]:
    """A row lies along the last axis. Each entry of a vector is a row of its own."""
    shape = tuple(getattr(x, "shape", ()))
    return shape[:-1] if len(shape) > 1 else shape


class RowwiseAdagradState(NamedTuple):
    """The state of `rowwise_adagrad`."""

    sum_of_squares: PyTree  # one number for each row


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule, *, eps: float = 1e-8, initial_accumulator_value: float = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Adagrad with one accumulator for each row: s ← s + mean(g²), and w ← w − learning_rate · g / (√s + eps).

    It is FBGEMM's `EXACT_ROWWISE_ADAGRAD`. See Mudigere et al., "Software-Hardware Co-design for Fast and Scalable
    Training of Deep Learning Recommendation Models" (2022).

    Args:
        learning_rate: A number or a schedule.
        eps: Keeps the step finite.
        initial_accumulator_value: Where s starts.

    Returns:
        An Optax transformation that takes sparse and dense gradients alike.

    Examples:
        >>> table, tx = jnp.zeros((2, 2)), perex.optim.rowwise_adagrad(1.0)
        >>> g = perex.SparseRows.from_rows(jnp.array([1]), jnp.array([[4.0, -4.0]]), 2)
        >>> optax.apply_updates(table, tx.update(g, tx.init(table))[0]).tolist()
        [[0.0, 0.0], [-1.0, 1.0]]
    """
    check_number("eps", eps, positive=True)
    check_number("initial_accumulator_value", initial_accumulator_value)

    def init(params: PyTree) -> RowwiseAdagradState:
        def start(x: Array) -> Array:
            return jnp.full(row_shape(x), initial_accumulator_value, jnp.finfo(wide_dtype(jnp.result_type(x))).dtype)

        return RowwiseAdagradState(jax.tree.map(start, params))

    def update(
        updates: PyTree, state: RowwiseAdagradState, params: PyTree = None
    ) -> tuple[PyTree, RowwiseAdagradState]:
        sums = jax.tree.map(
            lambda g, s: s + (abs2(g).mean(-1) if g.ndim > 1 else abs2(g)), updates, state.sum_of_squares
        )
        steps = jax.tree.map(lambda g, s: (g * leading(1 / (jnp.sqrt(s) + eps), g)).astype(g.dtype), updates, sums)
        return steps, RowwiseAdagradState(sums)

    return lazy(optax.chain(optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)))
