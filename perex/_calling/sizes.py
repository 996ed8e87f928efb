"""Chooses how many examples to run at a time, from the shapes in the program."""

from perex._calling.job import Job
from perex._chunks import chunk_size, working_bytes
from perex._tracing.program import Program


def sizes(job: Job, program: Program, examples: int, seeds: int, weights: int) -> tuple[int, int]:
    """How many of the examples, and of their seeds, to run at a time. `weights` is one gradient's bytes."""
    # A microbatch has a fixed cost, and adds to a sum the size of the weights. It should be a few times
    # larger than that, but within 1.5 times the memory of a plain gradient of the whole batch.
    worthwhile = 3 * (program.graph.fixed_bytes(program.varying) + weights)
    budget = max(working_bytes(), min(worthwhile, (3 * examples * program.plain_bytes + weights) // 2))
    # Microbatches copy their results, which is only worth it if that saves more scratch.
    copied = seeds * {None: 0, "factors": 3 * program.factor_bytes, "arrays": weights}[job.keeps]
    if copied > program.example_bytes(seeds):
        budget = max(budget, 64 * working_bytes())
    at_once = max(1, min(seeds, budget // max(program.graph.peak_bytes(program.seeded), 1)))
    each = program.example_bytes(at_once) + (0 if job.keeps else 2 * at_once * program.stacked_bytes)
    # A loop over microbatches needs a few arrays the size of the weights, so it may save nothing.
    return examples if examples * each <= 3 * weights else chunk_size(examples, each, budget), at_once
