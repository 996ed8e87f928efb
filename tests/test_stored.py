"""What each released format stored still opens, and training goes on from it.

`python -m tests.test_stored tests/stored/format-N.msgpack` writes a file, with the code of that format's commit.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import perex
from tests.reference import close, flat, normal

P, X = {"bias": normal(3), "kernel": normal(4, 3)}, normal(5, 4)
FILES = sorted(Path(__file__).with_name("stored").glob("format-*.msgpack"))


def loss(p, x):
    return jnp.sin(x @ p["kernel"] + p["bias"]).sum()


def private(**options):
    return perex.optim.private(
        optax.trace(0.5), max_norm=1.0, noise_multiplier=1.0, expected_batch_size=5, key=7, **options
    )


OPTIMIZERS = {
    "private": private(),
    "accumulating": private(accumulation_steps=2),
    "natural": perex.optim.natural_gradient(0.1),
    "moments": perex.optim.with_moments(optax.adam(0.1)),
}


def after(steps):
    """Each optimizer's state and last update, and the moments of the batch."""
    found = {"Moments": perex.grad_moments(loss)(P, X)}
    for name, tx in OPTIMIZERS.items():
        found[name] = P, tx.init(P)
        for _ in range(steps):
            found[name] = tx.update(perex.factored_grad(loss)(P, X), found[name][1], P)
    return found


def test_every_format_has_a_file():
    assert [file.stem for file in FILES] == ["format-1"]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_stored_file_opens_whole(file):
    stored, today = serialization.from_bytes(after(0), file.read_bytes()), after(1)
    assert serialization.to_bytes(stored) == file.read_bytes()
    assert jax.tree.map(lambda x: (x.shape, x.dtype), stored) == jax.tree.map(lambda x: (x.shape, x.dtype), today)
    for name in ("Moments", "natural", "moments"):
        close(stored[name], today[name])
    close(stored["accumulating"][1].pending, today["accumulating"][1].pending)
    for name, tx in OPTIMIZERS.items():
        step, state = tx.update(perex.factored_grad(loss)(P, X), stored[name][1], P)
        assert state.count == 2 and np.isfinite(flat(step)).all() and flat(step).any()
    clipped = flat(perex.clipped_grad(loss, max_norm=1.0)(P, X)) / 5
    before, state = stored["private"]
    now = flat(OPTIMIZERS["private"].update(perex.factored_grad(loss)(P, X), state, P)[0]) - flat(before) / 2
    assert np.abs((now - clipped) - (flat(before) - clipped)).min() > 1e-4  # the noise is not that of the stored step


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(serialization.to_bytes(after(1)))
