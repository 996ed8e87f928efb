"""Sparse gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import perex
from tests.reference import close, integers, normal
from tests.tracing.test_rules import IDS, LOOKUPS, TABLE

PARAMS = {"table": normal(20, 4), "w": normal(4)}


def loss(p, ids):
    return jnp.sin(p["table"][ids] @ p["w"]).sum()


def densified(tree):
    is_rows = lambda x: isinstance(x, perex.SparseRows)
    return jax.tree.map(lambda x: x.dense() if is_rows(x) else x, tree, is_leaf=is_rows)


@pytest.mark.parametrize("name", LOOKUPS)
def test_sparse_grad_equals_grad(name):
    fun = lambda e, i: jnp.sin(LOOKUPS[name](e, i)).sum()
    got = perex.sparse_grad(fun)(TABLE, IDS)
    assert isinstance(got, perex.SparseRows)
    close(densified(got), jax.grad(fun)(jnp.asarray(TABLE), IDS))


def test_numpy_arguments_stay_concrete():
    fun, ids = lambda e, i: e[np.unique(i)][np.array([True, False])].sum(), np.array([4, 2, 4])
    close(perex.sparse_grad(fun)(TABLE, ids).dense(), jax.grad(fun)(TABLE, ids))


def test_a_lookup_of_columns_is_an_array():
    fun = lambda e, i: jnp.sin(e[:, i % 6]).sum()
    close(perex.sparse_grad(fun)(TABLE, IDS), jax.grad(fun)(jnp.asarray(TABLE), IDS))


def test_several_tables_computed_ids_and_in_batch_negatives():
    closed = np.array([1, 1, 4])

    def fun(p, ids, scale):
        scores = p["users"][ids] @ (p["items"][(ids * 7) % 9] + p["items"][closed].sum(0) + p["bias"][ids, None]).T
        return -jnp.diag(jax.nn.log_softmax(scale * scores)).mean(), scores

    args = {"users": normal(30, 4), "items": normal(9, 4), "bias": normal(30)}, integers(30, 12), 0.5
    value, grads = jax.jit(perex.sparse_value_and_grad(fun, (0, 2), has_aux=True))(*args)
    assert all(isinstance(g, perex.SparseRows) for g in grads[0].values())
    close((value, densified(grads)), jax.jit(jax.value_and_grad(fun, (0, 2), has_aux=True))(*args))


@pytest.mark.parametrize(
    ("use", "primitive"),
    [(lambda e: (e**2).sum(), "mul"), (lambda e: (e[1:3] @ e.T).sum(), "dot_general"), (jnp.sum, "broadcast_in_dim")],
)
def test_a_table_also_used_densely_is_an_array(use, primitive):
    fun, ids = lambda e, i: e[i].sum() + use(e), integers(30, 5)
    close(perex.sparse_grad(fun)(TABLE, ids), jax.grad(fun)(jnp.asarray(TABLE), ids))
    (row,) = perex.explain(fun, sparse=True)(TABLE, ids)
    assert row.method == "array"
    assert f"`{primitive}` at test_sparse.py:" in row.reason


def test_sparse_rows_arithmetic():
    a, b = (perex.sparse_grad(loss)(PARAMS, integers(20, 6, seed=s))["table"] for s in (0, 1))
    table = PARAMS["table"]
    close(table + a, table + a.dense())
    close(jnp.asarray(table) - 0.5 * a, table - 0.5 * a.dense())
    close((a + b).dense(), a.dense() + b.dense())
    with pytest.raises(ValueError, match="shape"):
        table[1:] + a


@pytest.mark.parametrize("tx", [optax.sgd(0.1), optax.adam(0.1), optax.clip_by_global_norm(1.0), optax.clip(1.0)])
def test_plain_optax_raises(tx):
    grads = perex.sparse_grad(loss)(PARAMS, np.arange(20))
    for call in (lambda: tx.update(grads, tx.init(PARAMS)), lambda: optax.tree.norm(grads)):
        with pytest.raises((TypeError, ValueError, NotImplementedError)):
            call()
