"""Finds where a function lets one example affect another.

The function is traced at two batch sizes. A value that depends on the data but does not grow with
the batch is *pooled*. Pooling is how a loss ends; a pooled value that feeds one that grows is mixing.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import primitives as prims

from perex._tracing.compat import scan_counts
from perex._tracing.graph import Step, inline
from perex._tracing.growth import RANDOM, SIZES, Fact, Facts, extend, facts, find, growing_axes, join, propagate

FAULTS = ("mixes", "pairs", "picks", "reorders", "slices", "random")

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


def first_fault(jaxprs: Sequence[Any], inputs: Sequence[Facts], axis_name: Any, *, one_example: bool) -> Fact | None:
    """A fault that reaches the first output. Inputs are marked "data", "key" or "parameter"."""
    known = propagate(jaxprs, inputs, partial(_judge, axis_name=axis_name, one_example=one_example))[0]
    return next(filter(None, (find(known, name) for name in FAULTS)), None)


def _judge(a: Step, b: Step, inputs: list[Facts], axis_name: Any, one_example: bool) -> Facts:
    known, grows = join(*inputs), growing_axes(a.outputs[0], b.outputs[0])
    grown = [growing_axes(x, y) for x, y in zip(a.inputs, b.inputs, strict=True)]
    if axis_name is not None and axis_name in _named_axes(a):
        return _without(known, "data", "pooled", "scaled") | facts("collective")
    if not find(known, "data"):
        if a.primitive in RANDOM and (grows or one_example) and not find(known, "key"):
            return extend(known, "random", a)
        if a.primitive in (prims.slice_p, prims.dynamic_slice_p) and grows and not grown[0]:
            return extend(known, "slices", a)
        return known
    if not grows:
        if not any(axes and find(x, "data") for axes, x in zip(grown, inputs, strict=True)):
            return known
        return extend(_without(known, "scaled"), "pooled" if a.primitive in _POOLS else "picks", a)
    if pooled := find(known, "pooled"):
        return extend(_without(known, "pooled"), "scaled" if _rescales(a, inputs) else "mixes", pooled.step)
    if (scaled := find(known, "scaled")) and not _keeps_scale(a, inputs):
        return extend(known, "mixes", scaled.step)
    small, large = (math.prod(step.outputs[0].shape) for step in (a, b))
    if small and large * SIZES[0] ** 2 == small * SIZES[1] ** 2 and not find(known, "collective"):
        return extend(known, "pairs", a)
    return extend(known, "reorders", a) if _reorders(a, inputs, grown, grows) else known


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
        chosen = bool(find(inputs[0], "data") and (find(inputs[1], "data") or find(inputs[1], "key")))
        return chosen and list(p["dimension_numbers"].start_index_map) == examples
    if primitive is prims.scan_p:  # over the examples; others are followed into their bodies
        body, (n_consts, n_carry) = inline(p["jaxpr"]), scan_counts(p)
        seen = body.dependents(body.inputs[n_consts + n_carry :])
        history = [v for v, out in zip(body.inputs[n_consts:], body.outputs[:n_carry], strict=False) if out in seen]
        return body.outputs[p.get("output", 0)] in body.dependents(history)
    return False
