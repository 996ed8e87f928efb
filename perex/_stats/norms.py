"""Norms, and clipping by them."""

import itertools
import numbers
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from perex._display import path_keys
from perex._forms.factored import Factored, is_factored, scan_examples
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._numerics import PyTree, abs2, safe_sqrt, wide_dtype
from perex._stats.inner import all_pairable, inner
from perex._stats.trees import flatten, statistic, total

# A sum of squares that is this much smaller than its parts has too few digits left.
_MOST_CANCELLATION = 1000


class SquaredNorm(NamedTuple):
    value: Array
    bound: Array  # holds for the gradient as it is later summed, rounding included


def uses_factors(terms: Terms) -> bool:
    """Whether norms come from the factors, rather than from multiplying them out."""
    return all_pairable(terms) and all(t.shared is None or t.form.positions == 1 for t in terms)


def _mass(term: Term) -> Array:
    return term.form.mass() * (1 if term.shared is None else abs2(term.shared).max())


def _own(term: Term) -> tuple[Array, Array]:
    if term.shared is None:
        return term.form.squared_norm()
    squared = term.squared()
    assert squared is not None
    value = squared.dot(jnp.ones(term.layout.shape, jnp.float32))
    return value, value


def _from_factors(terms: Terms) -> tuple[Array, Array]:
    values, masses = zip(*map(_own, terms), strict=True)
    crossed = [2 * inner(a, b).real for a, b in itertools.combinations(terms, 2) if a.layout.meets(b.layout)]
    return total([*values, *crossed]), total(masses)


def _multiplied_out(leaf: Factored, size: int) -> Array:
    return scan_examples(lambda part: (None, abs2(part.wide()).reshape(part.shape[0], -1).sum(1)), leaf, size)[1]


@jax.jit
def squared_norm(leaf: Factored) -> SquaredNorm:
    terms, dtype = leaf.terms, jnp.finfo(wide_dtype(leaf.dtype)).dtype
    if not terms or not leaf.shape[0]:
        return SquaredNorm(*[jnp.zeros(leaf.shape[0], dtype)] * 2)
    noise = 4 * float(jnp.finfo(dtype).eps)
    overlapping = any(a.layout.meets(b.layout) for a, b in itertools.combinations(terms, 2))
    if not uses_factors(terms):
        value, mass = _multiplied_out(leaf, leaf.chunk_size()), leaf.each(lambda terms: total(map(_mass, terms)))
        error = jnp.zeros_like(value)
    else:
        value, mass = leaf.each(_from_factors)
        error = noise * jnp.maximum(mass - value, 0)
        if overlapping or any(term.form.cancels for term in terms):
            lost = mass > _MOST_CANCELLATION * value + float(jnp.finfo(dtype).tiny) ** 0.5
            value, error = lax.cond(
                lost.any(),
                lambda: (jnp.where(lost, _multiplied_out(leaf, jax.device_count()), value), jnp.where(lost, 0, error)),
                lambda: (value, error),
            )
    value = jnp.maximum(value, 0)
    # Adding up positions that cancel leaves a rounding error in proportion to their own size.
    slack = noise * jnp.maximum(jnp.sqrt(mass) - jnp.sqrt(value), 0)
    excess = error + slack * (2 * jnp.sqrt(value + error) + slack)
    return SquaredNorm(value, value + lax.stop_gradient(excess))


@statistic
def norm(g: PyTree) -> Array:
    """`[B]`: the L2 norm of each example's gradient, over all leaves of `g`."""
    return safe_sqrt(total(squared_norm(leaf).value for leaf in flatten(g)[0]))


def check_max_norm(max_norm: PyTree) -> None:
    limits = jax.tree.leaves(max_norm)
    for limit in limits or [None]:
        known = not isinstance(limit, jax.core.Tracer)
        if not isinstance(limit, (numbers.Real, np.ndarray, jax.Array)) or np.ndim(limit) or (known and not limit >= 0):
            raise ValueError(f"max_norm must be a number ≥ 0, or a pytree prefix of such numbers; got {limit!r}.")


def _groups(g: PyTree, max_norm: PyTree) -> list[tuple[Array, list[int]]]:
    """Each limit, and the leaves under it. Paths are compared, so a dict can stand for an `nnx.State`."""
    limits = {path_keys(path): limit for path, limit in jax.tree.leaves_with_path(max_norm)}
    members = defaultdict(list)
    for i, (path, _) in enumerate(jax.tree.leaves_with_path(g, is_leaf=is_factored)):
        keys = path_keys(path)
        prefix = next((keys[:n] for n in range(len(keys) + 1) if keys[:n] in limits), None)
        if prefix is None:
            raise ValueError(
                f"max_norm gives no limit for {'/'.join(keys) or 'the gradient'}. It must be a number, or a "
                "pytree prefix of the parameters with a number for every group."
            )
        members[prefix].append(i)
    return [(limits[prefix], indices) for prefix, indices in members.items()]


@statistic
def _clip(g: PyTree, max_norm: PyTree) -> PyTree:
    leaves, structure = flatten(g)
    groups = _groups(g, max_norm)
    bounds = [total(squared_norm(leaves[i]).bound for i in indices) for _, indices in groups]
    finite = jnp.isfinite(total(bounds))
    for (limit, indices), bound in zip(groups, bounds, strict=True):
        size = safe_sqrt(jnp.where(finite, bound, 0))
        over = size > limit
        scale = jnp.where(over, jnp.where(over, limit, 1) / jnp.where(over, size, 1), 1)
        for i in indices:
            leaves[i] = leaves[i].zeroed(finite).times(scale)
    originals = structure.flatten_up_to(g)
    return structure.unflatten(x if is_factored(old) else x.wide() for x, old in zip(leaves, originals, strict=True))


def clip(g: PyTree, max_norm: PyTree) -> PyTree:
    """Scales each gradient by min(1, max_norm / ‖gᵢ‖). Factored leaves stay factored.

    A pytree prefix as `max_norm` clips each group by itself. An example whose gradient is not
    finite becomes zero, in every group.
    """
    check_max_norm(max_norm)
    return _clip(g, max_norm)
