"""Runs a job over the batch, in microbatches."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.arguments import Structure
from perex._calling.batch import split_key
from perex._calling.combining import Parts
from perex._calling.example import ExampleTrace
from perex._calling.job import Job
from perex._calling.microbatch import Microbatch
from perex._calling.sizes import Sizes, sizes
from perex._chunks import add, scan_chunks
from perex._forms.examples import split_examples
from perex._graphs.graph import Value
from perex._mesh import vary
from perex._numerics import PyTree, first_where, is_key, leading
from perex._tracing.program import BatchAxis, Forward, Program


class Outcome(NamedTuple):
    result: PyTree
    values: Array  # the function's output for each example
    aux: PyTree
    state: PyTree  # what it assigned to


class _Examples(NamedTuple):
    """Everything that has an example axis."""

    arrays: list[Array]
    mask: Array | None


class _Common(NamedTuple):
    """What all microbatches of a call have in common."""

    program: Program
    prepared: dict[Value, Any]  # the shared arrays, and what was computed from them alone
    sizes: Sizes
    total: Array  # the examples that are not masked


class _Carried(NamedTuple):
    """What goes from one microbatch to the next."""

    added: PyTree
    latest: PyTree  # is the same for every microbatch

    def merge(self, other: "_Carried") -> "_Carried":
        return _Carried(add(self.added, other.added), other.latest)


@dataclass(frozen=True)
class Plan:
    """Everything static about a call. Equal plans compute the same function of their arrays."""

    job: Job
    trace: ExampleTrace
    structure: Structure
    axis: BatchAxis
    microbatch_size: int | None
    manual_axes: frozenset[str]

    def program(self) -> Program:
        batched = [role != "shared" for role in self.trace.roles]
        gradients, may_be_several = len(self.trace.types.gradients), self.job.cotangents.may_be_mapped
        has_one_cotangent = self.seeds == 1 and not (may_be_several or self.trace.has_output_axes)
        return Program.of(self.trace.jaxpr, batched, gradients, self.job.storage, self.axis, has_one_cotangent)

    @property
    def seeds(self) -> int:
        return 1 if self.trace.has_output_axes else self.job.cotangents.count(self.trace.types.output)

    def sizes(self, program: Program) -> Sizes:
        weights = sum(g.size * g.dtype.itemsize for g in self.trace.types.gradients)
        chosen = sizes(self.job, program, self.axis.size, self.seeds, weights)
        runs_whole = self.axis.name is not None or self.job.needs_whole_batch
        return chosen._replace(examples=self.axis.size if runs_whole else self.microbatch_size or chosen.examples)

    def run(self, arrays: list[Any], mask: Array | None, operands: tuple[PyTree, ...]) -> Outcome:
        common, examples = self._start(arrays, mask)
        step = partial(self._reduce, common, operands)
        carried, stacked = scan_chunks(step, examples, common.sizes.examples, _Carried.merge)
        if self.batch_size(arrays) == 0:
            stacked = jax.tree.map(lambda x: x[:0], stacked)
        (own, (values, *aux)), (rest_of_result, state) = stacked, carried.latest
        result = self.job.combiner.join(Parts(carried.added, rest_of_result.with_own(own)))
        return Outcome(result, values, aux, state)

    def whole_batch(self, arrays: list[Any], mask: Array | None) -> Microbatch:
        """All examples as one microbatch."""
        return self._microbatch(*self._start(arrays, mask))

    def batch_size(self, arrays: list[Any]) -> Any:
        return arrays[self.trace.roles.index("batch")].shape[0]

    def _start(self, arrays: list[Any], mask: Array | None) -> tuple[_Common, _Examples]:
        program, size = self.program(), self.batch_size(arrays)
        arrays = [x if isinstance(x, jax.Ref) else vary(jnp.asarray(x), self.manual_axes) for x in arrays]
        roles = zip(arrays, self.trace.roles, strict=True)
        own = [x if role == "batch" else split_key(x, size) for x, role in roles if role != "shared"]
        if size == 0:  # one masked example gives the results their shapes
            own, mask = [jnp.zeros_like(x, shape=(1, *x.shape[1:])) for x in own], jnp.zeros(1, bool)
        elif mask is not None:
            own = [_with_stand_ins(x, mask) for x in own]
        total = jnp.asarray(size, jnp.int32) if mask is None else mask.sum(dtype=jnp.int32)
        return _Common(program, program.prepare(arrays), self.sizes(program), total), _Examples(own, mask)

    def _reduce(self, common: _Common, operands: tuple[PyTree, ...], examples: _Examples, real: Array | None) -> Any:
        """One microbatch's part of the result. The examples that are not `real` only fill it up."""
        if real is not None:
            examples = examples._replace(mask=real if examples.mask is None else examples.mask & real)
        batch = self._microbatch(common, examples)
        added, concatenated = self.job.combiner.split(self.job.statistic(batch, *operands))
        state_start = len(batch.outputs) - len(self.trace.assigned)
        outputs, state = list(map(batch.masked, batch.outputs[:state_start])), batch.outputs[state_start:]
        split = split_examples(concatenated)
        return _Carried(added, (split._replace(own=None), state)), (split.own, outputs)

    def _microbatch(self, common: _Common, examples: _Examples) -> Microbatch:
        program, types = common.program, self.trace.types.gradients
        forward, seed_dtype = self._forward(common, examples), self.job.cotangents.seed_type.dtype
        return Microbatch(
            pull_terms=lambda seed: forward.pull(vary(jnp.asarray(seed, seed_dtype), self.manual_axes)),
            depends_on_seed=[[v in program.seeded for v in split_examples(terms).own] for terms in program.terms],
            dtypes=[g.dtype for g in types],
            shapes=[g.shape for g in types],
            biases=self.trace.biases,
            fill=self.structure.fill,
            outputs=forward.outputs,
            mask=examples.mask,
            keys=examples.arrays[-1] if self.trace.has_key else None,
            total=common.total,
            seeds=self.seeds,
            seeds_at_once=common.sizes.seeds,
            has_output_axes=self.trace.has_output_axes,
        )

    def _forward(self, common: _Common, examples: _Examples) -> Forward:
        assigned = self.trace.assigned
        try:
            return common.program.forward(common.prepared, examples.arrays, len(assigned))
        except ValueError as error:
            if not assigned or "out_axes" not in str(error):
                raise
            raise ValueError(
                f"The function assigns to {', '.join(name for _, name in assigned if name)}, with a value that "
                "differs between examples, so no one value can be stored. Return it with has_aux=True, or average "
                "it with a collective and pass axis_name."
            ) from None

    def with_job(self, **changes: Any) -> "Plan":
        """Another statistic of the same cotangents."""
        return replace(self, job=replace(self.job, **changes))


def _with_stand_ins(x: Array, mask: Array) -> Array:
    """Gives masked examples a real one's data, so that their NaNs reach no higher derivative."""
    return x if is_key(x) else jnp.where(leading(mask, x), x, first_where(mask, x))
