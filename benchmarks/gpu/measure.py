"""Times the full-size jobs on this machine's GPU, beside the peers: `make bench-gpu WITH=cuda`.

Other processes compile the programs side by side. They have all ended before the first one is timed.
"""

import importlib.util
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the compiling processes share the card

import jax
import jax.extend
from jax.experimental import serialize_executable

from benchmarks.gpu import cells, models
from benchmarks.gpu.cells import Program

_COMPILING_SHARE = 0.65  # of the time allowed
_RUNS = 5


def _compile(program: Program, batch: int | None) -> Any:
    problem = models.build(program.model, program.dtype, abstract=True, batch=batch)
    return serialize_executable.serialize(jax.jit(program.function(problem)).lower(*problem.args).compile())


def _compile_all(programs: list[Program], batch: int | None, workers: int, deadline: float) -> dict[Program, Any]:
    found = {}
    with multiprocessing.get_context("spawn").Pool(workers) as pool:  # leaving it ends the workers
        pending = {program: pool.apply_async(_compile, (program, batch)) for program in programs}
        for program, result in pending.items():
            try:
                found[program] = result.get(max(deadline - time.monotonic(), 0))
            except (multiprocessing.TimeoutError, jax.errors.JaxRuntimeError) as error:
                print(*program[:3], program.contender, "was not compiled:", str(error)[:100] or "out of time")
    return found


def _median_ms(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(1 + _RUNS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times[1:]), 2)


def _time(serialized: Any, args: Any) -> dict[str, float]:
    compiled = serialize_executable.deserialize_and_load(*serialized, execution_devices=jax.devices()[:1])
    memory = compiled.memory_analysis()
    gb = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e9
    return {"ms": _median_ms(lambda: jax.block_until_ready(compiled(*args))), "gb": round(gb, 2)}


def main() -> None:
    parser = cells.parser(__doc__, peer_sizes=2)
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is left out, and named")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--batch", type=int, help="another batch size, to try the command on a small machine")
    options, start = parser.parse_args(), time.monotonic()
    programs = [p for p in cells.programs(options) if not (options.batch and p.size and options.batch % p.size)]
    compiled = _compile_all(programs, options.batch, options.workers, start + 60 * options.minutes * _COMPILING_SHARE)
    run = f"{jax.devices()[0].device_kind}, measured on JAX {jax.__version__}"

    def report(program: Program, figures: Callable[[], dict[str, float]]) -> None:
        if time.monotonic() > start + 60 * options.minutes:
            return print(*program[:3], program.contender, "was not timed: out of time")
        try:
            found = figures()
        except RuntimeError as error:  # both JAX and PyTorch run out of memory with one
            return print(*program[:3], program.contender, "did not run:", str(error)[:100])
        cells.show(program, found)
        if options.record:
            cells.record(run, program, found)

    for pair, group in itertools.groupby(sorted(compiled, key=lambda p: p[:2]), lambda p: p[:2]):
        problem = models.build(*pair, abstract=False, batch=options.batch)
        for program in group:
            report(program, lambda p=program, args=problem.args: _time(compiled[p], args))
    if "clip" in options.jobs and importlib.util.find_spec("opacus"):
        del problem
        jax.extend.backend.clear_backends()  # hands the card's memory over to PyTorch
        from benchmarks.gpu import opacus_peers

        for name, dtype, mode in itertools.product(options.models, options.dtypes, opacus_peers.MODES):
            if name in opacus_peers.MODELS:
                step = opacus_peers.Step(name, dtype, mode, options.batch)
                report(Program(name, dtype, "clip", peer=f"Opacus {mode}"), lambda step=step: step.figures(_median_ms))


if __name__ == "__main__":
    main()
