"""A convolution's kernel gradient, from its images and cotangents.

Images are [K, images, *spatial, channels] and cotangents [K, T, N], where K counts the groups and a position is one
output pixel of one image. A gradient is [K, offsets · channels, N].
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import Precision

from perex._numerics import widen
from perex._routines.products import fits_float16, in_float16, is_half, product
from perex._tuning import current

_FEWEST_CHANNELS = 16  # with fewer, a part of the patches makes too narrow a matmul

Gains = tuple[Array, Array] | None  # [K, channels] and [K, N], from `in_float16`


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

    def without_first_axis(self) -> "Geometry":
        """Offsets along the other axes only, at every row of the padded image that the kernel reads."""
        height = (self.offsets[0] - 1) * self.offset_step[0] + self.span(0)
        return self._replace(
            offsets=(1, *self.offsets[1:]), pixels=(height, *self.pixels[1:]), pixel_step=(1, *self.pixel_step[1:])
        )

    def tiles(self, images: Array) -> bool:
        """Whether the patches cover each image once, as those of a vision transformer do."""
        covered = tuple(n * size for n, size in zip(self.pixels, self.offsets, strict=True))
        is_plain = set(self.offset_step) <= {1} and set(self.padding) <= {(0, 0, 0)}
        return is_plain and self.pixel_step == self.offsets and covered == images.shape[2:-1]


def patches(images: Array, geometry: Geometry) -> Array:
    """[K, T, offsets · channels]."""
    groups, count, *_, channels = images.shape
    if geometry.tiles(images):
        rank = len(geometry.pixels)
        cut = images.reshape(groups, count, *itertools.chain(*zip(geometry.pixels, geometry.offsets, strict=True)), -1)
        found = jnp.moveaxis(cut, range(2, 2 + 2 * rank, 2), range(2, 2 + rank))
    else:
        found = jnp.concatenate(list(geometry.shifted(images, 2)), axis=-1)
    return found.reshape(groups, count * math.prod(geometry.pixels), math.prod(geometry.offsets) * channels)


def of_example(images: Array, cotangents: Array, geometry: Geometry, precision: Precision, stored: bool) -> Array:
    """The gradient of one example, for use under `vmap`. There a library's grouped convolution is far slower."""
    groups, *_, channels = images.shape
    if groups > 1 and channels == 1:
        return _depthwise(images, cotangents, geometry)
    if not current().fits_cache and all(fits_float16(x, precision) for x in (images, cotangents)):
        is_copied = math.prod(geometry.offsets) > 1 and not geometry.tiles(images)
        return (_from_float16 if is_copied else _from_copies)(images, cotangents, geometry, precision, stored)
    return _from_copies(images, cotangents, geometry, precision, stored)


def _from_copies(
    images: Array, cotangents: Array, geometry: Geometry, precision: Precision, stored: bool, gains: Gains = None
) -> Array:
    channels, (_, positions, features) = images.shape[-1], cotangents.shape
    if channels >= _FEWEST_CHANNELS and geometry.offsets[:1] > (1,):
        if current().fits_cache and positions >= 8 * features:
            return _by_kernel_rows(images, cotangents, geometry, precision)
        if not current().fits_cache and _shifting_both_is_smaller(geometry, channels, features):
            return _by_shifting_both(images, cotangents, geometry, precision, stored, gains)
    return _restored(product("ktm,ktn->kmn", patches(images, geometry), cotangents, precision, stored=stored), gains)


def _restored(found: Array, gains: Gains) -> Array:
    """Applies the gains to a product whose rows repeat the channels, and whose columns repeat the features."""
    if gains is None:
        return found
    by_row, by_column = (jnp.tile(gain, n // gain.shape[1]) for gain, n in zip(gains, found.shape[1:], strict=True))
    return found * by_row[..., None] * by_column[:, None]


@partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _from_float16(images: Array, cotangents: Array, geometry: Geometry, precision: Precision, stored: bool) -> Array:
    """Writing and reading the shifted copies is most of the time, and this halves their bytes."""
    (images, by_channel), (cotangents, by_feature) = (in_float16(x, range(1, x.ndim - 1)) for x in (images, cotangents))
    return _from_copies(images, cotangents, geometry, precision, stored, (by_channel, by_feature))


@_from_float16.defjvp
def _from_float16_jvp(geometry: Geometry, precision: Precision, stored: bool, primals: Any, tangents: Any) -> Any:
    _, tangent = jax.jvp(lambda a, b: _from_copies(a, b, geometry, precision, stored), primals, tangents)
    return _from_float16(*primals, geometry, precision, stored), tangent


def of_batch(images: Array, cotangents: Array, geometry: Geometry, precision: Precision) -> Array:
    """The gradient summed over a whole batch of images.

    A library's convolution writes no patches. But it rounds its result to the type of its operands, and 16 bits are
    too few for a sum that one example may move by no more than a bound.
    """
    groups, count, *_, channels = images.shape
    is_plain = groups == 1 and images.dtype == cotangents.dtype and not is_half(images.dtype)
    if not (current().library_convolutions and current().products == "native" and is_plain):
        is_depthwise = groups > 1 and channels == 1
        return (
            _depthwise(images, cotangents, geometry)
            if is_depthwise
            else _from_copies(images, cotangents, geometry, precision, False)
        )
    # The channels are the convolution's batch, the images its channels, and the cotangents its kernel.
    rank = len(geometry.pixels)
    spatial = tuple(range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers((rank + 1, 0, *spatial), (rank + 1, 0, *spatial), (rank, rank + 1, *range(rank)))
    gradient = lax.conv_general_dilated(
        images[0],
        cotangents.reshape(count, *geometry.pixels, -1),
        window_strides=geometry.offset_step,
        padding=[(low, high) for low, high, _ in geometry.padding],
        lhs_dilation=[interior + 1 for _, _, interior in geometry.padding],
        rhs_dilation=geometry.pixel_step,
        dimension_numbers=numbers,
        precision=precision,
    )
    return gradient.reshape(1, math.prod(geometry.offsets) * channels, -1)


def _depthwise(images: Array, cotangents: Array, geometry: Geometry) -> Array:
    """The matmuls would be tiny, so this multiplies and sums with the groups innermost."""
    groups = len(images)
    images, cotangents = jnp.moveaxis(widen(images[..., 0]), 0, -1), widen(cotangents).transpose(1, 2, 0)
    sums = [jnp.sum(x.reshape(-1, 1, groups) * cotangents, axis=0) for x in geometry.shifted(images, 1)]
    return jnp.stack(sums).transpose(2, 0, 1)


def _by_kernel_rows(images: Array, cotangents: Array, geometry: Geometry, precision: Precision) -> Array:
    """The patches would be far larger than the result, so this takes one row of them at a time."""
    cotangents = widen(cotangents)
    strips = jnp.concatenate(list(geometry.without_first_axis().shifted(widen(images), 2)), axis=-1)

    def row(start: Array) -> Array:
        read = lax.dynamic_slice_in_dim(strips, start, geometry.span(0), 2)
        read = lax.slice_in_dim(read, 0, None, geometry.pixel_step[0], 2)
        return product("ktm,ktn->kmn", read.reshape(*cotangents.shape[:2], -1), cotangents, precision)

    rows = lax.map(row, jnp.arange(geometry.offsets[0]) * geometry.offset_step[0])
    return jnp.swapaxes(rows, 0, 1).reshape(len(cotangents), -1, cotangents.shape[-1])


def _shifting_both_is_smaller(geometry: Geometry, channels: int, features: int) -> bool:
    """Compares the numbers that each way writes and reads for one row of pixels."""
    rows, others = geometry.offsets[0], math.prod(geometry.offsets[1:])
    growth = geometry.without_first_axis().pixels[0] / geometry.pixels[0]
    is_smaller = 2 * growth * (others * channels + rows * features) + features < 2 * rows * others * channels
    return is_smaller and geometry.pixel_step[0] == 1


def _by_shifting_both(
    images: Array, cotangents: Array, geometry: Geometry, precision: Precision, stored: bool, gains: Gains
) -> Array:
    """Shifts the cotangents along the first axis and the images along the others: 3 + 3 copies in place of 9."""
    (groups, count, *_), rows, step = images.shape, geometry.offsets[0], geometry.offset_step[0]
    strips = jnp.concatenate(list(geometry.without_first_axis().shifted(images, 2)), axis=-1)
    cotangents = cotangents.reshape(groups, count, geometry.pixels[0], -1, cotangents.shape[-1])
    gaps = [((0, 0), (0, 0), (row * step, (rows - 1 - row) * step), (0, 0), (0, 0)) for row in range(rows)]
    moved = jnp.concatenate([jnp.pad(cotangents, gap) for gap in gaps], axis=-1)
    left, right = (x.reshape(groups, -1, x.shape[-1]) for x in (strips, moved))
    # [K, others · channels, rows · N]
    found = _restored(product("ktm,ktn->kmn", left, right, precision, stored=stored), gains)
    return found.reshape(groups, left.shape[-1], rows, -1).swapaxes(1, 2).reshape(groups, -1, cotangents.shape[-1])
