"""Finds where a function lets one example affect another.

The function is traced at two batch sizes. A value that depends on the data but does not grow with
the batch is *pooled*. Pooling is how a loss ends; a pooled value that feeds one that grows is mixing.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives as prims

from perex._tracing.compat import scan_counts
from perex._tracing.graph import Step
from perex._tracing.growth import (
    RANDOM,
    SIZES,
    Fact,
    Facts,
    constants_differ,
    extend,
    facts,
    find,
    growing_axes,
    join,
    propagate,
)

FAULTS = ("mixes", "statistic", "pairs", "picks", "reorders", "slices", "labels", "random")

_POOLS = {
    prims.reduce_sum_p, prims.reduce_max_p, prims.reduce_min_p, prims.reduce_prod_p, prims.reduce_and_p,
    prims.reduce_or_p, prims.reduce_p, prims.argmax_p, prims.argmin_p, prims.dot_general_p, prims.scatter_add_p,
    prims.scan_p,
}  # fmt: skip
_KEEPS_SCALE = {
    prims.add_p, prims.sub_p, prims.neg_p, prims.select_n_p, prims.reduce_sum_p, prims.reshape_p, prims.squeeze_p,
    prims.transpose_p, prims.broadcast_in_dim_p, prims.convert_element_type_p, prims.stop_gradient_p, prims.copy_p,
}  # fmt: skip
_CUMULATIVE = {prims.cumsum_p, prims.cumprod_p, prims.cummax_p, prims.cummin_p, prims.cumlogsumexp_p}


_NONLINEAR = {
    prims.integer_pow_p, prims.pow_p, prims.square_p, prims.sqrt_p, prims.rsqrt_p, prims.log_p, prims.exp_p, prims.abs_p
}  # fmt: skip
_WINDOWS = {prims.reduce_window_sum_p, prims.reduce_window_max_p, prims.reduce_window_min_p, prims.reduce_window_p}


def analyse(jaxprs: Sequence[Any], inputs: Sequence[Facts], axis_name: Any, *, alone_in: int | None) -> list[Facts]:
    """What is known of each output, from inputs marked "data", "key", "parameter" or "keyword".

    `alone_in` is the batch's size if the function takes one example, so that no shape grows.
    """
    return propagate(jaxprs, inputs, partial(_judge, axis_name=axis_name, alone_in=alone_in))


def first_fault(known: Facts) -> Fact | None:
    return next(filter(None, (find(known, name) for name in FAULTS)), None)


def counts_examples(known: Facts) -> bool:
    """Whether a value changes with the size of the batch, though not with its data."""
    return bool(find(known, "size")) and not (find(known, "data") or find(known, "collective"))


def _judge(a: Step, b: Step, inputs: list[Facts], axis_name: Any, alone_in: int | None) -> Facts:
    known, grows = join(*inputs), growing_axes(a.outputs[0], b.outputs[0])
    grown = [growing_axes(x, y) for x, y in zip(a.inputs, b.inputs, strict=True)]
    if a.primitive is prims.stop_gradient_p or not jnp.issubdtype(a.outputs[0].aval.dtype, jnp.inexact):
        known = _without(known, "parameter", "smooth")
    if axis_name is not None and axis_name in _named_axes(a):
        return _without(known, "data", "pooled", "smooth", "scaled") | facts("collective")
    if a.primitive in RANDOM and (grows or alone_in) and not (find(inputs[0], "key") or find(inputs[0], "data")):
        return extend(known, "random", a)
    if not find(known, "data"):
        return _without_data(a, b, known, grows, grown)
    if alone_in and _broadcasts_labels(a, inputs, alone_in):
        return extend(known, "labels", a)
    if not grows:
        if not any(axes and find(x, "data") for axes, x in zip(grown, inputs, strict=True)):
            return extend(known, "statistic", a) if _bends_statistic(a, inputs) else known
        if a.primitive not in _POOLS:
            return extend(known, "picks", a)
        pooled = extend(_without(known, "scaled"), "pooled", a)
        return extend(pooled, "smooth", a) if find(known, "parameter") else pooled
    if a.primitive.name == "ragged_dot_general":  # the sizes of the groups only say where each token is
        return _without(known, "pooled")
    if pooled_at := find(known, "pooled"):
        return extend(_without(known, "pooled"), "scaled" if _rescales(a, inputs) else "mixes", pooled_at.step)
    if (scaled := find(known, "scaled")) and not _keeps_scale(a, inputs):
        return extend(known, "mixes", scaled.step)
    small, large = (math.prod(step.outputs[0].shape) for step in (a, b))
    if small and large * SIZES[0] ** 2 == small * SIZES[1] ** 2 and not find(known, "collective"):
        return extend(known, "pairs", a)
    return extend(known, "reorders", a) if _reorders(a, inputs, grown, grows) else known


def _without_data(a: Step, b: Step, known: Facts, grows: list[int], grown: list[list[int]]) -> Facts:
    if grows and a.primitive is prims.iota_p:
        return facts("position")
    cuts = a.primitive in (prims.slice_p, prims.dynamic_slice_p)
    indexes = a.primitive is prims.gather_p and find(known, "position") and not find(known, "parameter")
    if grows and (cuts or indexes) and not grown[0]:
        return extend(known, "slices", a)
    return extend(known, "size", a) if constants_differ(a, b) or (any(grown) and not grows) else known


def _broadcasts_labels(step: Step, inputs: list[Facts], size: int) -> bool:
    """Whether one example meets a shared array that has an entry for each example of the batch."""
    if size == 1 or step.primitive not in (prims.sub_p, prims.add_p, prims.mul_p, prims.eq_p):
        return False
    (shared, tags), (own, _) = sorted(zip(step.inputs, inputs, strict=True), key=lambda x: bool(find(x[1], "data")))
    given = find(tags, "keyword") or (shared.constant is not None and step.primitive is prims.sub_p)
    is_shared = not (find(tags, "data") or find(tags, "parameter"))
    return bool(given) and is_shared and shared.shape[:1] == (size,) and own.shape[:1] in ((), (1,))


def _bends_statistic(step: Step, inputs: list[Facts]) -> bool:
    """Whether the loss is more than a function of one sum over examples, as Dice and Barlow Twins are."""
    smooth = [i for i, known in enumerate(inputs) if find(known, "smooth")]
    if step.primitive in (prims.mul_p, prims.div_p, prims.dot_general_p):
        return len(smooth) == 2
    return step.primitive in _NONLINEAR and 0 in smooth and math.prod(step.inputs[0].shape) > 1


def _without(known: Facts, *names: str) -> Facts:
    return frozenset(fact for fact in known if fact.name not in names)


def _named_axes(step: Step) -> tuple[Any, ...]:
    axes = step.params.get("axis_name", step.params.get("axes", ()))
    return axes if isinstance(axes, tuple) else (axes,)


def _rescales(step: Step, inputs: list[Facts]) -> bool:
    """`loss * mask / mask.sum()` only divides the total by a count, if all that follows is linear."""
    pooled = [i for i, known in enumerate(inputs) if find(known, "pooled")]
    by_count = all(math.prod(step.inputs[i].shape) == 1 and not find(inputs[i], "parameter") for i in pooled)
    return by_count and (step.primitive is prims.mul_p or (step.primitive is prims.div_p and pooled == [1]))


def _keeps_scale(step: Step, inputs: list[Facts]) -> bool:
    scaled = [i for i, known in enumerate(inputs) if find(known, "scaled")]
    if step.primitive is prims.mul_p:
        return len(scaled) == 1
    return scaled == [0] if step.primitive is prims.div_p else step.primitive in _KEEPS_SCALE


def _reorders(step: Step, inputs: list[Facts], grown: list[list[int]], grows: list[int]) -> bool:
    """Whether the step moves values along the batch axis, which changes no shape."""
    p, primitive = step.params, step.primitive
    # Tokens that are sorted by expert along a flattened axis are put back later, so only B itself counts.
    examples = [i for i in grown[0] if step.inputs[0].shape[i] == SIZES[0]]
    if primitive in _CUMULATIVE:
        return p["axis"] in grows
    if primitive is prims.rev_p:
        return any(axis in examples for axis in p["dimensions"])
    if primitive is prims.sort_p:
        return p["dimension"] in examples
    if primitive is prims.slice_p:
        return any(step.outputs[0].shape[i] < SIZES[0] for i in examples)
    if primitive is lax.split_p:
        return p["axis"] in examples
    if primitive is prims.gather_p:
        return bool(find(inputs[0], "data")) and list(p["dimension_numbers"].start_index_map) == examples
    if primitive is prims.scatter_add_p:
        return bool(find(inputs[1], "data")) and list(p["dimension_numbers"].scatter_dims_to_operand_dims) == examples
    if primitive in _WINDOWS:
        return any(p["window_dimensions"][axis] > 1 for axis in examples)
    if primitive is prims.conv_general_dilated_p:
        return any(axis in examples for axis in p["dimension_numbers"].lhs_spec[2:])
    if primitive is prims.fft_p:
        return any(axis >= len(step.inputs[0].shape) - len(p["fft_lengths"]) for axis in examples)
    if primitive is prims.scan_p:  # over the examples; others are followed into their bodies
        body, (n_consts, n_carry) = step.body, scan_counts(p)
        batches = [bool(axes and find(known, "data")) for axes, known in zip(grown, inputs, strict=True)]
        if any(batches[:n_consts]) and any(batches[n_consts + n_carry :]):
            return True  # each example is set against the whole batch
        seen = body.dependents(body.inputs[n_consts + n_carry :])
        history = [v for v, out in zip(body.inputs[n_consts:], body.outputs[:n_carry], strict=False) if out in seen]
        return body.outputs[p.get("output", 0)] in body.dependents(history)
    return False
