"""Covariance operators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import perex
from tests import models
from tests.reference import close, flat, loop, matrix, normal


def like(params, seed=3):
    return jax.tree.map(lambda x: normal(*x.shape, seed=seed, dtype=x.dtype), params)


def solved(rows, v, damping):
    """(rowsᵀ conj(rows) / B + damping)⁻¹ v, by an SVD."""
    u, s, _ = np.linalg.svd(rows.T, full_matrices=False)
    inside = u.conj().T @ v
    return u @ (inside / (s**2 / len(rows) + damping)) + (v - u @ inside) / damping


def sine(w, x):
    return jnp.sin(x @ w).real.sum()


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_covariance_operator(centered, dtype):
    w, x = normal(8, 6, dtype=dtype) / 4, normal(5, 8, dtype=dtype)
    g, v = matrix(loop(sine, w, x)), like(w)
    g -= centered * g.mean(0)
    expected, c = g.T @ g.conj() / 5, perex.grad_covariance(sine, centered=centered)(w, x)
    close(c.dense(), expected)
    close(c.diag().ravel(), np.diag(expected))
    close(c.mv(v).ravel(), expected @ v.ravel())
    close(c.solve(v, 0.5).ravel(), solved(g, v.ravel(), 0.5))
    close(jax.scipy.sparse.linalg.cg(lambda u: c.mv(u) + 5 * u, v, tol=1e-7)[0], c.solve(v, 5.0))
    values, vectors = c.eigh(3)
    close(expected @ matrix(vectors).T, matrix(vectors).T * values)


def test_a_rank_deficient_batch_with_little_damping():
    w, x = normal(8, 6) / 4, np.tile(normal(3, 8), (3, 1))
    g, c = matrix(loop(sine, w, x)), perex.grad_covariance(sine, centered=False)(w, x)
    close(c.solve(like(w), 1e-7).ravel(), solved(g, flat(like(w)), 1e-7))
    tx = perex.optim.natural_gradient(1e-7)
    close(tx.update(perex.factored_grad(sine)(w, x), tx.init(w))[0].ravel(), solved(g, g.mean(0), 1e-7), 1e-4)
    values, vectors = c.eigh(5)
    assert (values[3:] == 0).all()
    assert np.isfinite(vectors).all()


def test_more_examples_than_parameters():
    w, x = normal(3, 2), normal(20, 3)
    g = matrix(loop(sine, w, x))
    close(
        perex.grad_covariance(sine)(w, x).solve(w, 1e-8).ravel(), np.linalg.solve(np.cov(g.T, ddof=0), w.ravel()), 1e-4
    )


def test_covariance_refusals():
    c = perex.grad_covariance(sine)(np.ones((1000, 1000), "f4"), normal(3, 1000))
    for call, message in [
        (c.dense, "mv, diag"),
        (lambda: c.eigh(4), "from 1 to 3"),
        (lambda: c.solve(None, 0.0), "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_cross_covariance():
    a, b, x = normal(6, 5), normal(5, 4), normal(7, 6)
    f, g = lambda a, b, x: sine(b, x @ a), lambda a, b, x: (jnp.tanh(x @ a) @ b).sum()
    fa, (ga, gb) = matrix(loop(lambda a, x: f(a, b, x), a, x)), map(matrix, loop(lambda p, x: g(*p, x), (a, b), x))
    cross = lambda u, v: (u - u.mean(0)).T @ (v - v.mean(0)) / 7
    c = perex.grad_cross_covariance(f, g, 0, g_argnums=1)(a, b, x)
    close(c.dense(), cross(fa, gb))
    close(c.mv(b).ravel(), cross(fa, gb) @ b.ravel())
    with pytest.raises(ValueError, match="same shapes"):
        c.trace()
    square = perex.grad_cross_covariance(f, g, batch_argnums=2)(a, b, x)
    close(square.diag().ravel(), np.diag(cross(fa, ga)))
    close(square.trace(), np.trace(cross(fa, ga)))


def test_dense_covariance_follows_ravel_pytree():
    _, loss, params, x, y = models.build("mlp")
    c = perex.grad_covariance(loss)(params, x, y)
    close(c.dense() @ ravel_pytree(params)[0], ravel_pytree(c.mv(params))[0])
