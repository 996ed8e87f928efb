"""Natural gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import perex
from tests.reference import close, loop, matrix, normal

P, X = {"bias": normal(8), "kernel": normal(8, 8) / 3}, normal(8, 8, seed=1)


def loss(p, x):
    return jnp.sin(x @ p["kernel"] + p["bias"]).sum()


G = matrix(loop(loss, P, X))


@pytest.mark.parametrize("centered", [False, True])
def test_natural_gradient(centered):
    tx, g = perex.optim.natural_gradient(optax.constant_schedule(0.1), centered=centered), G - centered * G.mean(0)
    expected = np.linalg.solve(g.T @ g / 8 + 0.1 * np.eye(72), G.mean(0))
    close(tx.update(perex.factored_grad(loss)(P, X), tx.init(P))[0], expected)


def test_stochastic_reconfiguration(x64):
    w, spins, energies = normal(6, 4, dtype="c16") / 4, np.sign(normal(10, 6)), normal(10, dtype="c16")
    log_psi = lambda w, s: jnp.log(jnp.cosh(s @ w)).sum()
    o = matrix(loop(None, w, spins, derivative=jax.grad(log_psi, holomorphic=True)))
    o = o - o.mean(0)
    expected = np.linalg.solve(o.conj().T @ o / 10 + 1e-3 * np.eye(24), o.conj().T @ energies / 10)
    tx = optax.chain(perex.optim.natural_gradient(1e-3, centered=True), optax.identity())
    grads = perex.factored_grad(lambda w, s: log_psi(w, s).real)(w, spins)
    close(tx.update(grads, tx.init(w), weights=energies.conj())[0].conj(), expected, 1e-10)
