"""Norms and clipping keep their digits and their bound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests import models
from tests.reference import clipped_sum, close, loop, matrix, normal

W = np.zeros((32, 24), "f4")


def linear(w, a, g):
    """Its gradient is Σₜ aₜ ⊗ gₜ."""
    return (a @ w * g).sum()


@pytest.mark.parametrize("rows", [10, 10_000])
def test_a_hot_id_in_bfloat16(rows):
    table, ids = jnp.ones((rows, 2), jnp.bfloat16), np.full((1, 4096), 3)
    lookup = lambda e, i: e[i].astype("f4").sum()
    assert perex.per_example_grad(lookup)(table, ids)[0, 3, 0] == 4096
    assert perex.sparse_grad(lookup)(table, ids).dense()[3, 0] == 4096
    assert jax.grad(lambda e: perex.embedding_lookup(e, ids).astype("f4").sum())(table)[3, 0] == 4096
    close(perex.per_example_grad_norm(lookup)(table, ids), np.array([4096 * 2**0.5]))


def test_a_bias_in_bfloat16_over_tokens_and_steps():
    b, x = jnp.zeros(2, jnp.bfloat16), jnp.zeros((1, 1024, 2), jnp.bfloat16)
    scanned = lambda b, x: jax.lax.scan(lambda _, u: (None, u + b), None, x.swapaxes(0, 1))[1].astype("f4").sum()
    for fun in (lambda b, x: (x + b).astype("f4").sum(), scanned):
        assert (perex.per_example_grad(fun)(b, x) == 1024).all()


@pytest.mark.parametrize("entry", [200, 1e-4])
def test_float16_norms(entry):
    x = np.full((1, 4), entry, np.float16)
    close(
        perex.per_example_grad_norm(lambda w, x: (x @ w).sum())(np.ones(4, np.float16) / 8, x),
        2.0 * x[:, 0].astype("f8"),
    )


def test_a_cast_weight_stays_factored():
    fun = lambda w, a, g: linear(w.astype(jnp.bfloat16), a, g).astype("f4")
    a, g = (normal(4, 2, n).astype(jnp.bfloat16) for n in W.shape)
    f = perex.factored_grad(fun)(W, a, g)
    assert (f.form, f.dtype) == ("outer", np.float32)
    close(f.dense(), loop(linear, W, a, g))


@pytest.mark.parametrize("gap", [1e-1, 3e-2, 1e-2, 1e-4, 1e-6, 0])
def test_cancelling_tokens_never_break_the_bound(gap):
    a, g = normal(16, 1, 32), 1e4 * normal(16, 1, 24)
    a, g = np.concatenate([a, a + np.float32(gap) * normal(16, 1, 32, seed=1)], 1), np.concatenate([g, -g], 1)
    clip = jax.jit(jax.vmap(lambda a, g: perex.clipped_grad(linear, max_norm=0.01)(W, a[None], g[None])))
    sizes = np.linalg.norm(matrix(np.asarray(clip(a, g), "f8")), axis=1)
    assert sizes.max() <= 0.01 * (1 + 1e-6)
    if gap >= 1e-4:
        assert sizes.min() > 0.0098
        close(perex.per_example_grad_norm(linear)(W, a, g), np.linalg.norm(matrix(loop(linear, W, a, g)), axis=1), 1e-3)


def test_only_some_examples_cancel():
    a, g = normal(7, 2, 32), normal(7, 2, 24)
    a[[1, 6], 1], g[[1, 6]] = a[[1, 6], 0] + 1e-3 * normal(2, 32), 1e3 * g[[1, 6], :1] * np.array([[1], [-1]])
    expected = np.linalg.norm(matrix(loop(linear, W, a, g)), axis=1)
    np.testing.assert_allclose(perex.per_example_grad_norm(linear)(W, a, g), expected, rtol=1e-3)


def test_a_factor_whose_square_underflows_cannot_break_the_bound():
    a, g = np.full((1, 1, 32), 1e18, "f4"), np.full((1, 1, 24), 5e-20, "f4")
    assert np.linalg.norm(perex.clipped_grad(linear, max_norm=0.1)(W, a, g)) <= 0.1


def test_a_key_bias_has_a_finite_norm():
    _, loss, *args = models.build("transformer")
    norms = perex.stats.norm(perex.factored_grad(loss)(*args)["MultiHeadDotProductAttention_0"]["key"]["bias"])
    assert (norms < 1e-5).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("max_norm", [1.0, {"w": 1.0, "b": 1.0}])
def test_an_example_that_is_not_finite_adds_nothing(poison, max_norm):
    params, a, g = {"w": W, "b": W[0]}, normal(4, 2, 32), normal(4, 2, 24)
    clip = perex.clipped_grad(lambda p, a, g: ((a @ p["w"] + p["b"]) * g).sum(), max_norm=max_norm)
    a[0, 0, 0] = poison
    close(clip(params, a, g), clip(params, a[1:], g[1:]))


def test_a_backward_rule_that_is_not_linear():
    sign = jax.custom_vjp(lambda x: x)
    sign.defvjp(lambda x: (x, None), lambda _, g: (jnp.sign(g),))
    fun, a = lambda w, a: sign(a @ w).sum(), normal(3, 32)
    close(perex.clipped_grad(fun, max_norm=0.1)(W, a), clipped_sum(matrix(loop(fun, W, a)), 0.1).reshape(W.shape))


def test_a_complex_norm():
    close(
        perex.per_example_grad_norm(lambda w, x: (x @ w).real)(np.ones(2, "c8"), np.array([[1, 1j]], "c8")) ** 2,
        np.array([2.0]),
    )


def test_float64_stays_float64(x64):
    w, a, g = W.astype("f8"), normal(4, 2, 32, dtype="f8"), normal(4, 2, 24, dtype="f8")
    expected = matrix(loop(linear, w, a, g))
    close(perex.clipped_grad(linear, max_norm=1.0)(w, a, g).ravel(), clipped_sum(expected, 1), 1e-13)
    close(perex.grad_moments(linear, microbatch_size=3)(w, a, g).variance.ravel(), expected.var(0), 1e-13)
    close(perex.grad_gram(linear)(w, a, g), expected @ expected.T, 1e-13)


@pytest.mark.parametrize("axes", [(1,), (3,), (1, 2), (2, 3), (1, 3), (1, 2, 3)])
def test_the_models_own_sums(axes):
    fun = lambda w, x: jnp.sin((x * w).sum(axes) / 10).sum()
    args = normal(30), normal(5, 12, 9, 30)
    close(perex.per_example_grad(fun)(*args), loop(fun, *args))


def test_eigenvalues_when_the_mean_dwarfs_the_spread():
    a, g = (1 + 1e-3 * normal(8, 1, n) for n in W.shape)
    expected = np.linalg.eigvalsh(np.cov(matrix(loop(linear, W, a, g)).T, ddof=0))[::-1][:7]
    np.testing.assert_allclose(perex.grad_covariance(linear)(W, a, g).eigh(7)[0], expected, rtol=1e-3)
