"""The Fisher operator, against the brute-force matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests import models
from tests.reference import close, fisher_matrix, flat, flops, matrix, normal

P, X = [normal(5, 6) / 2, normal(6, 4) / 2], normal(7, 5)
V = jax.tree.map(np.cos, P)


def apply(p, x):
    return jnp.tanh(x @ p[0]) @ p[1]


@pytest.mark.parametrize(
    ("name", "likelihood"), [("transformer", "categorical"), ("cnn", "bernoulli"), ("lstm", "gaussian")]
)
def test_products(name, likelihood):
    fun, _, params, x, _ = models.build(name)
    mask, v = np.arange(5) != 1, jax.tree.map(np.cos, params)
    product = jax.jit(lambda *args: perex.fisher(fun, likelihood, microbatch_size=2)(*args, example_mask=mask).mv(v))
    close(product(params, x), fisher_matrix(fun, params, x[mask], likelihood) @ flat(v))


@pytest.mark.parametrize(
    ("examples", "most_direct"), [(7, 2048), (30, 2048), (30, 0)], ids=["roots", "matrix", "iteration"]
)
def test_every_method(examples, most_direct, monkeypatch):
    monkeypatch.setattr("perex._curvature.fisher.MOST_DIRECT", most_direct)
    jax.clear_caches()
    x = normal(examples, 5)
    operator, expected = perex.fisher(apply, "categorical")(P, x), fisher_matrix(apply, P, x, "categorical")
    assert (operator.shape, operator.count) == ((54, 54), examples)
    close(operator.dense(), expected)
    close(operator.diag(), np.diag(expected))
    close(operator.solve(V, 0.1), np.linalg.solve(expected + 0.1 * np.eye(54), flat(V)))
    (values, vectors), spectrum = operator.eigh(2), np.linalg.eigvalsh(expected)[::-1]
    close(values, spectrum[:2])
    close(matrix(vectors) @ expected @ matrix(vectors).T, np.diag(spectrum[:2]), 1e-4)
    if most_direct:
        close(operator.eigenvalues(), spectrum[: min(3 * examples, 54)])


def test_a_sampled_operator_has_the_sampled_diagonal():
    options, key = {"likelihood": "categorical", "samples": 3}, jax.random.key(0)
    operator = perex.fisher(apply, **options)(P, X, sample_key=key)
    dense = np.asarray(operator.dense(), "f8")
    close(perex.fisher_diag(apply, **options)(P, X, sample_key=key), np.diag(dense))
    close(operator.solve(V, 0.1), np.linalg.solve(dense + 0.1 * np.eye(54), flat(V)))


def test_through_a_custom_vjp():
    tanh = jax.custom_vjp(jnp.tanh)
    tanh.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))
    operator = perex.fisher(lambda p, x: tanh(x @ p[0]) @ p[1], "categorical")(P, X)
    close(operator.mv(V), fisher_matrix(apply, P, X, "categorical") @ flat(V))


@pytest.mark.on_cpu
def test_a_product_costs_two_gradients_for_any_number_of_classes():
    params, x = [normal(256, 256), normal(256, 20_000)], normal(16, 256)
    product = lambda p, v, x: perex.fisher(apply, "categorical", microbatch_size=16)(p, x).mv(v)
    assert flops(product, params, params, x) < 2.2 * flops(jax.grad(lambda p, x: jnp.sin(apply(p, x)).sum()), params, x)
