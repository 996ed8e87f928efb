"""Flax NNX modules among the arguments. Flax is used only once the user has imported it."""

import sys
from collections.abc import Sequence
from typing import Any

import jax

from perex._display import path_name


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_module(x: Any) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(x, nnx.Pytree)


def is_diff_state(x: Any) -> bool:
    return _nnx() is not None and isinstance(x, _nnx().DiffState)


def bare_variables(tree: Any) -> list[Any]:
    """The variables that are in no module and no `State`. A function may assign to them as to a module's."""
    nnx = _nnx()
    holders = (nnx.Pytree, nnx.State, nnx.Variable) if nnx else ()
    return list(filter(_is_variable, jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, holders)))) if nnx else []


def _is_variable(x: Any) -> bool:
    return isinstance(x, _nnx().Variable)


class Modules:
    """All the modules of one call, split together so that what they share stays shared."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self.modules = tuple(modules)
        self.graphdef, state = _nnx().split(self.modules)
        self.leaves, self.structure = jax.tree.flatten(state)
        holders = jax.tree.leaves_with_path(state, is_leaf=_is_variable)
        self.owners = [holder for _, holder in holders for _ in jax.tree.leaves(holder)]
        self.names = [path_name(path[1:]) for path, holder in holders for _ in jax.tree.leaves(holder)]

    def is_stream_key(self, index: int) -> bool:
        return isinstance(self.owners[index], _nnx().RngKey)

    def is_stream_count(self, index: int) -> bool:
        return isinstance(self.owners[index], _nnx().RngCount)

    def select(self, argument: Any, entry: Any) -> tuple[list[int], Any]:
        """The leaves that an entry of `argnums` differentiates, and the structure that `nnx.grad` gives them."""
        if is_diff_state(entry) or _nnx().set_graph_mode.current_value():
            state = _nnx().state(argument, entry.filter if is_diff_state(entry) else _nnx().Param)
        else:
            state = argument
        places: dict[int, list[int]] = {}
        for index, owner in enumerate(self.owners):
            places.setdefault(id(owner), []).append(index)
        chosen = jax.tree.leaves(state, is_leaf=_is_variable)
        return [index for owner in chosen for index in places[id(owner)]], jax.tree.structure(state)

    def rebuild(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        return _nnx().merge(self.graphdef, self.structure.unflatten(leaves), copy=True)

    def changes(self, modules: tuple[Any, ...], before: Sequence[Any]) -> dict[int, Any]:
        """The leaves that the user's function has assigned to."""
        after = Modules(modules)
        if after.names != self.names:
            raise ValueError(
                f"The function adds or removes module state ({', '.join(sorted({*after.names} ^ {*self.names}))}), "
                "which would be lost. Return such values with has_aux=True, for example by nnx.pop."
            )
        return {i: new for i, (old, new) in enumerate(zip(before, after.leaves, strict=True)) if new is not old}

    def update(self, changes: dict[int, Any]) -> None:
        for index, value in changes.items():
            owner = self.owners[index]
            if not _is_variable(owner):
                raise ValueError(f"The function assigns to the array {self.names[index]}. Make it an nnx.Variable.")
            places = [i for i, other in enumerate(self.owners) if other is owner]
            leaves = [changes.get(i, self.leaves[i]) for i in places] if len(places) > 1 else [value]
            owner.set_raw_value(jax.tree.structure(owner.get_raw_value()).unflatten(leaves))
