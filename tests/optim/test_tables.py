"""Row-wise Adagrad, and weight decay that catches up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import perex
from tests.reference import close, compiled, integers, normal

TABLE, BATCHES = normal(20, 4), integers(19, 12, 5)


def loss(table, ids):
    return jnp.sin(table.reshape(-1, 4)[ids]).sum()


@pytest.mark.parametrize("shape", [(20, 4), (2, 10, 4)])
def test_rowwise_adagrad_follows_fbgemm(shape):
    tx, table = perex.optim.rowwise_adagrad(0.1, eps=1e-3), TABLE.reshape(shape)
    state, expected, momentum = tx.init(table), TABLE.astype("f8"), np.zeros(20)
    for ids in BATCHES:
        updates, state = tx.update(perex.sparse_grad(loss)(table, ids), state)
        table = optax.apply_updates(table, updates)
        for row, uses in zip(*np.unique(ids, return_counts=True), strict=True):
            g = uses * np.cos(expected[row])
            momentum[row] += (g * g).sum() / 4
            expected[row] -= 0.1 / (np.sqrt(momentum[row]) + 1e-3) * g
    close(table, expected.reshape(shape))
    close(state[0].sum_of_squares, momentum.reshape(shape[:-1]))


def step_with(tx):
    def step(table, state, ids):
        grads = perex.sparse_grad(lambda table: loss(perex.optim.settle(table, state)[0], ids))(table)
        updates, state = tx.update(grads, state, table)
        return optax.apply_updates(table, updates), state

    return step


def test_the_decay_is_that_of_dense_adamw():
    """Without momentum, and with second moments that last one step, the decay is all that differs."""
    rate, options = optax.linear_schedule(0.1, 0.01, 12), {"weight_decay": 2.0, "b1": 0.0, "b2": 0.0}
    tx, dense = optax.chain(perex.optim.lazy_adamw(rate, **options)), optax.adamw(rate, **options)
    (table, state), (expected, dense_state), step = (
        (TABLE, tx.init(TABLE)),
        (TABLE, dense.init(TABLE)),
        jax.jit(step_with(tx)),
    )
    for number, ids in enumerate(BATCHES):
        table, state = step(table, state, ids)
        table, state = perex.optim.settle(table, state) if number == 4 else (table, state)
        updates, dense_state = dense.update(jax.grad(loss)(expected, ids), dense_state, expected)
        expected = optax.apply_updates(expected, updates)
    close(perex.optim.settle(table, state)[0], expected)


def test_momentum_carries_an_untouched_row_as_in_dense_adamw():
    tx, dense = perex.optim.lazy_adamw(0.01, weight_decay=1.0), optax.adamw(0.01, weight_decay=1.0)
    batches = integers(20, 400, 2)

    def dense_step(table, state, ids):
        updates, state = dense.update(jax.grad(loss)(table, ids), state, table)
        return optax.apply_updates(table, updates), state

    def run(step, tx):
        return jax.lax.scan(lambda c, ids: (step(*c, ids), None), (TABLE, tx.init(TABLE)), batches)[0]

    (table, state), (expected, dense_state) = perex.optim.settle(*run(step_with(tx), tx)), run(dense_step, dense)
    close((table, state.adam.mu, state.adam.nu), (expected, dense_state[0].mu, dense_state[0].nu), 5e-3)
    with pytest.raises(ValueError, match="Lower b1"):
        perex.optim.lazy_adamw(0.1, b1=0.99, b2=0.9)


def test_a_tiny_decay_is_not_lost_late_in_a_run():
    tx = perex.optim.lazy_adamw(1e-3, weight_decay=1e-4)
    late = jnp.array([1e6, 0.5, 1e4, 7, 1e-3])
    state = tx.init(TABLE)._replace(clock=late, settled_at=jnp.broadcast_to(late, (20, 5)))
    (table, state), _ = jax.lax.scan(
        lambda c, _: (step_with(tx)(*c, np.array([0])), None), (TABLE, state), length=10_000
    )
    np.testing.assert_allclose(1 - perex.optim.settle(table, state)[0][19] / TABLE[19], 1e-3, rtol=2e-3)


@pytest.mark.on_cpu
def test_settling_before_the_lookup_touches_no_other_row():
    tx, table = perex.optim.lazy_adamw(0.1), jax.ShapeDtypeStruct((10**6, 4), "f4")
    program = compiled(step_with(tx), table, jax.eval_shape(tx.init, table), BATCHES[0], donate_argnums=(0, 1))
    assert program.memory_analysis().temp_size_in_bytes < 10**5


def test_settling_an_nnx_model():
    model, ids = nnx.Embed(20, 4, rngs=nnx.Rngs(0)), BATCHES[0]
    tx, table = perex.optim.lazy_adamw(0.1, weight_decay=1.0), model.embedding[...]
    optimizer, state = nnx.Optimizer(model, tx, wrt=nnx.Param), tx.init(table)
    optimizer.update(model, perex.sparse_grad(lambda m: loss(m.embedding[...], ids))(model))
    got, _ = perex.optim.settle(nnx.state(model), optimizer.opt_state)
    close(got["embedding"][...], perex.optim.settle(*step_with(tx)(table, state, ids))[0])


ADAMW, TABLES = perex.optim.lazy_adamw(0.1, weight_decay=1.0), {"table": True, "w": False}
OTHERS = {"table": False, "w": True}


def settled_after_a_step(tx):
    params = {"table": TABLE, "w": jnp.ones(3)}
    grads = perex.sparse_grad(lambda p: loss(p["table"], BATCHES[0]))(params)
    updates, state = tx.update(grads, tx.init(params), params)
    return perex.optim.settle(optax.apply_updates(params, updates), state)[0]["table"]


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1e3), ADAMW),
        optax.multi_transform({True: ADAMW, False: optax.sgd(0.1)}, TABLES),
        optax.chain(optax.masked(ADAMW, TABLES), optax.masked(optax.adam(0.1), OTHERS)),
        optax.inject_hyperparams(perex.optim.lazy_adamw)(0.1, weight_decay=1.0),
    ],
)
def test_settling_through_wrappers_that_leave_the_steps_alone(tx):
    close(settled_after_a_step(perex.optim.lazy(tx)), settled_after_a_step(ADAMW))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(ADAMW, optax.scale(0.1)),
        optax.named_chain(("z", ADAMW), ("a", optax.scale_by_schedule(lambda _: 0.1))),
        optax.chain(optax.chain(optax.identity(), ADAMW), optax.masked(optax.trace(0.9), TABLES)),
        optax.contrib.schedule_free(ADAMW, 0.1),
    ],
)
def test_settling_is_refused_if_the_steps_may_be_changed(tx):
    params = {"table": TABLE, "w": jnp.ones(3)}
    with pytest.raises(ValueError, match="Put lazy_adamw last"):
        perex.optim.settle(params, tx.init(params))
