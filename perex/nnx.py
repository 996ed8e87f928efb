"""A Flax NNX embedding layer on `perex.embedding_lookup`."""

from typing import Any

from flax import nnx
from jax import Array

from perex._embedding import embedding_lookup

__all__ = ["Embed"]


class Embed(nnx.Embed):
    """`flax.nnx.Embed`, with the same parameters, and the ids of `perex.embedding_lookup`."""

    def __init__(self, num_embeddings: int, features: int, *, padding_id: int | None = None, **kwargs: Any) -> None:
        super().__init__(num_embeddings, features, **kwargs)
        self.padding_id = padding_id

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        rows = embedding_lookup(self.embedding[...], inputs, padding_id=self.padding_id)
        return rows if self.dtype is None else rows.astype(self.dtype)
