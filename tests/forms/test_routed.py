"""Experts that are multiplied by `ragged_dot` stay factored."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import perex
from tests.reference import check, integers, memory, normal


def experts(w, x, chosen):
    """Tokens whose expert is `len(w)` are padding."""
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(w)).astype("i4")
    return jnp.sin(lax.ragged_dot(x.reshape(-1, x.shape[-1])[order], w, sizes)).sum()


W, X, CHOSEN = normal(3, 16, 12) / 4, normal(4, 5, 16), integers(3, 4, 5)
CASES = {
    "plain": experts,
    "used twice": lambda w, x, e: experts(w, x, e) + experts(w, 2 * x, (e + 1) % 3),
    "transposed": lambda w, x, e: experts(w.swapaxes(1, 2), x[..., :12], e),
    "layers": lambda w, x, e: lax.map(
        lambda layer: experts(layer, x, e), w.reshape(3, 16, 2, 6).transpose(2, 0, 1, 3)
    ).sum(),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    check(CASES[name], W, X, CHOSEN, form="routed" if name in ("plain", "used twice") else None)


def test_padding_and_an_accelerator():
    with perex.tuning("gpu"):
        check(experts, W, X, integers(4, 4, 5), form="routed")


@pytest.mark.on_cpu
def test_clipping_holds_no_matrix_for_each_example():
    args = jax.ShapeDtypeStruct((16, 256, 512), "f4"), normal(32, 16, 256), integers(16, 32, 16)
    assert memory(perex.clipped_grad(experts, max_norm=1.0, microbatch_size=32), *args) < 2.5 * memory(
        jax.grad(experts), *args
    )
