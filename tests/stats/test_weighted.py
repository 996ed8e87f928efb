"""Weighted means and moments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import perex
from tests.reference import close, loop, normal

W, X, KEY = normal(16, 12) / 4, normal(4, 16), jax.random.key(0)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def token_mean(w, x, mask):
    return (jnp.sin(x @ w).sum(-1) * mask).sum() / mask.sum()


TOKENS = normal(5, 6, 16), np.arange(6) < np.array([[1], [6], [0], [3], [2]])


@pytest.mark.parametrize("transform", [perex.factored_grad, perex.per_example_grad])
def test_with_moments_only_watches(transform):
    tx, g, counts = perex.optim.with_moments(optax.sgd(1.0)), transform(token_mean)(W, *TOKENS), TOKENS[1].sum(1)
    with pytest.raises(ValueError, match="weights="):
        tx.update(g, tx.init(W))
    with pytest.raises(ValueError, match="function of a sum"):
        tx.update(transform(lambda w, x: jnp.exp(loss(w, x)))(W, X), tx.init(W))
    close(tx.update(g, tx.init(W), weights=counts)[0], -jax.grad(token_mean)(W, *TOKENS))
    close(perex.stats.mean(g, counts), jax.grad(token_mean)(W, *TOKENS))


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_weighted_moments(spread):
    x, weights = 1 + spread * normal(7, 2, 16), np.array([3, 0, 1, 9, 2, 2, 5])
    moments = lambda part: perex.stats.moments(perex.factored_grad(loss)(W, x[part]), weights[part])
    g = loop(loss, W, x)
    mean = np.average(g, 0, weights)
    variance, size = np.average((g - mean) ** 2, 0, weights), weights.sum() ** 2 / (weights**2).sum()
    noise = variance.sum() * size / (size - 1)
    for got in (moments(slice(None)), moments(slice(3)).merge(moments(slice(3, None)))):
        assert got.count == 6
        close(got.mean, mean)
        close(got.variance, variance, 2e-3)
        close(got.noise_scale, noise / ((mean**2).sum() - noise / size), 2e-3)
    with pytest.raises(ValueError, match="not negative"):
        perex.stats.mean(g, -weights)
