"""Times every job on every model beside its peers: `python -m benchmarks.table [--quick]`."""

import argparse
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import jobs
from benchmarks.models import WORKLOADS, Problem
from benchmarks.timing import Contender, interleave, jitted, record

MOST_BYTES = 4e9  # of per-example gradients that a contender may hold at once
SMALL_BATCH_JOBS = ("clip",)  # and for the MLP, those whose peers fit in memory only there
QUICK = {"models": ["mlp", "cnn", "gpt", "bag"], "jobs": ["norms", "clip"], "large_only": True}


def _contender(problem: Problem, fun: Callable[[jobs.Inputs], Any]) -> Contender:
    def run(params: Any, frozen: Any, x: Any, y: Any) -> Any:
        return fun(jobs.Inputs(problem.apply(frozen), problem.loss(frozen), params, x, y))

    return jitted(run, *problem.args)


def _bytes(problem: Problem, job: str, examples: int) -> int:
    return 4 * problem.parameters * examples * (10 if job in jobs.OF_EACH_OUTPUT else 1)


def best_microbatch(problem: Problem) -> int:
    """The fastest for clipping by `vmap(grad)`: 1, 4, 16, ... until it gets slower, or the whole batch."""

    def ms(size: int) -> float:
        contender = _contender(problem, partial(jobs.with_vmap, "clip", size))
        contender.time()
        hopeless = 1000 * contender.times[0] > 3 * min(found.values(), default=math.inf) + 50
        return math.inf if hopeless else interleave({"": contender}, 1)[""]["ms"]

    found: dict[int, float] = {}
    if _bytes(problem, "clip", problem.batch) <= 1e9:
        found[problem.batch] = ms(problem.batch)
    size, previous = 1, math.inf
    while size < problem.batch and _bytes(problem, "clip", size) <= MOST_BYTES:
        found[size] = ms(size)
        if found[size] >= 1.2 * previous:
            break
        size, previous = 4 * size, found[size]
    return min(found, key=found.__getitem__)


def _signature(job: str, result: Any) -> np.ndarray:
    """Sums that do not depend on how a library lays out its parameters."""
    arrays = [np.asarray(x.detach().cpu() if hasattr(x, "detach") else x).ravel() for x in jax.tree.leaves(result)]
    if job in ("norms", "gram", "ntk"):
        return arrays[0]
    pieces = [x[i : i + 2**20] for x in arrays for i in range(0, x.size, 2**20)]
    size = sum(float(np.sum(x * x)) for x in pieces) ** 0.5, sum(float(np.abs(x).sum()) for x in pieces)
    return np.array(size[:1] if job == "projection" else size[1:] if job == "sampled" else size)


def _check(job: str, contenders: dict[str, Contender]) -> None:
    """Random results can only agree in size."""
    expected = _signature(job, contenders["perex"].time())
    for name, contender in list(contenders.items())[1:]:
        got = _signature(job, contender.time())
        scale = np.abs(expected).max() if job in ("gram", "ntk") else 0
        tolerance = 0.5 if job in ("sampled", "projection") else 5e-3
        np.testing.assert_allclose(got, expected, tolerance, tolerance * scale, err_msg=f"{name} disagrees on {job}")


def cell(problem: Problem, job: str, size: int | None, grad: Contender) -> dict[str, Any] | None:
    """`size` is the peers' microbatch size, or None to leave the peers out."""
    held = _bytes(problem, job, problem.batch)
    all_fit = held <= MOST_BYTES
    if (job in jobs.OF_EACH_OUTPUT and problem.args[3].ndim > 1) or (job in ("dense", "jacobian") and not all_fit):
        return None
    make = partial(_contender, problem)
    contenders = {"perex": make(partial(jobs.with_perex, job))}
    if size:
        main_cell = problem.name in QUICK["models"] and problem.batch == WORKLOADS[problem.name].batches[1]
        # Past the cache, the whole batch at once is never the fastest way to a sum, and can take minutes.
        if all_fit and (job in jobs.HOLD_ALL or (main_cell and job in QUICK["jobs"] and held < 3e9) or held < 3e7):
            contenders["vmap(grad)"] = make(partial(jobs.with_vmap, job, problem.batch))
        if job not in jobs.HOLD_ALL or (job == "dense" and main_cell):
            contenders["vmap(grad)" if size == problem.batch else f"vmap(grad) by {size}"] = make(
                partial(jobs.with_vmap, job, size)
            )
        if job == "covariance":
            contenders["jvp and vjp"] = make(jobs.with_jvp)
        if main_cell and job in QUICK["jobs"]:
            contenders["optax.microbatching"] = make(partial(jobs.with_optax, job, size))
        if main_cell and job == "clip" and importlib.util.find_spec("jax_privacy"):
            contenders["jax_privacy"] = make(partial(jobs.with_jax_privacy, size))
        if importlib.util.find_spec("torch"):
            from benchmarks import torch_peers

            contenders |= torch_peers.peers(problem, job, dense_fits=all_fit)
    _check(job, contenders)
    if job in ("dense", "jacobian"):
        contenders["write"] = make(partial(jobs.write_only, job))
    grad.times.clear()
    return interleave({"jax.grad": grad, **contenders})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--jobs", nargs="+", default=jobs.JOBS, choices=jobs.JOBS)
    parser.add_argument("--quick", action="store_true", help="norms and clipping on the four main models")
    parser.add_argument("--large-only", action="store_true", help="leave out the small batches")
    parser.add_argument("--no-peers", action="store_true", help="only perex and jax.grad, for tuning")
    parser.add_argument("--record", action="store_true", help="store the figures in results.json")
    options = parser.parse_args()
    vars(options).update(QUICK if options.quick else {})
    for name in options.models:
        small, large = WORKLOADS[name].batches
        for batch in (large,) if options.large_only or options.no_peers else (large, small):
            problem = Problem.build(name, batch)
            grad = _contender(problem, lambda i: jax.grad(i.loss)(i.params, i.x, i.y))
            if batch == large:
                size = None if options.no_peers else best_microbatch(problem)
            size = size and min(size, batch)
            few = (*SMALL_BATCH_JOBS, *(("jacobian", "ntk") if name == "mlp" else ()))
            for job in (job for job in options.jobs if batch == large or job in few):
                if figures := cell(problem, job, size, grad):
                    shown = (
                        f"{peer} {f['ms']} ms, {f['peak_mb']} MB, {f['compile_s'] or 0} s"
                        for peer, f in figures.items()
                    )
                    ratio = figures["perex"]["ms"] / figures["jax.grad"]["ms"]
                    print(f"{name} B={batch} {job}: {ratio:.2f}× jax.grad", *shown, sep=" | ", flush=True)
                    if options.record:
                        record("table", {f"{name} {batch} {job}": figures})
            jax.clear_caches()


if __name__ == "__main__":
    main()
