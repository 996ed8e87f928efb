"""Proves that an optimizer's update treats each row of a table by itself.

The update is traced for two numbers of rows, so the axes that differ are those of the rows. A step may meet such an
axis only in the ways that are listed here. It may sum over rows only what is zero wherever the gradient is.
"""

import math

import numpy as np

from perex._analysis.arithmetic import ARITHMETIC, LINEAR
from perex._analysis.growth import RANDOM, Facts, constants_differ, extend, facts, find, growing_axes, join
from perex._graphs.graph import KNOWN, Step, Value

# What a value may be in a row whose gradient is zero. With none of these, it is zero there.
ANYTHING, TRUE = "anything", "true"
SIGNED = "signed"  # in any row, it may be negative
POOLED = "pooled"  # it comes of a sum over rows, such as the gradient's norm
CLIPPED_UPDATE = "clipped update"  # the norm of an update that untouched rows have a part in, as after momentum
REASONS = {
    CLIPPED_UPDATE: "",
    "whole": "it takes a statistic over all rows of the table",
    "mixes": "it combines or reorders the rows of the table",
    "shuffled": "it reshapes the table across its rows",
    "height": "it depends on the number of rows, in its formula or in a mask or label chosen by shape",
    "noise": "it draws noise for every row",
}

_PLACING = {"reshard", "sharding_constraint", "pvary"}
_ZERO_FOR_ZEROS = LINEAR | _PLACING | {
    "abs", "neg", "sign", "sqrt", "square", "tanh", "conj", "imag", "max", "min", "ne", "lt", "gt", "or",
    "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "reduce_sum", "reduce_or", "cond",
}  # fmt: skip
_ALONG_AXES = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin"}
_KEEPING_AXES = {
    "broadcast_in_dim",
    "transpose",
    "slice",
    "concatenate",
    "split",
    "stack",
    "unstack",
    "dot_general",
    "cond",
}


def of_constant(v: Value) -> Facts:
    return facts() if isinstance(v.constant, KNOWN) and not np.any(v.constant) else facts(ANYTHING, SIGNED)


def judge(a: Step, b: Step, inputs: list[Facts]) -> Facts:
    """The facts of a step's result. `a` and `b` are the step in the two traces."""
    faults = frozenset(fact for fact in join(*inputs) if fact.name in (*REASONS, POOLED))
    known = faults | _when_untouched(a, inputs)
    row_axes = [growing_axes(x, y) for x, y in zip(a.inputs, b.inputs, strict=True)]
    result_axes = growing_axes(a.outputs[0], b.outputs[0])
    if constants_differ(a, b):
        return extend(known, "height", a)
    if not any(row_axes) and not result_axes:
        return known
    if a.primitive in RANDOM:
        return extend(known, "noise", a)
    if not result_axes:
        pooled = frozenset(fact for fact in faults if fact.name != "shuffled") | facts(ANYTHING, SIGNED, POOLED)
        return pooled if _ignores_untouched(a, inputs) else extend(pooled, _pooling_fault(a), a)
    if a.primitive.name in ("reshape", "squeeze"):
        return known if _keeps_rows(b, row_axes[0], result_axes) else extend(known, "shuffled", a)
    return known if _is_row_by_row(b, row_axes, result_axes) else extend(known, "mixes", a)


def _pooling_fault(step: Step) -> str:
    is_clipping = any(frame.function_name.startswith("clip_by_global_norm.") for frame in step.frames())
    return CLIPPED_UPDATE if is_clipping else "whole"


def _is_zero(known: Facts) -> bool:
    return not (find(known, ANYTHING) or find(known, TRUE))


def _when_untouched(step: Step, inputs: list[Facts]) -> Facts:
    name, zeros = step.primitive.name, list(map(_is_zero, inputs))
    is_square = name in ("abs", "square") or (name == "mul" and step.inputs[0] is step.inputs[1])
    sign = facts() if is_square else facts(SIGNED)
    if name == "is_finite" and zeros[0]:
        return facts(TRUE)
    if name in ("mul", "and"):
        is_zero = any(zeros)
    elif name == "div" or (name == "integer_pow" and step.params["y"] > 0):
        is_zero = zeros[0]
    elif name == "select_n":
        is_zero = all(zeros[1:])
    else:
        is_zero = name in _ZERO_FOR_ZEROS and all(zeros)
    return sign if is_zero else sign | facts(ANYTHING)


def _ignores_untouched(step: Step, inputs: list[Facts]) -> bool:
    """Whether a step that pools the rows gives the same without those whose gradient is zero."""
    name = step.primitive.name
    if name == "reduce_and":
        return bool(find(inputs[0], TRUE)) and not find(inputs[0], ANYTHING)
    if name == "reduce_max":
        return _is_zero(inputs[0]) and not find(inputs[0], SIGNED)
    return name in ("reduce_sum", "reduce_or", "dot_general") and any(map(_is_zero, inputs))


def _keeps_rows(step: Step, before: list[int], after: list[int]) -> bool:
    old, new = step.inputs[0].shape, step.outputs[0].shape
    is_in_order = step.primitive.name == "squeeze" or step.params["dimensions"] is None
    return is_in_order and [(math.prod(old[:i]), old[i]) for i in before] == [
        (math.prod(new[:i]), new[i]) for i in after
    ]


def _is_row_by_row(step: Step, row_axes: list[list[int]], result_axes: list[int]) -> bool:
    """Each operand with rows must hand all of them to the result."""
    name, lengths = step.primitive.name, sorted(step.outputs[0].shape[axis] for axis in result_axes)
    operands = [(v, axes) for v, axes in zip(step.inputs, row_axes, strict=True) if axes]
    if name not in ARITHMETIC | LINEAR | _PLACING | _ALONG_AXES | _KEEPING_AXES:
        return False
    if name == "dot_general" and any(
        set(axes) & set(summed) for axes, summed in zip(row_axes, step.params["dimension_numbers"][0], strict=True)
    ):
        return False
    return all(sorted(v.shape[axis] for axis in axes) == lengths for v, axes in operands)
