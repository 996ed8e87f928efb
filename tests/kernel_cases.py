"""Models whose variance goes through the Hopper kernel. Each case is (loss, params, *batch)."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.reference import integers, normal


def linear(w, a, g):
    """Its gradient is Σₜ aₜ ⊗ gₜ."""
    return ((a @ w.astype(a.dtype)).astype("f4") * g.astype("f4")).sum()


def stacked(layers, a, g):
    return lax.scan(lambda _, x: (None, linear(*x)), None, (layers, a.swapaxes(0, 1), g.swapaxes(0, 1)))[1].sum()


def tied(table, ids, a, g):
    return linear(table.T, a, g) + (table.astype(a.dtype)[ids].astype("f4") * a.astype("f4")).sum()


def factors(*lead, m=128, n=256, dtype=jnp.bfloat16):
    return normal(*lead, m).astype(dtype), normal(*lead, n).astype(dtype)


W, MASK = np.zeros((128, 256), "f4"), normal(128, 256) > 0
CASES = {
    "two steps": (linear, W, *factors(8, 70)),
    "padded": (linear, np.zeros((130, 100), "f4"), *factors(9, 5, m=130, n=100)),
    "float16": (linear, W, *factors(8, 3, dtype=jnp.float16)),
    "float32": (linear, W, *(x * np.logspace(-12, 3, x.shape[-1], dtype="f4") for x in factors(8, 3, dtype="f4"))),
    "stacked": (stacked, np.zeros((2, 128, 128), "f4"), *factors(8, 2, 3, n=128)),
    "tied": (tied, W.T, integers(4, 8, 6), *factors(8, 6)),
    "masked": (lambda w, a, g: linear(w * MASK, a, g), W, *factors(8, 3)),
}
