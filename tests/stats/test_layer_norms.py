"""Norms that are taken inside a scan over layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import perex
from tests.reference import close, loop, matrix, memory, normal

PARAMS = {"w": normal(3, 16, 16) / 4, "b": normal(3, 16)}


def layer(h, p):
    return jnp.tanh(h @ p["w"].T + p["b"]), None


def stack(p, x):
    return jnp.sin(lax.scan(jax.checkpoint(layer), x, p)[0]).sum()


LOSSES = {
    "plain": stack,
    "nested": lambda p, x: lax.scan(
        lambda h, q: (lax.scan(layer, h, q)[0], None), x, jax.tree.map(lambda a: a[:, None], p)
    )[0].sum(),
    "also used outside": lambda p, x: stack(p, x @ p["w"][1]) + (p["b"] ** 2).sum(),
    "scanned twice": lambda p, x: stack(p, x) * stack(p, 2 * x),
    "a penalty in each layer": lambda p, x: lax.scan(
        lambda h, q: (layer(h, q)[0] + 1e-2 * (q["w"] ** 2).sum(), None), x, p
    )[0].sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_values(name):
    x, mask = normal(5, 2, 16), np.arange(5) != 1
    fun = lambda p, x: jax.vmap(lambda row: LOSSES[name](p, row))(x)
    got = jax.jit(perex.per_example_grad_norm(fun))(PARAMS, x, example_mask=mask)
    close(got, mask * np.linalg.norm(matrix(loop(fun, PARAMS, x)), axis=1))


def test_tokens_that_cancel_and_squares_that_overflow():
    fun = lambda w, a, g: lax.scan(lambda total, w: (total + (a @ w * g).sum(), None), 0.0, w)[0]
    a, g = normal(3, 2, 16), normal(3, 2, 16, seed=1)
    a[0, 1], g[0], g[1] = a[0, 0] + 1e-3 * normal(16), g[0, 0] * np.array([[1], [-1]]), 1e25 * g[1]
    expected = np.linalg.norm(matrix(loop(fun, PARAMS["w"], a, g)), axis=1)
    np.testing.assert_allclose(perex.per_example_grad_norm(fun)(PARAMS["w"], a, g), expected, rtol=1e-3)


def test_derivatives_and_vmap():
    x, norms = normal(3, 2, 16), perex.per_example_grad_norm(stack)
    by_arrays = lambda p, x: perex.stats.norm(perex.per_example_grad(stack)(p, x))
    close(*(jax.jit(jax.grad(lambda p, f=f: f(p, x).sum()))(PARAMS) for f in (norms, by_arrays)))
    close(*(jax.jit(jax.vmap(f, (None, 0)))(PARAMS, np.stack([x, -x / 2])) for f in (norms, by_arrays)))


@pytest.mark.parametrize("tokens", [64, 512])
def test_no_factor_leaves_the_scan(tokens):
    def deep(p, x):
        block = lambda h, w: (h + jnp.tanh(h @ w[0]) @ w[1], None)
        return lax.scan(jax.checkpoint(block), x, p)[0].sum()

    params, x = (
        (jax.ShapeDtypeStruct((24, 128, 1024), "f4"), jax.ShapeDtypeStruct((24, 1024, 128), "f4")),
        normal(16, tokens, 128),
    )
    assert memory(perex.per_example_grad_norm(deep, microbatch_size=16), params, x) < 1.5 * memory(
        jax.grad(deep), params, x
    )
