"""Statistics that multiply a parameter out give the same values tile by tile."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import perex
from perex._forms import tiles
from perex._tuning import CPU, pinned
from tests.reference import close, integers, loop, matrix, normal

X, IDS = normal(11, 3, 101), integers(101, 11, 3)
NUMBERS = ("NHWC", "HWIO", "NHWC")
CASES = {
    "rows, the last tile overlapping": (lambda w, x: x @ w, (101, 40), X),
    "columns": (lambda w, x: x[..., :40] @ w, (40, 101), X),
    "a window": (lambda w, x: x @ w[2:103, 5:], (110, 45), X),
    "layers": (lambda w, x: lax.scan(lambda h, k: (jnp.tanh(h @ k), None), x[..., :70], w)[0], (3, 70, 70), X),
    "several small matrices": (lambda w, x: jnp.einsum("bti,hij->bthj", x[..., :8], w), (40, 8, 9), X),
    "interleaved": (lambda w, x: jnp.einsum("bti,hij->bthj", x, w), (4, 101, 10), X),
    "tied table": (lambda w, i: w[i] @ w.T, (101, 40), IDS),
    "tied wide table": (lambda w, i: w[i % 40] @ w.T, (40, 101), IDS),
    "convolution": (
        lambda w, x: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NUMBERS),
        (3, 3, 12, 40),
        normal(11, 2, 2, 12),
    ),
    "a scalar for each step": (
        lambda w, x: lax.scan(lambda h, a: (jnp.tanh(h * a + x), None), x, w)[0],
        (2100,),
        X[:, 0, 0],
    ),
    "dense": (lambda w, x: jnp.sin(w * x[:, 0, :, None]), (101, 40), X),
}


@pytest.mark.parametrize("name", CASES)
def test_tiles(name, monkeypatch):
    cuts, cut = [], tiles._Tiling.cut
    monkeypatch.setattr(tiles._Tiling, "cut", lambda self, *args: cuts.append(self) or cut(self, *args))
    monkeypatch.setattr("perex._stats.gram._factors_win", lambda *_: False)
    jax.clear_caches()
    apply, shape, x = CASES[name]
    loss, w, mask = lambda w, x: jnp.sin(apply(w, x)).sum(), normal(*shape) / 8, np.arange(11) % 5 > 0

    @jax.jit
    def statistics(w, x):
        g, few = perex.factored_grad(loss)(w, x, example_mask=mask), perex.factored_grad(loss)(w, x[:2])
        return perex.stats.moments(g), perex.stats.covariance(g, centered=False).diag(), perex.stats.gram(g, few)

    with pinned(replace(CPU, working_bytes=1 << 15)):
        moments, squares, gram = statistics(w, x)
    expected = loop(loss, w, x)
    close(moments.mean, expected[mask].mean(0))
    close(moments.variance, expected[mask].var(0))
    close(squares, (expected[mask] ** 2).mean(0))
    close(gram, mask[:, None] * matrix(expected) @ matrix(expected)[:2].T)
    assert cuts
    if name not in ("dense", "a scalar for each step"):
        assert not jax.eval_shape(perex.factored_grad(loss), w, x).is_array
