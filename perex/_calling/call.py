"""One call of a transformed function: its options, and its arguments sorted out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

import jax
import jax.numpy as jnp

from perex._calling.arguments import Arguments, Slot, as_tuple, position
from perex._calling.batch import checked_mask, looks_like_key, mark_batch, mark_keys
from perex._calling.modules import is_module
from perex._graphs.explicit import trace
from perex._graphs.graph import nominal
from perex._graphs.resizing import is_indivisible, resized
from perex._mesh import manual_axes
from perex._numerics import check_count
from perex._tracing.program import BatchAxis


class Options(TypedDict, total=False):
    """The keyword options that every transform takes."""

    batch_argnums: int | Sequence[int] | None
    keep_batch_dim: bool
    microbatch_size: int | None
    axis_name: Any
    assume_independent: bool


@dataclass(frozen=True)
class Convention:
    fun: Callable[..., Any]
    argnums: Any = 0
    has_aux: bool = False
    batch_argnums: int | Sequence[int] | None = None
    keep_batch_dim: bool = True
    microbatch_size: int | None = None
    axis_name: Any = None
    assume_independent: bool = False

    def __new__(cls, *args: Any, **options: Any) -> Self:
        if unknown := sorted(options.keys() - {field.name for field in fields(cls)}):
            common = ", ".join(Options.__annotations__)
            raise TypeError(
                f"This transform has no option {unknown[0]}. The common options are {common}. Give example_mask= and "
                "your function's own keywords to the function that the transform returns."
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise TypeError(f"Expected a function such as loss(params, x, y), but got a {type(self.fun).__name__}.")
        size = self.microbatch_size
        if size is not None:
            check_count("microbatch_size", size, "None lets perex choose.")
        if size is not None and self.axis_name is not None:
            raise ValueError("With axis_name the examples interact, so microbatch_size cannot split them. Drop one.")

    def batch_positions(self, count: int) -> list[int]:
        if self.batch_argnums is not None:
            return [position(entry, count, "batch_argnums") for entry in as_tuple(self.batch_argnums)]
        named = [position(entry, count, "argnums") for entry in as_tuple(self.argnums)]
        return [i for i in range(count) if i not in named]

    def with_batch(self, args: Sequence[Any], batch: Any) -> tuple[Any, ...]:
        """`args` with another batch: one argument, or a tuple of them. Keys and modules stay."""
        places = [i for i in self.batch_positions(len(args)) if not (is_module(args[i]) or looks_like_key(args[i]))]
        is_several = isinstance(batch, tuple) and (len(places) > 1 or not isinstance(args[places[0]], tuple))
        new = batch if is_several else (batch,)
        if len(new) != len(places):
            raise ValueError(f"The second batch must be a tuple of {len(places)} arguments, like the first.")
        swapped = dict(zip(places, new, strict=True))
        return tuple(swapped.get(i, x) for i, x in enumerate(args))


class Call:
    def __init__(
        self, how: Convention, args: Sequence[Any], kwargs: dict[str, Any], unbatched: Iterable[int] = ()
    ) -> None:
        kwargs = dict(kwargs)
        mask = kwargs.pop("example_mask", None)
        self.how, self.arguments = how, Arguments(args, kwargs, how.argnums)
        self.slots = self.arguments.slots
        self._maps_over_batch = False  # whether the function was found to call `shard_map` over its batch
        self.batch_positions = [
            i for i in how.batch_positions(len(args)) if how.batch_argnums is not None or i not in unbatched
        ]
        mark_keys(self.arguments, self.batch_positions, self._trace_for_keys)
        true_size = mark_batch(self.arguments, self.batch_positions)
        (self.size,) = nominal([true_size])
        self.axis = BatchAxis(how.axis_name, self.size or 1)
        if how.axis_name is not None and self.size != true_size:
            raise ValueError(
                "With axis_name the whole batch runs at once, so its size cannot be symbolic. Fix the size."
            )
        shapes = [jax.typeof(slot.value).shape[slot.batched :] for slot in self.slots]
        self.has_symbolic_examples = any(shape != nominal(shape) for shape in shapes)
        if mask is not None and how.axis_name is not None:
            raise ValueError("With axis_name the examples interact, so example_mask cannot remove one. Drop one.")
        self.mask = None if mask is None else checked_mask(mask, true_size)
        # Inside shard_map, the gradient of a replicated parameter would be summed over devices.
        self.manual_axes = manual_axes(jax.typeof(slot.value) for slot in self.slots)

    def type_of(self, slot: Slot, batch: int | None) -> jax.ShapeDtypeStruct:
        """A slot's type for one example with no batch axis, or with no symbolic length for a batch of some size."""
        aval = jax.typeof(slot.value)
        shape = aval.shape[1:] if slot.batched else aval.shape
        if batch is not None:
            shape = nominal((batch, *shape) if slot.batched else shape)
        return abstract(aval, shape, self.manual_axes)

    def trace(self, fun: Callable[..., Any], *types: Any) -> tuple[Any, Any]:
        return trace(fun, *types, axis_env=self.axis.env)

    def apply(self, values: Sequence[Any]) -> tuple[Any, Any, dict[int, Any]]:
        """Calls the function with one value for each slot. Returns its output, its aux and the state it assigned."""
        if not self._maps_over_batch:
            try:
                return self._call(values)
            except ValueError as error:
                if not (is_indivisible(error) and self.how.keep_batch_dim):
                    raise
        self._maps_over_batch = True
        size = next(len(x) for slot, x in zip(self.slots, values, strict=True) if slot.batched)
        return resized(self._call, lambda n: [self.type_of(slot, n) for slot in self.slots], self.size, size)(values)

    def _call(self, values: Sequence[Any]) -> tuple[Any, Any, dict[int, Any]]:
        return self.arguments.call(self.how.fun, dict(zip(self.slots, values, strict=True)), self.how.has_aux)

    def apply_to_example(self, values: Sequence[Any]) -> tuple[Any, Any, dict[int, Any]]:
        """`apply`, for values with no batch axis."""
        pairs = zip(self.slots, values, strict=True)
        return self.apply([x[None] if slot.batched and self.how.keep_batch_dim else x for slot, x in pairs])

    def _trace_for_keys(self) -> Any:
        """Traces before the batch is known, so a function of one example gets a guess at it."""
        how = self.how

        def guess(slot: Slot) -> Any:
            aval = jax.typeof(slot.value)
            batched = (
                not how.keep_batch_dim and slot.position in self.batch_positions and not looks_like_key(slot.value)
            )
            return abstract(aval, aval.shape[batched:], frozenset())

        types = [guess(slot) for slot in self.slots]
        return trace(lambda xs: self.apply(xs)[0], types, axis_env=BatchAxis(how.axis_name, 1).env)[0]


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
