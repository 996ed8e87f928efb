"""What the estimates and the measurements have in common: which programs to compile, and where results go."""

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import jobs
from benchmarks.gpu import models
from benchmarks.models import Problem
from benchmarks.timing import write_results

RESULTS = Path(__file__).with_name("results.json")
JOBS = ("clip", "variance", "norms", "empirical", "sampled")
GRAD, PEREX = "jax.grad", "perex"
_MOST_GRADIENT_BYTES = 24e9  # of a peer's microbatch; its program takes two to three times as much


class Program(NamedTuple):
    """One contender for one job."""

    model: str
    dtype: str
    job: str
    size: int | None = None  # the microbatch of `vmap(grad)`; None is perex
    peer: str | None = None  # the name of a peer that is no JAX program

    @property
    def contender(self) -> str:
        if self.job == GRAD:
            return GRAD
        return self.peer or (f"vmap(grad) by {self.size}" if self.size else PEREX)

    def function(self, problem: Problem) -> Callable[..., Any]:
        """Takes `problem.args`."""

        def run(params: Any, frozen: Any, x: Any, y: Any) -> Any:
            inputs = jobs.Inputs(problem.apply(frozen), problem.loss(frozen), params, x, y)
            if self.job == GRAD:
                return jax.grad(inputs.loss)(params, x, y)
            return jobs.with_vmap(self.job, self.size, inputs) if self.size else jobs.with_perex(self.job, inputs)

        return run


def parser(description: str | None, peer_sizes: int) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--models", nargs="+", default=list(models.WORKLOADS), choices=list(models.WORKLOADS))
    found.add_argument("--dtypes", nargs="+", default=list(models.DTYPES), choices=list(models.DTYPES))
    found.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    found.add_argument("--peer-sizes", type=int, default=peer_sizes, help="how many microbatch sizes to try for vmap")
    found.add_argument("--record", action="store_true", help="store the figures in results.json")
    return found


def programs(options: argparse.Namespace) -> list[Program]:
    """Job by job, so that a run that is cut short has the main jobs of every model."""
    pairs = list(itertools.product(options.models, options.dtypes))
    sizes = {name: _peer_sizes(name)[: options.peer_sizes] for name in options.models}
    found = [Program(*pair, GRAD) for pair in pairs]
    for job, (name, dtype) in itertools.product(options.jobs, pairs):
        found += [Program(name, dtype, job, size) for size in (None, *sizes[name])]
    return found


def _peer_sizes(name: str) -> list[int]:
    """The largest microbatch that fits the card, then a quarter of it, and so on."""
    problem = models.build(name, "float32", abstract=True)
    size = problem.batch
    while size > 1 and jobs.held_bytes(problem, "clip", size) > _MOST_GRADIENT_BYTES:
        size //= 2
    return [size >> shift for shift in range(0, size.bit_length(), 2)]


def show(program: Program, figures: dict[str, float]) -> None:
    print(*program[:3], f"{program.contender}: {figures['ms']} ms, {figures['gb']} GB", sep="  ", flush=True)


def record(run: str, program: Program, figures: dict[str, float]) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results.setdefault(run, {}).setdefault(" ".join(program[:3]), {})[program.contender] = figures
    write_results(results, RESULTS)
