"""A convolution's kernel gradient: patches ⊗ cotangents, with the patches left unexpanded."""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._forms.base import static
from perex._forms.outer import Outer
from perex._numerics import widen


class Geometry(NamedTuple):
    """Kernel offset o at output pixel p reads the padded image at o·offset_step + p·pixel_step."""

    offsets: tuple[int, ...]
    offset_step: tuple[int, ...]
    pixels: tuple[int, ...]
    pixel_step: tuple[int, ...]
    padding: tuple[tuple[int, int, int], ...]  # low, high, interior
    order: tuple[int, ...]  # the axes (*offsets, channel), in the kernel's order

    def shifted(self, images: Array, first: int) -> Iterator[Array]:
        """What each kernel offset reads of `images`, whose spatial axes start at `first`."""
        config = [(0, 0, 0)] * images.ndim
        config[first : first + len(self.pixels)] = self.padding
        padded = lax.pad(images, jnp.zeros((), images.dtype), config)
        for offset in itertools.product(*map(range, self.offsets)):
            shifted, axes = padded, zip(offset, self.offset_step, self.pixels, self.pixel_step, strict=True)
            for axis, (o, jump, n, step) in enumerate(axes, first):
                shifted = lax.slice_in_dim(shifted, o * jump, o * jump + (n - 1) * step + 1, step, axis)
            yield shifted


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Conv(Outer):
    """`left` holds images, [K, images, *spatial, channels]; a position is a pixel of an image."""

    geometry: Geometry = static()

    name = "conv"

    @property
    def kind(self) -> Hashable:
        return self.geometry, self.left.shape[2:]

    def width(self) -> int:
        return math.prod(self.geometry.offsets) * self.left.shape[-1] + self.right.shape[-1]

    def _in_kernel_order(self, x: Array) -> Array:
        """Reorders a last axis that runs over (*offsets, channel)."""
        lead = x.shape[:-1]
        x = x.reshape(*lead, *self.geometry.offsets, -1)
        return x.transpose(*range(len(lead)), *(len(lead) + i for i in self.geometry.order)).reshape(*lead, -1)

    def unfolded(self) -> Array:
        patches = jnp.concatenate(list(self.geometry.shifted(self.left, 2)), axis=-1)
        return self._in_kernel_order(patches.reshape(len(patches), self.positions, -1))

    def dense(self) -> Array:
        groups, channels = len(self.left), self.left.shape[-1]
        if groups == 1 or channels > 1:
            return super().dense()
        # Depthwise: the matmuls would be tiny, so multiply and sum with the groups innermost.
        images = jnp.moveaxis(widen(self.left[..., 0]), 0, -1)
        right = widen(self.right).transpose(1, 2, 0)
        sums = [jnp.sum(x.reshape(-1, 1, groups) * right, axis=0) for x in self.geometry.shifted(images, 1)]
        return jnp.swapaxes(self._in_kernel_order(jnp.stack(sums).transpose(2, 1, 0)), 1, 2)
