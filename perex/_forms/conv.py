"""A convolution's kernel gradient: patches ⊗ cotangents, with the patches left unexpanded."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Form, pairs, static
from perex._forms.outer import Outer
from perex._numerics import widen
from perex._routines import convolutions
from perex._routines.convolutions import Geometry


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Conv(Outer):
    """`left` holds images, [K, images, *spatial, channels]; a position is a pixel of an image."""

    geometry: Geometry = static()

    name = "conv"

    @property
    def kind(self) -> Hashable:
        return self.geometry, self.left.shape[2:], self.precision

    def width(self) -> int:
        return math.prod(self.geometry.offsets) * self.left.shape[-1] + self.right.shape[-1]

    @property
    def _left_is_smaller(self) -> bool:
        """Of two equal factors this takes the right, so that the patches serve again."""
        return self.left.size < self.right.size

    def _in_kernel_order(self, x: Array, axis: int) -> Array:
        """Reorders an axis that runs over (*offsets, channel)."""
        order = self.geometry.order
        split = x.reshape(*x.shape[:axis], *self.geometry.offsets, -1, *x.shape[axis + 1 :])
        return jnp.moveaxis(split, [axis + i for i in order], range(axis, axis + len(order))).reshape(x.shape)

    def left_factor(self) -> Array:
        return self._in_kernel_order(convolutions.patches(self.left, self.geometry), 2)

    @property
    def may_have_padding(self) -> bool:
        """In an image, it is a pixel that a ReLU or a pooling has left out."""
        return self.positions > 1 and len(self.geometry.pixels) < 2

    def transposed(self) -> None:
        return None

    def left_sums(self) -> Array:
        return convolutions.patches(widen(self.left).sum(-1, keepdims=True), self.geometry).sum(-1)

    def overlap(self, other: Form) -> Array | None:
        """Two patches overlap by the sum of what their pixels do, and all offsets share those products."""
        pixels, patches = math.prod(self.left.shape[2:-1]), math.prod(self.geometry.pixels)
        cheaper = pixels**2 < math.prod(self.geometry.offsets) * patches**2
        if other.kind != self.kind or not cheaper:
            return super().overlap(other)
        a, b = self.left, cast(Conv, other).left
        products = pairs(a.reshape(len(a), -1, a.shape[-1]), b.reshape(len(b), -1, b.shape[-1]), self.precision)
        shifted = self.geometry.shifted(products.reshape(*a.shape[:-1], *b.shape[1:-1]), 2, a.ndim)
        return functools.reduce(jnp.add, shifted).reshape(len(a), self.positions, other.positions)

    def _multiplied_out(self, stored: bool) -> Array:
        by_offset = convolutions.of_example(self.left, self.right, self.geometry, self.precision, stored)
        return self._in_kernel_order(by_offset, 1)

    def over_batch(self) -> Form:
        folded = self.without_history().fold()
        return BatchConv(right=folded.right, left=folded.left, geometry=self.geometry, precision=self.precision)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BatchConv(Conv):
    """The sum over a batch, which is multiplied out once rather than under `vmap`."""

    def _multiplied_out(self, stored: bool) -> Array:
        return self._in_kernel_order(convolutions.of_batch(self.left, self.right, self.geometry, self.precision), 1)
