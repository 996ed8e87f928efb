"""Lets a function return a pytree or complex numbers, by packing its outputs into one real array."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._calling.call import Convention
from perex._numerics import PyTree


@jax.tree_util.register_static
@dataclass(frozen=True)
class Packing:
    """One example's outputs lie end to end. A complex one has its real parts first, and then its imaginary parts."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    is_complex: tuple[bool, ...]

    def places_of_complex(self) -> tuple[list[int], list[int]]:
        """Where the real parts of complex outputs lie, and where their imaginary parts do."""
        real, imaginary, start = list[int](), list[int](), 0
        for size, is_complex in zip(map(math.prod, self.shapes), self.is_complex, strict=True):
            if is_complex:
                real += range(start, start + size)
                imaginary += range(start + size, start + 2 * size)
            start += size * (1 + is_complex)
        return real, imaginary

    def unpacked(self, x: Array, axis: int, *, conjugate: bool = False) -> list[Array]:
        """For each output, its part of one axis of `x`, in its own shape."""
        sizes = [math.prod(shape) * (1 + flag) for shape, flag in zip(self.shapes, self.is_complex, strict=True)]
        parts, found = jnp.split(x, list(itertools.accumulate(sizes))[:-1], axis), []
        for part, shape, is_complex in zip(parts, self.shapes, self.is_complex, strict=True):
            if is_complex:
                real, imaginary = jnp.split(part, 2, axis)
                part = real + (-1j if conjugate else 1j) * imaginary
            found.append(part.reshape(*x.shape[:axis], *shape, *x.shape[axis + 1 :]))
        return found


def packed(how: Convention, holomorphic: bool) -> Convention:
    """The convention for a function that returns `(one real array, (its Packing, the aux))`."""

    @functools.wraps(how.fun, updated=())
    def fun(*args: Any, **kwargs: Any) -> tuple[Array, tuple[Packing, PyTree]]:
        out = how.fun(*args, **kwargs)
        if how.has_aux and not (isinstance(out, (tuple, list)) and len(out) == 2):
            raise TypeError("has_aux=True needs a function that returns a pair (output, aux).")
        out, aux = out if how.has_aux else (out, None)
        array, packing = _pack(jax.tree.map(jnp.real, out) if holomorphic else out, int(how.keep_batch_dim))
        return array, (packing, aux)

    return replace(how, fun=fun, has_aux=True)


def _pack(out: PyTree, batch_axes: int) -> tuple[Array, Packing]:
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, out))
    if not leaves or not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves):
        dtypes = [str(x.dtype) for x in leaves]
        raise TypeError(f"Derivatives need floating-point outputs, but got {dtypes}. Return others with has_aux=True.")
    packing = Packing(structure, tuple(x.shape[batch_axes:] for x in leaves), tuple(map(jnp.iscomplexobj, leaves)))
    parts = [part for x in leaves for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    if len(parts) == 1:
        return parts[0], packing
    if len({x.shape[:batch_axes] for x in leaves}) > 1 or any(x.ndim < batch_axes for x in leaves):
        raise ValueError(
            f"The function returned shapes {[x.shape for x in leaves]}, but this transform needs [B, ...] for each. If "
            "it returns (output, aux), pass has_aux=True. If it is written for one example, pass keep_batch_dim=False."
        )
    flatten: Callable[[Array], Array] = functools.partial(lax.collapse, start_dimension=batch_axes)
    return jnp.concatenate(list(map(flatten, parts)), axis=batch_axes), packing
