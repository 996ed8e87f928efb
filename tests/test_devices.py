"""Several devices. JAX fixes their number at start-up, so these run in other processes."""

import os
import socket
import subprocess
import sys

import jax
import optax
import pytest

import perex
from tests import models


def cpus(count):
    return {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


@pytest.mark.parametrize(("name", "count"), [("four", 4), ("eight", 8)])
def test_several_devices(name, count):
    command = [sys.executable, "-m", "pytest", "-q", f"tests/on_{name}_devices.py"]
    done = subprocess.run(command, env=cpus(count), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, "-m", "tests.on_two_processes", address, str(i)], env=cpus(1))
        for i in range(2)
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("name", ["cnn", "transformer", "bag"])
def test_everything_lowers_for_accelerators(name):
    apply, loss, *args = models.build(name)

    def everything(params, x, y):
        f, key = perex.factored_grad(loss)(params, x, y), jax.random.key(0)
        c = perex.stats.covariance(f)
        optimizers = [
            (perex.optim.private(optax.sgd(1), max_norm=1, noise_multiplier=1, expected_batch_size=5, key=key), f),
            (perex.optim.natural_gradient(0.1), f),
            (perex.optim.with_moments(optax.sgd(1)), f),
            (perex.optim.lazy(optax.sgd(1, 0.9)), perex.sparse_grad(loss)(params, x, y)),
        ]
        of_loss = [
            perex.per_example_grad,
            perex.per_example_grad_norm,
            perex.grad_moments,
            perex.empirical_fisher_diag,
            perex.grad_gram,
        ]
        return (
            [optax.apply_updates(params, tx.update(g, tx.init(params))[0]) for tx, g in optimizers],
            [transform(loss)(params, x, y) for transform in of_loss],
            [
                fn(params, x)
                for fn in (perex.jacobian(apply), perex.ntk(apply), perex.fisher_diag(apply, "categorical"))
            ],
            perex.clipped_grad(loss, max_norm=1.0, microbatch_size=2)(params, x, y),
            perex.grad_cross_covariance(loss, loss)(params, x, y).trace(),
            (c.mv(params), c.eigh(1), perex.stats.project(f, key, 4)),
        )

    assert jax.export.export(jax.jit(everything), platforms=["cuda", "tpu"])(*args).platforms == ("cuda", "tpu")
