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
from perex._tracing.graph import Step
from perex._tuning import current

_MOST_OFFSETS = 49


def conv_padding(step: Step) -> tuple[tuple[int, int, int], ...]:
    """The low, high and interior padding of a convolution's image."""
    sides = zip(step.params["padding"], step.params["lhs_dilation"], strict=True)
    return tuple((int(low), int(high), int(dilation) - 1) for (low, high), dilation in sides)


def bind_for_loops(step: Step, args: Sequence[Any], examples: int) -> list[Any]:
    """Runs a step that will be mapped over about so many `examples` at a time."""
    if step.primitive.name == "ragged_dot_general":  # `vmap` has no rule for it
        return jax.custom_batching.sequential_vmap(lambda *xs: step.bind(xs))(*args)
    if step.primitive is prims.conv_general_dilated_p and step.outputs[0].nbytes and not current().library_convolutions:
        return _convolution(step, args)
    if step.primitive is prims.reduce_sum_p and step.inputs[0].aval.dtype == np.float32:
        return [quick_sum(jnp.asarray(args[0]), step.params["axes"], examples)]
    return step.bind(args)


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
