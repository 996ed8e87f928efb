"""One call of a transformed function: its arguments sorted out, and the user's function checked."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from perex._calling.arguments import Arguments, Slot, as_tuple, position
from perex._calling.batch import checked_mask, mark_batch, mark_keys
from perex._calling.modules import is_module
from perex._mesh import manual_axes
from perex._numerics import is_key
from perex._tracing.explicit import trace
from perex._tracing.growth import SIZES, Unaligned, facts
from perex._tracing.mixing import first_fault
from perex._tracing.program import axis_env


class Options(TypedDict, total=False):
    """The keyword options that every transform takes."""

    batch_argnums: int | Sequence[int] | None
    keep_batch_dim: bool
    microbatch_size: int | None
    axis_name: Any


@dataclass(frozen=True)
class Convention:
    fun: Callable[..., Any]
    argnums: Any = 0
    has_aux: bool = False
    batch_argnums: int | Sequence[int] | None = None
    keep_batch_dim: bool = True
    microbatch_size: int | None = None
    axis_name: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise TypeError(f"Expected a function such as loss(params, x, y), but got a {type(self.fun).__name__}.")
        size = self.microbatch_size
        if size is not None and not (isinstance(size, (int, np.integer)) and size > 0):
            raise ValueError(f"microbatch_size must be a positive int, or None to let perex choose; got {size!r}.")
        if size is not None and self.axis_name is not None:
            raise ValueError("With axis_name the examples interact, so microbatch_size cannot split them. Drop one.")

    def batch_positions(self, count: int) -> list[int]:
        if self.batch_argnums is not None:
            return [position(entry, count, "batch_argnums") for entry in as_tuple(self.batch_argnums)]
        named = [position(entry, count, "argnums") for entry in as_tuple(self.argnums)]
        return [i for i in range(count) if i not in named]

    def with_batch(self, args: Sequence[Any], batch: Any) -> tuple[Any, ...]:
        """`args` with another batch: one argument, or a tuple of them. Keys and modules stay."""
        places = [
            i
            for i in self.batch_positions(len(args))
            if not (is_module(args[i]) or (is_key(args[i]) and not args[i].ndim))
        ]
        new = (
            batch
            if isinstance(batch, tuple) and (len(places) > 1 or not isinstance(args[places[0]], tuple))
            else (batch,)
        )
        if len(new) != len(places):
            raise ValueError(f"The second batch must be a tuple of {len(places)} arguments, like the first.")
        swapped = dict(zip(places, new, strict=True))
        return tuple(swapped.get(i, x) for i, x in enumerate(args))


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
    "pairs": "The function mixes examples: {} computes a value for every pair of them. If that is an accidental "
    "broadcast, such as [B, 1] with [B], fix the shapes. Otherwise: " + _WAYS_OUT,
    "reorders": "The function mixes examples: {} moves values along the batch axis. " + _WAYS_OUT + " " + _ONE_EXAMPLE,
    "picks": "The function mixes examples: {} picks a fixed number of them from the batch. "
    + f"{_LABELS} {_ONE_EXAMPLE}",
    "slices": "{} cuts an array that all examples share to the length of the batch. " + _LABELS,
    "random": "{} draws random numbers from a key that perex cannot split, so all examples would share one dropout "
    "mask. Pass the key as an argument, as in loss(params, x, y, key=jax.random.key(0)), rather than closing over it.",
}


class Call:
    def __init__(
        self, how: Convention, args: Sequence[Any], kwargs: dict[str, Any], unbatched: Iterable[int] = ()
    ) -> None:
        kwargs = dict(kwargs)
        mask = kwargs.pop("example_mask", None)
        self.how, self.arguments = how, Arguments(args, kwargs, how.argnums)
        self.slots = self.arguments.slots
        self.batch_positions = [
            i for i in how.batch_positions(len(args)) if how.batch_argnums is not None or i not in unbatched
        ]
        mark_keys(self.arguments, self._trace_for_keys)
        self.size = mark_batch(self.arguments, self.batch_positions)
        if mask is not None and how.axis_name is not None:
            raise ValueError("With axis_name the examples interact, so example_mask cannot remove one. Drop one.")
        self.mask = None if mask is None else checked_mask(mask, self.size)
        # Inside shard_map, the gradient of a replicated parameter would be summed over devices.
        self.manual_axes = manual_axes(jax.typeof(slot.value) for slot in self.slots)

    def type_of(self, slot: Slot, batch: int | None) -> jax.ShapeDtypeStruct:
        """A slot's type for a batch of some size, or for one example with no batch axis."""
        aval = jax.typeof(slot.value)
        shape = (*(() if batch is None else (batch,)), *aval.shape[1:]) if slot.batched else aval.shape
        return abstract(aval, shape, self.manual_axes)

    def trace(self, fun: Callable[..., Any], *types: Any) -> tuple[Any, Any]:
        return trace(fun, *types, axis_env=axis_env(self.how.axis_name, self.size or 1))

    def apply(self, values: Sequence[Any]) -> tuple[Any, Any, dict[int, Any]]:
        return self.arguments.call(self.how.fun, dict(zip(self.slots, values, strict=True)), self.how.has_aux)

    def _trace_for_keys(self) -> Any:
        """Traces before the batch is known, so a function of one example gets a guess at it."""
        how = self.how

        def guess(slot: Slot) -> Any:
            aval = jax.typeof(slot.value)
            maybe_key = aval.shape == (2,) and aval.dtype == jnp.uint32
            batched = not how.keep_batch_dim and slot.position in self.batch_positions and not maybe_key
            return abstract(aval, aval.shape[batched:], frozenset())

        types = [guess(slot) for slot in self.slots]
        return trace(lambda xs: self.apply(xs)[0], types, axis_env=axis_env(how.axis_name, 1))[0]

    def _probe(self, batch: int | None) -> tuple[Any, Any]:
        return self.trace(lambda xs: self.apply(xs)[:2], [self.type_of(slot, batch) for slot in self.slots])

    def _probes(self) -> list[tuple[Any, Any]]:
        if not self.how.keep_batch_dim:
            return [self._probe(None)] * 2
        try:
            return [self._probe(batch) for batch in SIZES]
        except Exception as error:
            failure = error
        try:
            self._probe(self.size)
        except Exception as error:
            error.add_note(f"perex called the function on a batch. {_ONE_EXAMPLE}")
            raise
        shared = [
            s.name for s in self.slots if not (s.batched or s.differentiated) and np.shape(s.value)[:1] == (self.size,)
        ]
        raise ValueError(
            f"The function works on this batch of {self.size}, but not on a batch of another size. {_LABELS} "
            + (f"These look like such data: {', '.join(shared)}. " if shared else "")
            + f"If the batch size is written into the function, take it from the data instead. {_ONE_EXAMPLE}"
        ) from failure

    def check(self, *, is_loss: bool) -> list[tuple[int, ...]]:
        """Refuses a function whose examples are not independent. Returns the batch axes of each aux leaf."""
        (small, (out, aux)), (large, (other_out, other_aux)) = self._probes()
        kinds = [facts(*_kind(slot)) for slot in self.slots]
        try:
            fault = first_fault((small, large), kinds, self.how.axis_name, one_example=not self.how.keep_batch_dim)
        except Unaligned:
            fault = None
            warnings.warn(
                "The function takes different steps for different batch sizes, so perex cannot check that its "
                "examples are independent. Each gradient is that of a batch of one. If the function loops over "
                "examples, write it for one example and pass keep_batch_dim=False.",
                stacklevel=2,
            )
        if fault and fault.step:
            raise ValueError(_MESSAGES[fault.name].format(fault.step.where()))
        self._check_output(out, other_out, is_loss)
        pairs = zip(jax.tree.leaves(aux), jax.tree.leaves(other_aux), strict=False)
        return [
            tuple(i for i, sizes in enumerate(zip(a.shape, b.shape, strict=True)) if sizes == SIZES) for a, b in pairs
        ]

    def _check_output(self, out: Any, other: Any, is_loss: bool) -> None:
        shape = ["B" if pair == SIZES else str(pair[0]) for pair in zip(out.shape, other.shape, strict=True)]
        returned = f"The function returned shape [{', '.join(shape)}] for "
        returned += "a batch of B" if self.how.keep_batch_dim else "one example"
        if is_loss and [n for n in shape if n != "1"] not in ([], ["B"]):
            raise ValueError(
                f"{returned}, but a loss is a scalar or one value for each example. Sum or average over the other "
                "axes, or use perex.jacobian for the gradient of each output. "
                + (_ONE_EXAMPLE if self.how.keep_batch_dim else _LABELS)
            )
        if not is_loss and self.how.keep_batch_dim and (shape[:1] != ["B"] or out.shape[1:] != other.shape[1:]):
            raise ValueError(f"{returned}, but this transform needs [B, ...], one output for each. {_ONE_EXAMPLE}")


def check_real(out: Any) -> None:
    if not jnp.issubdtype(out.dtype, jnp.floating):
        raise TypeError(
            f"The function returned {out.dtype}, but gradients need a real floating-point output. For a "
            "holomorphic function, return its real part: the gradient is then its complex derivative."
        )


def abstract(aval: Any, shape: tuple[int, ...], varying: frozenset[str]) -> jax.ShapeDtypeStruct:
    if not varying:
        return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    kind = jax.sharding.ManualAxisType(varying=varying)
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding, manual_axis_type=kind)


def _kind(slot: Slot) -> list[str]:
    if slot.is_key or (slot.batched and is_key(slot.value)):
        return ["key"]
    return ["data"] * slot.batched + ["parameter"] * slot.differentiated
