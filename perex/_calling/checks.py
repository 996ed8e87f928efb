"""Refuses a function whose examples have no gradients of their own, and says what to do."""

import warnings
from typing import Any

import jax
import numpy as np

from perex._calling.arguments import Slot
from perex._calling.call import Call
from perex._numerics import is_key
from perex._tracing.growth import SIZES, Fact, Unaligned, facts
from perex._tracing.mixing import analyse, counts_examples, first_fault

_WAYS_OUT = (
    "An example then has no gradient of its own. Use a layer that treats examples separately (GroupNorm, LayerNorm, "
    "or BatchNorm with running averages), compute batch statistics of the data before the call, or write the "
    "mixing as a collective and pass axis_name, as in nn.BatchNorm(axis_name='batch'). For a loss with in-batch "
    "negatives and sparse tables, use perex.sparse_grad."
)
_LABELS = (
    "Labels or other per-example data that are closed over or passed by keyword are shared by all examples: "
    "pass them as positional arguments."
)
_ONE_EXAMPLE = "If the function is written for one example with no batch axis, pass keep_batch_dim=False."
_MESSAGES = {
    "mixes": "The function mixes examples: {} pools over the batch, and the result flows back into each example. "
    + _WAYS_OUT,
    "statistic": "The function mixes examples: {} is not linear in statistics of the whole batch. Take them for "
    "each example, and average the result. Otherwise: " + _WAYS_OUT,
    "labels": "{} broadcasts one example against an array with an entry for each example. "
    + _LABELS
    + " If the array only happens to be as long as the batch, give it a leading axis of size 1.",
    "pairs": "The function mixes examples: {} computes a value for every pair of them. If that is an accidental "
    "broadcast, such as [B, 1] with [B], fix the shapes. Otherwise: " + _WAYS_OUT,
    "reorders": "The function mixes examples: {} moves values along the batch axis. " + _WAYS_OUT + " " + _ONE_EXAMPLE,
    "picks": "The function mixes examples: {} picks a fixed number of them from the batch. "
    + f"{_LABELS} {_ONE_EXAMPLE}",
    "slices": "{} cuts an array that all examples share to the length of the batch. " + _LABELS,
    "random": "{} draws random numbers from a key that perex cannot split, so all examples would share one dropout "
    "mask. Pass the key as an argument, as in loss(params, x, y, key=jax.random.key(0)), rather than closing over it.",
}


def check(call: Call, *, is_loss: bool) -> list[tuple[int, ...]]:
    """Raises if the function is unfit. Returns the batch axes of each leaf of its aux."""
    how = call.how
    (small, (out, aux, state)), (large, (other_out, other_aux, _)) = _probes(call)
    try:
        kinds = [facts(*_kind(slot)) for slot in call.slots]
        known = analyse((small, large), kinds, how.axis_name, alone_in=None if how.keep_batch_dim else call.size or 1)
        _refuse(first_fault(known[0]))
        for index, stored in zip(sorted(state), known[len(known) - len(state) :], strict=True):
            if counts_examples(stored):
                raise ValueError(
                    f"The function assigns to {call.arguments.module_slots[index].name} a value that depends on the "
                    "batch's size, but perex runs it on one example at a time. Update it outside the function."
                )
    except Unaligned:
        warnings.warn(
            "The function takes different steps for different batch sizes, so perex cannot check that its "
            "examples are independent. Each gradient is that of a batch of one. If the function loops over "
            "examples, write it for one example and pass keep_batch_dim=False.",
            stacklevel=2,
        )
    _check_output(out, other_out, how.keep_batch_dim, is_loss)
    pairs = zip(jax.tree.leaves(aux), jax.tree.leaves(other_aux), strict=False)
    return [tuple(i for i, sizes in enumerate(zip(a.shape, b.shape, strict=True)) if sizes == SIZES) for a, b in pairs]


def _kind(slot: Slot) -> list[str]:
    if slot.is_key or (slot.batched and is_key(slot.value)):
        return ["key"]
    return ["data"] * slot.batched + ["parameter"] * slot.differentiated or ["keyword"] * slot.name.startswith(
        "keyword"
    )


def _refuse(fault: Fact | None) -> None:
    if not (fault and fault.step):
        return
    # `lax.map(..., batch_size=)` cuts each size of batch in another place, which looks like picking.
    stack = fault.step.eqn.source_info.traceback
    if stack and any(frame.function_name == "_batch_and_remainder" for frame in stack.frames):
        raise Unaligned
    raise ValueError(_MESSAGES[fault.name].format(fault.step.where()))


def _probes(call: Call) -> list[tuple[Any, Any]]:
    """Traces of the function at two batch sizes."""

    def probe(batch: int | None) -> tuple[Any, Any]:
        return call.trace(lambda xs: call.apply(xs), [call.type_of(slot, batch) for slot in call.slots])

    if not call.how.keep_batch_dim:
        return [probe(None)] * 2
    try:
        return [probe(batch) for batch in SIZES]
    except Exception as error:
        failure = error
    try:
        probe(call.size)
    except Exception as error:
        error.add_note(f"perex called the function on a batch. {_ONE_EXAMPLE}")
        if type(error).__name__ == "TraceContextError":
            error.add_note("Pass a Flax module that has state or Rngs as an argument, rather than closing over it.")
        raise
    shared = [s.name for s in call.slots if _kind(s) == ["keyword"] and np.shape(s.value)[:1] == (call.size,)]
    raise ValueError(
        f"The function works on this batch of {call.size}, but not on a batch of another size. {_LABELS} "
        + (f"These look like such data: {', '.join(shared)}. " if shared else "")
        + f"If the batch size is written into the function, take it from the data instead. {_ONE_EXAMPLE}"
    ) from failure


def _check_output(out: Any, other: Any, batched: bool, is_loss: bool) -> None:
    shape = ["B" if pair == SIZES else str(pair[0]) for pair in zip(out.shape, other.shape, strict=True)]
    returned = f"The function returned shape [{', '.join(shape)}] for {'a batch of B' if batched else 'one example'}"
    if is_loss and [n for n in shape if n != "1"] not in ([], ["B"]):
        raise ValueError(
            f"{returned}, but a loss is a scalar or one value for each example. Sum or average over the other "
            f"axes, or use perex.jacobian for the gradient of each output. {_ONE_EXAMPLE if batched else _LABELS}"
        )
    if not is_loss and batched and (shape[:1] != ["B"] or out.shape[1:] != other.shape[1:]):
        raise ValueError(f"{returned}, but this transform needs [B, ...], one output for each. {_ONE_EXAMPLE}")
