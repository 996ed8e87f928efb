"""The clipping bound, on extreme inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import perex
from tests.reference import clipped_sum, close, loop, matrix, normal

W, X = normal(16, 12) / 4, normal(8, 16)


def loss(w, x):
    return jnp.sin(x @ w).mean()


@pytest.mark.parametrize("positions", [200, 4096])
@pytest.mark.parametrize("form", ["rows", "outer", "conv"])
def test_a_long_example_whose_gradient_cancels(form, positions):
    shape, apply = {
        "rows": ((10_000, 8), lambda w, a: w[a[..., 0].astype(int)]),
        "outer": ((512, 512), lambda w, a: (jnp.tile(a, 64) @ w)[..., :8]),
        "conv": (
            (1, 8, 8),
            lambda w, a: lax.conv_general_dilated(a, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
        ),
    }[form]
    clip = jax.jit(perex.clipped_grad(lambda w, a, g: (apply(w, a) * g).sum(), max_norm=1.0))
    for seed in range(8):
        half = np.tile(np.round(4 * abs(normal(8, seed=seed)) + 1) * 2.0 ** (10 + 2 * seed), (positions // 2, 1))
        g = np.concatenate([half, -half])[None].astype("f4")
        assert np.linalg.norm(clip(np.zeros(shape, "f4"), np.ones_like(g), g)) <= 1 + 1e-6


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("transform", [perex.factored_grad, perex.per_example_grad])
def test_clipped_16_bit_gradients_keep_their_type_and_their_bound(transform, dtype):
    clipped = perex.stats.dense(perex.stats.clip(transform(loss)(W.astype(dtype), X.astype(dtype)), 0.1))
    norms = np.linalg.norm(np.asarray(clipped, "f8"), axis=(1, 2))
    assert clipped.dtype == dtype
    assert 0.099 < norms.min() <= norms.max() <= 0.1


@pytest.mark.parametrize("positions", [1, 3])
@pytest.mark.parametrize("size", [1e20, 1e30])
def test_a_huge_but_finite_gradient_is_clipped_and_not_dropped(size, positions):
    fun = lambda p, x, s: (jnp.sin(x @ p["w"] + p["b"]).sum((1, 2)) * s).sum()
    args = {"w": W, "b": W[0]}, normal(4, positions, 16), np.float32([1, size, 2, 3])
    g = matrix(loop(fun, *args))
    np.testing.assert_allclose(perex.per_example_grad_norm(fun)(*args), np.linalg.norm(g, axis=1), rtol=2e-5)
    close(perex.clipped_grad(fun, max_norm=1.0)(*args), clipped_sum(g, 1.0))


@pytest.mark.parametrize("positions", [slice(2, 3), slice(None)])
def test_a_huge_fill_value_that_is_masked_changes_nothing(positions):
    fun = lambda p, x: jnp.where(x[..., 0] < 1e19, jnp.tanh(x @ p["w"] + p["b"]).sum(-1), 0).sum() + p["b"].sum()
    params, x = {"w": W, "b": W[0]}, normal(4, 3, 16)
    x[0, 2] = 1e20
    expected = clipped_sum(matrix(loop(fun, params, x[:, positions])), 5.0)
    close(perex.clipped_grad(fun, max_norm=5.0)(params, x[:, positions]), expected)
