"""Refuses a function whose examples have no gradients of their own, and says what to do."""

from typing import Any, NamedTuple

import jax
import numpy as np

from perex._analysis.independence.one_example import first_mistake
from perex._analysis.independence.proof import Input, Verdict, prove
from perex._analysis.independence.tables import TooLarge
from perex._calling.arguments import Slot
from perex._calling.call import Call
from perex._calling.messages import LABELS, ONE_EXAMPLE, refusal
from perex._forms.provenance import Pooling
from perex._numerics import is_key

_SMALL_BATCH = 3  # the fewest examples with a first, a last and another


class Checked(NamedTuple):
    pooling: Pooling
    aux_axes: list[tuple[int, ...]]  # the batch axes of each leaf of the aux


class _Trace(NamedTuple):
    jaxpr: Any
    out: Any
    aux: Any
    state: dict[int, Any]


def check(call: Call, *, is_loss: bool) -> Checked:
    """Raises if the function is unfit."""
    if not call.how.keep_batch_dim:
        trace = _trace(call, None)
        if fault := first_mistake(trace.jaxpr, list(map(_kind, call.slots)), call.size):
            raise refusal(fault)
        _check_output(trace.out.shape, None, is_loss)
        return Checked("sum", [() for _ in jax.tree.leaves(trace.aux)])
    size = max(call.size, _SMALL_BATCH)
    batch, alone = _trace_batch(call, size), _trace_alone(call, size)
    try:
        verdict = _prove(call, batch, alone, is_loss, patient=size == _SMALL_BATCH)
    except TooLarge:
        verdict = _prove_for_small_batch(call, alone, is_loss)
    # The output of a function that was written for one example, or of a loss where outputs are wanted, says more.
    if not (is_loss and verdict.fault and verdict.fault.cause != "picks"):
        _check_output(batch.out.shape, (size, alone.out.shape), is_loss)
    if verdict.fault and verdict.fault.cause == "place":
        raise ValueError(f"{refusal(verdict.fault)} {_likely_labels(call)}".rstrip())
    if verdict.fault:
        raise refusal(verdict.fault)
    first_state = 1 + len(jax.tree.leaves(batch.aux))
    for output, index in enumerate(sorted(batch.state), first_state):
        if output in verdict.counting:
            raise ValueError(
                f"The function assigns to {call.arguments.module_slots[index].name} a value that depends on the "
                "batch's size, but perex runs it on one example at a time. Update it outside the function."
            )
    pairs = zip(jax.tree.leaves(batch.aux), jax.tree.leaves(alone.aux), strict=False)
    return Checked(verdict.pooling, [_batch_axes(a.shape, b.shape, size) for a, b in pairs])


def _prove(call: Call, batch: _Trace, alone: _Trace, is_loss: bool, patient: bool) -> Verdict:
    inputs = [Input(s.batched, s.differentiated, s.is_key, jax.typeof(s.value).dtype == bool) for s in call.slots]
    how = call.how
    return prove(
        batch.jaxpr, alone.jaxpr, inputs,
        is_loss=is_loss, axis_name=how.axis_name, assume_independent=how.assume_independent, patient=patient,
    )  # fmt: skip


def _prove_for_small_batch(call: Call, alone: _Trace, is_loss: bool) -> Verdict:
    try:
        return _prove(call, _trace_batch(call, _SMALL_BATCH), alone, is_loss, patient=True)
    except TooLarge:
        raise ValueError(
            "The function flattens the batch axis together with millions of entries, which is more than perex can "
            "follow. Keep the batch axis apart, as in x.reshape(len(x), -1). " + ONE_EXAMPLE
        ) from None


def _kind(slot: Slot) -> str:
    if slot.is_key or (slot.batched and is_key(slot.value)):
        return "key"
    if slot.batched or slot.differentiated:
        return "data" if slot.batched else "parameter"
    return "keyword" if slot.name.startswith("keyword") else "other"


def _trace(call: Call, size: int | None) -> _Trace:
    jaxpr, types = call.trace(lambda xs: call.apply(xs), [call.type_of(slot, size) for slot in call.slots])
    return _Trace(jaxpr, *types)


def _trace_batch(call: Call, size: int) -> _Trace:
    try:
        return _trace(call, size)
    except Exception as error:
        failure = error
    try:
        _trace(call, call.size or 1)
    except Exception as error:
        error.add_note(f"perex called the function on a batch. {ONE_EXAMPLE}")
        if type(error).__name__ == "TraceContextError":
            error.add_note("Pass a Flax module that has state or Rngs as an argument, rather than closing over it.")
        raise
    raise _for_one_size_only(call) from failure


def _trace_alone(call: Call, size: int) -> _Trace:
    try:
        return _trace(call, 1)
    except Exception as error:
        raise _for_one_size_only(call) from error


def _likely_labels(call: Call) -> str:
    shared = [s.name for s in call.slots if _kind(s) == "keyword" and np.shape(s.value)[:1] == (call.size,)]
    return f"These look like such data: {', '.join(shared)}. " if shared else ""


def _for_one_size_only(call: Call) -> ValueError:
    return ValueError(
        f"The function works on this batch of {call.size}, but not on a batch of another size, and perex calls it on "
        f"a batch of one. {LABELS} {_likely_labels(call)}"
        "If the batch size is written into the function, take it from the data instead. A bare .squeeze() drops the "
        f"axis of a batch of one. {ONE_EXAMPLE}"
    )


def _batch_axes(shape: tuple[int, ...], alone: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The axes of length 1 that a batch of one has in place of the batch. None are left after a bare `.squeeze()`."""
    pairs = zip(shape, alone, strict=True) if len(shape) == len(alone) else ()
    return tuple(axis for axis, pair in enumerate(pairs) if pair == (size, 1))


def _check_output(shape: tuple[int, ...], batch: tuple[int, tuple[int, ...]] | None, is_loss: bool) -> None:
    """`batch` is its size, and the shape for a batch of one."""
    names = list(map(str, shape))
    if batch:
        size, alone = batch
        is_squeezed = len(alone) < len(shape) and shape[0] == size
        axes = (0,) if is_squeezed else _batch_axes(shape, alone, size)
        names = ["B" if axis in axes else name for axis, name in enumerate(names)]
    returned = f"The function returned shape [{', '.join(names)}] for {'a batch of B' if batch else 'one example'}"
    if is_loss and [n for n in names if n != "1"] not in ([], ["B"]):
        raise ValueError(
            f"{returned}, but a loss is a scalar or one value for each example. Sum or average over the other "
            f"axes, or use perex.jacobian for the gradient of each output. {ONE_EXAMPLE if batch else LABELS}"
        )
    if not is_loss and batch and (names[:1] != ["B"] or (shape[1:] != batch[1][1:] and shape[1:] != batch[1])):
        raise ValueError(f"{returned}, but this transform needs [B, ...], one output for each. {ONE_EXAMPLE}")
