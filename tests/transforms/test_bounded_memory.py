"""`grad_stats` and `clipped_sum`: their values, their memory, and the way to `optim.private`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import perex
from benchmarks.models import Problem
from perex import stats
from tests import models
from tests.reference import clipped_sum, close, compiled, flat, loop, matrix, memory, normal

P, X = {"w": normal(8, 6), "b": normal(6)}, normal(7, 8)
MASK = np.arange(7) != 2


def loss(p, x):
    return jnp.sin(x @ p["w"] + p["b"]).sum()


def private(**options):
    options = {"max_norm": 1.0, "noise_multiplier": 0.5, "expected_batch_size": 7, "key": 0} | options
    return perex.optim.private(optax.sgd(1.0), **options)


@pytest.mark.parametrize("size", [None, 3])
def test_grad_stats(size):
    _, fun, *args = models.build("transformer")
    mask, g = MASK[:5], loop(fun, *args)
    summed, per_example = lambda g: (stats.sum(g), stats.moments(g)), lambda g: (stats.norm(g), stats.leaf_norms(g))
    both = perex.grad_stats(fun, summed=summed, per_example=per_example, microbatch_size=size)
    (total, moments), (norms, by_leaf) = jax.jit(both)(*args, example_mask=mask)
    close(total, matrix(g)[mask].sum(0))
    close(moments.variance, matrix(g)[mask].var(0))
    close(norms, mask * np.linalg.norm(matrix(g), axis=1))
    close(by_leaf, jax.tree.map(lambda x: mask * np.linalg.norm(x.reshape(5, -1), axis=1), g))


def test_grad_stats_over_a_data_set_with_aux():
    both = perex.grad_stats(lambda p, x: (loss(p, x), x[:, 0]), has_aux=True, summed=stats.sum, per_example=stats.norm)
    close(perex.accumulate(both, P, [X[:4], X[4:]], progress=False), both(P, X))


def test_a_statistic_may_close_over_changing_and_traced_values():
    v, g = [P], matrix(loop(loss, P, X))
    dots = perex.grad_stats(loss, per_example=lambda g: stats.dot(g, v[0]), microbatch_size=3)
    close(dots(P, X)[1], g @ flat(P))
    v[0] = jax.tree.map(np.cos, P)
    close(dots(P, X)[1], g @ flat(v[0]))
    total = lambda v, p: perex.grad_stats(loss, per_example=lambda g: stats.dot(g, v))(p, X)[1].sum()
    close(jax.grad(total)(P, P), g.sum(0))
    close(jax.jit(total)(P, P), g.sum(0) @ flat(P))


def test_what_depends_on_the_microbatches_is_refused():
    with pytest.raises(ValueError, match="cannot return a mean"):
        perex.grad_stats(loss, summed=stats.mean)(P, X)
    for per_example in (stats.gram, stats.sum):
        with pytest.raises(ValueError, match="one entry for each example"):
            perex.grad_stats(loss, per_example=per_example)(P, X)
    assert perex.grad_stats(loss, per_example=stats.dense)(P, X[:6])[1]["b"].shape == (6, 6)


def test_clipped_sum_and_its_report():
    g, clip = matrix(loop(loss, P, X)), perex.clipped_sum(loss, max_norm=1.0, microbatch_size=3)
    report, total = jax.jit(clip)(P, X, example_mask=MASK)
    close(stats.sum(total), clipped_sum(g[MASK], 1.0))
    close(report.norms, MASK * np.linalg.norm(g, axis=1))
    close(report.losses, MASK * np.array([loss(P, x[None]) for x in X]))
    report, total = perex.accumulate(clip, P, [X[:4], X[4:]], progress=False)
    close((report.norms, flat(stats.sum(total))), (np.linalg.norm(g, axis=1), clipped_sum(g, 1.0)))
    close(perex.clipped_sum(loss, max_norm={"w": 1, "b": 2})(P, X)[0].norms, np.linalg.norm(g, axis=1))


@pytest.mark.parametrize("max_norm", [1.0, {"w": 1.0, "b": 0.1}])
def test_private_takes_the_total_through_train_state(max_norm):
    state = TrainState.create(apply_fn=None, params=P, tx=private(max_norm=max_norm))
    step = jax.jit(lambda state: state.apply_gradients(grads=perex.clipped_sum(loss, max_norm=max_norm)(P, X)[1]))
    close(step(state).params, state.apply_gradients(grads=perex.factored_grad(loss)(P, X)).params)


def test_private_takes_the_total_through_nnx():
    fun, results = lambda model, x: jnp.sin(model(x)).sum(), []
    for gradients in (perex.factored_grad(fun), lambda *args: perex.clipped_sum(fun, max_norm=1.0)(*args)[1]):
        model = nnx.Linear(8, 6, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, private(), wrt=nnx.Param)
        nnx.jit(lambda model, optimizer, f=gradients: optimizer.update(model, f(model, X)))(model, optimizer)
        results.append(nnx.state(model))
    close(*results)


def test_a_total_with_another_bound_is_refused():
    tx, total = private(), lambda max_norm, fun=loss, p=P: perex.clipped_sum(fun, max_norm=max_norm)(p, X)[1]
    apart = {name: total(1.0, lambda x, data: (data.sum() * x).sum(), P[name]) for name in P}
    for wrong in (total(2.0), total({"w": 1.0, "b": 1.0}), apart):
        with pytest.raises(ValueError, match="another max_norm"):
            tx.update(wrong, tx.init(P))
    traced = jax.jit(lambda max_norm: tx.update(total(max_norm), tx.init(P))[0])
    close(traced(1.0), tx.update(total(1.0), tx.init(P))[0])
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="another max_norm"):
        jax.block_until_ready(traced(2.0))
    with pytest.raises(ValueError, match="same max_norm"):
        stats.add(total(1.0), total(2.0))
    with pytest.raises(TypeError, match="clipped sum"):
        jax.tree.map(lambda x: 2 * x, total(1.0))
    with pytest.raises(ValueError, match="axis_name"):
        tx.update(perex.clipped_sum(loss, max_norm=1.0, axis_name="batch")(P, X)[1], tx.init(P))


@pytest.mark.parametrize("calls", [1, 2])
def test_schedules_follow_the_logical_step(calls):
    bound, noise = optax.linear_schedule(1.0, 3.0, 2), optax.linear_schedule(0.5, 0.0, 1)
    tx, g = private(max_norm=bound, noise_multiplier=noise, accumulation_steps=calls), matrix(loop(loss, P, X))
    state, steps = tx.init(P), []
    update = jax.jit(lambda s: tx.update(perex.clipped_sum(loss, max_norm=bound(s.count // calls))(P, X)[1], s))
    for _ in range(2 * calls):
        step, state = update(state)
        steps.append(-7 * flat(step))
    assert 0.3 < np.std(steps[calls - 1] - calls * clipped_sum(g, 1.0)) < 0.7
    close(steps[-1], calls * clipped_sum(g, 2.0))


@pytest.mark.on_cpu
@pytest.mark.parametrize("size", [None, 1])
def test_a_private_step_takes_the_memory_of_clipped_grad(size):
    problem = Problem.build("cnn", 64, abstract=True)
    (params, _, x, y), fun, tx = problem.args, problem.loss({}), private()
    clip = perex.clipped_sum(fun, max_norm=1.0, microbatch_size=size)
    step = lambda params, state, *batch: optax.apply_updates(params, tx.update(clip(params, *batch)[1], state)[0])
    scratch = compiled(step, params, tx.init(params), x, y, donate_argnums=0).memory_analysis().temp_size_in_bytes
    assert scratch <= 1.1 * memory(perex.clipped_grad(fun, max_norm=1.0, microbatch_size=size), params, x, y)


@pytest.mark.on_cpu
@pytest.mark.parametrize(("name", "size"), [("mlp", 256), ("cnn", 64)])
def test_logging_takes_little_more_memory_than_a_gradient(name, size):
    problem = Problem.build(name, size, abstract=True)
    (params, _, x, y), fun = problem.args, problem.loss({})
    logging = perex.grad_stats(fun, summed=stats.sum, per_example=stats.leaf_norms)
    assert memory(logging, params, x, y) <= 1.25 * memory(jax.grad(fun), params, x, y)
