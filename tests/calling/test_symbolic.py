"""`jax.export` with symbolic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests.reference import close, integers, normal

P = {"table": normal(30, 16), "w": normal(16, 16) / 4}


def loss(p, ids, key):
    h = p["table"][ids]
    return jnp.tanh((h + jax.random.normal(key, h.shape)) @ p["w"]).mean()


def everything(p, ids, mask):
    options = {"key": jax.random.key(0), "example_mask": mask}
    transforms = perex.per_example_grad(loss), perex.per_example_grad_norm(loss), perex.clipped_grad(loss, max_norm=0.1)
    return [transform(p, ids, **options) for transform in transforms]


@pytest.mark.parametrize("shape", ["b, 3", "b, t"])
def test_any_size_runs(shape):
    shape = jax.export.symbolic_shape(shape)
    types = P, jax.ShapeDtypeStruct(shape, "i4"), jax.ShapeDtypeStruct(shape[:1], bool)
    exported = jax.export.export(jax.jit(everything))(*types)
    for size in (1, 131):
        args = P, integers(30, size, 3), np.arange(size) % 7 < 6
        jax.tree.map(close, exported.call(*args), jax.jit(everything)(*args))


def test_mixing_is_still_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), "f4")
    with pytest.raises(ValueError, match="mixes examples"):
        jax.export.export(jax.jit(perex.per_example_grad(lambda w, x: jnp.sin((x - x.mean(0)) @ w).sum())))(P["w"], x)
