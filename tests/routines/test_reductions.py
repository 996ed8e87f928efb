"""Sums that are large enough for a CPU's compiler to hand them to its library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests.reference import close, normal


def test_a_large_normalisation_for_many_cotangents():
    model = lambda w, x: jnp.tanh(jax.nn.standardize(x @ w[0]).mean(-2)) @ w[1]
    w, x = (normal(8, 256), normal(256, 10)), normal(8, 256, 8)
    with jax.disable_jit():
        expected = jax.jacrev(model)(w, x[:1])[0]
    close(perex.jacobian(model)(w, x)[0][:1], expected)


def test_a_fisher_of_many_examples_for_many_vectors():
    w, x = normal(8, 10) / 3, normal(1000, 8)
    p = np.asarray(jax.nn.softmax(x @ w), "f8")
    hessians = p[:, :, None] * (np.eye(10) - p[:, None])
    expected = np.einsum("bi,bj,bcd->icjd", x, x, hessians).reshape(80, 80) / 1000
    close(perex.fisher(lambda w, x: x @ w, "categorical")(w, x).dense(), expected)


@pytest.mark.parametrize("normalise", [jax.nn.softmax, jax.nn.standardize])
def test_a_large_normalisation_that_examples_share(normalise):
    w, x = normal(256, 256), normal(8, 256, 256)
    loss = lambda w, x: (jnp.sin(normalise(w) * x) + jnp.cos(normalise(w + x))).sum()
    with jax.disable_jit():
        expected = jax.grad(loss)(w, x[:1])
    close(perex.per_example_grad(loss)(w, x)[0], expected)
