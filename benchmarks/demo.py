"""Trains a Flax model on scikit-learn's digits with per-example clipping: `make demo`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import perex
from benchmarks import jobs
from benchmarks.timing import interleave, jitted

BATCH = 128


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Conv(16, (3, 3))(x.reshape(-1, 8, 8, 1)))
        x = nn.relu(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


def apply(params: Any, x: Array) -> Array:
    return Net().apply({"params": params}, x)


def loss(params: Any, x: Array, y: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y).mean()


def train(x: np.ndarray, y: np.ndarray) -> Any:
    params, tx = Net().init(jax.random.key(0), x[:1])["params"], optax.adam(2e-3)

    @jax.jit
    def step(params: Any, state: Any, x: Array, y: Array) -> Any:
        report, total = perex.clipped_sum(loss, max_norm=jobs.MAX_NORM)(params, x, y)
        updates, state = tx.update(optax.tree.scale(1 / BATCH, perex.stats.sum(total)), state)
        return optax.apply_updates(params, updates), state, report

    state = tx.init(params)
    for number, rows in enumerate(np.random.default_rng(0).integers(len(x), size=(301, BATCH))):
        params, state, report = step(params, state, x[rows], y[rows])
        if number % 100 == 0:
            clipped = np.mean(report.norms > jobs.MAX_NORM)
            print(f"  step {number:3}: loss {report.losses.mean():.3f}, {clipped:.0%} clipped")
    return params


def main() -> None:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = (digits.data[order] / 16).astype("float32"), digits.target[order]
    print("Training on 1,400 digits, with each example's gradient clipped to norm 1 ...")
    params = train(x[:1400], y[:1400])
    guesses = np.asarray(apply(params, x).argmax(1))
    print(f"Test accuracy: {np.mean(guesses[1400:] == y[1400:]):.1%}\n")
    print(perex.explain(loss)(params, x[:BATCH], y[:BATCH]))

    norms = np.asarray(perex.per_example_grad_norm(loss)(params, x, y))
    largest = np.argsort(-norms)[:5]
    print(f"\nThe largest gradients (the median norm is {np.median(norms):.2g}):")
    for row in range(8):
        print("    ".join("".join(2 * " .:+#"[round(4 * v)] for v in x[i].reshape(8, 8)[row]) for i in largest))
    print("".join(f"{y[i]}, read as {guesses[i]}".ljust(20) for i in largest))
    print("".join(f"norm {norms[i]:.1f}".ljust(20) for i in largest))

    args = params, jnp.asarray(x[:BATCH]), jnp.asarray(y[:BATCH])
    contenders = {
        "jax.grad (no clipping)": jitted(jax.grad(loss), *args),
        "perex": jitted(perex.clipped_grad(loss, max_norm=jobs.MAX_NORM), *args),
    }
    for name, size in (("vmap(grad)", BATCH), ("vmap(grad) by 8", 8)):
        contenders[name] = jitted(
            lambda *a, size=size: jobs.with_vmap("clip", size, jobs.Inputs(apply, loss, *a)), *args
        )
    print(f"\nOne clipped gradient of {BATCH} examples:")
    for name, figures in interleave(contenders).items():
        print(f"  {name:24}{figures['ms']:8.1f} ms{figures['peak_mb']:8.1f} MB")


if __name__ == "__main__":
    main()
