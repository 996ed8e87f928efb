"""Takes a call's arguments apart into arrays, and puts them and their gradients back together."""

import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perex._calling.modules import Modules, bare_variables, is_diff_state, is_module
from perex._numerics import PyTree


@dataclass(eq=False)
class Slot:
    """One leaf of the arguments."""

    value: Any
    name: str
    position: int | None = None  # of its positional argument; None for keywords and modules
    traced: bool = False
    differentiated: bool = False
    batched: bool = False
    is_key: bool = False


@dataclass(frozen=True)
class Structure:
    """The shape of the result: for each entry of `argnums`, a tree of places in the list of gradients."""

    trees: tuple[tuple[Any, tuple[int | None, ...]], ...]
    several: bool

    def fill(self, gradients: Sequence[Any]) -> PyTree:
        trees = [tree.unflatten(None if i is None else gradients[i] for i in places) for tree, places in self.trees]
        return tuple(trees) if self.several else trees[0]


def position(entry: Any, count: int, option: str) -> int:
    """Checks an entry of `argnums` or `batch_argnums`."""
    try:
        index = operator.index(entry.argnum if is_diff_state(entry) else entry)
    except TypeError:
        raise TypeError(f"{option} takes an int or a tuple of ints, but got {entry!r}.") from None
    if not -count <= index < count:
        raise ValueError(
            f"{option} names argument {index}, but the call has {count} positional arguments. "
            f"Pass that argument by position, or change {option}."
        )
    return index % count


def as_tuple(x: Any) -> tuple[Any, ...]:
    return tuple(x) if isinstance(x, (tuple, list, range)) else (x,)


class Arguments:
    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], argnums: Any) -> None:
        self.count = len(args)
        self.positions = [position(entry, len(args), "argnums") for entry in as_tuple(argnums)]
        others = [x for i, x in enumerate(args) if i not in self.positions], kwargs
        self._bare = set(map(id, bare_variables(others)))
        found, self._tree = jax.tree.flatten_with_path((tuple(args), kwargs), is_leaf=self._has_state)
        self._outer = [_slot(path, x, self._has_state(x)) for path, x in found]
        modules = [slot.value for slot in self._outer if self._has_state(slot.value)]
        self.modules = Modules(modules) if modules else None
        self.module_slots: list[Slot] = []
        if self.modules:
            for i, (x, name) in enumerate(zip(self.modules.leaves, self.modules.names, strict=True)):
                self.module_slots.append(Slot(x, name, traced=_is_array(x), is_key=self.modules.is_stream_key(i)))
        chosen = [self._choose(args[i], i, entry) for i, entry in zip(self.positions, as_tuple(argnums), strict=True)]
        self.slots = [slot for slot in [*self._outer, *self.module_slots] if slot.traced]
        self.wanted = [slot for slot in self.slots if slot.differentiated]
        if not self.wanted:
            raise TypeError(
                f"argnums={argnums} selects no floating-point array, so there is nothing to differentiate. "
                "Set argnums to the position of the parameters, or cast them to float."
            )
        places = {slot: i for i, slot in enumerate(self.wanted)}
        trees = tuple((tree, tuple(map(places.get, slots))) for slots, tree in chosen)
        self.structure = Structure(trees, isinstance(argnums, (tuple, list, range)))

    def _has_state(self, x: Any) -> bool:
        return is_module(x) or id(x) in self._bare

    def hold_numpy(self) -> None:
        """Leaves the NumPy arrays that are not differentiated as they are, as `jax.grad` does."""
        self.slots = [slot for slot in self.slots if slot.differentiated or isinstance(slot.value, jax.Array)]

    def settings(self) -> tuple[Any, ...]:
        """The hashable leaves that are not arrays, such as `train=True`."""
        values = (slot.value for slot in self._outer if not slot.traced)
        return tuple(
            x for x in values if isinstance(x, (int, float, str, np.generic, FunctionType, BuiltinFunctionType))
        )

    def of(self, index: int) -> list[Slot]:
        """The leaves of a positional argument, with each module as one leaf."""
        return [slot for slot in self._outer if slot.position == index]

    def _choose(self, argument: Any, index: int, entry: Any) -> tuple[list[Slot], Any]:
        slots, tree = self.of(index), jax.tree.structure(argument, is_leaf=is_module)
        if self.modules and any(is_module(slot.value) for slot in slots):
            if any(slot.traced for slot in slots):
                raise TypeError(f"Argument {index} mixes NNX modules and arrays. Pass them as separate arguments.")
            places, tree = self.modules.select(argument, entry)
            slots = [self.module_slots[i] for i in places]
        elif is_diff_state(entry):
            raise TypeError(f"nnx.DiffState selects from an NNX module, but argument {index} is not one.")
        # Equinox keeps settings such as a dropout rate as Python floats among its leaves.
        equinox = sys.modules.get("equinox")
        scalars = () if equinox and isinstance(argument, equinox.Module) else (float, complex)
        for slot in slots:
            slot.traced |= isinstance(slot.value, scalars)
            slot.differentiated = slot.traced and jnp.issubdtype(jax.typeof(slot.value).dtype, jnp.inexact)
        return slots, tree

    def primals(self, values: Sequence[Any]) -> list[Any]:
        """Of one value for each slot, those that are differentiated."""
        return [x for slot, x in zip(self.slots, values, strict=True) if slot.differentiated]

    def with_primals(self, values: Sequence[Any], primals: Sequence[Any]) -> list[Any]:
        """Puts `primals` back in their places among `values`."""
        remaining = iter(primals)
        return [next(remaining) if slot.differentiated else x for slot, x in zip(self.slots, values, strict=True)]

    def rebuild(self, values: dict[Slot, Any], modules: Sequence[Any] = ()) -> tuple[tuple[Any, ...], dict[str, Any]]:
        fresh = iter(modules)
        return self._tree.unflatten(
            next(fresh) if self._has_state(slot.value) else values.get(slot, slot.value) for slot in self._outer
        )

    def call(self, fun: Callable[..., Any], values: dict[Slot, Any], has_aux: bool) -> tuple[Any, Any, dict[int, Any]]:
        """Calls `fun` with other `values`. Returns its output, its aux and the module state it changed."""
        state = [values.get(slot, slot.value) for slot in self.module_slots]
        modules = self.modules.rebuild(state) if self.modules else ()
        args, kwargs = self.rebuild(values, modules)
        out = fun(*args, **kwargs)
        is_pair = isinstance(out, (tuple, list)) and len(out) == 2
        if has_aux and not is_pair:
            raise TypeError("has_aux=True needs a function that returns a pair (output, aux).")
        out, aux = out if has_aux else (out, None)
        if not (_is_array(out) or isinstance(out, (float, complex))):
            remedy = "Pass has_aux=True if it returns (output, aux)." if is_pair else "Return one array."
            raise TypeError(f"The function returned a {type(out).__name__}, not an array. {remedy}")
        return jnp.asarray(out), aux, self.modules.changes(modules, state) if self.modules else {}

    def update(self, changes: dict[int, Any]) -> None:
        if self.modules:
            self.modules.update(changes)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or (isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "biufcV")


def _slot(path: Sequence[Any], x: Any, has_state: bool) -> Slot:
    if not has_state and not isinstance(x, (jax.Array, np.generic)) and hasattr(type(x), "__array__"):
        x = np.asarray(x)
    is_setting = isinstance(x, (np.integer, np.bool_))  # like a Python int, it may decide a shape or a branch
    index = path[1].idx if path[0].idx == 0 else None
    name = f"keyword argument {path[1].key}" if index is None else f"argument {index}"
    return Slot(
        x, name + jax.tree_util.keystr(tuple(path[2:])), index, traced=not has_state and _is_array(x) and not is_setting
    )
