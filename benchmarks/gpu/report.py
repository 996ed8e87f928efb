"""The GPU's tables on the performance page."""

import itertools
import json
import math
from typing import Any

from benchmarks.gpu import cells, models
from benchmarks.markdown import marked, number, table

_HEADINGS = {
    "clip": "Clipping",
    "variance": "Variance",
    "norms": "Norms",
    "empirical": "Empirical Fisher",
    "sampled": "Sampled Fisher",
}


def _goal(model: str, dtype: str, job: str, is_estimate: bool) -> float:
    """The most time, as a multiple of `jax.grad`. Every job must also beat its peers."""
    if model.startswith("wrn"):
        goals = {("wrn", "float32", "clip"): 1.6 if is_estimate else 1.3, ("wrn-ws", "bf16", "clip"): 2.2}
        return goals.get((model, dtype, job), math.inf)
    return {"clip": 1.15, "norms": 1.0}.get(job, 1.5 if model == "mlp" else 1.3)


def _row(run: dict[str, Any], model: str, dtype: str, is_estimate: bool) -> list[Any]:
    grad = run[f"{model} {dtype} {cells.GRAD}"][cells.GRAD]

    def entry(job: str) -> str:
        contenders = dict(run.get(f"{model} {dtype} {job}", {}))
        if not (ours := contenders.pop(cells.PEREX, None)):
            return ""
        ratio, peer = ours["ms"] / grad["ms"], min((x["ms"] for x in contenders.values()), default=math.inf)
        text = f"{ratio:.2f}" + (f" ({number(peer / grad['ms'])})" if contenders else "")
        return marked(text, round(ratio, 2) > _goal(model, dtype, job, is_estimate) or ours["ms"] > peer)

    clipping = run.get(f"{model} {dtype} clip", {}).get(cells.PEREX)
    memory = f"{clipping['gb'] / grad['gb']:.2f}" if clipping else ""
    return [f"`{model}`", dtype, grad["ms"], *map(entry, cells.JOBS), memory]


def speed_tables() -> str:
    header = ["Model", "Type", "`jax.grad`, ms", *(_HEADINGS[job] for job in cells.JOBS), "Memory of clipping"]
    sections = []
    for label, run in json.loads(cells.RESULTS.read_text()).items():
        pairs = [(model, dtype) for dtype, model in itertools.product(models.DTYPES, models.WORKLOADS)]
        rows = [_row(run, *pair, "estimated" in label) for pair in pairs if " ".join((*pair, cells.GRAD)) in run]
        sections.append(f"### {label}\n\n{table(header, rows)}")
    return "\n\n".join(sections)


def summary_table() -> str:
    label, run = next(iter(json.loads(cells.RESULTS.read_text()).items()))
    rows = (
        [make(models.DTYPES["bf16"]).description, *_row(run, name, "bf16", "estimated" in label)[3:6]]
        for name, make in models.WORKLOADS.items()
    )
    return table(["Model", *(_HEADINGS[job] for job in cells.JOBS[:3])], rows)


def model_table() -> str:
    rows = ([f"`{name}`", make(models.DTYPES["bf16"]).description] for name, make in models.WORKLOADS.items())
    return table(["Model", ""], rows)
