"""Finds the microbatch size at which `vmap(grad)` does a job fastest."""

import itertools
import math
from dataclasses import dataclass, field
from functools import partial

from benchmarks import jobs
from benchmarks.models import Problem
from benchmarks.timing import Contender

_MOST_SUMMED_BYTES = 1e9  # of gradients in a microbatch; past that, one run can take minutes
_HOPELESS = 3  # a size that takes so many times the best, and a second more, is left out of later jobs
# These add one product to the gradients of another job, and are fastest at its size.
_SAME_AS = {"gram": "dense", "ntk": "jacobian"}


def candidates(problem: Problem, job: str) -> list[int]:
    """1, 4, 16, ... and the whole batch."""
    sizes = [*itertools.takewhile(lambda n: n < problem.batch, (4**i for i in itertools.count())), problem.batch]
    most = math.inf if job in jobs.HOLD_ALL else _MOST_SUMMED_BYTES
    return [n for n in sizes if n == 1 or jobs.held_bytes(problem, job, n) <= most]


@dataclass
class Search:
    """The search on one problem. What it learns from one job shortens it for the next."""

    problem: Problem
    found: dict[str, int] = field(default_factory=dict)
    hopeless: set[int] = field(default_factory=set)

    def fastest(self, job: str) -> tuple[int, Contender]:
        """Tries ever larger sizes until one is slower, and the whole batch."""
        batch, sizes = self.problem.batch, candidates(self.problem, job)
        if _SAME_AS.get(job) in self.found:
            sizes = [self.found[_SAME_AS[job]]]
        sizes = [size for size in sizes if size not in self.hopeless] or sizes[:1]
        tried: dict[int, Contender] = {}

        def seconds(size: int) -> float:
            return min(tried[size].times, default=0)

        slower = False
        for size in sizes:
            if slower and size < batch:
                continue
            best = min(map(seconds, tried), default=math.inf)
            tried[size] = contender = jobs.contender(self.problem, partial(jobs.with_vmap, job, size))
            while len(sizes) > 1 and (not contender.times or _needs_more(contender.times, best)):
                contender.time()
            slower = seconds(size) > 1.1 * best
        self.found[job] = size = min(tried, key=seconds)
        self.hopeless.update(other for other in tried if seconds(other) > _HOPELESS * seconds(size) + 1)
        return size, tried[size]


def _needs_more(times: list[float], best: float) -> bool:
    """A first run can be far slower than the rest. After that, only a close contender runs on."""
    if len(times) == 1:
        return times[0] < min(3 * best + 0.5, 3)
    return min(times) < 1.5 * best and sum(times[1:]) < 0.2
