"""A Flax NNX embedding layer on `perex.embedding_lookup`."""

from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array

from perex._embedding import embedding_lookup

__all__ = ["Embed"]


class Embed(nnx.Embed):
    """`flax.nnx.Embed`, with the same parameters, and the ids of `perex.embedding_lookup`."""

    def __init__(self, num_embeddings: int, features: int, *, padding_id: int | None = None, **kwargs: Any) -> None:
        super().__init__(num_embeddings, features, **kwargs)
        self.padding_id = padding_id

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        lookup = partial(embedding_lookup, padding_id=self.padding_id)
        if out_sharding is not None:
            lookup = jax.sharding.auto_axes(lookup, out_sharding=out_sharding)
        # Casting the rows, not the table, keeps the sum of a repeated id's gradients in the table's type.
        (rows,) = self.promote_dtype((lookup(self.embedding[...], inputs),), dtype=self.dtype, inexact=False)
        return rows
