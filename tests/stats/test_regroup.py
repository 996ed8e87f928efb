"""Scaled, picked, joined and grouped gradients have the statistics of the arrays that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import perex
from perex import stats
from tests import models
from tests.reference import check_statistics, clipped_sum, close, flat, flops, integers, loop, matrix, memory, normal

PARAMS = {"table": normal(30, 16) / 2, "w": normal(16, 24) / 4, "b": normal(24)}
IDS, GROUPS = integers(30, 9, 2), np.array([2, 0, 2, 2, 3, 0, 2, 2, 2])


def loss(p, ids):
    h = p["table"][ids]
    return jnp.sin(h @ p["w"] + p["b"]).sum() + jnp.cos(h @ p["table"].T).sum()


def penalised(p, ids):
    return jnp.tanh(p["table"][ids] @ p["w"]).sum() + (p["w"] ** 2).sum()


def by_group(grads, ids, count):
    return jax.tree.map(lambda g: np.tensordot(ids == np.arange(count)[:, None], g, 1), grads)


@pytest.mark.parametrize("by", [-2.5, jax.tree.map(lambda x: normal(*x.shape, seed=3), PARAMS)], ids=["scalar", "tree"])
def test_scale(by):
    scales = by if isinstance(by, dict) else dict.fromkeys(PARAMS, by)
    expected = jax.tree.map(np.multiply, loop(penalised, PARAMS, IDS), scales)
    g = check_statistics(lambda: stats.scale(perex.factored_grad(penalised)(PARAMS, IDS), by), expected)
    assert not g["w"].is_array and not g["table"].is_array


def test_take():
    expected = jax.tree.map(lambda g: g[[4, -1, 4]], loop(penalised, PARAMS, IDS))
    check_statistics(lambda: stats.take(perex.factored_grad(penalised)(PARAMS, IDS), np.int8([4, -1, 4])), expected)
    g = perex.factored_grad(loss)(PARAMS, IDS)
    close(jax.jit(lambda i: stats.mean(stats.take(g, i)))(jnp.array([1, 9])), matrix(loop(loss, PARAMS, IDS))[1])
    with pytest.raises(ValueError, match="from -9 to 8"):
        stats.take(g, [9])


@pytest.mark.parametrize("other", [loss, penalised])
def test_concatenate_other_lengths_and_losses(other):
    longer = integers(30, 3, 3, seed=1)
    expected = jax.tree.map(lambda *g: np.concatenate(g), loop(loss, PARAMS, IDS), loop(other, PARAMS, longer))
    both = lambda: [perex.factored_grad(loss)(PARAMS, IDS), perex.factored_grad(other)(PARAMS, longer)]
    assert not check_statistics(lambda: stats.concatenate(both()), expected)["w"].is_array


@pytest.mark.parametrize("name", ["mlp", "cnn", "bag"])
def test_groups(name):
    _, fun, params, x, y = models.build(name)
    ids = np.array([2, 0, 2, 2, 3])
    expected = by_group(loop(fun, params, x, y), ids, 4)
    check_statistics(lambda: stats.group(perex.factored_grad(fun)(params, x, y), jnp.asarray(ids), 4), expected)


def test_groups_of_tied_weights_masks_and_nan():
    g = perex.factored_grad(loss)(PARAMS, IDS, example_mask=np.arange(9) != 2)
    expected = by_group(loop(loss, PARAMS, IDS), np.where(np.arange(9) == 2, -1, GROUPS), 4)
    check_statistics(lambda: stats.group(g, GROUPS, 4), expected)
    linear, w, x = lambda w, x: jnp.sin(x @ w).sum(), normal(40, 40) / 6, normal(9, 40)
    clean = matrix(by_group(loop(linear, w, x), GROUPS, 4))
    x[1, 0] = np.nan
    groups = stats.group(perex.factored_grad(linear)(w, x), GROUPS, 4)
    close(stats.norm(groups)[1:], np.linalg.norm(clean[1:], axis=1))
    close(stats.gram(groups)[1:, 1:], clean[1:] @ clean[1:].T)
    close(stats.sum(stats.clip(groups, 1.0)), clipped_sum(clean[1:], 1.0))
    with pytest.raises(ValueError, match="from 0 to 2"):
        stats.group(g, GROUPS, 3)


def test_weights_for_each_group_and_their_derivative():
    g, dense, weights = perex.factored_grad(loss)(PARAMS, IDS), loop(loss, PARAMS, IDS), normal(3, 9)
    weights[0, 1:] = 0
    close(stats.sum(g, weights), jax.tree.map(lambda x: np.tensordot(weights, x, 1), dense))
    slope = jax.grad(lambda weights: stats.sum(g, weights)["w"].sum())(weights)
    close(slope, np.broadcast_to(dense["w"].sum((1, 2)), (3, 9)))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_one_user_moves_a_private_step_by_at_most_max_norm(platform):
    linear, w = lambda w, a, g: (a @ w * g).sum(), np.zeros((64, 48), "f4")
    a, g, users = normal(12, 64), 10 * normal(12, 48), np.arange(12) % 3
    a[3], g[0], g[3] = a[0] + 1e-4 * normal(64), 1e4 * g[0], -1e4 * g[0]  # two of user 0's examples nearly cancel
    tx = perex.optim.private(optax.identity(), max_norm=0.5, noise_multiplier=0, expected_batch_size=1, key=0)

    @jax.jit
    def step(mask):
        by_user = stats.group(perex.factored_grad(linear)(w, a, g, example_mask=mask), users, 3)
        return tx.update(by_user, tx.init(w))[0]

    with perex.tuning(platform):
        sizes = [np.linalg.norm(flat(step(users == user))) for user in range(3)]
    assert max(sizes) <= 0.5 * (1 + 1e-6)
    assert min(sizes) > 0.49


@pytest.mark.on_cpu
def test_groups_cost_one_gradient_and_no_array_for_each_example():
    fun = lambda p, x: jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]).sum()
    args = [jax.ShapeDtypeStruct((512, 512), "f4")] * 2, normal(256, 512), integers(128, 256)
    grouped = lambda p, x, ids, count: stats.group(perex.factored_grad(fun)(p, x), ids, count)
    private = lambda *args: stats.sum(stats.clip(grouped(*args, 128), 1.0))
    assert memory(private, *args) < 16 * 2 * 512 * 512 * 4
    assert flops(private, *args) < 3 * flops(jax.grad(fun), *args[:2])
    assert memory(lambda *args: stats.dense(grouped(*args, 8)), *args) < 2.5 * 8 * 2 * 512 * 512 * 4
