"""Which keys `accumulate` folds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import perex
from tests.reference import close, normal

W, X, KEY = normal(16, 12) / 4, normal(4, 16), jax.random.key(0)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def dropped(w, x, key):
    step = lambda h, key: (h * jax.random.bernoulli(key, 0.8, h.shape), None)
    return loss(w, lax.scan(step, x, jax.random.split(key, 2) if key.dtype == "u4" or not key.ndim else key)[0])


def test_accumulate_keeps_a_projections_key_and_folds_the_others():
    def sketch(w, x, *, key, dropout, example_mask):
        g = perex.factored_grad(lambda w, x, key: 0 * dropped(w, x, key) + loss(w, x))(
            w, x, dropout, example_mask=example_mask
        )
        return perex.stats.project(g, key, 8), jax.random.normal(dropout, x.shape)

    run = lambda fn, **keys: perex.accumulate(jax.jit(fn), W, [X, X], combine="concatenate", progress=False, **keys)
    sketches, draws = run(sketch, key=KEY, dropout=jax.random.key(1))
    close(sketches, np.tile(perex.stats.project(perex.factored_grad(loss)(W, X), KEY, 8), (2, 1)))
    assert (draws[:4] != draws[4:]).all()
    with pytest.raises(ValueError, match="two keys"):
        run(lambda w, x, *, key, example_mask: sketch(w, x, key=key, dropout=key, example_mask=example_mask), key=KEY)


def test_accumulate_leaves_integers_that_only_look_like_a_key():
    total, c = perex.clipped_grad(lambda w, x, *, c: loss(w, x) * c[0], max_norm=1e9), jnp.array([2, 3], jnp.uint32)
    close(perex.accumulate(total, W, [X[:2], X[2:]], progress=False, c=c), total(W, X, c=c))
