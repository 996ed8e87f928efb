"""A recommender with 26 tables, through `nnx.Optimizer`: `python -m benchmarks.dlrm`."""

import importlib.util
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import perex
from benchmarks import studies
from benchmarks.timing import Contender, interleave

BATCH, RATE = 2048, 0.01
HEIGHTS = np.geomspace(10, 10**6, 26).astype(int).tolist()
WIDTHS = [16 if height < 1000 else 32 if height < 100_000 else 64 for height in HEIGHTS]
BAGS = [(1, 1, 3, 8)[i % 4] for i in range(26)]


class Recommender(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tables = nnx.List(
            nnx.Param(jnp.full(shape, 0.01, "float32")) for shape in zip(HEIGHTS, WIDTHS, strict=True)
        )
        self.top = nnx.Sequential(nnx.Linear(sum(WIDTHS), 64, rngs=rngs), nnx.relu, nnx.Linear(64, 1, rngs=rngs))


def loss(model: Recommender, ids: list[Array], clicked: Array) -> Array:
    bags = [table[...][bag].sum(1) for table, bag in zip(model.tables, ids, strict=True)]
    return optax.sigmoid_binary_cross_entropy(model.top(jnp.concatenate(bags, 1))[:, 0], clicked).mean()


def with_nnx(tx: optax.GradientTransformation, grad: Any, *batch: Any) -> Contender:
    model, batch = Recommender(nnx.Rngs(0)), jax.device_put(batch)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Recommender, optimizer: nnx.Optimizer, *batch: Any) -> Array:
        optimizer.update(model, grad(loss)(model, *batch))
        return optimizer.step[...]

    cached = nnx.cached_partial(step, model, optimizer)
    start = time.perf_counter()
    cached(*batch).block_until_ready()
    return Contender(lambda: cached(*batch).block_until_ready(), compile_s=time.perf_counter() - start)


def with_torch(ids: list[np.ndarray], clicked: np.ndarray) -> Contender:
    import torch

    tables = torch.nn.ModuleList(
        torch.nn.EmbeddingBag(*shape, mode="sum", sparse=True) for shape in zip(HEIGHTS, WIDTHS, strict=True)
    )
    top = torch.nn.Sequential(torch.nn.Linear(sum(WIDTHS), 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizers = (
        torch.optim.SparseAdam(list(tables.parameters()), RATE),
        torch.optim.Adam(top.parameters(), RATE, fused=True),
    )
    bags, labels = list(map(torch.tensor, ids)), torch.tensor(clicked)

    def run() -> None:
        logits = top(torch.cat([table(bag) for table, bag in zip(tables, bags, strict=True)], 1))[:, 0]
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return Contender(run)


def main() -> None:
    options, random = studies.parser(__doc__).parse_args(), np.random.default_rng(0)
    ids = [random.zipf(1.1, (BATCH, bag)) % height for height, bag in zip(HEIGHTS, BAGS, strict=True)]
    batch = ids, random.integers(2, size=BATCH).astype("float32")
    contenders = {
        "lazy Adam": with_nnx(perex.optim.lazy(optax.adam(RATE)), perex.sparse_grad, *batch),
        "row-wise Adagrad": with_nnx(perex.optim.rowwise_adagrad(RATE), perex.sparse_grad, *batch),
        "dense Adam": with_nnx(optax.adam(RATE), nnx.grad, *batch),
    }
    if importlib.util.find_spec("torch"):
        contenders["PyTorch's SparseAdam"] = with_torch(*batch)
    rows = [[name, f["ms"], f["compile_s"] or ""] for name, f in interleave(contenders, seconds=2).items()]
    studies.report(options, "dlrm", ["Optimizer", "ms for a step", "Seconds to compile"], rows)


if __name__ == "__main__":
    main()
