"""Chooses how many examples to run at a time, from the shapes in the program."""

import math
from typing import NamedTuple

from perex._calling.job import Job
from perex._chunks import chunk_size
from perex._tracing.program import Program
from perex._tuning import current

_MOST_MEMORY = 1.25  # times that of `jax.grad`, up to which an accelerator runs any batch whole
_WEIGHT_COPIES = 3  # a loop over microbatches holds the running result, one microbatch's, and their sum
_MOST_MEMORY_ON_CPU = 1.5
_FIXED_COSTS = 3  # a microbatch should take so many times its fixed cost
_FACTOR_COPIES = 3  # returned factors are written by each microbatch, stacked, and put in order
_LARGE_SCRATCH = 64  # times the working memory


class Sizes(NamedTuple):
    """How many to run at a time."""

    examples: int
    seeds: int


def sizes(job: Job, program: Program, examples: int, seeds: int, weights: int) -> Sizes:
    """`weights` is one gradient's bytes."""
    choose = _for_cache if current().fits_cache else _for_large_kernels
    return choose(job, program, examples, seeds, weights)


def _for_cache(job: Job, program: Program, examples: int, seeds: int, weights: int) -> Sizes:
    working = current().working_bytes
    # A microbatch has a fixed cost, and adds to a sum the size of the weights. It should be a few times
    # larger than that, but within a bound on memory, relative to a plain gradient of the whole batch.
    worthwhile = _FIXED_COSTS * (program.graph.fixed_bytes(program.varying) + weights)
    most = int(_MOST_MEMORY_ON_CPU * examples * program.plain_bytes) + weights // 2
    budget = max(working, min(worthwhile, most))
    # Microbatches copy their results, which is only worth it if that saves more scratch.
    copied = seeds * {None: 0, "factors": _FACTOR_COPIES * program.factor_bytes, "arrays": weights}[job.returns]
    if copied > program.example_bytes(seeds):
        budget = max(budget, _LARGE_SCRATCH * working)
    budget = min(budget, _room(weights))
    at_once = max(1, min(seeds, budget // max(program.graph.peak_bytes(program.seeded), 1)))
    each = program.example_bytes(at_once) + (0 if job.returns else 2 * at_once * program.stacked_bytes)
    return Sizes(_within(budget, examples, each, weights), at_once)


def _for_large_kernels(job: Job, program: Program, examples: int, seeds: int, weights: int) -> Sizes:
    tuning = current()
    on_device = math.ceil(examples / tuning.devices)
    plain = on_device * program.plain_bytes + weights
    budget = min(max(tuning.whole_batch_bytes, int(_MOST_MEMORY * plain)), _room(weights))
    at_once = max(1, min(seeds, budget // max(on_device * program.graph.peak_bytes(program.seeded), 1)))
    return Sizes(_within(budget, examples, program.example_bytes(at_once), weights), at_once)


def _room(weights: int) -> int:
    """What is left of the device's memory for a microbatch, beside the results and a statistic's own scratch."""
    tuning = current()
    return max(tuning.memory - tuning.working_bytes - _WEIGHT_COPIES * weights, tuning.memory // 8, 1)


def _within(budget: int, examples: int, bytes_each: int, weights: int) -> int:
    saves_nothing = examples * bytes_each <= min(_WEIGHT_COPIES * weights, current().memory)
    return examples if saves_nothing else chunk_size(examples, bytes_each, budget)
