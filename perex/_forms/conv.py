"""A convolution's kernel gradient: patches ⊗ cotangents, with the patches left unexpanded."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._forms.base import Form, pairs, static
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

    def shifted(self, images: Array, *firsts: int) -> Iterator[Array]:
        """What each kernel offset reads of `images`, in which a set of spatial axes starts at each of `firsts`."""
        config = [(0, 0, 0)] * images.ndim
        for first in firsts:
            config[first : first + len(self.pixels)] = self.padding
        padded = lax.pad(images, jnp.zeros((), images.dtype), config)
        for offset in itertools.product(*map(range, self.offsets)):
            starts, limits, steps = [0] * padded.ndim, list(padded.shape), [1] * padded.ndim
            for first, (i, o) in itertools.product(firsts, enumerate(offset)):
                starts[first + i], steps[first + i] = o * self.offset_step[i], self.pixel_step[i]
                limits[first + i] = starts[first + i] + self.span(i)
            yield lax.slice(padded, starts, limits, steps)

    def span(self, axis: int) -> int:
        """From the first pixel that one offset reads along an axis to the last."""
        return (self.pixels[axis] - 1) * self.pixel_step[axis] + 1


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

    def _in_kernel_order(self, x: Array, axis: int) -> Array:
        """Reorders an axis that runs over (*offsets, channel)."""
        order = self.geometry.order
        split = x.reshape(*x.shape[:axis], *self.geometry.offsets, -1, *x.shape[axis + 1 :])
        return jnp.moveaxis(split, [axis + i for i in order], range(axis, axis + len(order))).reshape(x.shape)

    def unfolded(self) -> Array:
        patches = jnp.concatenate(list(self.geometry.shifted(self.left, 2)), axis=-1)
        return self._in_kernel_order(patches.reshape(len(patches), self.positions, -1), 2)

    def overlap(self, other: Form) -> Array | None:
        """Two patches overlap by the sum of what their pixels do, and all offsets share those products."""
        pixels, patches = math.prod(self.left.shape[2:-1]), math.prod(self.geometry.pixels)
        cheaper = pixels**2 < math.prod(self.geometry.offsets) * patches**2
        if not (isinstance(other, Conv) and other.kind == self.kind and cheaper):
            return super().overlap(other)
        a, b = self.left, other.left
        products = pairs(*(x.reshape(len(x), -1, x.shape[-1]) for x in (a, b))).reshape(*a.shape[:-1], *b.shape[1:-1])
        summed = functools.reduce(jnp.add, self.geometry.shifted(products, 2, a.ndim))
        return summed.reshape(len(a), self.positions, other.positions)

    def dense(self) -> Array:
        groups, channels = len(self.left), self.left.shape[-1]
        if groups > 1 and channels == 1:
            by_offset = self._depthwise()
        elif channels >= 16 and self.positions >= 8 * self.right.shape[-1] and self.geometry.offsets[:1] > (1,):
            by_offset = self._by_kernel_rows()
        else:
            return super().dense()
        return self._in_kernel_order(by_offset, 1)

    def _depthwise(self) -> Array:
        """The matmuls would be tiny, so this multiplies and sums with the groups innermost."""
        images = jnp.moveaxis(widen(self.left[..., 0]), 0, -1)
        right = widen(self.right).transpose(1, 2, 0)
        sums = [jnp.sum(x.reshape(-1, 1, len(self.left)) * right, axis=0) for x in self.geometry.shifted(images, 1)]
        return jnp.stack(sums).transpose(2, 0, 1)

    def _by_kernel_rows(self) -> Array:
        """The patches would be far larger than the result, so this takes one row of them at a time."""
        g, right = self.geometry, widen(self.right)
        height = (g.offsets[0] - 1) * g.offset_step[0] + g.span(0)
        across = g._replace(
            offsets=(1, *g.offsets[1:]), pixels=(height, *g.pixels[1:]), pixel_step=(1, *g.pixel_step[1:])
        )
        strips = jnp.concatenate(list(across.shifted(widen(self.left), 2)), axis=-1)

        def row(start: Array) -> Array:
            patches = lax.slice_in_dim(
                lax.dynamic_slice_in_dim(strips, start, g.span(0), 2), 0, None, g.pixel_step[0], 2
            )
            return Outer(right, patches.reshape(*right.shape[:2], -1)).dense()

        rows = lax.map(row, jnp.arange(g.offsets[0]) * g.offset_step[0])
        return jnp.swapaxes(rows, 0, 1).reshape(len(right), -1, right.shape[-1])
