"""Optimizers that are made for embedding tables."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from perex._display import path_keys
from perex._forms.sparse_rows import is_sparse
from perex._numerics import PyTree, abs2, check_number, leading, wide_dtype, widen
from perex._optim.lazy import lazy

_TICKS = 1024  # of the decay's clock, for each unit of its logarithm


def _row_shape(x: Any) -> tuple[int, ...]:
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

    Example:
        >>> table, tx = jnp.zeros((2, 2)), perex.optim.rowwise_adagrad(1.0)
        >>> g = perex.SparseRows.from_rows(jnp.array([1]), jnp.array([[4.0, -4.0]]), 2)
        >>> optax.apply_updates(table, tx.update(g, tx.init(table))[0]).tolist()
        [[0.0, 0.0], [-1.0, 1.0]]
    """
    check_number("eps", eps, positive=True)
    check_number("initial_accumulator_value", initial_accumulator_value)

    def init(params: PyTree) -> RowwiseAdagradState:
        def start(x: Array) -> Array:
            return jnp.full(_row_shape(x), initial_accumulator_value, jnp.finfo(wide_dtype(jnp.result_type(x))).dtype)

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


class LazyAdamwState(NamedTuple):
    """The state of `lazy_adamw`.

    A reading of the clock is −log of all decay so far, as whole ticks and a fraction, so that small steps are not lost.
    """

    adam: optax.ScaleByAdamState
    clock: Array  # [2]
    settled_at: PyTree  # [*rows, 2]: the clock when each row last had its decay


def _owed(x: Array, clock: Array, settled_at: Array) -> Array:
    """What the decay since `settled_at` adds to `x`. It has no derivative, so a gradient is that by the sum."""
    elapsed = (clock - settled_at).sum(-1)
    return jax.lax.stop_gradient(widen(x) * leading(jnp.expm1(-elapsed / _TICKS), x))


def lazy_adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 1e-4,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """Lazy Adam with dense AdamW's decay: every step multiplies every row by 1 − learning_rate · weight_decay.

    A row gets the decay of the steps that it has missed when it is next touched. Until then it is stored too large, so
    read the parameters through `settle`. See Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    Args:
        learning_rate: A number or a schedule.
        weight_decay: As for `optax.adamw`.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Keeps the step finite.

    Returns:
        An Optax transformation that takes sparse and dense gradients alike.

    Example:
        >>> table, tx = jnp.ones((2, 1)), perex.optim.lazy_adamw(0.5, weight_decay=1.0)
        >>> g = perex.SparseRows.from_rows(jnp.array([0]), jnp.zeros((1, 1)), 2)
        >>> updates, state = tx.update(g, tx.init(table), table)
        >>> optax.apply_updates(table, updates).round(3).tolist()
        [[0.5], [1.0]]
    """
    check_number("weight_decay", weight_decay)
    adam = optax.scale_by_adam(b1, b2, eps)

    def init(params: PyTree) -> LazyAdamwState:
        readings = jax.tree.map(lambda x: jnp.zeros((*_row_shape(x), 2)), params)
        return LazyAdamwState(adam.init(params), jnp.zeros(2), readings)

    def step(updates: PyTree, state: LazyAdamwState, params: PyTree) -> tuple[PyTree, LazyAdamwState]:
        rate = learning_rate(state.adam.count) if callable(learning_rate) else learning_rate
        directions, moments = adam.update(updates, state.adam)
        kept = jnp.log1p(-jnp.minimum(rate * weight_decay, 1 - jnp.finfo(state.clock.dtype).eps))
        ticks, fraction = jnp.divmod(state.clock[1] - _TICKS * kept, 1)
        clock = jnp.stack([state.clock[0] + ticks, fraction]).astype(state.clock.dtype)

        def of_leaf(direction: Array, x: Array, settled_at: Array) -> Array:
            return (_owed(x, clock, settled_at) - rate * direction).astype(direction.dtype)

        def reading(step: Array, settled_at: Array) -> Array:
            """It depends on the step, so that XLA sees the old readings used up and writes over them."""
            first_entries = step[..., :1] if step.ndim > 1 else step[..., None]
            return jnp.where(jnp.isnan(first_entries), settled_at, clock)

        steps = jax.tree.map(of_leaf, directions, params, state.settled_at)
        return steps, LazyAdamwState(moments, clock, jax.tree.map(reading, steps, state.settled_at))

    on_rows = lazy(optax.GradientTransformation(init, step))

    def update(
        updates: PyTree, state: LazyAdamwState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, LazyAdamwState]:
        if params is None:
            raise ValueError("lazy_adamw decays the parameters, so pass them: update(grads, state, params).")
        tables = filter(is_sparse, jax.tree.leaves(updates, is_leaf=is_sparse))
        if any(g.axes[-1] >= len(_row_shape(g)) for g in tables):
            raise ValueError(
                "lazy_adamw keeps a clock for each row, but got a lookup of columns. Store that table transposed."
            )
        return on_rows.update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def settle(params: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
    """Gives every row the weight decay that `lazy_adamw` still owes it: w ← w · Π (1 − learning_rate · weight_decay).

    Call it before evaluating or exporting, and at the start of the loss that `sparse_grad` takes. There it settles only
    the rows that are looked up, and the gradient is that by the true parameters.

    Args:
        params: The stored parameters.
        state: The optimizer's state, also from within a `chain` or a `multi_transform`.

    Returns:
        The true parameters, and the state that goes with them. To go on training from the one, use the other too.

    Example:
        >>> table, tx = jnp.ones((2, 1)), perex.optim.lazy_adamw(0.5, weight_decay=1.0)
        >>> g = perex.SparseRows.from_rows(jnp.array([0]), jnp.zeros((1, 1)), 2)
        >>> updates, state = tx.update(g, tx.init(table), table)
        >>> perex.optim.settle(optax.apply_updates(table, updates), state)[0].round(3).tolist()
        [[0.5], [0.5]]
    """

    def is_ours(node: Any) -> bool:
        return isinstance(node, LazyAdamwState)

    ours = list(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))
    owing = {
        path_keys(path): (*jax.tree.leaves(node.clock), readings)
        for node in ours
        for path, readings in jax.tree.leaves_with_path(node.settled_at)
    }
    if not ours or not owing.keys() <= {path_keys(path) for path, _ in jax.tree.leaves_with_path(params)}:
        raise ValueError(
            "settle takes the parameters that perex.optim.lazy_adamw trains, and a state that holds its own."
        )

    def of_param(path: Any, x: Array) -> Array:
        return (x + _owed(x, *owing[path_keys(path)])).astype(x.dtype) if path_keys(path) in owing else x

    def of_state(node: Any) -> Any:
        if not is_ours(node):
            return node
        (clock,) = jax.tree.leaves(node.clock)
        return node._replace(settled_at=jax.tree.map(lambda x: jnp.broadcast_to(clock, x.shape), node.settled_at))

    return jax.tree.map_with_path(of_param, params), jax.tree.map(of_state, state, is_leaf=is_ours)
