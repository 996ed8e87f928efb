"""Writes the performance pages and their chart from the stored figures: `python -m benchmarks.report`."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import studies
from benchmarks.gpu import report as gpu
from benchmarks.jobs import JOBS
from benchmarks.markdown import marked, number, table
from benchmarks.models import WORKLOADS
from benchmarks.timing import NOT_PEERS, RESULTS

DOCS = Path(__file__).parent.parent / "docs"
NAMES = {"covariance": "covariance product", "fisher": "exact Fisher", "sampled": "sampled Fisher", "ntk": "NTK"}
NAMES |= {"gram": "Gram", "jacobian": "Jacobian"}
VERDICTS = MET, MISSED, SLOWER, NO_PEER = "met", "missed", "slower than vmap", "no peer fits"
MOST_MEMORY, MOST_COMPILE = 1.5, 2


class Cell(NamedTuple):
    model: str
    batch: str
    job: str
    figures: dict[str, Any]

    def ms(self, name: str) -> float:
        return self.figures[name]["ms"]

    def over_grad(self, field: str) -> float:
        return self.figures["perex"][field] / self.figures["jax.grad"][field]

    @property
    def peer(self) -> str | None:
        return min((name for name in self.figures if name not in NOT_PEERS), key=self.ms, default=None)

    @property
    def floor(self) -> float:
        return max(self.ms("jax.grad"), self.ms("write") if "write" in self.figures else 0)

    @property
    def goal(self) -> float:
        """The longest time that meets it, for a cell with a peer."""
        goal = max(self.ms(self.peer) / 2, (1.5 if self.job == "variance" else 1.15) * self.floor)
        return min(goal, self.by_vmap)

    @property
    def by_vmap(self) -> float:
        return min((self.ms(name) for name in self.figures if name.startswith("vmap")), default=np.inf)

    @property
    def verdict(self) -> str:
        if not self.peer:
            return NO_PEER
        return MET if self.ms("perex") <= self.goal else SLOWER if self.ms("perex") > self.by_vmap else MISSED


def cells(run: dict[str, Any]) -> list[Cell]:
    found = [Cell(*name.split(), figures) for name, figures in run.get("table", {}).items()]
    return sorted(found, key=lambda c: (list(WORKLOADS).index(c.model), -int(c.batch), JOBS.index(c.job)))


def section(runs: dict[str, Any], name: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    return ((label, key, figures) for label, run in runs.items() for key, figures in run.get(name, {}).items())


def by_problem(run: dict[str, Any]) -> Iterator[tuple[tuple[str, str], dict[str, Cell]]]:
    for problem, group in itertools.groupby(cells(run), lambda c: c[:2]):
        yield problem, {c.job: c for c in group}


def speed_table(run: dict[str, Any]) -> str:
    def entry(c: Cell | None) -> str:
        if c is None:
            return ""
        against = f"{number(c.ms(c.peer) / c.ms('perex'))}×" if c.peer else "none"
        return marked(f"{against} ({number(c.ms('perex') / c.floor)})", c.verdict in (MISSED, SLOWER))

    rows = ([*problem, *(entry(found.get(job)) for job in JOBS)] for problem, found in by_problem(run))
    return table(["Model", "B", *(NAMES.get(job, job) for job in JOBS)], rows)


def miss_table(run: dict[str, Any]) -> str:
    missed = sorted((c for c in cells(run) if c.verdict in (MISSED, SLOWER)), key=lambda c: c.goal / c.ms("perex"))
    return table(
        ["Model", "B", "Job", "perex, ms", "Goal, ms", "Floor, ms", "Fastest peer", "Peer, ms", "Verdict"],
        (
            [c.model, c.batch, NAMES.get(c.job, c.job), c.ms("perex"), c.goal, c.floor, c.peer, c.ms(c.peer), c.verdict]
            for c in missed
        ),
    )


def footprint_table(runs: dict[str, Any]) -> str:
    """Each entry has a figure for each run."""
    jobs, problems = ("norms", "clip", "variance"), [dict(by_problem(run)) for run in runs.values()]

    def entry(problem: tuple[str, str], job: str, field: str, most: float) -> str:
        ratios = (found[problem][job].over_grad(field) for found in problems if job in found.get(problem, ()))
        return " / ".join(marked(f"{ratio:.2f}", ratio > most) for ratio in ratios)

    columns = [
        (f"{name}: {job}", job, field, most)
        for name, field, most in (("Memory", "peak_mb", MOST_MEMORY), ("Compile", "compile_s", MOST_COMPILE))
        for job in jobs
    ]
    rows = ([*problem, *(entry(problem, *column[1:]) for column in columns)] for problem in problems[0])
    return table(["Model", "B", *(column[0] for column in columns)], rows)


def lazy_row(label: str, key: str, f: dict[str, Any]) -> list[Any]:
    optimizer, rows, spread = key.split()
    peer, goal = ("SparseAdam", 2) if optimizer == "adam" else ("with_refs", 1)
    ratio = f[peer]["ms"] / f["perex"]["ms"] if peer in f else None
    against = (
        [f[peer]["ms"], ratio, "met" if ratio >= goal else "**missed**"] if ratio else ["", "", "no peer installed"]
    )
    return [
        label,
        optimizer,
        f"{int(rows):,}",
        spread,
        f["perex"]["ms"],
        *(f.get(name, {}).get("ms", "") for name in ("lazy_adamw", "dense Optax")),
        *against,
    ]


def _tables() -> str:
    runs = json.loads(RESULTS.read_text())

    def for_each_run(make: Callable[[dict[str, Any]], str]) -> str:
        return "\n\n".join(f"#### {label}\n\n{make(run)}" for label, run in runs.items())

    def times(name: str, first: str) -> str:
        found = list(section(runs, name))
        return table(
            ["Run", first, *found[0][2]],
            ([label, key, *(x.get("ms") or x["compile_s"] for x in f.values())] for label, key, f in found),
        )

    return (
        Path(__file__)
        .with_name("performance-tables.template.md")
        .read_text()
        .format(
            **studies.tables(),
            gpu_speeds=gpu.speed_tables(),
            gpu_models=gpu.model_table(),
            runs=table(
                ["Run", "Hardware", "Versions", "Met", "Missed", "Slower than vmap", "No peer fits"],
                (
                    [
                        label,
                        run["hardware"],
                        run["versions"],
                        *([c.verdict for c in cells(run)].count(v) for v in VERDICTS),
                    ]
                    for label, run in runs.items()
                ),
            ),
            models=table(
                ["Model", "", "Batches"],
                ([name, w.description, ", ".join(map(str, w.batches))] for name, w in WORKLOADS.items()),
            ),
            speeds=for_each_run(speed_table),
            misses=for_each_run(miss_table),
            footprints=footprint_table(runs),
            lazy=table(
                [
                    "Run",
                    "Optimizer",
                    "Rows",
                    "Ids",
                    "perex, ms",
                    "`lazy_adamw`, ms",
                    "Dense Optax, ms",
                    "Peer, ms",
                    "Speed-up",
                    "Goal",
                ],
                (lazy_row(*row) for row in section(runs, "lazy")),
            ),
            movielens=table(
                [
                    "Setting",
                    "Lazy RMSE",
                    "Dense RMSE",
                    "Lazy rate",
                    "Dense rate",
                    "Lazy, ms a step",
                    "Dense, ms a step",
                ],
                (
                    [key, *(f"{f[k]['rmse']:.4f}" for k in f), *(f[k][field] for field in ("rate", "ms") for k in f)]
                    for _, key, f in section(runs, "movielens")
                ),
            ),
            gpt2=table(
                ["Run", "Job", "Seconds", "Memory, MB", "Relative error"],
                (
                    [label, job, x["ms"] / 1000, x["peak_mb"], x.get("error", "")]
                    for label, _, f in section(runs, "gpt2")
                    for job, x in f.items()
                ),
            ),
            interfaces=times("interfaces", "Model and B"),
            unjitted=times("unjitted", "Model and B"),
            depth=times("depth", "Layers"),
            growth=times("growth", "B"),
        )
    )


def pages() -> dict[str, str]:
    summary = Path(__file__).with_name("performance.template.md").read_text().format(gpu_summary=gpu.summary_table())
    return {"performance.md": summary, "performance-tables.md": _tables()}


def chart() -> None:
    label, run = next(iter(json.loads(RESULTS.read_text()).items()))
    figure, axes = plt.subplots(1, 3, figsize=(11, 4.4), sharex=True, sharey=True, layout="constrained")
    for ax, job, title in zip(axes, ("norms", "clip", "variance"), ("Norms", "Clipping", "Variance"), strict=True):
        shown = [c for c in cells(run) if c.job == job and int(c.batch) == WORKLOADS[c.model].batches[1]]
        ours, theirs = np.array([[c.ms("perex"), c.ms(c.peer)] for c in shown]).T / [c.ms("jax.grad") for c in shown]
        names = [c.model for c in shown]
        ax.hlines(names, ours, theirs, color="0.8", zorder=1)
        ax.scatter(theirs, names, color="C1", label="fastest peer")
        ax.scatter(ours, names, color="C0", label="perex")
        ax.axvline(1, color="0.3", linewidth=1, label="jax.grad")
        ax.set(xscale="log", title=title, xlabel="time ÷ jax.grad (lower is better)")
        ax.xaxis.set_major_formatter("{x:g}×")
    axes[0].invert_yaxis()
    axes[-1].legend(loc="center right")
    figure.suptitle(f"{label}; {run['hardware']}", fontsize=10)
    figure.savefig(DOCS / "performance.png", dpi=90)


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text)
    chart()
