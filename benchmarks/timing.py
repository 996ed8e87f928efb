"""Times contenders in turn, in one process."""

import importlib.metadata
import json
import math
import os
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

NOT_PEERS = ("perex", "jax.grad", "write")
RESULTS = Path(__file__).with_name("results.json")


@dataclass
class Contender:
    run: Callable[[], Any]  # returns when its result is ready
    peak_bytes: int | None = None
    compile_s: float | None = None
    times: list[float] = field(default_factory=list)

    def time(self) -> Any:
        start = time.perf_counter()
        result = self.run()
        self.times.append(time.perf_counter() - start)
        return result

    def figures(self) -> dict[str, float | None]:
        return {
            "ms": float(f"{1000 * min(self.times):.4g}"),
            "peak_mb": self.peak_bytes and float(f"{self.peak_bytes / 1e6:.4g}"),
            "compile_s": self.compile_s and round(self.compile_s, 3),
        }


def jitted(fun: Callable[..., Any], *args: Any) -> Contender:
    """Peak memory is XLA's count of scratch and results; compile time includes tracing."""
    start = time.perf_counter()
    program = jax.jit(fun).lower(*args).compile()
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    return Contender(
        lambda: jax.block_until_ready(program(*args)), memory.temp_size_in_bytes + memory.output_size_in_bytes, seconds
    )


def stepper(step: Callable[..., Any], state: Any, *args: Any) -> Contender:
    """Donates the state to every step, as a training loop does. A run returns the state's first array."""
    program = jax.jit(step, donate_argnums=0).lower(state, *args).compile()

    def run() -> Any:
        nonlocal state
        state = jax.block_until_ready(program(state, *args))
        return jax.tree.leaves(state)[0]

    return Contender(run, program.memory_analysis().temp_size_in_bytes)


def interleave(contenders: dict[str, Contender], rounds: int = 5, seconds: float = 0.6) -> dict[str, Any]:
    """Runs each in turn for `rounds` short bursts, and keeps its fastest time.

    A contender stops early once it has had three runs and `seconds` in all. A peer stops sooner if another
    is already three times as fast, or after ten seconds.
    """
    for _ in range(rounds):
        for name, contender in contenders.items():
            peers = [min(c.times) for peer, c in contenders.items() if c.times and peer not in NOT_PEERS]
            hopeless = name not in NOT_PEERS and sum(contender.times) > min(3 * min(peers, default=math.inf), 10)
            if sum(contender.times) < seconds or (len(contender.times) < 3 and not hopeless):
                start = time.perf_counter()
                contender.time()
                while time.perf_counter() - start < 0.04:
                    contender.time()
    return {name: contender.figures() for name, contender in contenders.items()}


def machine() -> dict[str, str]:
    device, cpu = jax.devices()[0], Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    hardware = f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores"
    wanted = {"jax", "flax", "optax", "jax-privacy", "torch", "opacus", "backpack-for-pytorch"}
    versions = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return {
        "hardware": hardware if device.platform == "cpu" else device.device_kind,
        "versions": ", ".join(
            [f"Python {platform.python_version()}", *(f"{n} {versions[n]}" for n in sorted(wanted & set(versions)))]
        ),
    }


def record(section: str, rows: dict[str, Any], path: Path = RESULTS) -> None:
    """Stores rows under this platform and JAX version, in place of earlier rows of the same names."""
    results = json.loads(path.read_text()) if path.exists() else {}
    run = results.setdefault(f"{jax.default_backend().upper()}, JAX {jax.__version__}", {})
    run.update(machine())
    run.setdefault(section, {}).update(rows)
    write_results(results, path)


def write_results(results: dict[str, Any], path: Path) -> None:
    # One line for each measurement keeps diffs readable.
    text = re.sub(r"\{[^{}]*\}", lambda m: re.sub(r"\s+", " ", m[0]), json.dumps(results, indent=1, ensure_ascii=False))
    path.write_text(text + "\n")
