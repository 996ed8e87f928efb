"""What surrounds the kernels: `python -m benchmarks.overhead`.

A DP-SGD step through each interface, un-jitted calls, compile time by depth, and time by batch size.
"""

import argparse
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax import Array

import perex
from benchmarks.models import GPT, Problem
from benchmarks.timing import Contender, interleave, jitted, record, stepper

WIDTHS = (784, 1024, 1024, 1024, 10)


def interfaces() -> dict[str, Any]:
    problem = Problem.build("mlp", 256)
    flat, _, x, y = problem.args
    tx = perex.optim.private(optax.adam(1e-3), max_norm=1.0, noise_multiplier=1.0, expected_batch_size=256, key=0)

    def cross_entropy(logits: Array, y: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def bare_loss(params: Any, x: Array, y: Array) -> Array:
        for i in range(4):
            x = (nn.relu(x) if i else x) @ params[f"Dense_{i}/kernel"] + params[f"Dense_{i}/bias"]
        return cross_entropy(x, y)

    def bare(state: Any, x: Array, y: Array) -> Any:
        updates, inner = tx.update(perex.factored_grad(bare_loss)(state[0], x, y), state[1])
        return optax.apply_updates(state[0], updates), inner

    def linen(state: TrainState, x: Array, y: Array) -> TrainState:
        return state.apply_gradients(grads=perex.factored_grad(problem.loss({}))(state.params, x, y))

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*[f for i in range(4) for f in (nnx.Linear(*WIDTHS[i : i + 2], rngs=rngs), nnx.relu)][:-1])
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def with_nnx(model: Any, optimizer: Any, x: Array, y: Array) -> Array:
        optimizer.update(model, perex.factored_grad(lambda m, x, y: cross_entropy(m(x), y))(model, x, y))
        return optimizer.step[...]

    state = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.copy, flat), tx=tx).replace(step=jnp.int32(0))
    return interleave(
        {
            "functions": stepper(bare, (flat, tx.init(flat)), x, y),
            "Linen": stepper(linen, state, x, y),
            "NNX": Contender(lambda: jax.block_until_ready(with_nnx(model, optimizer, x, y))),
        },
        rounds=20,
        seconds=5,
    )


def unjitted(name: str, batch: int) -> dict[str, Any]:
    problem = Problem.build(name, batch)
    (params, _, x, y), loss = problem.args, problem.loss({})
    calls: dict[str, Callable[[], Any]] = {
        "perex": lambda: perex.per_example_grad(loss)(params, x, y),
        "vmap(grad)": lambda: jax.vmap(jax.grad(loss), (None, 0, 0))(params, x[:, None], y[:, None]),
    }
    contenders = {peer: Contender(lambda call=call: jax.block_until_ready(call())) for peer, call in calls.items()}
    for contender in contenders.values():
        contender.run()
    return interleave(contenders, seconds=2)


def depth(layers: int) -> dict[str, Any]:
    model, ids = GPT(512, 64, layers), jnp.zeros((8, 16), int)
    params = jax.eval_shape(model.init, jax.random.key(0), ids)

    def loss(params: Any, ids: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, ids), ids).mean()

    jobs = {
        "jax.grad": jax.grad(loss),
        "norms": perex.per_example_grad_norm(loss),
        "clip": perex.clipped_grad(loss, max_norm=1.0),
    }
    return {name: {"compile_s": round(jitted(job, params, ids).compile_s, 2)} for name, job in jobs.items()}


def growth(batch: int) -> dict[str, Any]:
    problem = Problem.build("mlp", batch)
    params, _, x, y = problem.args
    return interleave(
        {
            "jax.grad": jitted(jax.grad(problem.loss({})), params, x, y),
            "moments": jitted(perex.grad_moments(problem.loss({})), params, x, y),
            "exact Fisher": jitted(perex.fisher_diag(problem.apply({}), "categorical"), params, x),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="store the figures in results.json")
    options = parser.parse_args()
    sections = {
        "interfaces": {"mlp 256": interfaces()},
        "unjitted": {
            f"{name} {batch}": unjitted(name, batch) for name, batch in (("tiny", 16), ("cnn", 8), ("vit", 4))
        },
        "depth": {str(layers): depth(layers) for layers in (3, 12, 48)},
        "growth": {str(batch): growth(batch) for batch in (256, 2560)},
    }
    for section, rows in sections.items():
        print(section, *(f"  {name}: {figures}" for name, figures in rows.items()), sep="\n")
        if options.record:
            record(section, rows)


if __name__ == "__main__":
    main()
