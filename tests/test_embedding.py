"""Lookups, bags and the layers on them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import perex
from tests.reference import close, normal
from tests.tracing.test_rules import TABLE


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_lookups_of_padding_and_of_ids_out_of_range(dtype):
    ids = np.array([2, 0, 30, -1 if dtype == np.int8 else 200 if dtype == np.uint8 else 2**32 + 5], dtype)
    rows = perex.embedding_lookup(TABLE, ids, padding_id=0)
    np.testing.assert_array_equal(rows, [TABLE[2], np.zeros(6), *np.full((2, 6), np.nan)])
    grad = jax.grad(lambda e: perex.embedding_lookup(e, ids, padding_id=0).sum())(TABLE)
    np.testing.assert_array_equal(np.flatnonzero(grad.any(1)), [2])
    with pytest.raises(TypeError, match="integers"):
        perex.embedding_lookup(TABLE, ids.astype(float))


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bags(combiner):
    ids, weights = np.array([[1, 1, -1], [4, 2, 9], [-1, -1, -1]]), abs(normal(3, 3))

    def plain(table, weights):
        w = weights * (ids >= 0)
        size = {"sum": jnp.ones(2), "mean": w[:2].sum(1), "sqrtn": jnp.linalg.norm(w[:2], axis=1)}[combiner]
        return (table[ids] * w[..., None]).sum(1) / jnp.append(size, 1)[:, None]

    bag = lambda table, weights, ids=ids: perex.embedding_bag(table, ids, weights, combiner=combiner, padding_id=-1)
    close(jax.vmap(bag, (None, 0, 0))(TABLE, weights, ids), plain(TABLE, weights))
    close(*(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1))(jnp.asarray(TABLE), weights) for f in (bag, plain)))


def test_embed_layers_load_stock_checkpoints():
    ids = np.array([0, 3])
    variables = nn.Embed(9, 4).init(jax.random.key(0), ids)
    close(
        perex.linen.Embed(9, 4, padding_id=0).apply(variables, ids), nn.Embed(9, 4).apply(variables, ids).at[0].set(0)
    )
    stock, ours = nnx.Embed(9, 4, rngs=nnx.Rngs(0)), perex.nnx.Embed(9, 4, padding_id=0, rngs=nnx.Rngs(1))
    nnx.update(ours, nnx.state(stock))
    close(ours(ids), stock(ids).at[0].set(0))
    assert isinstance(perex.sparse_grad(lambda m: m(ids).sum())(ours)["embedding"].get_value(), perex.SparseRows)
