"""Moves a lookup before the steps that made its table, where those work row by row.

`softplus(table)[ids]` becomes `softplus(table[ids])`, so that a sparse gradient costs only the rows that it touches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._analysis.arithmetic import ARITHMETIC, LINEAR
from perex._forms.layout import put
from perex._graphs.compat import constants
from perex._graphs.graph import Step, Value, inline, read

_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or")


def with_early_lookups(fun: Callable[[list[Any]], Any], arrays: list[Any]) -> Any:
    """`fun(arrays)`."""
    jaxpr, types = jax.make_jaxpr(fun, return_shape=True)(arrays)
    graph, operands = inline(jaxpr, constants_as_inputs=True, rules_too=True), [*constants(jaxpr), *arrays]
    makers, plain = {v: step for step in graph.steps for v in step.outputs}, inline(jaxpr, constants_as_inputs=True)

    @jax.custom_jvp
    def early(*xs: Any) -> list[Any]:
        env = dict(zip(graph.inputs, xs, strict=True))
        for step in graph.steps:
            found = _lookup(step, makers, env) if _can_move(step, makers) else step.bind(read(env, step.inputs))
            env.update(zip(step.outputs, found, strict=True))
        return read(env, graph.outputs)

    early.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))  # which still has custom derivatives
    outputs = (early if any(_can_move(step, makers) for step in graph.steps) else plain)(*operands)
    return jax.tree.unflatten(jax.tree.structure(types), outputs)


def _can_move(step: Step, makers: dict[Value, Step]) -> bool:
    if step.primitive.name != "gather" or step.inputs[0] not in makers:
        return False
    numbers, (table, ids) = step.params["dimension_numbers"], step.inputs
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims:
        return False
    (axis,) = numbers.start_index_map
    is_smaller = 0 < math.prod(ids.shape) < table.shape[axis]
    return step.params["slice_sizes"][axis] == 1 and is_smaller and _operand_axes(makers[table], axis) is not None


def _lookup(step: Step, makers: dict[Value, Step], env: dict[Value, Any]) -> Sequence[Any]:
    table, (indices,) = step.inputs[0], read(env, step.inputs[1:])
    (axis,) = step.params["dimension_numbers"].start_index_map
    ids = jnp.clip(indices.astype(int), 0, table.shape[axis] - 1)
    places = jnp.arange(ids.size).reshape(ids.shape)
    if step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        places = jnp.where(ids == indices.astype(int), places, ids.size)
    rows = _Rows(makers, env, ids.ravel()).of(table, axis)
    return replace(step, params=step.params | {"indices_are_sorted": False}).bind([rows, places])


def _operand_axes(step: Step, axis: int) -> list[int | None] | None:
    """If the step works row by row along an axis of its result: that axis in each operand, if it has one."""
    name, p, shape = step.primitive.name, step.params, step.outputs[0].shape
    if name in ARITHMETIC | LINEAR | {"reduce_precision"}:
        return [axis if v.shape and v.shape[axis] > 1 else None for v in step.inputs]
    operand = step.inputs[0].shape if step.inputs else ()
    if name == "broadcast_in_dim":
        return [next((i for i, to in enumerate(p["broadcast_dimensions"]) if to == axis and operand[i] > 1), None)]
    if name == "transpose":
        return [p["permutation"][axis]]
    if name == "slice" and operand[axis] == shape[axis]:
        return [axis]
    if name in _REDUCTIONS:
        return [[i for i in range(len(operand)) if i not in p["axes"]][axis]]
    if name == "squeeze" or (name == "reshape" and p["dimensions"] is None):
        before = math.prod(shape[:axis])
        same = [i for i, n in enumerate(operand) if n == shape[axis] and math.prod(operand[:i]) == before]
        return [same[0]] if same else None
    if name == "dot_general" and not step.params["dimension_numbers"][1][0]:
        summed = p["dimension_numbers"][0]
        free = [(side, i) for side in (0, 1) for i in range(len(step.inputs[side].shape)) if i not in summed[side]]
        return [free[axis][1] if side == free[axis][0] else None for side in (0, 1)]
    if name == "scatter" and _sets_one_row(step, axis):
        return [axis, None, None]
    return None


def _sets_one_row(step: Step, axis: int) -> bool:
    numbers, (table, indices, update) = step.params["dimension_numbers"], step.inputs
    is_one_row = math.prod(indices.shape) == 1 and math.prod(update.shape) * table.shape[axis] == math.prod(table.shape)
    is_along = tuple(numbers.scatter_dims_to_operand_dims) == tuple(numbers.inserted_window_dims) == (axis,)
    return is_one_row and is_along and step.params["mode"] != lax.GatherScatterMode.CLIP


class _Rows:
    """Computes values at some rows only."""

    def __init__(self, makers: dict[Value, Step], env: dict[Value, Any], ids: Array) -> None:
        self.makers, self.env, self.ids = makers, env, ids
        self.known: dict[tuple[Value, int], Array] = {}

    def of(self, v: Value, axis: int | None) -> Any:
        if axis is None:
            return read(self.env, [v])[0]
        if (v, axis) not in self.known:
            self.known[v, axis] = self._computed(v, axis)
        return self.known[v, axis]

    def _computed(self, v: Value, axis: int) -> Array:
        step = self.makers.get(v)
        axes = None if step is None else _operand_axes(step, axis)
        if step is None or axes is None:
            return jnp.take(self.of(v, None), self.ids, axis, mode="clip")
        operands, name = list(map(self.of, step.inputs, axes)), step.primitive.name
        shape = (*v.shape[:axis], len(self.ids), *v.shape[axis + 1 :])
        if name == "broadcast_in_dim":
            return lax.broadcast_in_dim(operands[0], shape, step.params["broadcast_dimensions"])
        if name in ("reshape", "squeeze"):
            return operands[0].reshape(shape)
        if name == "slice":
            limits = put(tuple(step.params["limit_indices"]), axis, len(self.ids))
            return lax.slice(operands[0], step.params["start_indices"], limits, step.params["strides"])
        if name == "scatter":
            rows, index, update = map(jnp.asarray, operands)
            is_set = lax.broadcast_in_dim(self.ids == index.reshape(()), shape, (axis,))
            return jnp.where(is_set, update.reshape(*shape[:axis], 1, *shape[axis + 1 :]), rows)
        return step.bind(operands)[0]
