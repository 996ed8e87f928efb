"""Natural gradient beside a plain solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests.reference import flat, normal

W, X, KEY = normal(16, 12) / 4, normal(4, 16), jax.random.key(0)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


@pytest.mark.parametrize("damping", [1e-1, 1e-4])
def test_natural_gradient_is_as_accurate_as_a_plain_solve(damping):
    params, x = [normal(2, 64) / 1.4, normal(64, 64) / 8, normal(64) / 8], abs(normal(48, 2)) / 2
    fun = lambda p, x: jnp.tanh(jnp.tanh(x @ p[0] + 0.1) @ p[1]) @ p[2] - jnp.sin(6 * x[:, 0])
    (r, g), tx = perex.factored_value_and_grad(fun)(params, x), perex.optim.natural_gradient(damping)
    j = np.concatenate([np.reshape(leaf, (48, -1)) for leaf in perex.stats.dense(g)], 1, dtype="f8")
    exact = j.T @ np.linalg.solve(j @ j.T / 48 + damping * np.eye(48), r) / 48
    plain = perex.stats.sum(g, jnp.linalg.solve(perex.stats.gram(g) / 48 + damping * jnp.eye(48), r) / 48)
    got = tx.update(g, tx.init(params), weights=r)[0]
    assert np.linalg.norm(flat(got) - exact) <= 2 * np.linalg.norm(flat(plain) - exact)


def test_natural_gradient_does_not_take_a_real_part_for_the_solution():
    tx, params = perex.optim.natural_gradient(0.1), {"r": W, "c": W.astype("c8")}
    g = perex.factored_grad(lambda p, x: loss(p["r"] * p["c"], x).real)(params, X)
    with pytest.raises(ValueError, match="real parameters together with complex"):
        tx.update(g, tx.init(params))
    with pytest.raises(ValueError, match="complex weights"):
        tx.update(g["r"], tx.init(W), weights=np.ones(4, "c8"))
