"""The Fisher diagonal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from perex._calling.likelihoods import _by_inversion
from perex._calling.sizes import Sizes
from tests.reference import close, normal


@pytest.mark.parametrize("samples", [None, 4001])
@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "categorical"])
@pytest.mark.parametrize("shape", [(6, 5), (6, 2, 5)])
def test_the_fisher_of_linear_models(likelihood, samples, shape):
    w, x = normal(5, 3) / 2, normal(*shape)
    p = {"gaussian": None, "bernoulli": jax.nn.sigmoid, "categorical": jax.nn.softmax}[likelihood]
    curvature = np.ones((*shape[:-1], 3)) if p is None else p(x @ w) * (1 - p(x @ w))
    got = perex.fisher_diag(lambda w, x: x @ w, likelihood, samples=samples)(w, x, sample_key=jax.random.key(0))
    close(got, (x**2).reshape(-1, 5).T @ curvature.reshape(-1, 3) / 6, 0.04 if samples else 2e-5)


@pytest.mark.parametrize("samples", [None, 7])
def test_the_fisher_does_not_depend_on_how_work_is_split(samples, monkeypatch):
    w, x, key = normal(16, 7), normal(5, 16), jax.random.key(0)
    make = lambda **options: perex.fisher_diag(lambda w, x: x @ w, "categorical", samples=samples, **options)
    whole = make()(w, x, sample_key=key)
    monkeypatch.setattr("perex._calling.plan.Plan.sizes", lambda *_: Sizes(2, 3))
    close(make(microbatch_size=2)(w, x, sample_key=key), whole)


def test_fisher_refusals():
    apply, w = lambda w, x: x @ w, np.ones((2, 50_000), "f4")
    with pytest.raises(ValueError, match=r"samples=1.*sample_key"):
        perex.fisher_diag(apply, "categorical")(w, np.ones((4, 32, 2), "f4"))
    with pytest.raises(TypeError, match="sample_key"):
        perex.fisher_diag(apply, "categorical", samples=1)(w, np.ones((4, 2), "f4"))
    with pytest.raises(ValueError, match="bernoulli"):
        perex.fisher_diag(apply, "categorical")(w[:, :1], np.ones((4, 2), "f4"))
    with pytest.raises(ValueError, match=r"needs \[B, ...\]"):
        perex.fisher_diag(lambda w, x: apply(w, x).sum(), "gaussian")(w, np.ones((4, 2), "f4"))


def test_many_classes_are_drawn_by_their_probabilities():
    classes, p = np.array([0, 127, 128, 200, 299]), np.array([0.1, 0.2, 0.3, 0.15, 0.25])
    z = jnp.full(300, -jnp.inf).at[classes].set(np.log(p) + 90)
    drawn, softmax = jax.jit(_by_inversion)(jax.random.key(0), jnp.broadcast_to(z, (20_000, 300)))
    assert set(drawn.tolist()) == set(classes)
    np.testing.assert_allclose(np.bincount(drawn)[classes] / 20_000, p, atol=0.01)
    close(softmax[0], jax.nn.softmax(z))
