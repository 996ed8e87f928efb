"""Jacobians, kernels and natural gradients of pytree and complex outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests.reference import close, flat, matrix, memory, normal

P, X = {"u": normal(4, 6) / 2, "v": normal(6, 2) / 2}, normal(5, 4)


def system(p, x):
    h = jnp.tanh(x @ p["u"])
    return {"flow": h @ p["v"], "pressure": h.sum(1)}


def log_psi(p, x):
    out = system(p, x)
    return out["flow"][:, 0] + 1j * out["pressure"]


def rows(jacobian, outputs):
    """[B, outputs, P]."""
    return np.concatenate([np.reshape(x, (5, outputs, -1)) for x in jax.tree.leaves(jacobian)], 2)


def test_pytree_outputs():
    expected = jax.jacrev(system)(P, X)
    close(perex.jacobian(system)(P, X), expected)
    flow, pressure, kernel = rows(expected["flow"], 2), rows(expected["pressure"], 1), perex.ntk(system)(P, X)
    close(kernel["flow"]["pressure"], np.einsum("iop,jp->ijo", flow, pressure[:, 0]))
    close(kernel["flow"]["flow"], np.einsum("iop,jqp->ijoq", flow, flow))
    close(perex.ntk(system, trace=True)(P, X), sum(np.einsum("iop,jop->ij", j, j) for j in (flow, pressure)))


def test_complex_outputs_of_real_parameters():
    expected = jax.jacfwd(log_psi)(P, X)
    close(perex.jacobian(log_psi)(P, X), expected)
    j = matrix(expected)
    close(perex.ntk(log_psi)(P, X), j.conj() @ j.T)
    close(perex.ntk(log_psi, trace=True)(P, X, other=X[:2]), j.conj() @ j[:2].T)


def test_complex_parameters_need_a_holomorphic_function():
    fun, w = lambda w, x: jnp.cosh(x @ w), normal(4, 3, dtype=np.complex64) / 2
    close(perex.jacobian(fun, holomorphic=True)(w, X), jax.jacrev(fun, holomorphic=True)(w, X))
    for transform in (perex.jacobian, perex.ntk):
        with pytest.raises(TypeError, match="holomorphic=True"):
            transform(fun)(w, X)


@pytest.mark.parametrize("centered", [False, True])
def test_gauss_newton_for_a_system(centered):
    residuals, jacobian = system(P, X), perex.jacobian(system)(P, X)
    j = np.concatenate([rows(jacobian["flow"], 2), rows(jacobian["pressure"], 1)], 1).astype("f8")
    j, r = (j - centered * j.mean(0)).reshape(15, -1), np.c_[residuals["flow"], residuals["pressure"]].ravel()
    tx = perex.optim.natural_gradient(0.1, centered=centered)
    step, _ = tx.update(jacobian, tx.init(P), weights=residuals)
    close(step, np.linalg.solve(j.T @ j / 5 + 0.1 * np.eye(36), j.T @ r / 5))


def test_factored_equations_on_batches_of_two_sizes():
    parts = [
        perex.factored_grad(lambda p, x, k=k: system(p, x)[k].sum())(P, x)
        for k, x in (("flow", X), ("pressure", X[:3]))
    ]
    j, r = [matrix(perex.stats.dense(g)).astype("f8") for g in parts], [normal(5), normal(3)]
    tx = perex.optim.natural_gradient(0.1)
    fisher, force = sum(a.T @ a / len(a) for a in j), sum(a.T @ w / len(a) for a, w in zip(j, r, strict=True))
    close(tx.update(parts, tx.init(P), weights=r)[0], np.linalg.solve(fisher + 0.1 * np.eye(36), force))


def test_stochastic_reconfiguration_with_a_phase():
    jacobian, energies = perex.jacobian(log_psi)(P, X), normal(5, dtype=np.complex64)
    o = matrix(jacobian) - matrix(jacobian).mean(0).astype("c16")
    tx = perex.optim.natural_gradient(0.1, centered=True)
    step, _ = tx.update(jacobian, tx.init(P), weights=energies.conj())
    assert flat(step).dtype == float
    close(step, np.linalg.solve((o.conj().T @ o).real / 5 + 0.1 * np.eye(36), (o.conj().T @ energies).real / 5))


def test_the_traced_kernel_grows_no_faster_than_the_outputs():
    kernel = perex.ntk(lambda p, x: jnp.tanh(x @ p[0]) @ p[1], trace=True)
    few, many = (memory(kernel, (normal(64, 64), normal(64, c)), normal(256, 64)) for c in (1000, 2000))
    assert many < 2.2 * few < 5e7
