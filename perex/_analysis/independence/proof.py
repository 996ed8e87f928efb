"""Runs the proof on a function's traces, and judges what reaches its outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from perex._analysis.independence import witness
from perex._analysis.independence.context import Context
from perex._analysis.independence.control import follow, graph_of
from perex._analysis.independence.facts import Fact, Fault, all_axes, hashed, shared
from perex._analysis.independence.tables import is_symmetric, spelled_out
from perex._forms.provenance import Pooling

MOST_UNROLLED_STEPS = 4000  # past which a loop over the examples is followed for a smaller batch


class Input(NamedTuple):
    """What an argument of the traced function is."""

    is_batched: bool
    has_gradient: bool
    is_key: bool
    is_flag: bool


class Verdict(NamedTuple):
    fault: Fault | None
    pooling: Pooling
    counting: list[int]  # the outputs that depend on the size of the batch, though not on its data


def prove(
    batch: Any,
    alone: Any,
    inputs: Sequence[Input],
    *,
    is_loss: bool,
    axis_name: Any,
    assume_independent: bool,
    patient: bool,
) -> Verdict:
    """Judges the first output of the jaxpr `batch`. `alone` is the same function for a batch of one.

    Raises `TooLarge` if the batch is too large to follow, or unless `patient`, would take long.
    """
    shapes = [[v.aval.shape for v in jaxpr.jaxpr.invars] for jaxpr in (alone, batch)]
    examples = next(shape[0] for shape, kind in zip(shapes[1], inputs, strict=True) if kind.is_batched)
    with np.errstate(all="ignore"):  # hashes overflow on purpose
        first = Context(1, axis_name, True, None)
        alone_outputs = follow(
            first, graph_of(first, alone), list(map(_of_input, range(len(inputs)), shapes[0], inputs))
        )
        context = Context(
            examples, axis_name, assume_independent, first.record, math.inf if patient else MOST_UNROLLED_STEPS
        )
        outputs = follow(context, graph_of(context, batch), list(map(_of_input, range(len(inputs)), shapes[1], inputs)))
        fault = context.fault or _judge(context, outputs[0], is_loss)
        if fault is None or fault.cause == "size":  # a squeeze or a branch is the likelier cause of that
            fault = witness.another_program(context.record, first.record) or fault
    counting = [i for i, pair in enumerate(zip(outputs, alone_outputs, strict=False)) if _counts_examples(*pair)]
    return Verdict(fault, _pooling(outputs[0]), counting)


def _pooling(loss: Fact) -> Pooling:
    if loss.pool and loss.pool.stage != "sum":
        return "function"
    if loss.unit.divisor:
        return "count"
    return "lopsided" if loss.pool and loss.pool.is_lopsided else "sum"


def _of_input(number: int, shape: tuple[int, ...], kind: Input) -> Fact:
    tag = hashed("input", number)
    if kind.is_key:
        return shared(shape, tag, (), is_random=True)
    fact = shared(shape, tag, has_gradient=kind.has_gradient, root=tag)
    if not kind.is_batched:
        return fact
    owner = np.arange(shape[0], dtype=np.int32).reshape(-1, *[1] * len(shape[1:]))
    return replace(fact, owner=owner, varies=all_axes(shape) - {0}, is_flag=kind.is_flag, may_be_mask=True)


def _judge(context: Context, out: Fact, is_loss: bool) -> Fault | None:
    if out.fault:
        return out.fault
    if out.order:
        return Fault("reorders", out.order.sort)
    if out.unit.count_factors & out.factors:
        return Fault("weights", out.unit.step)
    if out.is_shared:
        rows = spelled_out(out, [0]) if out.shape[:1] == (context.examples,) else out
        return (out.blame or Fault("place", None)) if 0 in rows.table_axes else None
    if out.pool and (out.size > 1 or not is_loss):
        return Fault("reorders" if out.pool.ragged else "mixes", out.pool.step)
    if not is_symmetric(out, context.examples):
        return out.blame or Fault("picks", out.pool and out.pool.step)
    if not is_loss and not out.unit.is_plain and context.axis_name is None:
        return Fault("size" if out.unit.divisor is None else "mixes", out.unit.step)
    is_in_order = out.pool or np.array_equal(out.owner.ravel(), np.arange(context.examples))
    return None if is_in_order or out.owner.size != context.examples else Fault("reorders", None)


def _counts_examples(fact: Fact, alone: Fact) -> bool:
    return fact.is_shared and (
        not fact.unit.is_plain or (fact.constant is not None and fact.constant != alone.constant)
    )
