"""Sparse gradients."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import perex
from tests.reference import close, integers, memory, normal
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


def unit(t):
    return t / jnp.linalg.norm(t, axis=-1, keepdims=True)


FIELDS = np.arange(3)
STAYING_SPARSE = {  # the table's shape, the lookup, and the axes that ids count along
    "a stack, field by field": ((3, 50, 4), lambda t, i: sum(t[f][i[:, f]] for f in range(3)), (0, 1)),
    "a stack, by two indices": ((3, 50, 4), lambda t, i: sum(t[f, i[:, f]] for f in range(3)), (0, 1)),
    "a stack, all at once": ((3, 50, 4), lambda t, i: t[FIELDS, i], (0, 1)),
    "a stack, under vmap": ((3, 50, 4), lambda t, i: jax.vmap(lambda t, i: t[i], (0, 1))(t, i), (0, 1)),
    "a stack, flattened": ((3, 50, 4), lambda t, i: t.reshape(-1, 4)[i + FIELDS * 7], (0, 1)),
    "a stack and a fixed row": ((3, 50, 4), lambda t, i: t[FIELDS, i] * t[1, 7], (0, 1)),
    "a number for each field and id": ((3, 50), lambda t, i: t[FIELDS, i], (0, 1)),
    "columns": ((4, 50), lambda t, i: t[:, i], (1,)),
    "columns, transposed": ((4, 50), lambda t, i: t.T[i], (1,)),
    "a padding row": ((50, 4), lambda t, i: t.at[0].set(0)[i], (0,)),
    "padding by where": ((50, 4), lambda t, i: jnp.where(jnp.arange(len(t))[:, None] > 0, t, 0)[i], (0,)),
    "normalised": ((50, 4), lambda t, i: unit(t)[i], (0,)),
    "softplus": ((50, 4), lambda t, i: jax.nn.softplus(t)[i], (0,)),
    "layer norm": ((50, 4), lambda t, i: jax.nn.standardize(t)[i], (0,)),
    "softmax, out of range": (
        (50, 4),
        lambda t, i: jax.nn.softmax(t).at[i - 3].get(mode="fill", fill_value=1, wrap_negative_indices=False),
        (0,),
    ),
    "a projection": ((50, 4), lambda t, i: (t @ normal(4, 6))[i], (0,)),
}


@pytest.mark.parametrize("name", STAYING_SPARSE)
def test_lookups_that_stay_sparse(name):
    shape, lookup, axes = STAYING_SPARSE[name]
    fun, ids = lambda t, i: jnp.sin(lookup(t, i)).sum(), np.array([[0, 3, 3], [49 - 14, 3, 0], [7, 7, 20]])
    got = jax.jit(perex.sparse_grad(fun))(normal(*shape), ids)
    assert got.axes == axes and len(got.rows) <= 10
    close(got.dense(), jax.grad(fun)(jnp.asarray(normal(*shape)), ids))
    if name != "a stack, field by field":
        tall = jax.ShapeDtypeStruct([10**6 if n == 50 else n for n in shape], "f4")
        assert memory(perex.sparse_grad(fun), tall, ids) < 10**5


def test_a_trained_projection_before_the_lookup():
    fun, ids = lambda p, i: jnp.sin(jax.nn.relu(p[0] @ p[1])[i]).sum(), np.array([3, 7, 3])
    params = jnp.asarray(normal(50, 4)), jnp.asarray(normal(4, 6))
    table, projection = perex.sparse_grad(fun)(params, ids)
    close((table.dense(), projection), jax.grad(fun)(params, ids))
    assert memory(perex.sparse_grad(fun), (jax.ShapeDtypeStruct((10**6, 4), "f4"), params[1]), ids) < 10**5


def test_microbatches_lose_no_row():
    batches, grad = integers(20, 4, 5), perex.sparse_grad(loss)
    each = [jax.grad(loss)(PARAMS, ids) for ids in batches]
    expected = jax.tree.map(lambda *g: sum(g), *each)
    scanned = perex.stats.sum(jax.lax.map(lambda ids: grad(PARAMS, ids), batches))
    close(densified(scanned), expected)
    close(perex.optim.global_norm(scanned), optax.tree.norm(expected))
    close((scanned["table"] / 4).dense(), expected["table"] / 4)
    close(densified(perex.accumulate(jax.jit(grad), PARAMS, batches, combine="sum", progress=False)), expected)
    uneven = perex.accumulate(grad, PARAMS, [batches[0], batches[1, :3]], combine="mean", progress=False)
    close(
        densified(uneven),
        jax.tree.map(lambda a, b: (5 * a + 3 * b) / 8, each[0], jax.grad(loss)(PARAMS, batches[1, :3])),
    )


def test_errors_name_what_works():
    grads, tx = perex.sparse_grad(loss)(PARAMS, np.arange(3)), perex.optim.lazy(optax.sgd(1.0))
    with pytest.raises(ValueError, match=r"optax\.apply_updates"):
        eqx.apply_updates(PARAMS, grads)
    with pytest.raises(TypeError, match=r"perex\.optim\.global_norm"):
        jax.tree.map(jnp.square, grads)
    with pytest.raises(ValueError, match="with sparse_grad"):
        tx.update(perex.factored_grad(loss)(PARAMS, np.arange(3)), tx.init(PARAMS))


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
