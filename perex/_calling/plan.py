"""Traces one example's gradient, and runs a job over the batch in microbatches."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.arguments import Structure
from perex._calling.batch import split_key
from perex._calling.call import Call, abstract, check_real
from perex._calling.job import Gradients, Job
from perex._calling.messages import collective_refusal
from perex._calling.sizes import sizes
from perex._chunks import scan_chunks
from perex._forms.factored import Factored, split_examples
from perex._independence.collectives import across_devices
from perex._mesh import vary
from perex._numerics import PyTree, first_where, is_key, keep, leading
from perex._tracing.compat import named_axes, opened
from perex._tracing.fingerprint import fingerprint
from perex._tracing.forwarding import origins
from perex._tracing.graph import inline
from perex._tracing.program import Program, constants, without_constants


class Outcome(NamedTuple):
    result: PyTree
    values: Array
    aux: list[Array]
    state: list[Array]


@dataclass(frozen=True)
class Plan:
    """Everything static about a call. Equal plans compute the same function of their arrays."""

    job: Job
    code: Hashable
    roles: tuple[str, ...]  # of the jaxpr's constants and arguments: "batch", "key" or "shared"
    structure: Structure
    size: int
    microbatch_size: int | None
    axis_name: Any
    manual_axes: frozenset[str]
    state: tuple[tuple[int, str], ...]  # the module state that the function assigns to, and its names
    has_output_axes: bool
    jaxpr: Any = field(compare=False)
    types: Any = field(compare=False)  # of the gradients, the output and the aux

    @classmethod
    def of(cls, call: Call, job: Job, key: Array | None) -> tuple["Plan", list[Any]]:
        """The plan, and the arrays that the function closes over."""
        how, slots = call.how, call.slots
        places = [i for i, slot in enumerate(slots) if slot.differentiated]

        def example(values: list[Array], key: Array | None, seed: Array, unchanged: Collection[int] = ()) -> Any:
            def f(primals: list[Array]) -> Any:
                swapped = dict(zip(places, primals, strict=True))
                xs = [swapped.get(i, x) for i, x in enumerate(values)]
                xs = [x[None] if slot.batched and how.keep_batch_dim else x for slot, x in zip(slots, xs, strict=True)]
                try:
                    out, aux, state = call.apply(xs)
                except Exception as error:
                    error.add_note("perex calls the function on a batch of one. A bare .squeeze() drops that axis.")
                    raise
                check_real(out)
                shape = () if job.is_loss else out.shape[how.keep_batch_dim and out.shape[:1] == (1,) :]
                return out.reshape(shape), (aux, {i: x for i, x in state.items() if i not in unchanged})

            return job.differentiate(f, [values[i] for i in places], seed, key)

        key_type = None if key is None else abstract(jax.typeof(key), key.shape, call.manual_axes)
        seed_type = abstract(jax.typeof(jnp.int32(0)), (), call.manual_axes)
        arguments = [call.type_of(slot, None) for slot in slots], key_type, seed_type
        jaxpr, types = call.trace(example, *arguments)
        if unchanged := _handed_back(call, jaxpr, sorted(types[1][1][1])):
            jaxpr, types = call.trace(partial(example, unchanged=unchanged), *arguments)
        gradients, (output, (aux, state)) = types
        roles = ["shared"] * len(opened(jaxpr)[1])
        roles += ["key" if s.is_key else "batch" if s.batched else "shared" for s in slots] + ["key"] * (
            key is not None
        )
        has_output_axes = gradients[0].shape != call.type_of(slots[places[0]], None).shape
        modules = call.arguments.modules
        names = (
            tuple((i, "" if modules.is_stream_count(i) else modules.names[i]) for i in sorted(state)) if modules else ()
        )
        plan = cls(
            job, fingerprint(jaxpr), tuple(roles), call.arguments.structure, call.size, how.microbatch_size,
            how.axis_name, call.manual_axes, names, has_output_axes, without_constants(jaxpr), (gradients, output, aux),
        )  # fmt: skip
        return plan, constants(jaxpr)

    def check_collectives(self) -> None:
        """Refuses a function that sends the data of examples to other devices."""
        if not self.jaxpr.effects and not jax.sharding.get_abstract_mesh().manual_axes:
            return
        graph = inline(self.jaxpr, constants_as_inputs=True)
        own = [v for v, role in zip(graph.inputs, self.roles, strict=False) if role == "batch"]
        if step := across_devices(graph, own, graph.outputs[: len(self.types[0]) + 1], self.axis_name):
            raise collective_refusal(step, ", ".join(map(repr, named_axes(step))))

    def program(self) -> Program:
        batched = [role != "shared" for role in self.roles]
        return Program.of(self.jaxpr, batched, len(self.types[0]), (self.axis_name, self.size or 1))

    def sizes(self, program: Program) -> tuple[int, int]:
        """How many examples, and how many seeds, to run at a time."""
        gradients, output, _ = self.types
        total, seeds = self.size or 1, 1 if self.has_output_axes else self.job.seeds(output)
        size, at_once = sizes(self.job, program, total, seeds, sum(g.size * g.dtype.itemsize for g in gradients))
        return total if self.axis_name is not None else self.microbatch_size or size, at_once

    def run(self, arrays: list[Any], mask: Array | None, operands: tuple[PyTree, ...]) -> Outcome:
        job, program = self.job, self.program()
        gradient_types, output, _ = self.types
        size, seeds_at_once = self.sizes(program)
        arrays = [x if isinstance(x, jax.Ref) else vary(jnp.asarray(x), self.manual_axes) for x in arrays]
        own = {
            i: x if role == "batch" else split_key(x, self.size)
            for i, (x, role) in enumerate(zip(arrays, self.roles, strict=True))
            if role != "shared"
        }
        if not self.size:
            own, mask = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(1, *x.shape[1:])), own), jnp.zeros(1, bool)
        elif mask is not None:
            own = {i: _with_stand_in(x, mask) for i, x in own.items()}
        marks = jax.tree.map(lambda v: v in program.seeded, program.terms)
        by_seed = [Factored(False, t, g.shape, g.dtype) for t, g in zip(marks, gradient_types, strict=True)]  # type: ignore[arg-type]
        total = jnp.int32(self.size) if mask is None else mask.sum(dtype=jnp.int32)
        prepared = program.prepare(arrays)
        rebuild: Any = None

        def microbatch(chunk: tuple[dict[int, Array], Array | None], real: Array | None) -> Any:
            nonlocal rebuild
            own, mask = chunk
            count = len(jax.tree.leaves(own)[0])
            mask = real if mask is None else mask if real is None else mask & real
            valid = jnp.ones(count, bool) if mask is None else mask
            pull, outputs = self._forward(program, prepared, [own[i] for i in sorted(own)], count)

            def leaves(seed: Any) -> list[Factored]:
                terms = pull(vary(jnp.int32(seed), self.manual_axes))
                built = [Factored.build(t, valid, g.shape, g.dtype) for t, g in zip(terms, gradient_types, strict=True)]
                return built if mask is None else [leaf.with_deferred_mask(mask) for leaf in built]

            result = job.reduce(
                Gradients(
                    leaves, by_seed, self.structure.fill, output, seeds_at_once, count, total, self.has_output_axes
                ),
                *operands,
            )
            split = len(outputs) - len(self.state)
            per_example = outputs[:split] if mask is None else [keep(mask, x) for x in outputs[:split]]
            stacked, shared, rebuild = split_examples(None if job.merge else result)
            return (result if job.merge else None, shared, outputs[split:]), (stacked, per_example)

        def merge(a: Any, b: Any) -> Any:
            return job.merge(a[0], b[0]) if job.merge else None, *b[1:]

        (merged, shared, state), stacked = scan_chunks(microbatch, (own, mask), size, merge)
        stacked, (values, *aux) = jax.tree.map(lambda x: x[: self.size], stacked)
        return Outcome(merged if job.merge else rebuild(stacked, shared), values, aux, state)

    def _forward(self, program: Program, prepared: Any, batch: list[Array], count: int) -> Any:
        try:
            return program(prepared, batch, count, len(self.state))
        except ValueError as error:
            if not self.state or "out_axes" not in str(error):
                raise
            raise ValueError(
                f"The function assigns to {', '.join(name for _, name in self.state if name)}, with a value that "
                "differs between examples, so no one value can be stored. Return it with has_aux=True, or average "
                "it with a collective and pass axis_name."
            ) from None


def _handed_back(call: Call, jaxpr: Any, assigned: list[int]) -> set[int]:
    """Of the module state that was assigned to, and so ends the jaxpr's outputs, what only got its own value back."""
    modules = call.arguments.modules
    if modules is None or all(map(modules.is_stream_count, assigned)):
        return set()
    graph = inline(jaxpr, rules_too=True)
    sources, inputs = origins(graph), dict(zip(call.slots, graph.inputs, strict=False))
    outputs = zip(assigned, graph.outputs[-len(assigned) :], strict=True)
    return {i for i, v in outputs if v in sources and sources[v] is inputs.get(call.arguments.module_slots[i])}


def _with_stand_in(x: Array, mask: Array) -> Array:
    """Gives masked examples a real one's data, so that their NaNs reach no higher derivative."""
    return x if is_key(x) else jnp.where(leading(mask, x), x, first_where(mask, x))
