"""Rewrites steps that XLA or JAX handles well in a plain gradient, but badly under a loop or `vmap`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives as prims

from perex._numerics import widen
from perex._routines.convolutions import Geometry
from perex._routines.reductions import quick_sum
from perex._tracing.compat import inner_jaxprs, opened
from perex._tracing.graph import Step, inline
from perex._tracing.nested import CONTROL_FLOW, rebuilt, run_with
from perex._tuning import current

_MOST_OFFSETS = 49
_NO_RULE = ("ragged_dot_general", "call_exported", "custom_partitioning")


def conv_padding(step: Step) -> tuple[tuple[int, int, int], ...]:
    """The low, high and interior padding of a convolution's image."""
    sides = zip(step.params["padding"], step.params["lhs_dilation"], strict=True)
    return tuple((int(low), int(high), int(dilation) - 1) for (low, high), dilation in sides)


def bind_for_loops(step: Step, args: Sequence[Any], examples: int) -> list[Any]:
    """Runs a step that will be mapped over about so many `examples` at a time."""
    if _resists_vmap(step):
        return _one_by_one(step, args, examples)
    if step.primitive is prims.conv_general_dilated_p and step.outputs[0].nbytes and not current().library_convolutions:
        return _convolution(step, args)
    if step.primitive is prims.reduce_sum_p and step.inputs[0].aval.dtype == np.float32:
        return [quick_sum(jnp.asarray(args[0]), step.params["axes"], examples)]
    return step.bind(args)


def _resists_vmap(step: Any) -> bool:
    """Whether `vmap` has no rule for a step or one inside it, or would not give each example its own result."""
    name, p = step.primitive.name, step.params
    if (
        name in _NO_RULE
        or ("vmap_method" in p and p["vmap_method"] is None)
        or (name == "io_callback" and p["ordered"])
    ):
        return True
    if name.startswith("random_") and name != "random_unwrap":  # under `vmap`, rbg draws all from the first key
        operands = step.inputs if isinstance(step, Step) else step.invars
        return any("rbg" in str(v.aval.dtype) for v in operands)
    return name != "pallas_call" and any(
        _resists_vmap(eqn) for inner in inner_jaxprs(step) for eqn in opened(inner)[0].eqns
    )


def _one_by_one(step: Step, args: Sequence[Any], examples: int) -> list[Any]:
    """Loops over the examples for as little of the step as it can."""

    def run(jaxpr: Any, *xs: Any) -> list[Any]:
        return run_with(lambda step, args: bind_for_loops(step, args, examples), inline(jaxpr), *xs)

    if step.primitive in CONTROL_FLOW:
        return list(rebuilt(step, args, run))
    if step.primitive.name == "custom_partitioning":  # its own steps do the same, and have rules
        return run(step.params["call"], *args)
    return jax.custom_batching.sequential_vmap(lambda *xs: step.bind(xs))(*args)


def _convolution(step: Step, args: Sequence[Any]) -> list[Any]:
    """Moves the channels last.

    On a CPU, XLA does that itself only outside loops. Inside one, such as the loop over microbatches,
    a convolution in any other layout (every backward one) is 5 to 80 times slower. A depthwise one
    is slow in any layout, and becomes a sum of shifted products.
    """
    (x_batch, x_in, *x_space), (w_out, w_in, *w_space), (y_batch, y_out, *y_space) = step.params["dimension_numbers"]
    last = len(x_space) + 1
    image = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    x, w = lax.transpose(args[0], (x_batch, *x_space, x_in)), lax.transpose(args[1], (*w_space, w_in, w_out))
    p, depthwise = step.params, w.shape[-2] == 1 < w.shape[-1] == step.params["feature_group_count"]
    if depthwise and jnp.issubdtype(x.dtype, jnp.inexact) and math.prod(w.shape[:-2]) <= _MOST_OFFSETS:
        pixels, padding = tuple(step.outputs[0].shape[i] for i in y_space), conv_padding(step)
        geometry = Geometry(w.shape[:-2], p["rhs_dilation"], pixels, p["window_strides"], padding, ())
        taps = zip(geometry.shifted(widen(x), 1), widen(w).reshape(-1, w.shape[-1]), strict=True)
        y = sum(shifted * lax.expand_dims(tap, range(last)) for shifted, tap in taps).astype(step.outputs[0].aval.dtype)  # type: ignore[union-attr]
    else:
        (y,) = replace(step, params={**p, "dimension_numbers": numbers}).bind([x, w])
    return [lax.transpose(y, np.argsort([y_batch, *y_space, y_out]).tolist())]
