"""Notices when `jax.tree.map` has changed the arrays of a factored gradient.

A map reaches each factor, not their product, so scaling or casting the floats gives another gradient than was meant.
One more float array goes along with them, and any such map changes it too.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_VALUE = np.float32(-1.2345678e7)  # negative, large, and exact in no 16-bit type
_MESSAGE = (
    "The arrays of this factored gradient were changed, probably by jax.tree.map. That acts on each factor and not on "
    "their product. Use perex.stats on the unchanged tree: stats.sum takes weights, stats.dense gives plain arrays, "
    "and a loss scale can be divided out of the result."
)


def canary(examples: int, has_shared: bool) -> Array:
    return jnp.asarray(_expected(examples, has_shared))


def _expected(examples: int, has_shared: bool) -> np.ndarray:
    """Picking examples by a map is right unless some arrays are shared by all. Then it must change this one."""
    return _VALUE - np.arange(examples + 1, dtype=np.float32) if has_shared else np.full(examples, _VALUE)


def is_intact(found: Array, examples: int, has_shared: bool) -> Array | bool:
    """Raises if it is not. Under `jit` that is known only when the program runs, and the answer is an array."""
    expected = _expected(examples, has_shared)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        raise ValueError(_MESSAGE)
    if isinstance(found, jax.core.Tracer) or not getattr(found, "is_fully_addressable", True):
        return (found == expected).all()
    if not np.array_equal(found, expected):
        raise ValueError(_MESSAGE)
    return True
