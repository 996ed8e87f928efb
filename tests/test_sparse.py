"""Sparse gradients, lookups and the lazy optimizer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st

import perex
from perex._routines import repeats
from tests.reference import close, compiled, integers, normal
from tests.test_forms import IDS, LOOKUPS, TABLE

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


@given(st.sampled_from([1, 7, 2**31 - 2]), st.lists(st.integers(-2, 8), min_size=12, max_size=12))
def test_duplicates_are_summed(height, offsets):
    ids, rows = np.array([i if i % 2 else height - i for i in offsets]), normal(12, 3)
    sparse = jax.jit(perex.SparseRows.from_rows, static_argnums=2)(
        jnp.asarray(np.clip(ids, -2, 2**31 - 1)), rows, height
    )
    real = list(dict.fromkeys(ids[(ids >= 0) & (ids < height)]))
    spare = min(12, height) - len(real)
    np.testing.assert_array_equal(sparse.ids, [*real, *[height] * spare])
    close(sparse.rows, np.array([rows[ids == i].sum(0) for i in real] + [np.zeros(3)] * spare))


@pytest.mark.parametrize("stride", [1, 2**10, 2**18])
def test_ids_that_share_their_low_bits(stride):
    ids = integers(4000, 5000) * stride
    sparse = jax.jit(perex.SparseRows.from_rows, static_argnums=2)(ids, np.ones((5000, 1), "f4"), 4000 * stride)
    distinct, counts = np.unique(ids, return_counts=True)
    order = np.argsort(sparse.ids)[: len(distinct)]
    np.testing.assert_array_equal([sparse.ids[order], sparse.rows[order, 0]], [distinct, counts])


def test_the_accelerator_sum_equals_the_cpu_sum():
    args = jnp.zeros((8, 3)), jnp.asarray(normal(100, 3)), jnp.asarray(integers(9, 100))
    close(repeats._sum_in_pairs(*args), repeats._sum_in_sequence(*args))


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


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_lookups_of_padding_and_of_ids_out_of_range(dtype):
    ids = np.array([2, 0, 30, -1 if dtype == np.int8 else 200 if dtype == np.uint8 else 2**32 + 5], dtype)
    rows = perex.embedding_lookup(TABLE, ids, padding_id=0)
    np.testing.assert_array_equal(rows, [TABLE[2], np.zeros(6), *np.full((2, 6), np.nan)])
    grad = jax.grad(lambda e: perex.embedding_lookup(e, ids, padding_id=0).sum())(TABLE)
    np.testing.assert_array_equal(np.flatnonzero(grad.any(1)), [2])
    with pytest.raises(TypeError, match="integers"):
        perex.embedding_lookup(TABLE, ids.astype(float))


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bags(combiner):
    ids, weights = np.array([[1, 1, -1], [4, 2, 9], [-1, -1, -1]]), abs(normal(3, 3))

    def plain(table, weights):
        w = weights * (ids >= 0)
        size = {"sum": jnp.ones(2), "mean": w[:2].sum(1), "sqrtn": jnp.linalg.norm(w[:2], axis=1)}[combiner]
        return (table[ids] * w[..., None]).sum(1) / jnp.append(size, 1)[:, None]

    bag = lambda table, weights, ids=ids: perex.embedding_bag(table, ids, weights, combiner=combiner, padding_id=-1)
    close(jax.vmap(bag, (None, 0, 0))(TABLE, weights, ids), plain(TABLE, weights))
    close(*(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1))(jnp.asarray(TABLE), weights) for f in (bag, plain)))


def test_embed_layers_load_stock_checkpoints():
    ids = np.array([0, 3])
    variables = nn.Embed(9, 4).init(jax.random.key(0), ids)
    close(
        perex.linen.Embed(9, 4, padding_id=0).apply(variables, ids), nn.Embed(9, 4).apply(variables, ids).at[0].set(0)
    )
    stock, ours = nnx.Embed(9, 4, rngs=nnx.Rngs(0)), perex.nnx.Embed(9, 4, padding_id=0, rngs=nnx.Rngs(1))
    nnx.update(ours, nnx.state(stock))
    close(ours(ids), stock(ids).at[0].set(0))
    assert isinstance(perex.sparse_grad(lambda m: m(ids).sum())(ours)["embedding"].get_value(), perex.SparseRows)


def train(tx, grad, batches, params=PARAMS, state=None):
    @jax.jit
    def step(params, state, ids):
        updates, state = tx.update(grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params) if state is None else state
    for ids in batches:
        params, state = step(params, state, ids)
    return params, state


OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "adagrad": optax.adagrad(0.1),
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "rmsprop": optax.rmsprop(0.01, centered=True),
    "adam": optax.adam(optax.linear_schedule(0.1, 0.01, 3)),
    "adamw": optax.adamw(0.1, weight_decay=0.1, mask={"table": True, "w": False}),
    "lion": optax.lion(0.01),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1), optax.clip_by_global_norm(0.1)),
    "multi": optax.multi_transform({"a": optax.adam(0.1), "b": optax.lamb(0.1)}, {"table": "a", "w": "b"}),
    "injected": optax.inject_hyperparams(optax.adam)(learning_rate=optax.linear_schedule(0.1, 0.01, 3)),
    "finite": optax.apply_if_finite(optax.adam(0.1), 3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lazy_follows_the_dense_optimizer_when_every_row_is_touched(name):
    batches = [np.concatenate([np.arange(20), integers(20, 9, seed=s)]) for s in range(4)]
    close(
        train(perex.optim.lazy(OPTIMIZERS[name]), perex.sparse_grad, batches),
        train(OPTIMIZERS[name], jax.grad, batches),
    )


@pytest.mark.parametrize(
    "tx", [optax.sgd(0.1), optax.adagrad(0.1), optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))]
)
def test_optimizers_without_history_always_follow(tx):
    batches = integers(20, 6, 7)
    close(train(perex.optim.lazy(tx), perex.sparse_grad, batches), train(tx, jax.grad, batches))


def test_lazy_adam_follows_its_formula():
    batches = integers(19, 30, 8)
    batches[0] = 5
    p = {k: x.astype("f8") for k, x in PARAMS.items()}
    m, v = ({k: 0 * x for k, x in p.items()} for _ in range(2))
    for t, ids in enumerate(batches, 1):
        grads = jax.jit(jax.grad(loss))(p, ids)
        for k, rows in (("table", np.unique(ids)), ("w", slice(None))):
            g = np.asarray(grads[k])[rows]
            m[k][rows], v[k][rows] = 0.9 * m[k][rows] + 0.1 * g, 0.999 * v[k][rows] + 0.001 * g * g
            p[k][rows] -= 0.01 * (
                m[k][rows] / (1 - 0.9**t) / (np.sqrt(v[k][rows] / (1 - 0.999**t)) + 1e-8) + 0.1 * p[k][rows]
            )
    params, state = train(perex.optim.lazy(optax.adamw(0.01, weight_decay=0.1)), perex.sparse_grad, batches)
    close((params, state[0].mu, state[0].nu), (p, m, v))
    np.testing.assert_array_equal(params["table"][19], PARAMS["table"][19])


REFUSED = {
    "Adafactor": optax.adafactor(0.1),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 2),
    "apply_every": optax.chain(optax.adam(0.1), optax.apply_every(2)),
    "LAMB": optax.lamb(0.1),
    "SM3": optax.sm3(0.1),
    "clip_by_block_rms": optax.clip_by_block_rms(1.0),
    "add_noise": optax.add_noise(0.1, 0.5, key=0),
    "shape": optax.multi_transform(
        {True: optax.sgd(1.0), False: optax.sgd(0.1)}, lambda p: jax.tree.map(lambda x: len(x) > 10, p)
    ),
    "uon": optax.contrib.muon(0.1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_optimizers_that_need_every_row_are_refused(name):
    with pytest.raises(ValueError, match=f"lazy cannot run.*{name}"):
        train(perex.optim.lazy(REFUSED[name]), perex.sparse_grad, integers(20, 1, 7))


def test_checkpoints_move_between_lazy_and_dense(tmp_path):
    tx, batches = optax.adam(0.1), np.tile(np.arange(20), (4, 1))
    params, state = train(tx, jax.grad, batches[:1])
    with ocp.StandardCheckpointer() as saver:
        for i, (optimizer, grad) in enumerate([(perex.optim.lazy(tx), perex.sparse_grad), (tx, jax.grad)]):
            saver.save(tmp_path / str(i), state)
            saver.wait_until_finished()
            params, state = train(
                optimizer, grad, batches[:1], params, saver.restore(tmp_path / str(i), optimizer.init(params))
            )
    close((params, state), train(tx, jax.grad, batches[:3]))


def test_through_train_state_and_nnx_optimizer():
    tx, ids = optax.adagrad(0.1), integers(20, 7)
    expected, _ = train(tx, jax.grad, [ids, ids])
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=perex.optim.lazy(tx))
    model = nnx.Dict(jax.tree.map(lambda x: nnx.Param(jnp.asarray(x)), PARAMS))
    optimizer = nnx.Optimizer(model, perex.optim.lazy(tx), wrt=nnx.Param)
    step = lambda model, optimizer: optimizer.update(model, perex.sparse_grad(loss)(model, ids))
    for run in (step, nnx.jit(step)):
        state = state.apply_gradients(grads=perex.sparse_grad(loss)(state.params, ids))
        run(model, optimizer)
    close(state.params, expected)
    close(nnx.state(model), expected)


@pytest.mark.parametrize("name", ["sgd", "adamw", "clipped", "multi"])
def test_the_compiled_step_has_nothing_the_size_of_the_table(name):
    tx = perex.optim.lazy(OPTIMIZERS[name])
    params = {"table": jax.ShapeDtypeStruct((10**6, 4), jnp.float32), "w": PARAMS["w"]}

    def step(params, state, ids):
        updates, state = tx.update(perex.sparse_grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    memory = compiled(
        step, params, jax.eval_shape(tx.init, params), integers(99, 64), donate_argnums=(0, 1)
    ).memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 10**5
