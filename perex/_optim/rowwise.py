"""Finds which of an optimizer's state belongs to a table's rows, and refuses one that needs them all."""

import re
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import optax

from perex._analysis.growth import Facts, Unaligned, facts, join, propagate
from perex._analysis.rowwise import ANYTHING, CLIPPED_UPDATE, POOLED, REASONS, SIGNED, judge, of_constant
from perex._forms.sparse_rows import is_sparse
from perex._graphs.graph import Step
from perex._numerics import PyTree

# These act row by row, but leave a row's step half done until another, at which it may not be touched.
_DELAYING = (optax.MultiStepsState, optax.ApplyEvery, optax.LookaheadState, optax.contrib.SAMState)
_FAMILIAR = {
    "FactoredState": "Adafactor", "scale_by_trust_ratio": "LAMB, LARS or Fromage", "MultiStepsState": "MultiSteps",
    "ApplyEvery": "apply_every", "MuonState": "Muon", "ScaleBySM3State": "SM3", "SAMState": "SAM",
    "DAdaptAdamWState": "D-Adaptation", "ProdigyState": "Prodigy", "MomoState": "MoMo", "MomoAdamState": "MoMo",
}  # fmt: skip


def _refuse(names: list[str], why: str) -> NoReturn:
    shown = ", ".join(f"{_FAMILIAR[name]} ({name})" if name in _FAMILIAR else name for name in dict.fromkeys(names))
    raise ValueError(
        f"perex.optim.lazy cannot run {shown or 'this optimizer'} on the touched rows alone: {why}. Give the tables "
        "Adam, Adagrad or perex.optim.rowwise_adagrad with optax.multi_transform, or use jax.grad without lazy."
    )


def _state_names(state: PyTree, holding: Any = None) -> list[str]:
    """The classes of the states that hold the array `holding`, or of all states; outermost first."""
    names = []

    def visit(node: Any) -> bool:
        if hasattr(node, "_fields") and (holding is None or any(x is holding for x in jax.tree.leaves(node))):
            names.append(type(node).__name__)
        return False

    jax.tree.leaves(state, is_leaf=visit)
    return [name for name in names if name not in ("EmptyState", "MaskedNode")]


class Rows(NamedTuple):
    """Says that an array has the rows of one table."""

    table: int  # the table's place among the leaves of the updates
    axes: tuple[int, ...]  # those of the array that go with the table's indexed ones

    def resized(self, x: Any, lengths: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        new = dict(zip(self.axes, lengths, strict=True))
        return jax.ShapeDtypeStruct([new.get(axis, n) for axis, n in enumerate(x.shape)], x.dtype)


class Proof(NamedTuple):
    state: list[Rows | None]  # for each array of the state
    needs_all_rows: bool  # for a norm of the update, in which untouched rows have a part
    pools: bool  # whether it sums over the touched rows


def own_rows(gradients: list[Any]) -> list[Rows | None]:
    """For the gradients and the parameters."""
    return [Rows(i, g.axes) if is_sparse(g) else None for i, g in enumerate(gradients)]


def _types(arrays: list[Any], rows: list[Rows | None], lengths: dict[int, tuple[int, ...]]) -> list[Any]:
    return [x if of is None else of.resized(x, lengths[of.table]) for x, of in zip(arrays, rows, strict=True)]


def _rows_of_state(state: PyTree, grown: PyTree, gradients: list[Any]) -> list[Rows | None]:
    """`grown` is the state for tables of which number i is i + 1 longer, so what belongs to it has grown by as much."""
    arrays, found = jax.tree.leaves(state), list[Rows | None]()
    if len(jax.tree.leaves(grown)) != len(arrays):
        raise ValueError(
            "The optimizer's state does not match these gradients. Make it with init, from the same parameters."
        )
    for x, new in zip(arrays, jax.tree.leaves(grown), strict=True):
        if new.shape == np.shape(x):
            found.append(None)
            continue
        axes = tuple(axis for axis, (n, m) in enumerate(zip(np.shape(x), new.shape, strict=False)) if n != m)
        table = new.shape[axes[0]] - x.shape[axes[0]] - 1 if axes and new.ndim == x.ndim else -1
        g = gradients[table] if 0 <= table < len(gradients) else None
        if g is None or not is_sparse(g) or [x.shape[axis] for axis in axes] != [g.shape[axis] for axis in g.axes]:
            _refuse(_state_names(state, x)[-1:], "its state is not so many values for each row of the table")
        found.append(Rows(table, axes))
    return found


def prove(
    tx: optax.GradientTransformationExtraArgs, updates: PyTree, state: PyTree, params: PyTree, extra: dict[str, Any]
) -> Proof:
    """Refuses `tx`, unless its update is the same program on the touched rows as on taller tables, row by row."""
    for node in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, _DELAYING)):
        if isinstance(node, _DELAYING):
            _refuse([type(node).__name__], "one of its steps finishes another, and a row may be untouched by then")
    gradients, structure = jax.tree.flatten(updates, is_leaf=is_sparse)
    weights, tables = gradients if params is None else structure.flatten_up_to(params), own_rows(gradients)
    touched = {i: (len(g.rows), *[1] * len(g.axes[1:])) for i, g in enumerate(gradients) if is_sparse(g)}
    taller = {i: tuple(gradients[i].shape[axis] + i + 1 for axis in gradients[i].axes) for i in touched}
    grown = jax.eval_shape(tx.init, structure.unflatten(_types(weights, tables, taller)))
    of_state = _rows_of_state(state, grown, gradients)

    def trace(lengths: dict[int, tuple[int, ...]]) -> Any:
        inputs = (
            structure.unflatten(_types(gradients, tables, lengths)),
            jax.tree.unflatten(jax.tree.structure(state), _types(jax.tree.leaves(state), of_state, lengths)),
            None if params is None else structure.unflatten(_types(weights, tables, lengths)),
        )
        return jax.make_jaxpr(lambda xs, more: tx.update(*xs, **more))(inputs, extra)

    whole, unknown = trace(taller), facts(ANYTHING, SIGNED)
    marks: list[Facts] = [facts(SIGNED) if is_sparse(g) else unknown for g in gradients]
    marks += [unknown] * (len(whole.in_avals) - len(marks))
    try:
        known = join(*propagate((trace(touched), whole), marks, judge, of_constant))
    except (Unaligned, ValueError):
        _refuse(
            _state_names(state), "it treats tables of different heights differently (label them by name, not shape)"
        )
    faults = {fact.name: fact.step for fact in known if fact.step}
    for name, why in REASONS.items():
        if name in faults and name != CLIPPED_UPDATE:
            familiar = [name for name in _state_names(state) if name in _FAMILIAR]
            _refuse([*_culprit(faults[name]), *familiar] or _state_names(state), why)
    return Proof(of_state, CLIPPED_UPDATE in faults, POOLED in {fact.name for fact in known})


def _culprit(step: Step) -> list[str]:
    """The innermost transformation on the step's call stack."""
    found = (re.match(r"(\w+)\.<locals>\.update", frame.function_name) for frame in step.frames())
    return [match[1] for match in found if match and match[1] not in ("chain", "with_extra_args_support")][:1]
