"""Scales each example's gradient down to a limit on its norm."""

import functools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from perex._display import path_keys
from perex._forms.factored import Deferred, Factored, is_factored
from perex._mesh import is_stand_in
from perex._numerics import PyTree, check_number
from perex._stats import basic
from perex._stats.basic import as_array
from perex._stats.norms import measure
from perex._stats.trees import flatten_deferred, statistic


def checked_limits(max_norm: PyTree, *, finite: bool = False) -> PyTree:
    """`max_norm`, with floats for Python's ints, which `jit` takes only up to 32 bits."""
    for limit in jax.tree.leaves(max_norm) or [None]:
        if callable(limit):
            raise TypeError(
                "Only perex.optim.private counts steps. Here, pass max_norm=schedule(step), also under jit."
            )
        check_number("max_norm", limit, finite=finite)
    return jax.tree.map(lambda limit: float(limit) if isinstance(limit, (int, np.integer)) else limit, max_norm)


def groups_of(g: PyTree, max_norm: PyTree) -> list[tuple[Array, list[int]]]:
    """Each limit, and the leaves under it. Paths are compared, so a dict can stand for an `nnx.State`."""
    limits = {path_keys(path): limit for path, limit in jax.tree.leaves_with_path(max_norm)}
    members = defaultdict(list)
    for i, (path, _) in enumerate(jax.tree.leaves_with_path(g, is_leaf=is_stand_in)):
        keys = path_keys(path)
        prefix = next((keys[:n] for n in range(len(keys) + 1) if keys[:n] in limits), None)
        if prefix is None:
            raise ValueError(
                f"max_norm gives no limit for {'/'.join(keys) or 'the gradient'}. It must be a number, or a "
                "pytree prefix of the parameters with a number for every group."
            )
        members[prefix].append(i)
    return [(limits[prefix], indices) for prefix, indices in members.items()]


@jax.jit
def _consolidated(leaf: Factored) -> Factored:
    if leaf.is_clipped:
        leaf = leaf.settled()
    return replace(leaf.raw().edited(lambda form: form.consolidated()), deferred=leaf.deferred)


def _clip_factored(g: PyTree, max_norm: PyTree) -> tuple[PyTree, Array]:
    """The clipped gradients, and each group's norms before that, [groups, B]."""
    leaves, structure = flatten_deferred(g)
    leaves, groups = list(map(_consolidated, leaves)), groups_of(g, max_norm)
    # The bound is on the factors exactly as a sum will read them, not on what they were rounded from.
    norms = measure([[leaves[i] for i in indices] for _, indices in groups], as_summed=True)
    finite = jnp.isfinite(norms.bound).all(0)
    limits = jnp.stack([jnp.asarray(limit, norms.bound.dtype) for limit, _ in groups])[:, None]
    sizes = jnp.where(finite, norms.bound, 0)
    limits = jnp.maximum(limits - jnp.where(finite, norms.underflow, 0), 0)
    over = sizes > limits
    # XLA copies cheap arithmetic into every kernel that uses it, but not a division. So all that the
    # leaves need comes out of one, and a negative scale marks an example that is not finite.
    scales = jnp.where(finite, jnp.where(over, limits, 1), -1) / jnp.where(over, sizes, 1)
    finite, scales = scales[0] >= 0, jnp.abs(scales)
    for group, (scale, (_, indices)) in enumerate(zip(scales, groups, strict=True)):
        for i in indices:
            old = leaves[i].deferred
            allowed = lax.stop_gradient(norms.squares_by_leaf.get(leaves[i], 0) * scale * scale)
            leaves[i] = replace(
                leaves[i], deferred=Deferred(finite & old.kept if old else finite, scale, allowed, group)
            )
    return structure.unflatten(leaves), norms.value


@statistic
def _clip(g: PyTree, max_norm: PyTree) -> PyTree:
    def like(old: Any, leaf: Factored) -> Any:
        return leaf if is_factored(old) else as_array(leaf)

    return jax.tree.map(like, g, _clip_factored(g, max_norm)[0], is_leaf=is_factored)


@statistic
def sum_of_clipped(g: PyTree, max_norm: PyTree) -> PyTree:
    """Σᵢ clip(gᵢ), in float32 or wider."""
    return basic.sum(_clip_factored(g, max_norm)[0])


@statistic
def norms_and_sum_of_clipped(g: PyTree, max_norm: PyTree) -> tuple[Array, PyTree]:
    """Also each example's norm before clipping, over all groups."""
    clipped, norms = _clip_factored(g, max_norm)
    return functools.reduce(jnp.hypot, norms), basic.sum(clipped)


def clip(g: PyTree, max_norm: PyTree) -> PyTree:
    """Scales each gradient by min(1, max_norm / ‖gᵢ‖). One that is not finite becomes zero, in every group.

    See Abadi et al., "Deep Learning with Differential Privacy" (2016).

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        max_norm: A number, or a pytree prefix of the parameters to clip each group by itself.

    Returns:
        Per-example gradients. Factored leaves stay factored.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.clip(g, 2.5).tolist()
        [[1.5, 2.0], [1.0, 0.0]]
    """
    return _clip(g, checked_limits(max_norm))
