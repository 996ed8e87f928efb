"""Moments keep their digits."""

import jax
import numpy as np
import pytest

import perex
from tests.reference import close, flat, integers, loop, normal

W = np.zeros((32, 24), "f4")


def linear(w, a, g):
    """Its gradient is Σₜ aₜ ⊗ gₜ."""
    return (a @ w * g).sum()


@pytest.mark.parametrize("microbatch_size", [None, 7])
@pytest.mark.parametrize("positions", [1, 3])
def test_variance_when_the_mean_dwarfs_it(positions, microbatch_size):
    moments = jax.jit(perex.grad_moments(linear, microbatch_size=microbatch_size))
    a, g = (np.repeat(1 + abs(normal(1, positions, n)), 100, 0) for n in W.shape)
    assert (moments(W, a, g).variance == 0).all()
    signs = np.sign(normal(100, 1, 1))  # flipping both factors leaves the gradient as it is
    a, g = ((x + 1e-3 * normal(*x.shape)) * signs for x in (a, g))
    np.testing.assert_allclose(moments(W, a, g).variance, loop(linear, W, a, g).var(0), rtol=2e-3)


@pytest.mark.parametrize("rows", [50, 5000])
def test_the_variance_of_a_row_that_every_example_has(rows):
    fun = lambda e, i, g: (e[i] * g).sum()
    args = np.zeros((rows, 4), "f4"), integers(rows, 100, 2) * [0, 1], 1 + 1e-3 * normal(100, 2, 4)
    np.testing.assert_allclose(perex.grad_moments(fun)(*args).variance, loop(fun, *args).var(0), rtol=1e-3)


def penalised(w, a, g):
    return linear(w, a, g) + (w**2).sum() / 2


def scaled(w, a, g, scales, **mask):
    """Each example has its own multiple of the penalty, as after clipping."""
    f = perex.factored_grad(penalised)(w, a, g, **mask)
    assert f.form == "outer + shared"
    return f.times(scales)


def check_scaled_variance(*args):
    expected = (loop(penalised, *args[:3]) * args[3][:, None, None]).var(0)
    np.testing.assert_allclose(perex.stats.moments(scaled(*args)).variance, expected, rtol=2e-3)


@pytest.mark.parametrize("scales", [np.ones(6, "f4"), normal(6)])
def test_moments_under_a_weight_penalty(scales):
    args, mask = (10 * normal(32, 24), normal(6, 1, 32), normal(6, 1, 24)), np.arange(6) > 0
    f, expected = scaled(*args, scales, example_mask=mask), (loop(penalised, *args) * scales[:, None, None])[mask]
    close(perex.stats.moments(f)[1:], (expected.mean(0), expected.var(0)))
    close(perex.stats.covariance(f, centered=False).diag(), (expected**2).mean(0))
    by_arrays = lambda scales: scaled(*args, scales).dense().var(0).sum()
    by_factors = lambda scales: perex.stats.moments(scaled(*args, scales)).variance.sum()
    close(jax.grad(by_factors)(scales), jax.grad(by_arrays)(scales), 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_penalty_and_a_gradient_that_both_vary_little(seed):
    a, g = np.ones((64, 1, 32), "f4"), 1 + 1e-3 * normal(64, 1, 24)
    check_scaled_variance(W + 1, a, g, 1 + 1e-3 * normal(64, seed=seed))


def test_a_penalty_that_cancels_the_rest_of_the_gradient():
    a, g = np.repeat(1 + abs(normal(1, 1, 32)), 50, 0), 1 + abs(normal(24))
    check_scaled_variance(np.outer(a[0], g), a, -g + 1e-3 * normal(50, 1, 24), normal(50))


@pytest.mark.parametrize("examples", [3, 9, 43])
def test_statistics_of_large_arrays(examples):
    g = 100 + normal(examples, 70, 300)
    exact = g.astype("f8")
    close(perex.stats.sum(g, normal(examples) ** 2), np.tensordot(normal(examples) ** 2, exact, 1))
    np.testing.assert_allclose(perex.stats.moments(g).variance, exact.var(0), rtol=2e-3)


def test_moments_by_hand():
    product = lambda w, x: (w * x).sum()
    assert perex.grad_moments(product)(1.0, np.array([1.0, 3.0])).variance == 1
    assert perex.empirical_fisher_diag(product)(1.0, np.array([1.0, -1.0])) == 1
    assert flat(perex.empirical_fisher_diag(product)(1.0, np.array([[1.0, -1.0]]))) == 0
