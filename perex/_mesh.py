"""Keeps the rest of the package unaware of how arrays are sharded."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from perex._display import path_keys
from perex._numerics import P, PyTree, T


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


class StandIn:
    """A pytree that stands in for arrays shaped like one parameter, and remembers how that is sharded."""

    leaf_shape: tuple[int, ...]
    spec: PartitionSpec | None

    def placed(self, spec: PartitionSpec, place: Callable[[Array, PartitionSpec | None], Array]) -> Self:
        """Records the parameter's `spec`, and passes each array to `place`, with a spec if it knows the right one."""
        raise NotImplementedError


def is_stand_in(x: Any) -> bool:
    return isinstance(x, StandIn)


class _Model(NamedTuple):
    """An argument whose sharding a result may take."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    spec: PartitionSpec


def _models(tree: PyTree) -> list[_Model]:
    found = []
    for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_stand_in):
        if is_stand_in(x):
            found.append(_Model(path_keys(path), x.leaf_shape, x.spec or PartitionSpec()))
        elif isinstance(x, jax.Array):
            found.append(_Model(path_keys(path), x.shape, jax.typeof(x).sharding.spec))
    return found


def _common_ending(a: Sequence[str], b: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, reversed(a), reversed(b))))


def _spec_for(
    path: tuple[str, ...], shape: tuple[int, ...], like: list[_Model], batch: dict[int, Any]
) -> PartitionSpec:
    """`batch` has the mesh axes of the sharded first axes, by their length."""
    along_batch = batch.get(shape[0]) if shape else None

    def fit(model: _Model) -> tuple[int, bool]:
        return _common_ending(model.path, path), model.shape == shape

    endings = [model for model in like if shape[len(shape) - len(model.shape) :] == model.shape]
    best = max(endings, key=fit, default=None)
    if best is None or not (any(fit(best)) or not best.path):
        return PartitionSpec(along_batch) if along_batch else PartitionSpec()
    if best.shape == shape:
        return best.spec
    # One result for each example or group. A mesh axis can shard only one axis of an array.
    taken = set(jax.tree.leaves(along_batch))
    rest = [entry if taken.isdisjoint(jax.tree.leaves(entry)) else None for entry in best.spec]
    return PartitionSpec(along_batch, *[None] * (len(shape) - len(best.shape) - 1), *rest)


def sharded_like(params: PyTree, result: PyTree) -> PyTree:
    """On automatic mesh axes, asks XLA to shard each array of `result` like the parameter of its name and shape."""
    named = [(path_keys(path), x) for path, x in jax.tree.leaves_with_path(params) if isinstance(x, jax.Array)]
    meshes = [jax.typeof(x).sharding.mesh for _, x in named]
    if not any(mesh.size > 1 and mesh.are_all_axes_auto for mesh in meshes):
        return result

    def place(path: Any, x: Any) -> Any:
        keys = path_keys(path)
        alike = (p for name, p in named if keys[len(keys) - len(name) :] == name and p.shape == x.shape)
        param = None if is_stand_in(x) else next(alike, None)
        # Nothing is less than itself, but XLA spreads the parameter's sharding before it finds that out.
        return x if param is None else jnp.where(param.real < param.real, jnp.zeros_like(x), x)

    return jax.tree.map_with_path(place, result, is_leaf=is_stand_in)


def with_automatic_axes(fun: Callable[P, T], like: PyTree = None) -> Callable[P, T]:
    """Runs `fun` with explicit mesh axes turned automatic, so that XLA places its intermediates.

    A result is sharded like the leaf of `like` that has its shape and its name, and along its first axis like the
    batch. By default, `like` is the arguments.
    """

    @functools.wraps(fun)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        types = [jax.typeof(x) for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
        mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)
        if mesh is None:
            return fun(*args, **kwargs)
        automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        models = _models((args, kwargs) if like is None else like)
        batch = {t.shape[0]: t.sharding.spec[0] for t in types if t.shape and t.sharding.spec[0]}

        def enter(x: Any) -> Any:
            return jax.reshard(x, NamedSharding(automatic, PartitionSpec())) if isinstance(x, jax.Array) else x

        def place(x: Array, spec: PartitionSpec | None) -> Array:
            return jax.reshard(x, NamedSharding(mesh, _spec_for((), x.shape, [], batch) if spec is None else spec))

        def leave(path: Any, x: Any) -> Any:
            if is_stand_in(x):
                return x.placed(_spec_for(path_keys(path), x.leaf_shape, models, {}), place)
            return place(x, _spec_for(path_keys(path), x.shape, models, batch))

        with jax.sharding.use_abstract_mesh(automatic):
            inner_args, inner_kwargs = jax.tree.map(enter, (args, kwargs))
            result = fun(*inner_args, **inner_kwargs)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.tree.map_with_path(leave, result, is_leaf=is_stand_in)

    return wrapped
