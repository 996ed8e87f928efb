"""Traces the gradient of one example."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from perex._analysis.biases import is_only_added
from perex._analysis.forwarding import origins
from perex._analysis.independence.collectives import across_devices
from perex._calling.arguments import Slot
from perex._calling.call import Call, abstract, check_real
from perex._calling.cotangents import Cotangents
from perex._calling.messages import collective_refusal
from perex._graphs.compat import constants, named_axes, without_constants
from perex._graphs.fingerprint import fingerprint
from perex._graphs.graph import inline
from perex._tracing.loops import with_counted_loops

Role = Literal["batch", "key", "shared"]  # an array is split along its first axis, split as a key, or not split


class Assigned(NamedTuple):
    """A piece of module state that the function assigns to."""

    index: int  # type: ignore[assignment]
    name: str  # empty for the count of a random stream


class Types(NamedTuple):
    gradients: list[Any]
    output: Any
    aux: Any


@dataclass(frozen=True)
class ExampleTrace:
    """The jaxpr takes the call's arrays, a key if there is one, and a seed. Equal traces compute the same function.

    It returns the gradients, the output, the aux and the assigned state.
    """

    code: Hashable
    roles: tuple[Role, ...]  # of its constants and arguments, but for the seed
    assigned: tuple[Assigned, ...]
    differentiated: tuple[int, ...]  # their places among those
    has_key: bool
    has_output_axes: bool  # whether the gradients are whole Jacobians
    jaxpr: Any = field(compare=False)
    types: Types = field(compare=False)

    @classmethod
    def of(cls, call: Call, cotangents: Cotangents, key: Array | None) -> tuple["ExampleTrace", list[Any]]:
        """The trace, and the arrays that the function closes over."""
        key_type = None if key is None else abstract(jax.typeof(key), key.shape, call.manual_axes)
        seed_type = abstract(cotangents.seed_type, cotangents.seed_type.shape, call.manual_axes)
        inputs = [call.type_of(slot, None) for slot in call.slots], key_type, seed_type
        jaxpr, (gradients, (output, (aux, state))) = call.trace(partial(_gradient, call, cotangents, ()), *inputs)
        if unchanged := _handed_back(call, jaxpr, sorted(state)):
            jaxpr, (_, (_, (_, state))) = call.trace(partial(_gradient, call, cotangents, unchanged), *inputs)
        if counted := with_counted_loops(jaxpr):
            jaxpr, _ = call.trace(lambda *xs: counted(*jax.tree.leaves(xs)), *inputs)
        closed_over: list[Role] = ["shared"] * len(constants(jaxpr))
        keys: list[Role] = [] if key is None else ["key"]
        trace = cls(
            code=fingerprint(jaxpr),
            roles=(*closed_over, *map(_role, call.slots), *keys),
            assigned=tuple(_assigned(call, index) for index in sorted(state)),
            differentiated=tuple(i for i, x in enumerate(call.slots, len(closed_over)) if x.differentiated),
            has_key=key is not None,
            has_output_axes=gradients[0].shape != call.type_of(call.arguments.wanted[0], None).shape,
            jaxpr=without_constants(jaxpr),
            types=Types(gradients, output, aux),
        )
        return trace, constants(jaxpr)

    def biases(self) -> list[bool]:
        """For each differentiated array, whether the function only adds it."""
        graph = inline(self.jaxpr, constants_as_inputs=True)
        return [is_only_added(graph, graph.inputs[i]) for i in self.differentiated]

    def check_collectives(self, axis_name: Any) -> None:
        """Refuses a function that sends the data of examples to other devices."""
        if not self.jaxpr.effects and not jax.sharding.get_abstract_mesh().manual_axes:
            return
        graph = inline(self.jaxpr, constants_as_inputs=True)
        own = [v for v, role in zip(graph.inputs, self.roles, strict=False) if role == "batch"]
        gradients_and_output = graph.outputs[: len(self.types.gradients) + 1]
        if step := across_devices(graph, own, gradients_and_output, axis_name):
            raise collective_refusal(step, ", ".join(map(repr, named_axes(step))))


def _gradient(
    call: Call, cotangents: Cotangents, unchanged: Collection[int], values: list[Array], key: Array | None, seed: Array
) -> Any:
    def example(primals: list[Array]) -> Any:
        try:
            out, aux, state = call.apply_to_example(call.arguments.with_primals(values, primals))
        except Exception as error:
            error.add_note("perex calls the function on a batch of one. A bare .squeeze() drops that axis.")
            raise
        check_real(out)
        has_batch_axis = call.how.keep_batch_dim and out.shape[:1] == (1,)
        shape = () if cotangents.is_loss else out.shape[1:] if has_batch_axis else out.shape
        return out.reshape(shape), (aux, {i: x for i, x in state.items() if i not in unchanged})

    return cotangents.differentiate(example, call.arguments.primals(values), seed, key)


def _role(slot: Slot) -> Role:
    return "key" if slot.is_key else "batch" if slot.batched else "shared"


def _assigned(call: Call, index: int) -> Assigned:
    modules = call.arguments.modules
    assert modules is not None
    return Assigned(index, "" if modules.is_stream_count(index) else modules.names[index])


def _handed_back(call: Call, jaxpr: Any, assigned: list[int]) -> set[int]:
    """Of the module state that was assigned to, and so ends the jaxpr's outputs, what only got its own value back."""
    modules = call.arguments.modules
    if modules is None or all(map(modules.is_stream_count, assigned)):
        return set()
    graph = inline(jaxpr, rules_too=True)
    sources, inputs = origins(graph), dict(zip(call.slots, graph.inputs, strict=False))
    outputs = zip(assigned, graph.outputs[-len(assigned) :], strict=True)
    return {i for i, v in outputs if v in sources and sources[v] is inputs.get(call.arguments.module_slots[i])}
