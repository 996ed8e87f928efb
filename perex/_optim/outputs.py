"""Takes the Jacobians of several outputs, real or complex, as one batch of gradients."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from perex._display import path_keys
from perex._forms.factored import Factored, is_factored
from perex._forms.layout import Shape
from perex._numerics import PyTree
from perex._stats.regroup import joined
from perex._stats.trees import flatten, flatten_deferred

Parameters = dict[tuple[str, ...], Any]  # each parameter's type, by its path


class Stacked(NamedTuple):
    """N gradients, scaled so that their mean outer product is the sum of that of each output."""

    gradients: PyTree
    weights: Array  # [N], scaled alike
    outputs: Array  # [N]: the number of the output that each belongs to


class _Part(NamedTuple):
    leaves: list[Factored]  # for B · outputs examples
    weights: Array
    outputs: int


def _leaves_by_path(tree: PyTree) -> dict[tuple[str, ...], Any]:
    return {path_keys(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_factored)}


def _output_shape(tree: PyTree, params: Parameters) -> Shape | None:
    """`out`, if `tree` is like params with leaves [B, *out, *param.shape]."""
    leaves = _leaves_by_path(tree)
    if leaves.keys() != params.keys():
        return None
    found = set()
    for path, x in leaves.items():
        shape, rank = getattr(x, "shape", ()), len(params[path].shape)
        found.add(
            shape[1 : len(shape) - rank]
            if len(shape) > rank and shape[len(shape) - rank :] == params[path].shape
            else None
        )
    return found.pop() if len(found) == 1 else None


def stacked(updates: PyTree, weights: PyTree, params: Parameters) -> Stacked | None:
    """None if the updates are ordinary per-example gradients, or no Jacobians at all."""
    trees, outer = jax.tree.flatten(updates, is_leaf=lambda x: is_factored(x) or _output_shape(x, params) is not None)
    shapes = [_output_shape(tree, params) for tree in trees]
    if not trees or None in shapes:
        return None
    are_real = not any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in params.values())
    are_split = [
        are_real and any(map(jnp.iscomplexobj, jax.tree.leaves(jax.tree.map(_as_type, t, is_leaf=is_factored))))
        for t in trees
    ]
    if trees[0] is updates and shapes == [()] and not are_split[0]:
        return None
    if weights is None and any(shapes):
        raise ValueError("For a Jacobian with output axes, pass weights= in the outputs' shape, such as the residuals.")
    parts = []
    for tree, shape, is_split, w in zip(trees, shapes, are_split, _for_each(outer, weights), strict=True):
        parts += _parts(tree, shape or (), w, is_split)
    total, first_output, gains, numbers = sum(part.leaves[0].count for part in parts), 0, [], []
    for part in parts:
        size = part.leaves[0].shape[0]
        examples = jnp.maximum(part.leaves[0].count // part.outputs, 1)
        gains.append(jnp.full(size, jnp.sqrt(total / examples)))
        numbers.append(first_output + jnp.arange(size) % part.outputs)
        first_output += part.outputs
    gain = jnp.concatenate(gains)
    leaves = [joined(batches).times(gain) for batches in zip(*(part.leaves for part in parts), strict=True)]
    gradients = flatten_deferred(trees[0])[1].unflatten(leaves)
    return Stacked(gradients, jnp.concatenate([part.weights for part in parts]) * gain, jnp.concatenate(numbers))


def _as_type(x: Any) -> Array:
    return jnp.zeros((), x.dtype)


def _for_each(outer: Any, weights: PyTree) -> list[Any]:
    if weights is None:
        return [None] * outer.num_leaves
    if jax.tree.structure(weights) != outer:
        raise ValueError(f"weights must be a tree like the outputs, {outer}; got {jax.tree.structure(weights)}.")
    return jax.tree.leaves(weights)


def _parts(tree: PyTree, shape: Shape, weights: Array | None, is_split: bool) -> list[_Part]:
    """A complex Jacobian of real parameters `is_split`, by Re Σ w g = Σ Re w Re g − Im w Im g."""
    leaves = flatten(tree)[0]
    expected, outputs, valid = (leaves[0].shape[0], *shape), math.prod(shape), leaves[0].valid
    w = jnp.ones(expected) if weights is None else jnp.asarray(weights)
    if w.shape != expected:
        raise ValueError(f"weights must have the shape of the output, {expected}; got {w.shape}.")
    if not (shape or is_split):
        return [_Part(leaves, w, 1)]
    arrays = [jax.lax.collapse(leaf.dense(), 0, len(expected)) for leaf in leaves]
    pieces = [(jnp.real, w.real), (jnp.imag, -w.imag)] if is_split else [(jnp.asarray, w)]
    mask = jnp.repeat(valid, outputs)
    return [_Part([Factored.of(piece(x), mask) for x in arrays], part.ravel(), outputs) for piece, part in pieces]
