"""Runs any optimizer on the touched rows alone."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from perex._forms.factored import is_factored
from perex._forms.sparse_rows import holds_sparse, is_sparse
from perex._mesh import with_automatic_axes
from perex._numerics import PyTree, abs2
from perex._optim.rowwise import prove
from perex._optim.touched import Leaves, Result, RowUpdate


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

    Examples:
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
        stored, state_structure = jax.tree.flatten(state)
        proof = prove(inner, updates, state, params, extra)

        def of_leaves(leaves: Leaves) -> Result:
            weights = leaves.weights and structure.unflatten(leaves.weights)
            arguments = structure.unflatten(leaves.gradients), state_structure.unflatten(leaves.state), weights
            steps, new = inner.update(*arguments, **extra)
            return structure.flatten_up_to(steps), jax.tree.leaves(new)

        rows = RowUpdate(of_leaves, proof.state)
        run = rows.on_whole_tables if proof.needs_all_rows else rows.at_once if proof.pools else rows.in_chunks
        steps, new = run(Leaves(gradients, stored, None if params is None else structure.flatten_up_to(params)))
        return structure.unflatten(steps), state_structure.unflatten(new)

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


def global_norm(updates: PyTree) -> Array:
    """The L2 norm of a whole gradient or update, √(Σ |x|²), some of whose leaves may be `SparseRows`.

    Args:
        updates: A tree from `sparse_grad`, or from an optimizer.

    Returns:
        A scalar.

    Examples:
        >>> g = perex.sparse_grad(lambda table, ids: table[ids].sum())(jnp.ones((9, 1)), jnp.array([2, 2]))
        >>> float(perex.optim.global_norm(g))
        2.0
    """
    leaves = jax.tree.leaves(updates, is_leaf=is_sparse)
    return jnp.sqrt(sum(abs2(x.rows if is_sparse(x) else jnp.asarray(x)).sum() for x in leaves))
