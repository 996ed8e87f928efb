"""Takes in the trees that users pass to statistics."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._display import path_keys, path_name
from perex._forms.clipped import is_clipped_sum
from perex._forms.factored import Factored, guarded, is_factored
from perex._forms.provenance import valid_of
from perex._forms.sparse_rows import is_sparse
from perex._graphs.staging import run_tuned
from perex._mesh import is_stand_in, with_automatic_axes
from perex._numerics import PyTree, is_key, usual_promotion
from perex._tuning import is_pinned

F = TypeVar("F", bound=Callable[..., Any])

SMALL_BYTES = 8192  # of one example, up to which leaves are joined rather than given kernels of their own

_SOURCE = "Pass the result of perex.factored_grad or perex.per_example_grad, not of jax.grad."


def statistic(fun: F, *static: str) -> F:
    """Compiles `fun` for the call's devices, so that an un-jitted call is quick, and lets it take any sharding."""
    jitted, signature = jax.jit(usual_promotion(fun), static_argnames=static), inspect.signature(fun)

    def call(*args: Any, **kwargs: Any) -> Any:
        arrays = signature.bind(*args, **kwargs).arguments
        settings = {name: arrays.pop(name) for name in static}
        leaves, structure = jax.tree.flatten(arrays, is_leaf=is_factored)
        if is_pinned() and all(x.canary is None for x in leaves if is_factored(x)):  # one statistic calls another
            return jitted(**arrays, **settings)
        if jax.config.jax_debug_key_reuse:
            # Seals are no random keys, and a projection is meant to use one key again.
            leaves = jax.tree.map(lambda x: jax.random.clone(x) if is_key(x) else x, leaves)
        pairs = [x.unguarded() if is_factored(x) else (x, True) for x in leaves]
        result = guarded(
            run_tuned(lambda arrays: jitted(**arrays, **settings), structure.unflatten(x for x, _ in pairs))
        )
        doubts = [intact for _, intact in pairs if intact is not True]
        return _spoiled_unless(jnp.stack(doubts).all(), result) if doubts else result

    return cast(F, functools.wraps(fun)(with_automatic_axes(call)))


def _spoiled_unless(intact: Array, result: PyTree) -> PyTree:
    """Under `jit` no error can be raised, so a statistic of tampered factors is NaN."""

    def spoil(x: Any) -> Any:
        if is_factored(x):
            return replace(x, canary=spoil(x.canary))
        return jnp.where(intact, x, jnp.nan) if jnp.issubdtype(x.dtype, jnp.inexact) else x

    return jax.tree.map(spoil, result, is_leaf=is_factored)


def flatten(g: PyTree) -> tuple[list[Factored], Any]:
    """The leaves, all as `Factored` with nothing deferred, and the parameters' structure."""
    leaves, structure = flatten_deferred(g)
    return [leaf.settled() for leaf in leaves], structure


def flatten_deferred(g: PyTree) -> tuple[list[Factored], Any]:
    """`flatten`, for a statistic that applies deferred masks and scales itself, or needs only shapes."""
    found, structure = jax.tree.flatten_with_path(g, is_leaf=lambda x: is_stand_in(x) or is_sparse(x))
    if not found:
        raise ValueError(f"The tree holds no gradients. {_SOURCE}")
    for path, x in found:
        if is_sparse(x) or is_clipped_sum(x) or not np.shape(x):
            raise ValueError(f"{path_name(path)} has no example axis. {_SOURCE}")
        if is_factored(x) and x.sealed.ndim != 1:
            raise ValueError("These gradients were stacked by vmap or scan. Apply the statistic inside it.")
        if x.shape[0] != found[0][1].shape[0]:
            raise ValueError(
                f"{path_name(found[0][0])} has {found[0][1].shape[0]} examples, but {path_name(path)} has "
                f"{x.shape[0]}. {_SOURCE}"
            )
    arrays = [jnp.asarray(x) for _, x in found if not is_factored(x)]
    valid = next((x.valid for _, x in found if is_factored(x)), None) if len(arrays) < len(found) else valid_of(arrays)
    return [x if is_factored(x) else Factored.of(jnp.asarray(x), valid) for _, x in found], structure


def like_params(v: PyTree, leaves: list[Factored], structure: Any, name: str = "v") -> list[Array]:
    """The leaves of `v` that go with `leaves`. It may also hold what has no gradient."""
    return with_shapes(v, [leaf.leaf_shape for leaf in leaves], structure, name)


def with_shapes(v: PyTree, shapes: Sequence[tuple[int, ...]], structure: Any, name: str = "v") -> list[Array]:
    """The leaves of `v` that go with parameters of these shapes."""
    found = {path_keys(path): x for path, x in jax.tree.leaves_with_path(v)}
    vectors = []
    for path, i in jax.tree.leaves_with_path(structure.unflatten(range(len(shapes)))):
        x = found.get(path_keys(path))
        if x is None or np.shape(x) != shapes[i]:
            got = "no such leaf" if x is None else f"shape {np.shape(x)}"
            raise ValueError(
                f"{name} must have the parameters' structure and shapes. {path_name(path)} has shape "
                f"{shapes[i]}, but {name} has {got}."
            )
        vectors.append(jnp.asarray(x))
    return vectors


def as_matrix(leaves: Iterable[Factored]) -> Array:
    """The gradients multiplied out, `[B, P]`."""
    return jnp.concatenate([x.stored().reshape(x.shape[0], math.prod(x.leaf_shape)) for x in leaves], 1)


def total(parts: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, parts)
