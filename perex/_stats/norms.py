"""Norms, and clipping by them."""

from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from perex._display import path_keys
from perex._forms.factored import Factored, is_factored, scan_examples
from perex._forms.outer import Outer
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._numerics import PyTree, abs2, check_number, safe_sqrt, wide_dtype
from perex._stats.inner import all_pairable, inner, overlapping
from perex._stats.redo import redo
from perex._stats.trees import SMALL_BYTES, as_matrix, flatten, statistic, total

# The relative rounding error in a squared norm past which it is computed again, by multiplying out.
_MOST_ERROR = 2e-4


class SquaredNorms(NamedTuple):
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
    crossed = [2 * inner(a, b).real for a, b in overlapping(terms)]
    return total([*values, *crossed]), total(masses)


@jax.jit
def _multiplied_out(leaf: Factored) -> Array:
    return abs2(leaf.wide()).reshape(leaf.shape[0], -1).sum(1)


def _recomputed(values: Array, parts: list[Factored], number: Array) -> Array:
    exact = jnp.stack(list(map(_multiplied_out, parts))).astype(values.dtype)
    return lax.dynamic_update_index_in_dim(values.reshape(*exact.shape, -1), exact, number, 2).reshape(values.shape)


@jax.jit
def _value_and_mass(leaf: Factored) -> tuple[Array, Array]:
    if not leaf.terms or not leaf.shape[0]:
        return (jnp.zeros(leaf.shape[0], jnp.finfo(wide_dtype(leaf.dtype)).dtype),) * 2
    first = leaf.terms[0]
    if len(leaf.terms) == 1 and first.shared is None and first.form.name == "outer" and first.layout.size("k") > 1:
        # A scan stacks its layers outermost. Keeping that order saves a transposed copy of every factor.
        by_layer = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1)[:, :, None], first.form)
        values, masses = jax.vmap(jax.vmap(lambda form: form.squared_norm()))(by_layer)
        return values.sum(0), masses.sum(0)
    if uses_factors(leaf.terms):
        return leaf.each(_from_factors)
    _, values = scan_examples(lambda part: (None, _multiplied_out(part)), leaf, leaf.chunk_size())
    return values, leaf.each(lambda terms: total(map(_mass, terms)))


def _may_cancel(leaf: Factored) -> bool:
    cancels = bool(overlapping(leaf.terms)) or any(term.form.cancels for term in leaf.terms)
    return leaf.shape[0] > 0 and uses_factors(leaf.terms) and cancels


def _with_vectors_joined(leaves: list[Factored]) -> list[Factored]:
    """Takes biases and other small dense leaves as one, which saves several kernels for each."""
    small = [x for x in leaves if x.example_bytes <= SMALL_BYTES and x.is_array]
    return [*(x for x in leaves if x not in small), Factored.of(as_matrix(small))] if len(small) > 1 else leaves


def squared_norms(groups: list[list[Factored]]) -> SquaredNorms:
    """For each group of leaves, `[groups, B]`.

    All leaves go through each step together, as one array: XLA would otherwise copy the arithmetic on
    every leaf's norm into every kernel that uses their sum.
    """
    groups = list(map(_with_vectors_joined, groups))
    leaves = [leaf for group in groups for leaf in group]
    member = np.repeat(np.eye(len(groups), dtype=bool), list(map(len, groups)), 1)[..., None]
    risky = np.flatnonzero(list(map(_may_cancel, leaves)))
    value, mass = (jnp.stack(x) for x in zip(*map(_value_and_mass, leaves), strict=True))
    info = jnp.finfo(value.dtype)
    noise = 4 * float(info.eps)

    def by_group(x: Array) -> Array:
        return jnp.where(member, x, 0).sum(1)

    multiplies = [uses_factors(x.terms) and any(isinstance(t.form, Outer) for t in x.terms) for x in leaves]
    inexact = np.isin(range(len(leaves)), risky) | multiplies
    error = jnp.where(inexact[:, None], noise * jnp.maximum(mass - value, 0), 0)
    if len(risky):
        lost = (by_group(error) > _MOST_ERROR * by_group(value) + float(info.tiny) ** 0.5).any(0)
        exact = redo(lost, value[risky], _recomputed, [leaves[i] for i in risky])
        value, error = jnp.where(lost, value.at[risky].set(exact), value), error.at[risky].multiply(~lost)
    value, mass, error = map(by_group, (jnp.maximum(value, 0), mass, error))
    # Adding up positions that cancel leaves a rounding error in proportion to their own size.
    slack = noise * jnp.maximum(jnp.sqrt(mass) - jnp.sqrt(value), 0)
    excess = error + slack * (2 * jnp.sqrt(value + error) + slack)
    return SquaredNorms(value, value + lax.stop_gradient(excess))


@statistic
def norm(g: PyTree) -> Array:
    """`[B]`: the L2 norm of each example's gradient, over all leaves of `g`."""
    return safe_sqrt(squared_norms([flatten(g)[0]]).value[0])


def check_max_norm(max_norm: PyTree) -> None:
    for limit in jax.tree.leaves(max_norm) or [None]:
        check_number("max_norm", limit, finite=False)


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
    bounds = squared_norms([[leaves[i] for i in indices] for _, indices in groups]).bound
    finite = jnp.isfinite(bounds).all(0)
    limits = jnp.stack([jnp.asarray(limit, bounds.dtype) for limit, _ in groups])[:, None]
    sizes = safe_sqrt(jnp.where(finite, bounds, 0))
    over = sizes > limits
    # XLA copies cheap arithmetic into every kernel that uses it, but not a division. So all that the
    # leaves need comes out of one, and a negative scale marks an example that is not finite.
    scales = jnp.where(finite, jnp.where(over, limits, 1), -1) / jnp.where(over, sizes, 1)
    finite, scales = scales[0] >= 0, jnp.abs(scales)
    for scale, (_, indices) in zip(scales, groups, strict=True):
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
