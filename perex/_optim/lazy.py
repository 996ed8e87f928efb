"""Runs any optimizer on the touched rows alone."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from perex._forms.factored import is_factored
from perex._forms.sparse_rows import holds_sparse, is_sparse
from perex._mesh import with_automatic_axes
from perex._numerics import PyTree, abs2
from perex._optim.rowwise import Rows, own_rows, prove


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on the rows that `sparse_grad` touched, and leaves all other rows as they are.

    An untouched row keeps its value and its state: its momentum neither decays nor moves it, and it
    gets no weight decay. Step counts and schedules advance at every step. Array leaves go to `tx`
    whole. The state is that of `tx`, so checkpoints move between the two.

    An optimizer that needs the untouched rows, such as Adafactor, LAMB or gradient accumulation, is
    refused. Donate the parameters and the state to `jax.jit`, or it copies the tables at every step.

    Args:
        tx: An optimizer that treats each row by itself.

    Returns:
        An Optax transformation that takes the gradients of `sparse_grad`.

    Example:
        >>> table, tx = jnp.zeros((3, 1)), perex.optim.lazy(optax.sgd(0.5))
        >>> g = perex.sparse_grad(lambda table, ids: table[ids].sum())(table, jnp.array([2]))
        >>> optax.apply_updates(table, tx.update(g, tx.init(table))[0]).tolist()
        [[0.0], [0.0], [-0.5]]
    """
    inner = optax.with_extra_args_support(tx)

    @with_automatic_axes
    @jax.jit
    def on_rows(updates: PyTree, state: optax.OptState, params: PyTree, extra: dict[str, Any]) -> Any:
        gradients, structure = jax.tree.flatten(updates, is_leaf=is_sparse)
        proof, tables = prove(inner, updates, state, params, extra), own_rows(gradients)
        stored, state_structure = jax.tree.flatten(state)
        blocks = _Blocks(gradients)
        if proof.needs_all_rows:
            dense = structure.unflatten(g.dense() if is_sparse(g) else g for g in gradients)
            whole_steps, new = inner.update(dense, state, params, **extra)
            steps = list(map(blocks.read, tables, structure.flatten_up_to(whole_steps)))
            new_arrays = list(map(blocks.read, proof.state, jax.tree.leaves(new)))
        else:
            weights = (
                None
                if params is None
                else structure.unflatten(map(blocks.read, tables, structure.flatten_up_to(params)))
            )
            rows = state_structure.unflatten(map(blocks.read, proof.state, stored))
            touched = structure.unflatten(_as_block(g.rows, g.axes) if is_sparse(g) else g for g in gradients)
            # Reading all before writing lets XLA write in place.
            weights, rows = lax.optimization_barrier((weights, rows))
            found, new = inner.update(touched, rows, weights, **extra)
            steps, new_arrays = structure.flatten_up_to(found), jax.tree.leaves(new)
        steps = [g.with_rows(_as_rows(x, g.axes)) if is_sparse(g) else x for g, x in zip(gradients, steps, strict=True)]
        written = list(map(blocks.write, proof.state, stored, new_arrays))
        return structure.unflatten(steps), jax.tree.unflatten(jax.tree.structure(new), written)

    def update(updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any) -> Any:
        if any(map(is_factored, jax.tree.leaves(updates, is_leaf=is_factored))):
            raise ValueError(
                "perex.optim.lazy takes the batch's gradient. Compute it with sparse_grad, not factored_grad."
            )
        if not holds_sparse(updates):
            return inner.update(updates, state, params, **extra)
        if any(map(callable, extra.values())):
            raise ValueError(
                "An optimizer that calls the loss, such as a line search, needs whole tables. Use it without lazy."
            )
        return on_rows(updates, state, params, extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _as_block(rows: Array, axes: tuple[int, ...]) -> Array:
    """An optimizer sees the touched rows as a table of the same rank: they lie along the first indexed axis."""
    return jnp.expand_dims(jnp.moveaxis(rows, 0, axes[0]), axes[1:])


def _as_rows(block: Array, axes: tuple[int, ...]) -> Array:
    return jnp.moveaxis(jnp.squeeze(block, axes[1:]), axes[0], 0)


class _Blocks:
    """Reads and writes the touched rows of arrays. A spare place is like an untouched row: real, with no gradient."""

    def __init__(self, gradients: list[Any]) -> None:
        self.gradients = gradients

    def read(self, of: Rows | None, x: Array) -> Array:
        return x if of is None else _as_block(self.gradients[of.table].read(x, of.axes), of.axes)

    def write(self, of: Rows | None, old: Array, new: Array) -> Array:
        return (
            new if of is None else self.gradients[of.table].scattered(lax.scatter, old, _as_rows(new, of.axes), of.axes)
        )


def global_norm(updates: PyTree) -> Array:
    """The L2 norm of a whole gradient or update, √(Σ |x|²), some of whose leaves may be `SparseRows`.

    Args:
        updates: A tree from `sparse_grad`, or from an optimizer.

    Returns:
        A scalar.

    Example:
        >>> g = perex.sparse_grad(lambda table, ids: table[ids].sum())(jnp.ones((9, 1)), jnp.array([2, 2]))
        >>> float(perex.optim.global_norm(g))
        2.0
    """
    leaves = jax.tree.leaves(updates, is_leaf=is_sparse)
    return jnp.sqrt(sum(abs2(x.rows if is_sparse(x) else jnp.asarray(x)).sum() for x in leaves))
