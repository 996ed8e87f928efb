"""Finds the microbatch size at which `vmap(grad)` does a job fastest."""

import itertools
import math
from functools import partial

from benchmarks import jobs
from benchmarks.models import Problem
from benchmarks.timing import Contender

_MOST_SUMMED_BYTES = 1e9  # of gradients in a microbatch; past that, one run can take minutes
# These add one product to the gradients of another job, and are fastest at its size.
_SAME_AS = {"gram": "dense", "ntk": "jacobian"}


def candidates(problem: Problem, job: str) -> list[int]:
    """1, 4, 16, ... and the whole batch."""
    sizes = [*itertools.takewhile(lambda n: n < problem.batch, (4**i for i in itertools.count())), problem.batch]
    most = math.inf if job in jobs.HOLD_ALL else _MOST_SUMMED_BYTES
    return [n for n in sizes if n == 1 or jobs.held_bytes(problem, job, n) <= most]


def fastest(problem: Problem, job: str, known: dict[str, int]) -> tuple[int, Contender]:
    """Tries ever larger sizes until one is slower. `known` holds the sizes found for this problem's other jobs."""
    sizes = [known[_SAME_AS[job]]] if _SAME_AS.get(job) in known else candidates(problem, job)
    tried: dict[int, Contender] = {}

    def seconds(size: int) -> float:
        return min(tried[size].times)

    slower = False
    for size in sizes:
        # Without a loop XLA can take another path, so the whole batch is tried in any case.
        if slower and size < problem.batch:
            continue
        best = min(map(seconds, tried), default=math.inf)
        tried[size] = contender = jobs.contender(problem, partial(jobs.with_vmap, job, size))
        contender.time()
        while len(sizes) > 1 and _needs_more(contender.times, best):
            contender.time()
        slower = seconds(size) > 1.1 * best
    known[job] = size = min(tried, key=seconds)
    return size, tried[size]


def _needs_more(times: list[float], best: float) -> bool:
    """A first run can be far slower than the rest. After that, only a close contender runs on."""
    if len(times) == 1:
        return times[0] < min(3 * best + 0.5, 3)
    return min(times) < 1.5 * best and sum(times[1:]) < 0.2
