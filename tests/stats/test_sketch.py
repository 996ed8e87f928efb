"""Sketches, and the factors that users can read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import perex
from perex import stats
from tests import models
from tests.reference import close, flops, integers, loop, matrix, normal

KEY, X = jax.random.key(0), normal(3, 2, 16)
USES = {
    "scanned": (lambda w, x: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0], normal(3, 16, 16) / 4, X),
    "the longest axis beside others": (
        lambda w, x: jnp.einsum("btac,acd->btd", x.reshape(-1, 2, 2, 8), w),
        normal(2, 8, 7),
        X,
    ),
    "few rows": (lambda w, x: x[..., :3] @ w, normal(3, 40), X[:, :1]),
    "a window and a penalty": (lambda w, x: x @ w[2:18, ::2] + (w**2).sum() / 99, normal(20, 40), X),
    "stacked tables": (lambda w, i: w[np.arange(2), i], normal(2, 30, 6), integers(30, 3, 2)),
    "a wide table": (lambda w, i: w[i], normal(9, 30), integers(9, 3, 2)),
}


@pytest.mark.parametrize("name", [*USES, "cnn", "transformer"])
def test_factors_and_arrays_give_one_sketch(name):
    if name in USES:
        use, *args = USES[name]
        fun = lambda *args: jnp.sin(use(*args)).sum()
    else:
        _, fun, *args = models.build(name)
    g = jax.jit(perex.factored_grad(fun))(*args)
    close(stats.sketch(g, KEY, rank=4), stats.sketch(stats.dense(g), KEY, rank=4))


@pytest.mark.parametrize("shape", [(9, 7), (3, 40), (2, 5, 6), (50,)])
def test_inner_products_are_unbiased(shape):
    g = normal(2, *shape) + normal(*shape)
    sketches = np.asarray(jax.vmap(lambda key: stats.sketch(g, key, rank=4))(jax.random.split(KEY, 4000)))
    products = sketches @ sketches.swapaxes(1, 2)
    assert (abs(products.mean(0) - matrix(g) @ matrix(g).T) < 4 * products.std(0) / 4000**0.5).all()
    assert products.std(0).max() < 2 * products.mean(0).max()


@pytest.mark.on_cpu
def test_a_sketch_costs_less_than_a_gradient():
    loss, args = lambda p, x: jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]).sum(), ([normal(1024, 1024)] * 2, normal(32, 8, 1024))
    sketch = perex.grad_stats(loss, per_example=lambda g: stats.sketch(g, KEY, rank=64), microbatch_size=32)
    assert flops(sketch, *args) < 0.75 * flops(jax.grad(loss), *args)


def test_sketches_go_to_disk_and_are_searched(tmp_path, monkeypatch):
    monkeypatch.setattr("perex._transforms.influence._CHUNK_ENTRIES", 64)
    loss, w, x = lambda w, x: jnp.sin(x @ w).sum(), normal(16, 12), normal(23, 16)
    sketch = perex.grad_stats(loss, per_example=lambda g: stats.sketch(g, KEY, rank=4))
    store = np.lib.format.open_memmap(tmp_path / "sketches.npy", "w+", "f4", (23, 16))
    perex.accumulate(jax.jit(sketch), w, [x[:10], x[10:]], out=store, progress=False)
    expected = np.asarray(sketch(w, x)[1])
    scores, indices = perex.search(expected[:2], np.load(tmp_path / "sketches.npy", mmap_mode="r"), top_k=5)
    np.testing.assert_array_equal(indices, np.argsort(-expected[:2] @ expected.T)[:, :5])
    close(scores, np.take_along_axis(expected[:2] @ expected.T, indices, 1))
    with pytest.raises(ValueError, match="out has shape"):
        perex.accumulate(sketch, w, [x], out=store[:9], progress=False)


def test_factors_know_which_side_is_the_activation():
    loss, w = lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w.T).sum(), normal(16, 12) / 4
    first, second = stats.factors(perex.factored_grad(loss)(w, X))
    close(first.activations, X)
    close(second.activations, np.tanh(X @ w))
    parts = [jax.vmap(t.place)(jnp.einsum("btm,btn->bmn", t.activations, t.cotangents)) for t in (first, second)]
    close(sum(parts), loop(loss, w, X))


def test_factors_that_are_larger_than_their_product():
    loss, params, x = lambda p, x: jnp.sin(x @ p[0] + p[1]).sum(), (normal(3, 2), normal(2)), normal(4, 9, 3)
    with pytest.raises(ValueError, match="keep_factors=True"):
        stats.factors(perex.factored_grad(loss)(params, x)[0])
    close(stats.factors(perex.factored_grad(loss, keep_factors=True)(params, x)[0])[0].activations, x)
    of_bias = perex.grad_stats(loss, per_example=lambda g: stats.factors(g[1])[0].cotangents)
    close(of_bias(params, x)[1], np.cos(x @ params[0] + params[1]))
