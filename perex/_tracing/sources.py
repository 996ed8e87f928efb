"""Reads the factors off the steps that would multiply them out."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from perex._analysis.precision import precision_of
from perex._forms.base import Role, Unfactorable
from perex._forms.conv import Conv
from perex._forms.layout import Layout, Run, Shape
from perex._forms.outer import Outer, Use
from perex._forms.routed import Routed
from perex._forms.rows import Rows
from perex._forms.term import Term
from perex._graphs.graph import Step, Value
from perex._numerics import keep
from perex._routines.convolutions import Geometry
from perex._routines.experts import expert_of_each_token
from perex._tracing.canonical import conv_padding
from perex._tracing.interpreter import Interpreter

# Patches take one slice for each kernel offset, which is slow to compile past this many.
_MOST_OFFSETS = 1024


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    """Transposes `x` and merges each group of axes into one."""
    order = [axis for group in groups for axis in group]
    longer = [axis for axis in order if x.shape[axis] != 1]
    moved = x if longer == sorted(longer) else jnp.transpose(x, order)
    return moved.reshape([math.prod(x.shape[axis] for axis in group) for group in groups])


def _uses(run: Interpreter, step: Step, tokens: int) -> tuple[Use, ...]:
    """A gradient is linear in the output's cotangent, so one operand comes from that. The other is the activation."""
    left, right = (v in run.cotangents for v in step.inputs[:2])
    return () if left == right else (Use("right" if left else "left", tokens),)


def outer_product(run: Interpreter, step: Step) -> Term:
    contracted, batch = step.params["dimension_numbers"]

    def factor(v: Value, summed: Sequence[int], paired: Sequence[int]) -> Array:
        free = [i for i in range(len(v.shape)) if i not in (*summed, *paired)]
        return _grouped(jnp.asarray(run.array(v)), paired, summed, free)

    left, right = map(factor, step.inputs, contracted, batch)
    runs: list[Run] = [("k", len(left)), ("m", left.shape[2]), ("n", right.shape[2])]
    form = Outer(right=right, left=left, precision=precision_of(step), uses=_uses(run, step, left.shape[1]))
    return Term(form, Layout.of(step.outputs[0].shape, runs))


def summed_positions(run: Interpreter, step: Step) -> Term:
    """A bias is a weight whose activation is 1 at every position."""
    x, axes = jnp.asarray(run.array(step.inputs[0])), tuple(map(int, step.params["axes"]))
    right = _grouped(x, [], axes, [i for i in range(x.ndim) if i not in axes])  # [1, T, N]
    left, uses = jnp.ones_like(right[..., :1]), (Use("left", right.shape[1], is_sum=True),)
    form = Outer(right=right, left=left, precision=run.setting.precision, uses=uses)
    return Term(form, Layout.of(step.outputs[0].shape, [("n", right.shape[2])]))


def routed_product(run: Interpreter, step: Step) -> Term:
    """The gradient of the experts in a `ragged_dot`: [T, m] and [T, n], in runs of tokens, to [experts, m, n]."""
    left, right, sizes = (jnp.asarray(run.array(v)) for v in step.inputs)
    numbers = step.params["ragged_dot_dimension_numbers"]
    (left_axes, right_axes), _ = numbers.dot_dimension_numbers
    is_over_tokens = len(left_axes) == 1 and tuple(left_axes) == tuple(numbers.lhs_ragged_dimensions)
    if not (is_over_tokens and left.ndim == right.ndim == 2 and sizes.ndim == 1):
        raise Unfactorable
    left, right = jnp.moveaxis(left, left_axes[0], 0), jnp.moveaxis(right, right_axes[0], 0)
    experts = expert_of_each_token(sizes, len(left))
    left, right = (keep(experts < len(sizes), x)[None] for x in (left, right))
    uses = _uses(run, step, len(experts))
    form = Routed(right, left, experts=experts[None], count=len(sizes), precision=precision_of(step), uses=uses)
    runs: list[Run] = [("m", len(sizes) * left.shape[2]), ("n", right.shape[2])]
    return Term(form, Layout.of(step.outputs[0].shape, runs))


def convolution(run: Interpreter, step: Step) -> Term:
    """In a kernel's gradient, the "batch" is the input channels and the "kernel" is the cotangent."""
    p, shape = step.params, step.outputs[0].shape
    image_axes, cotangent_axes, (in_axis, out_axis, *offset_axes) = p["dimension_numbers"]
    groups, offsets = p["batch_group_count"], tuple(shape[i] for i in offset_axes)
    if p["feature_group_count"] != 1 or math.prod(offsets) > _MOST_OFFSETS:
        raise Unfactorable
    images, cotangents = (
        jnp.transpose(run.array(v), (*axes[1:], axes[0]))
        for v, axes in zip(step.inputs, (image_axes, cotangent_axes), strict=True)
    )  # [images, *spatial, channels]
    padding = conv_padding(step)
    left_axes = [*offset_axes, in_axis]
    order = tuple(sorted(range(len(left_axes)), key=left_axes.__getitem__))
    geometry = Geometry(
        offsets, tuple(p["window_strides"]), cotangents.shape[1:-1], tuple(p["rhs_dilation"]), padding, order
    )
    images, cotangents = (jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0) for x in (images, cotangents))
    runs: list[Run] = []
    for axis, size in enumerate(shape):
        runs += [("k", groups), ("n", size // groups)] if axis == out_axis else [("m", size)]
    cotangents = cotangents.reshape(groups, -1, shape[out_axis] // groups)
    uses = _uses(run, step, cotangents.shape[1])
    form = Conv(right=cotangents, left=images, geometry=geometry, precision=precision_of(step), uses=uses)
    return Term(form, Layout.of(shape, runs))


def scattered_rows(run: Interpreter, step: Step) -> Term:
    shape, numbers = step.outputs[0].shape, step.params["dimension_numbers"]
    indices, updates = (jnp.asarray(run.array(v)) for v in step.inputs[1:])
    points = [i for i in range(updates.ndim) if i not in numbers.update_window_dims]
    extents = iter(updates.shape[i] for i in numbers.update_window_dims)
    collapsed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = [1 if axis in collapsed else next(extents) for axis in range(len(shape))]
    starts = {axis: indices[..., i].ravel() for i, axis in enumerate(numbers.scatter_dims_to_operand_dims)}
    for axis, along in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        starts[axis] = lax.broadcasted_iota(jnp.int32, indices.shape[:-1], along).ravel()
    blocks = _grouped(updates, points, numbers.update_window_dims).reshape(-1, *window)
    return _rows(shape, starts, blocks, clamp=step.params["mode"] == lax.GatherScatterMode.CLIP)


def updated_rows(run: Interpreter, step: Step) -> Term:
    shape = step.outputs[0].shape
    update, *starts = (jnp.asarray(run.array(v)) for v in step.inputs[1:])
    moving = {axis: start[None] for axis, start in enumerate(starts) if update.shape[axis] < shape[axis]}
    return _rows(shape, moving, update[None], clamp=True)


def _rows(shape: Shape, starts: dict[int, Array], blocks: Array, *, clamp: bool) -> Term:
    """Adds `blocks`, [P, *window], at `starts`. One that sticks out is moved inside, or else dropped."""
    window = blocks.shape[1:]
    indexed = [i for i in range(len(shape)) if window[i] < shape[i]]
    height = math.prod(shape[i] for i in indexed)
    if height >= 2**31 - 1:
        raise Unfactorable
    inside = jnp.ones(len(blocks), bool)
    ids = jnp.zeros((len(blocks), 1), jnp.int32)
    for axis in range(len(shape)):
        start = starts.get(axis, ids[:, 0] * 0)
        moved = jnp.clip(start, 0, min(shape[axis] - window[axis], jnp.iinfo(start.dtype).max))
        inside &= clamp | (moved == start)
        if axis in indexed:
            places = moved.astype(jnp.int32)[:, None] + jnp.arange(window[axis], dtype=jnp.int32)
            ids = (ids[:, :, None] * shape[axis] + places[:, None, :]).reshape(len(blocks), -1)
    whole = [i + 1 for i in range(len(shape)) if i not in indexed]
    rows = _grouped(blocks if clamp else keep(inside, blocks), [], [0, *(i + 1 for i in indexed)], whole)
    ids = jnp.where(inside[:, None], ids, height).reshape(1, -1)
    roles: list[Role] = ["m" if i in indexed else "n" for i in range(len(shape))]
    return Term(Rows(rows, ids, height), Layout.of(shape, zip(roles, shape, strict=True)))
