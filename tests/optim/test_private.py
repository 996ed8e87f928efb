"""DP-SGD."""

import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import perex
from tests import models
from tests.reference import clipped_sum, close, flat, integers, loop, matrix, normal

P, X = {"bias": normal(8), "kernel": normal(8, 8) / 3}, normal(8, 8, seed=1)


def loss(p, x):
    return jnp.sin(x @ p["kernel"] + p["bias"]).sum()


G = matrix(loop(loss, P, X))


def private(tx=None, **options):
    defaults = {"max_norm": 1.0, "noise_multiplier": 1.0, "expected_batch_size": 8, "key": jax.random.key(0)}
    return perex.optim.private(tx or optax.identity(), **defaults | options)


OPTIMIZERS = {
    "private": private(optax.adam(0.1)),
    "accumulating": private(optax.adam(0.1), accumulation_steps=2),
    "natural": optax.chain(perex.optim.natural_gradient(0.1), optax.sgd(0.1, 0.9)),
    "moments": optax.chain(perex.optim.with_moments(optax.adam(0.1)), optax.scale(0.5)),
}


@pytest.mark.parametrize("grad", [perex.factored_grad, perex.per_example_grad])
def test_without_noise_private_is_dpsgd(grad):
    ours, theirs = private(optax.sgd(0.1), noise_multiplier=0), optax.contrib.dpsgd(0.1, 1.0, 0.0, 0)
    close(
        ours.update(grad(loss)(P, X), ours.init(P))[0],
        theirs.update(perex.per_example_grad(loss)(P, X), theirs.init(P))[0],
    )


def test_clipped_grad_is_that_of_jax_privacy():
    _, fun, *args = models.build("cnn")
    theirs = jax_privacy.clipped_grad(fun, l2_clip_norm=1.0, batch_argnums=(1, 2))
    close(perex.clipped_grad(fun, max_norm=1.0)(*args), jax.jit(lambda *a: theirs(*a))(*args))


@pytest.mark.parametrize(("max_norm", "bound"), [(2.0, 2.0), ({"a": 3.0, "b": 4.0}, 5.0)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_noise_is_fresh_everywhere_even_for_an_empty_batch(max_norm, bound, dtype):
    params, tx = dict.fromkeys("ab", np.zeros((5000, 4), dtype)), private(max_norm=max_norm, noise_multiplier=1.5)
    grads = perex.factored_grad(lambda p, i: p["a"][i].real.sum())(
        params, integers(9, 4), example_mask=np.zeros(4, bool)
    )
    first, state = tx.update(grads, tx.init(params))
    draws = np.stack([np.ravel(x).real for x in jax.tree.leaves((first, tx.update(grads, state)[0]))])
    np.testing.assert_allclose(draws.std(1), 1.5 * bound / 8, rtol=0.02)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.03)


@pytest.mark.parametrize("name", ["transformer", "cnn"])
def test_one_example_moves_the_sum_by_at_most_max_norm(name):
    apply, _, params, x, y = models.build(name)
    weighted = lambda p, x, y, w: optax.softmax_cross_entropy_with_integer_labels(apply(p, x), y) * w
    clip = jax.jit(perex.clipped_grad(weighted, max_norm=0.5))
    for i in range(len(x)):
        others = np.arange(len(x)) != i
        without = flat(clip(params, x, y, np.ones(len(x), "f4"), example_mask=others))
        for poison in (1, -1e6, 1e18, 1e36, np.nan):
            moved = flat(clip(params, x, y, np.where(others, 1, poison).astype("f4"), example_mask=others | True))
            assert np.linalg.norm(moved - without) <= 0.5 * (1 + 1e-5)


def test_a_logical_batch_is_noised_once():
    def run(noise):
        tx = private(optax.trace(0.9), accumulation_steps=2, noise_multiplier=noise)
        state, steps = tx.init(P), []
        for x in (X[:4], X[4:]) * 2:
            step, state = jax.jit(tx.update)(perex.factored_grad(loss)(P, x), state)
            steps.append(flat(step))
        return np.stack(steps)

    close(run(0), np.outer([0, 1, 0, 1.9], clipped_sum(G, 1.0) / 8))
    noise = run(1) - run(0)
    assert not noise[::2].any()
    assert 0.8 < 8 * noise[1].std() < 1.2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_averaged_gradient_is_an_error(name):
    tx = OPTIMIZERS[name]
    with pytest.raises(ValueError, match=r"averaged.*factored_grad"):
        tx.update(jax.grad(loss)(P, X), tx.init(P))  # every first axis is 8, like the batch


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_train_state_nnx_and_resuming_agree(name, tmp_path):
    tx = OPTIMIZERS[name]
    step = jax.jit(lambda state: state.apply_gradients(grads=perex.factored_grad(loss)(state.params, X)))
    start = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.asarray, P), tx=tx).replace(step=jnp.int32(0))
    half = step(start)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "state", half)
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "state", start)
    end = step(step(half))
    for resumed in (restored, serialization.from_bytes(start, serialization.to_bytes(half))):
        np.testing.assert_array_equal(flat(step(step(resumed))), flat(end))

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    nnx.update(model, P)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    update = lambda model, optimizer: optimizer.update(
        model, perex.factored_grad(lambda m, x: jnp.sin(m(x)).sum())(model, X)
    )
    for run in (update, *[nnx.jit(update)] * 2):
        run(model, optimizer)
    close(nnx.state(model), end.params, 1e-4)


@pytest.mark.parametrize(
    "bad", [{"noise_multiplier": -1}, {"expected_batch_size": 0}, {"max_norm": np.inf}, {"accumulation_steps": 0}]
)
def test_bad_privacy_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        private(**bad)
