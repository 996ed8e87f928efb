"""Integers that pass through `jit` but refuse arithmetic.

`jax.tree.map` reaches every array in a pytree, so a plain optimizer would scale row ids along with
the rows. Random keys are the one public array type without arithmetic; these are keys of a kind that
makes no random numbers, and whose name tells the user what went wrong.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl


def _not_random(*args: Any) -> NoReturn:
    raise TypeError("This array is bookkeeping inside a perex gradient, not a random key.")


class Seal:
    def __init__(self, hint: str) -> None:
        self._kind = define_prng_impl(
            key_shape=(1,), seed=_not_random, split=_not_random, random_bits=_not_random, fold_in=_not_random,
            name=hint, tag=hint,
        )  # fmt: skip

    def close(self, x: Array) -> Array:
        return jax.random.wrap_key_data(x.astype(jnp.uint32)[..., None], impl=self._kind)

    def open(self, x: Array, dtype: Any) -> Array:
        return jax.random.key_data(x)[..., 0].astype(dtype)
