"""Rewrites steps that XLA or JAX handles well in a plain gradient, but badly under a loop or `vmap`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives as prims

from perex._analysis.shardings import without_axes
from perex._graphs.compat import inner_jaxprs, opened
from perex._graphs.graph import Step, inline, nominal
from perex._graphs.nested import CONTROL_FLOW, rebuilt
from perex._numerics import widen
from perex._routines import experts
from perex._routines.convolutions import Geometry
from perex._routines.reductions import quick_sum, unfused
from perex._tracing import attention
from perex._tuning import current

_MOST_OFFSETS = 49  # of a depthwise kernel that is written out as shifted products
_NO_RULE = ("ragged_dot_general", "call_exported", "custom_partitioning")


class Mapping(NamedTuple):
    """How the steps will be mapped over the batch."""

    examples: int = 1  # about how many at a time
    mesh_axes: tuple[str, ...] = ()  # over which they are sharded
    has_one_cotangent: bool = False  # for each example; XLA then meets the same sums as under `jax.grad`


def conv_padding(step: Step) -> tuple[tuple[int, int, int], ...]:
    """The low, high and interior padding of a convolution's image."""
    sides = zip(step.params["padding"], step.params["lhs_dilation"], strict=True)
    return tuple((int(low), int(high), int(dilation) - 1) for (low, high), dilation in sides)


def bind_for_mapping(step: Step, args: Sequence[Any], mapping: Mapping) -> list[Any]:
    """Runs one example's step, in a way that `vmap` gets right and XLA runs quickly."""
    if _needs_care(step, mapping):
        return _with_care(step, args, mapping)
    if any(v.shape != nominal(v.shape) for v in step.inputs):
        return step.bind(args)
    if step.primitive is prims.conv_general_dilated_p and step.outputs[0].nbytes and not current().library_convolutions:
        return _convolution(step, args)
    if step.primitive is prims.reduce_sum_p and step.inputs[0].aval.dtype == np.float32:
        return [quick_sum(jnp.asarray(args[0]), step.params["axes"], mapping.examples, fuses=mapping.has_one_cotangent)]
    if step.primitive is prims.reduce_sum_p and not mapping.has_one_cotangent:
        return list(map(unfused, step.bind(args)))
    return step.bind(args)


def _needs_care(step: Any, mapping: Mapping) -> bool:
    """Whether `vmap` would fail on a step or one inside it, mix up its examples, or misplace them."""
    name, p = step.primitive.name, step.params
    has_no_rule = name in _NO_RULE or ("vmap_method" in p and p["vmap_method"] is None)
    if has_no_rule or (name == "io_callback" and p["ordered"]) or name in attention.PRIMITIVES:
        return True
    if name == "sharding_constraint":
        return bool(mapping.mesh_axes)
    if name.startswith("random_") and name != "random_unwrap":  # under `vmap`, rbg draws all from the first key
        operands = step.inputs if isinstance(step, Step) else step.invars
        return any("rbg" in str(v.aval.dtype) for v in operands)
    bodies = [] if name == "pallas_call" else inner_jaxprs(step)
    return any(_needs_care(eqn, mapping) for body in bodies for eqn in opened(body)[0].eqns)


def _with_care(step: Step, args: Sequence[Any], mapping: Mapping) -> list[Any]:
    """Where nothing better is known, this loops over the examples, for as little of the step as it can."""

    def run(jaxpr: Any, *xs: Any) -> list[Any]:
        return inline(jaxpr)(*xs, bind=partial(bind_for_mapping, mapping=mapping))

    name = step.primitive.name
    if step.primitive in CONTROL_FLOW:
        return list(rebuilt(step, args, run))
    if name == "custom_partitioning":  # its own steps do the same, and have rules
        return run(step.params["call"], *args)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return _with_own_derivative(step, partial(run, step.params["call_jaxpr"]))(*args)
    if name == "sharding_constraint":
        sharding = without_axes(step.params["sharding"], mapping.mesh_axes)
        return [lax.with_sharding_constraint(args[0], sharding) if sharding else args[0]]
    if name in attention.PRIMITIVES:
        return attention.bind(step, args)
    if name == "ragged_dot_general" and experts.routes_rows(step.params, *(v.shape for v in step.inputs)):
        return [experts.for_each_example(lambda *xs: step.bind(xs)[0], *args)]
    return jax.custom_batching.sequential_vmap(lambda *xs: step.bind(xs))(*args)


def _with_own_derivative(step: Step, fun: Any) -> Any:
    """`fun`, which computes what `step` does, with the custom derivative of `step`."""
    wrapped = jax.custom_jvp(fun)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(lambda *xs: step.bind(xs), primals, tangents))
    return wrapped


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
    p = step.params
    is_depthwise = w.shape[-2] == 1 and w.shape[-1] == p["feature_group_count"] > 1
    if is_depthwise and jnp.issubdtype(x.dtype, jnp.inexact) and math.prod(w.shape[:-2]) <= _MOST_OFFSETS:
        pixels, padding = tuple(step.outputs[0].shape[i] for i in y_space), conv_padding(step)
        geometry = Geometry(w.shape[:-2], p["rhs_dilation"], pixels, p["window_strides"], padding, ())
        taps = zip(geometry.shifted(widen(x), 1), widen(w).reshape(-1, w.shape[-1]), strict=True)
        products = [shifted * lax.expand_dims(tap, range(last)) for shifted, tap in taps]
        y = sum(products[1:], products[0]).astype(step.outputs[0].aval.dtype)
    else:
        (y,) = replace(step, params={**p, "dimension_numbers": numbers}).bind([x, w])
    return [lax.transpose(y, np.argsort([y_batch, *y_space, y_out]).tolist())]
