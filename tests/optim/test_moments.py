"""Running moments beside an optimizer."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import perex
from tests.reference import close, loop, matrix, normal

P, X = {"bias": normal(8), "kernel": normal(8, 8) / 3}, normal(8, 8, seed=1)


def loss(p, x):
    return jnp.sin(x @ p["kernel"] + p["bias"]).sum()


G = matrix(loop(loss, P, X))


def test_moments_go_through_a_checkpoint(tmp_path):
    moments = perex.grad_moments(loss)(P, X)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "moments", moments)
        saver.wait_until_finished()
        restored = saver.restore(tmp_path / "moments", jax.tree.map(jnp.zeros_like, moments))
    assert restored.noise_scale == moments.noise_scale


def test_with_moments_keeps_running_statistics():
    tx = perex.optim.with_moments(optax.sgd(1.0), decay=0.5)
    state = tx.init(P)
    for x in (X[:1], X[:4], X[4:]):  # one example says nothing of the variance
        step, state = tx.update(perex.factored_grad(loss)(P, x), state)
    blend = lambda f: (f(G[:4]) + 2 * f(G[4:])) / 3
    noise = blend(lambda g: g.var(0, ddof=1).sum())
    close(step, -G[4:].mean(0))
    close(state.variance, blend(lambda g: g.var(0)))
    close(state.snr, blend(lambda g: g.mean(0)) ** 2 / blend(lambda g: g.var(0)))
    close(state.noise_scale, noise / (blend(lambda g: (g.mean(0) ** 2).sum()) - noise / 4), 1e-4)


def test_a_shared_term_steps_as_in_grad_or_is_refused():
    w, x, tx = jnp.arange(3.0), jnp.eye(4, 3), perex.optim.with_moments(optax.identity())
    fit, penalty = lambda w, x: jnp.sin(x @ w), lambda w: (w**2).sum()
    step = lambda loss: tx.update(perex.factored_grad(loss)(w, x), tx.init(w))[0]
    fair = lambda w, x: fit(w, x).mean() + penalty(w)
    close(step(fair), jax.grad(fair)(w, x))
    close(step(lambda w, x: (fit(w, x).sum() + len(x) * penalty(w)) / len(x)), jax.grad(fair)(w, x))
    for loss in (lambda w, x: fit(w, x).sum() + penalty(w), lambda w, x: fit(w, x).mean() + penalty(w) / len(x)):
        with pytest.raises(ValueError, match="term that all examples share"):
            step(loss)


@pytest.mark.parametrize(
    "tx",
    [
        perex.optim.with_moments(optax.identity()),
        perex.optim.natural_gradient(0.1),
        perex.optim.private(optax.identity(), max_norm=1.0, noise_multiplier=1.0, expected_batch_size=4, key=0),
    ],
)
def test_a_mask_that_would_be_ignored_is_refused(tx):
    with pytest.raises(TypeError, match="takes no example_mask"):
        tx.update(jnp.ones((4, 3)), tx.init(jnp.ones(3)), example_mask=jnp.arange(4) < 2)
