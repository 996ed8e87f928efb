"""What gradients remember, and what `jax.tree.map` may do to them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests.reference import close, loop, normal

W, X, KEY = normal(16, 12) / 4, normal(4, 16), jax.random.key(0)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def on_floats(f):
    return lambda x: f(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


MAPS = [
    on_floats(f) for f in (lambda x: x / 1024, jnp.abs, lambda x: x.astype(jnp.bfloat16), lambda x: jnp.clip(x, -1, 1))
]


@pytest.mark.parametrize("edit", [*MAPS, lambda x: x[2:3], lambda x: x[::-1]])
def test_a_map_that_would_change_the_gradient_is_noticed(edit):
    g = perex.factored_grad(lambda w, x: loss(w * (W > 0), x))(W, X)
    for statistic in (perex.stats.norm, perex.Factored.dense, lambda g: perex.stats.sum(perex.stats.clip(g, 1.0))):
        with pytest.raises(ValueError, match=r"jax\.tree\.map"):
            statistic(jax.tree.map(edit, g))
        try:
            assert np.isnan(jax.jit(lambda g, statistic=statistic: statistic(jax.tree.map(edit, g)))(g)).all()
        except ValueError as error:
            assert "jax.tree.map" in str(error)


def test_a_map_that_picks_examples_is_right():
    g = perex.factored_grad(loss)(W, X)
    close(perex.stats.dense(jax.tree.map(lambda x: x[:0:-2], g)), loop(loss, W, X)[:0:-2])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
def test_arrays_remember_their_mask(jit, dtype):
    hinge, mask = lambda p, x: jax.nn.relu(x @ p["w"] + p["b"]).sum(), np.array([1, 0, 1, 1], bool)
    args = jax.tree.map(
        lambda x: x.astype(dtype),
        ({"w": W[:, :1], "b": W[0, :1] * 0}, X * np.sign(X @ W[:, :1]) * [[1], [1], [-1], [1]]),
    )
    expected = jax.tree.map(lambda x: x[mask], loop(hinge, *args))  # example 2 has a gradient of zero, and counts
    g = jit(perex.per_example_grad(hinge))(*args, example_mask=mask)
    close(jit(perex.stats.mean)(g), jax.tree.map(lambda x: x.mean(0), expected))
    assert perex.stats.moments(g["w"]).count == perex.stats.moments(perex.stats.clip(g, 1.0)).count == 3
    assert perex.stats.moments(jax.vmap(jax.grad(hinge), (None, 0))(*args)).count == 4
