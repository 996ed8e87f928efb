"""Tells the arrays that have an entry for each example from those that all examples share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from perex._forms.term import Term
from perex._numerics import PyTree

# The fields of terms and forms that have no example axis.
_SHARED_FIELDS = frozenset(map(jax.tree_util.GetAttrKey, ("multiplier", "array")))


def example_axes(tree: PyTree, axis: int = 0) -> PyTree:
    """`vmap` axes for a tree that holds terms: None for what examples share, `axis` for the rest."""

    def axes(node: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: axis if _SHARED_FIELDS.isdisjoint(path) else None, node)

    return jax.tree.map(axes, tree, is_leaf=lambda node: isinstance(node, Term))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Blueprint:
    """How the arrays of a `Split` go together. It holds no array, so it can leave a `vmap` or a `scan`."""

    structure: Any
    is_shared: tuple[bool, ...]  # for each array of the tree

    def build(self, own: Sequence[Array], shared: Sequence[Array]) -> PyTree:
        remaining_own, remaining_shared = iter(own), iter(shared)
        return self.structure.unflatten(next(remaining_shared if flag else remaining_own) for flag in self.is_shared)


class Split(NamedTuple):
    """A tree, taken apart."""

    own: Any  # the list of its arrays that start with the example axis
    shared: Any  # the list of the others
    blueprint: Any

    def joined(self) -> PyTree:
        return self.blueprint.build(self.own, self.shared)

    def with_own(self, own: Sequence[Array]) -> PyTree:
        """The tree for other examples."""
        return self.blueprint.build(own, self.shared)


def split_examples(tree: PyTree) -> Split:
    leaves, structure = jax.tree.flatten(tree)
    is_shared = tuple(axis is None for axis in structure.flatten_up_to(example_axes(tree)))
    own = [x for x, flag in zip(leaves, is_shared, strict=True) if not flag]
    shared = [x for x, flag in zip(leaves, is_shared, strict=True) if flag]
    return Split(own, shared, Blueprint(structure, is_shared))


def map_examples(fun: Callable[[Array], Array], tree: PyTree) -> PyTree:
    """Applies `fun` to each array that has an example axis."""
    split = split_examples(tree)
    return split.with_own([fun(x) for x in split.own])
