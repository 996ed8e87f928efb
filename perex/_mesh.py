"""Keeps the rest of the package unaware of how arrays are sharded."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from perex._numerics import P, T


def manual_axes(types: Iterable[Any]) -> frozenset[str]:
    """The `shard_map` axes over which any of these abstract values differs between devices."""
    known = (getattr(t, "manual_axis_type", None) for t in types)
    return frozenset().union(*(t.varying for t in known if t is not None))


def vary(x: Array, axes: frozenset[str]) -> Array:
    """Marks `x` as differing between devices along `axes`."""
    missing = tuple(sorted(axes - manual_axes([jax.typeof(x)])))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def zeros(like: Any, dtype: Any = None) -> Array:
    """Zeros of an abstract value's type, fit to start a loop inside `shard_map`."""
    return vary(jnp.zeros(like.shape, dtype or like.dtype), manual_axes([like]))


def with_automatic_axes(fun: Callable[P, T]) -> Callable[P, T]:
    """Runs `fun` with explicit mesh axes turned automatic, so that XLA places its intermediates.

    A result is sharded like an argument of its shape, or else along its first axis like a
    sharded argument of its length.
    """

    @functools.wraps(fun)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        types = [jax.typeof(x) for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
        mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
        if mesh is None:
            return fun(*args, **kwargs)
        automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        sharded = [t for t in types if any(t.sharding.spec)]
        by_shape = {t.shape: t.sharding.spec for t in types}
        by_length = {t.shape[0]: PartitionSpec(t.sharding.spec[0]) for t in sharded if t.sharding.spec[0]}

        def enter(x: Any) -> Any:
            return jax.reshard(x, NamedSharding(automatic, PartitionSpec())) if isinstance(x, jax.Array) else x

        def leave(x: Array) -> Array:
            spec = by_length.get(x.shape[0], PartitionSpec()) if x.ndim else PartitionSpec()
            return jax.reshard(x, NamedSharding(mesh, by_shape.get(x.shape, spec)))

        with jax.sharding.use_abstract_mesh(automatic):
            inner_args, inner_kwargs = jax.tree.map(enter, (args, kwargs))
            result = fun(*inner_args, **inner_kwargs)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.tree.map(leave, result)

    return wrapped
