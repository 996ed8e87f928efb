"""Finds which of an optimizer's state belongs to a table's rows, and refuses one that needs them all."""

import re
from typing import Any, NoReturn

import jax
import numpy as np
import optax

from perex._analysis.growth import (
    RANDOM,
    Facts,
    Unaligned,
    constants_differ,
    extend,
    facts,
    find,
    growing_axes,
    join,
    propagate,
)
from perex._forms.sparse_rows import is_sparse
from perex._graphs.graph import Step
from perex._numerics import PyTree

# These act row by row, but hold a row's gradient back for a step at which it may not be touched.
_DELAYING = (optax.MultiStepsState, optax.ApplyEvery, optax.LookaheadState)
_FAMILIAR = {
    "FactoredState": "Adafactor", "scale_by_trust_ratio": "LAMB, LARS or Fromage", "MultiStepsState": "MultiSteps",
    "ApplyEvery": "apply_every", "MuonState": "Muon", "ScaleBySM3State": "SM3",
}  # fmt: skip


def _refuse(names: list[str], why: str) -> NoReturn:
    shown = ", ".join(f"{_FAMILIAR[name]} ({name})" if name in _FAMILIAR else name for name in dict.fromkeys(names))
    raise ValueError(
        f"perex.optim.lazy cannot run {shown or 'this optimizer'} on the touched rows alone: {why}. Give the tables "
        "a row-wise optimizer such as Adam or Adagrad with optax.multi_transform, or use jax.grad without lazy."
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


def _with_rows(updates: PyTree, heights: list[int], tree: PyTree) -> PyTree:
    """The types of `tree`, like params, with these numbers of rows in the tables."""
    gradients, structure = jax.tree.flatten(updates, is_leaf=is_sparse)
    return structure.unflatten(
        jax.ShapeDtypeStruct((height, *g.shape[1:]) if is_sparse(g) else g.shape, x.dtype)
        for height, g, x in zip(heights, gradients, structure.flatten_up_to(tree), strict=True)
    )


def state_tables(
    tx: optax.GradientTransformationExtraArgs, updates: PyTree, state: PyTree, params: PyTree, extra: dict[str, Any]
) -> list[int | None]:
    """For each array of `state`, the leaf of `updates` whose rows it has, if any.

    Table i is made i + 1 rows taller, and what belongs to it grows by as much. The update must then
    be the same program on those tables as on the touched rows.
    """
    gradients, arrays = jax.tree.leaves(updates, is_leaf=is_sparse), jax.tree.leaves(state)
    delaying = [
        x for x in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, _DELAYING)) if isinstance(x, _DELAYING)
    ]
    for node in delaying:
        _refuse([type(node).__name__], "it accumulates over steps, and a row may be untouched when its turn comes")
    touched = [len(g.rows) if is_sparse(g) else 0 for g in gradients]
    taller = [g.shape[0] + i + 1 if is_sparse(g) else 0 for i, g in enumerate(gradients)]
    like = updates if params is None else params
    grown = jax.tree.leaves(jax.eval_shape(tx.init, _with_rows(updates, taller, like)))
    if len(grown) != len(arrays):
        raise ValueError(
            "The optimizer's state does not match these gradients. Make it with init, from the same parameters."
        )
    tables: list[int | None] = []
    for new, x in zip(grown, arrays, strict=True):
        i = None if new.shape == np.shape(x) else new.shape[0] - len(x) - 1
        if i is not None and not (
            0 <= i < len(gradients) and x.shape == gradients[i].shape == (len(x), *new.shape[1:])
        ):
            _refuse(_state_names(state, x)[-1:], "its state is not one value for each entry of the table")
        tables.append(i)

    def trace(heights: list[int]) -> Any:
        types = (
            x if i is None else jax.ShapeDtypeStruct((heights[i], *x.shape[1:]), x.dtype)
            for i, x in zip(tables, arrays, strict=True)
        )
        weights = None if params is None else _with_rows(updates, heights, params)
        inputs = _with_rows(updates, heights, updates), jax.tree.structure(state).unflatten(types), weights
        return jax.make_jaxpr(lambda xs, more: tx.update(*xs, **more))(inputs, extra)

    marks = [facts("gradient") if is_sparse(g) else facts() for g in gradients]
    marks += [facts() if i is None else facts("stored") for i in tables]
    marks += [] if params is None else [facts("stored") if is_sparse(g) else facts() for g in gradients]
    marks += [facts()] * len(jax.tree.leaves(extra))
    whole = trace(taller)
    try:
        known = join(*propagate((trace(touched), whole), marks, _judge))
    except (Unaligned, ValueError):
        _refuse(
            _state_names(state), "it treats tables of different heights differently (label them by name, not shape)"
        )
    for name, why in _REASONS.items():
        if (fault := find(known, name)) and fault.step:
            familiar = [name for name in _state_names(state) if name in _FAMILIAR]
            _refuse([*_culprit(fault.step), *familiar] or _state_names(state), why)
    return tables


_REASONS = {
    "whole": "it takes a statistic over all rows of the table",
    "height": "it depends on the number of rows, in its formula or in a mask or label chosen by shape",
    "noise": "it draws noise for every row",
}


def _judge(a: Step, b: Step, inputs: list[Facts]) -> Facts:
    known, grows = join(*inputs), growing_axes(a.outputs[0], b.outputs[0])
    if constants_differ(a, b):
        return extend(known, "height", a)
    if a.primitive in RANDOM and grows:
        return extend(known, "noise", a)
    pools = not grows and any(map(growing_axes, a.inputs, b.inputs))
    # A norm of the gradient or of the update is the same without the untouched rows, where both are zero.
    if len(grows) > 1 or (pools and (np.prod(a.outputs[0].shape) > 1 or not find(known, "gradient"))):
        return extend(known, "whole", a)
    return known


def _culprit(step: Step) -> list[str]:
    """The innermost transformation on the step's call stack."""
    found = (re.match(r"(\w+)\.<locals>\.update", frame.function_name) for frame in step.frames())
    return [match[1] for match in found if match and match[1] not in ("chain", "with_extra_args_support")][:1]
