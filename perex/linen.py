"""A Flax Linen embedding layer on `perex.embedding_lookup`."""

from typing import cast

import flax.linen as nn
from jax import Array

from perex._embedding import embedding_lookup

__all__ = ["Embed"]


class Embed(nn.Embed):
    """`flax.linen.Embed`, with the same parameters, and the ids of `perex.embedding_lookup`."""

    padding_id: int | None = None

    def __call__(self, inputs: Array) -> Array:
        rows = embedding_lookup(self.embedding, inputs, padding_id=self.padding_id)
        (promoted,) = self.promote_dtype(rows, dtype=self.dtype, inexact=False)
        return cast(Array, promoted)
