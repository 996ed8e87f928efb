"""Products of a factor with itself."""

import itertools

import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from perex._routines.products import product
from perex._tuning import current

_MOST_STRIPS = 4


def second_moment(x: Array, precision: Precision) -> Array:
    """Σᵢₜ x xᵀ: [B, K, T, n] to [K, n, n]. A wide one is cut into strips, and only its lower half is multiplied."""
    width, strips = x.shape[-1], min(x.shape[-1] // current().strip_width, _MOST_STRIPS)
    if strips < 2 or current().shards_weights:
        return product("bkti,bktj->kij", x, x, precision)
    edges = [width * i // strips for i in range(strips + 1)]
    parts = [x[..., start:stop] for start, stop in itertools.pairwise(edges)]
    lower = [[product("bkti,bktj->kij", a, b, precision) for b in parts[: i + 1]] for i, a in enumerate(parts)]
    return jnp.block([[lower[i][j] if j <= i else lower[j][i].mT for j in range(strips)] for i in range(strips)])
