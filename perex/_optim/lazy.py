"""Runs any optimizer on the touched rows alone."""

from typing import Any

import jax
import optax
from jax import Array

from perex._forms.sparse_rows import SparseRows, is_sparse
from perex._mesh import with_automatic_axes
from perex._numerics import PyTree
from perex._optim.rowwise import state_tables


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
        arrays, state_structure = jax.tree.flatten(state)
        tables = [None if i is None else gradients[i] for i in state_tables(inner, updates, state, params, extra)]
        own = [g if is_sparse(g) else None for g in gradients]
        weights = None if params is None else list(map(_read, own, structure.flatten_up_to(params)))
        # Reading everything before writing anything lets XLA write in place.
        weights, rows = jax.lax.optimization_barrier((weights, list(map(_read, tables, arrays))))
        steps, new = inner.update(
            structure.unflatten(g.rows if is_sparse(g) else g for g in gradients),
            state_structure.unflatten(rows),
            None if weights is None else structure.unflatten(weights),
            **extra,
        )
        steps = [x if g is None else g.with_rows(x) for g, x in zip(own, structure.flatten_up_to(steps), strict=True)]
        written = [
            x if g is None else g.write(old, x) for g, old, x in zip(tables, arrays, jax.tree.leaves(new), strict=True)
        ]
        return structure.unflatten(steps), jax.tree.structure(new).unflatten(written)

    def update(updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any) -> Any:
        if not any(map(is_sparse, jax.tree.leaves(updates, is_leaf=is_sparse))):
            return inner.update(updates, state, params, **extra)
        if any(map(callable, extra.values())):
            raise ValueError(
                "An optimizer that calls the loss, such as a line search, needs whole tables. Use it without lazy."
            )
        return on_rows(updates, state, params, extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _read(gradient: SparseRows | None, x: Array) -> Array:
    return x if gradient is None else gradient.read(x)
