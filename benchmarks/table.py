"""Times every job on every model beside its peers: `python -m benchmarks.table [--quick]`."""

import argparse
import importlib.util
import itertools
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import jobs, microbatch
from benchmarks.models import WORKLOADS, Problem
from benchmarks.timing import Contender, interleave, record

QUICK = {"models": ["mlp", "cnn", "gpt", "bag"], "jobs": ["norms", "clip"], "batches": ["large"]}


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


def peers(problem: Problem, job: str, search: microbatch.Search) -> dict[str, Contender]:
    make, found = partial(jobs.contender, problem), {}
    all_fit = jobs.held_bytes(problem, job, problem.batch) <= jobs.MOST_BYTES
    if all_fit or job not in jobs.HOLD_ALL:
        size, by_vmap = search.fastest(job)
        found["vmap(grad)" if size == problem.batch else f"vmap(grad) by {size}"] = by_vmap
    if job == "covariance":
        found["jvp and vjp"] = make(jobs.with_jvp)
    if problem.name in QUICK["models"] and job in QUICK["jobs"]:
        found["optax.microbatching"] = make(partial(jobs.with_optax, job, size))
        if job == "clip" and importlib.util.find_spec("jax_privacy"):
            found["jax_privacy"] = make(partial(jobs.with_jax_privacy, size))
    if importlib.util.find_spec("torch"):
        from benchmarks import torch_peers

        found |= torch_peers.peers(problem, job, dense_fits=all_fit)
    return found


def cell(problem: Problem, job: str, grad: Contender, others: dict[str, Contender]) -> dict[str, Any]:
    contenders = {"perex": jobs.contender(problem, partial(jobs.with_perex, job)), **others}
    for other in others.values():
        other.times, other.compile_s = [], None  # the search's runs do not count
    _check(job, contenders)
    if job in ("dense", "jacobian"):
        contenders["write"] = jobs.contender(problem, partial(jobs.write_only, job))
    grad.times.clear()
    return interleave({"jax.grad": grad, **contenders})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--jobs", nargs="+", default=jobs.JOBS, choices=jobs.JOBS)
    parser.add_argument("--batches", nargs="+", default=["large", "small"], choices=["large", "small"])
    parser.add_argument("--quick", action="store_true", help="norms and clipping on the four main models")
    parser.add_argument("--no-peers", action="store_true", help="only perex and jax.grad, for tuning")
    parser.add_argument("--record", action="store_true", help="store the figures in results.json")
    options = parser.parse_args()
    vars(options).update(QUICK if options.quick else {})
    for name, which in itertools.product(options.models, options.batches):
        problem = Problem.build(name, WORKLOADS[name].batches[which == "large"])
        grad = jobs.contender(problem, lambda i: jax.grad(i.loss)(i.params, i.x, i.y))
        search = microbatch.Search(problem)
        for job in options.jobs:
            if jobs.is_left_out(problem, job):
                continue
            figures = cell(problem, job, grad, {} if options.no_peers else peers(problem, job, search))
            shown = (f"{peer} {f['ms']} ms, {f['peak_mb']} MB, {f['compile_s'] or 0} s" for peer, f in figures.items())
            ratio = figures["perex"]["ms"] / figures["jax.grad"]["ms"]
            print(f"{name} B={problem.batch} {job}: {ratio:.2f}× jax.grad", *shown, sep=" | ", flush=True)
            if options.record:
                record("table", {f"{name} {problem.batch} {job}": figures})
        jax.clear_caches()


if __name__ == "__main__":
    main()
