"""Times a whole optimizer step on an embedding table: `python -m benchmarks.lazy`."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import perex
from benchmarks.timing import Contender, interleave, record, stepper

WIDTH, SHAPE, RATE = 64, (1024, 20), 0.01
TARGETS = np.random.default_rng(1).normal(size=(SHAPE[0], WIDTH)).astype("f4")


def loss(table: Array, ids: Array) -> Array:
    return ((table[ids].sum(1) - TARGETS) ** 2).sum()


def with_optax(tx: optax.GradientTransformation, grad: Callable[..., Any], rows: int, ids: Array) -> Contender:
    def step(state: Any, ids: Array) -> Any:
        updates, inner = tx.update(grad(loss)(state[0], ids), state[1], state[0])
        return optax.apply_updates(state[0], updates), inner

    table = jnp.zeros((rows, WIDTH))
    return stepper(step, (table, tx.init(table)), ids)


def catching_up(rows: int, ids: Array) -> Contender:
    tx = perex.optim.lazy_adamw(RATE, weight_decay=0.0)

    def step(state: Any, ids: Array) -> Any:
        g = perex.sparse_grad(lambda table: loss(perex.optim.settle(table, state[1])[0], ids))(state[0])
        updates, inner = tx.update(g, state[1], state[0])
        return optax.apply_updates(state[0], updates), inner

    table = jnp.zeros((rows, WIDTH))
    return stepper(step, (table, tx.init(table)), ids)


def with_refs(rows: int, ids: Array) -> Contender:
    """SGD by accumulating the scaled gradient straight into the table."""

    def step(state: tuple[Array], ids: Array) -> tuple[Array]:
        _, pull = jax.vjp(lambda table: loss(table, ids), state[0])
        table = jax.new_ref(state[0])
        pull.with_refs(table)(jnp.float32(-RATE))
        return (jax.freeze(table),)

    return stepper(step, (jnp.zeros((rows, WIDTH)),), ids)


def with_torch(rows: int, ids: Array) -> Contender:
    import torch

    from benchmarks.torch_peers import DEVICE, synchronised

    table = torch.zeros(rows, WIDTH, device=DEVICE, requires_grad=True)
    optimizer, picked, targets = (
        torch.optim.SparseAdam([table], RATE),
        *(torch.tensor(np.asarray(x), device=DEVICE) for x in (ids, TARGETS)),
    )

    def run() -> Any:
        optimizer.zero_grad()
        ((torch.nn.functional.embedding(picked, table, sparse=True).sum(1) - targets) ** 2).sum().backward()
        optimizer.step()
        return table.detach()

    return Contender(synchronised(run))


def cell(optimizer: str, rows: int, spread: str) -> dict[str, Any]:
    random = np.random.default_rng(0)
    drawn = random.integers(rows, size=SHAPE) if spread == "uniform" else random.zipf(1.1, SHAPE) % rows
    ids, tx = jnp.asarray(drawn), getattr(optax, optimizer)(RATE)
    contenders = {"perex": with_optax(perex.optim.lazy(tx), perex.sparse_grad, rows, ids)}
    if rows <= 10**6:
        contenders["dense Optax"] = with_optax(tx, jax.grad, rows, ids)
    if optimizer == "adam" and rows <= 10**6:
        contenders["lazy_adamw"] = catching_up(rows, ids)
    if optimizer == "sgd":
        contenders["with_refs"] = with_refs(rows, ids)
    elif importlib.util.find_spec("torch"):
        contenders["SparseAdam"] = with_torch(rows, ids)
    first = [np.array(c.time()[drawn[0]].tolist()) for c in contenders.values()]
    for other in first[1:]:
        np.testing.assert_allclose(other, first[0], rtol=1e-2, atol=1e-4)
    return interleave(contenders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[10**5, 10**6, 10**7])
    parser.add_argument("--record", action="store_true", help="store the figures in results.json")
    options = parser.parse_args()
    for optimizer in ("adam", "sgd"):
        for rows in options.rows:
            for spread in ("uniform", "skewed"):
                figures = cell(optimizer, rows, spread)
                print(
                    optimizer,
                    rows,
                    spread,
                    *(f"{peer} {f['ms']} ms" for peer, f in figures.items()),
                    sep=" | ",
                    flush=True,
                )
                if options.record:
                    record("lazy", {f"{optimizer} {rows} {spread}": figures})


if __name__ == "__main__":
    main()
