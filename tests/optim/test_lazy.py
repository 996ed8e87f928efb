"""The lazy optimizer."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import perex
from tests.reference import close, compiled, integers, normal

PARAMS = {"table": normal(20, 4), "w": normal(4)}


def loss(p, ids):
    return jnp.sin(p["table"][ids] @ p["w"]).sum()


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
    "clipped first": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)),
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


@pytest.mark.parametrize("name", ["sgd", "adamw", "clipped first", "multi"])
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


def with_rows_put_back(tx, sparse, table, lookup, batches):
    """The dense optimizer is the reference. An array of the state has rows if it starts with the table's shape."""
    fun = lambda t, ids: ((lookup(t, ids) - 3) ** 2).sum()
    tx = optax.with_extra_args_support(tx)

    @jax.jit
    def step(table, state, ids):
        value, g = perex.sparse_value_and_grad(fun)(table, ids)
        updates, new = (perex.optim.lazy(tx) if sparse else tx).update(
            g if sparse else g.dense(), state, table, value=value
        )
        new, touched = (optax.apply_updates(table, updates), new), g.with_rows(jnp.ones_like(g.rows)).dense() > 0
        put_back = lambda a, b: jnp.where(touched, a, b) if jnp.shape(a) == table.shape else a
        return new if sparse else jax.tree.map(put_back, new, (table, state))

    state = tx.init(table)
    for ids in batches:
        table, state = step(table, state, ids)
    return table


def every_optimizer():
    """All of Optax's that can be made from a learning rate alone, and the wrappers."""
    found = {}
    for name, make in [*vars(optax).items(), *vars(optax.contrib).items()]:
        if inspect.isfunction(make) and "GradientTransformation" in str(inspect.signature(make).return_annotation):
            needed = [
                p.name
                for p in inspect.signature(make).parameters.values()
                if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
            ]
            if needed in ([], ["learning_rate"]) and name not in ("chain", "named_chain"):
                found[name] = lambda make=make, needed=needed: make(*[0.1] * len(needed))
    sgd, contrib = optax.sgd(0.1), optax.contrib
    return found | {
        "sam": lambda: contrib.sam(sgd, optax.chain(contrib.normalize(), sgd)),
        "mechanize": lambda: contrib.mechanize(sgd),
        "schedule_free": lambda: contrib.schedule_free(sgd, 0.1),
        "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
        "cocob, clipped": lambda: optax.chain(contrib.cocob(), optax.clip_by_global_norm(0.01)),
        "adam, clipped": lambda: OPTIMIZERS["clipped"],
        "ema": lambda: optax.ema(0.9),
        "adaptive_grad_clip": lambda: optax.adaptive_grad_clip(0.1),
    }


# These need arguments that a sparse step has not, such as the loss as a function.
NOT_FOR_TABLES = {"lbfgs", "sophia", "hutchinson_estimator_diag_hessian", "dpsgd"}
MUST_RUN = {
    "sgd",
    "adam",
    "adamw",
    "adagrad",
    "rmsprop",
    "lion",
    "cocob, clipped",
    "adam, clipped",
    "zero_nans",
    "normalize",
}


@pytest.mark.parametrize("name", sorted(every_optimizer().keys() - NOT_FOR_TABLES))
def test_every_optimizer_equals_the_dense_one_or_is_refused(name):
    tx, args = every_optimizer()[name](), (jnp.asarray(normal(12, 3)), lambda t, i: t[i], integers(12, 8, 4))
    try:
        got = with_rows_put_back(tx, True, *args)
    except ValueError as error:
        assert "lazy cannot run" in str(error) and "this optimizer" not in str(error)
        assert name not in MUST_RUN
    else:
        close(got, with_rows_put_back(tx, False, *args))


def tall_step(tx):
    def step(table, state, ids):
        updates, state = tx.update(perex.sparse_grad(lambda t: jnp.sin(t[ids]).sum())(table), state, table)
        return optax.apply_updates(table, updates), state

    return step


@pytest.mark.on_cpu
@pytest.mark.parametrize("name", ["adamw", "adan", "amsgrad", "lion", "optimistic_gradient_descent", "rprop", "ema"])
def test_no_state_is_copied_in_chunks(name):
    tx, table = perex.optim.lazy(every_optimizer()[name]()), jax.ShapeDtypeStruct((10**6, 64), "f4")
    program = compiled(tall_step(tx), table, jax.eval_shape(tx.init, table), integers(99, 5000), donate_argnums=(0, 1))
    assert program.memory_analysis().temp_size_in_bytes < 10**7


@pytest.mark.on_cpu
@pytest.mark.parametrize(
    "tx",
    [partial(optax.adamw, eps_root=1e-6), lambda rate: optax.chain(optax.clip_by_global_norm(1), optax.sgd(rate, 0.9))],
)
@pytest.mark.parametrize("distinct", [300, 20_000])
def test_many_rows_take_the_step_that_an_accelerator_takes_at_once(tx, distinct):
    table, ids = jnp.asarray(normal(20_000, 64)), integers(distinct, 4999)

    def two_steps(rate):
        lazy = perex.optim.lazy(tx(rate))
        return tall_step(lazy)(*tall_step(lazy)(table, lazy.init(table), ids), ids[::-1] // 2)

    def with_derivative():
        by_rate = jax.grad(lambda rate: two_steps(rate)[0][:, 0].sum() / 20_000)
        return jax.jit(lambda rates: (jax.vmap(two_steps)(rates), by_rate(rates[0])))(jnp.array([0.01, 0.02]))

    with perex.tuning("gpu"):
        expected = with_derivative()
    close(with_derivative(), expected)


@pytest.mark.parametrize(("shape", "lookup"), [((2, 12, 3), lambda t, i: t[i % 2, i]), ((3, 12), lambda t, i: t[:, i])])
def test_stacked_tables_and_columns(shape, lookup):
    args = jnp.asarray(normal(*shape)), lookup, integers(12, 5, 4)
    close(*(with_rows_put_back(OPTIMIZERS["clipped first"], sparse, *args) for sparse in (True, False)))


def stateless(update):
    return optax.stateless(lambda g, _: update(g))


@pytest.mark.parametrize(
    "update",
    [
        lambda g: g[::-1],
        lambda g: jnp.cumsum(g, 0),
        lambda g: g.T.reshape(g.shape),
        lambda g: g * jnp.arange(len(g))[:, None],
        lambda g: g / jnp.exp(g).sum(),
        lambda g: g - g.max(),
    ],
)
def test_what_is_not_row_by_row_is_refused(update):
    with pytest.raises(ValueError, match="lazy cannot run"):
        with_rows_put_back(stateless(update), True, jnp.ones((12, 3)), lambda t, i: t[i], integers(12, 1, 4))
