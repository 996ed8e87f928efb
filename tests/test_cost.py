"""FLOPs and compiled memory on the benchmark's workloads. A silent dense fallback fails here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from benchmarks.models import GPT, WORKLOADS, Problem
from perex._calling.sizes import Sizes
from tests.reference import compiled, flops, memory, normal, work

pytestmark = pytest.mark.on_cpu


@functools.cache
def problem(name):
    """(apply, loss, args), with shapes for parameters."""
    built = Problem.build(name, WORKLOADS[name].batches[1], abstract=True)
    params, _, x, y = built.args
    return built.apply({}), built.loss({}), (params, x, y)


@functools.cache
def plain_memory(name):
    _, loss, args = problem(name)
    return memory(jax.grad(loss), *args)


def parameter_bytes(name):
    return 4 * sum(x.size for x in problem(name)[2][0].values())


# The most that one example's weight gradients take, as a share of their full size. Early convolutions have so many
# pixels that they are stored whole.
SHARES = {
    "bag": 0.001, "cnn": 0.06, "depthwise": 0.45, "gpt": 0.35, "lstm": 0.3, "mlp": 0.003, "moe": 0.35, "resnet": 0.1,
    "scan32": 0.2, "tiny": 0.1, "vit": 0.55,
}  # fmt: skip


@pytest.mark.parametrize("name", sorted(set(WORKLOADS) - {"lora", "scan512"}))
def test_every_weight_is_recognised(name):
    _, loss, args = problem(name)
    weights = [row for row in perex.explain(loss)(*args) if row.name.endswith(("kernel", "embedding"))]
    assert weights
    assert [row for row in weights if "dense" in row.form or "chunks" in row.method] == []
    assert sum(row.bytes for row in weights) / sum(row.dense_bytes for row in weights) < SHARES[name]


def test_long_sequences_keep_the_factors_of_wide_layers():
    """At T = 512, every weight of `scan512` is smaller than its factors. One of 2,048 × 2,048 is not."""
    model, ids = GPT(512, 2048, 2, scanned=True), jnp.zeros((2, 512), int)
    params = jax.eval_shape(model.init, jax.random.key(0), ids)
    grads = jax.eval_shape(perex.factored_grad(lambda p, ids: model.apply(p, ids).mean()), params, ids)
    layers = [layer["kernel"] for layer in grads["params"]["ScanCheckpointBlock_0"].values() if "kernel" in layer]
    assert len(layers) == 6
    assert all(leaf.nbytes <= 4 * np.prod(leaf.shape) / 2 for leaf in layers)


@pytest.mark.parametrize("name", ["mlp", "cnn", "gpt", "bag", "scan32", "lstm", "vit"])
def test_memory_of_norms_and_clipping(name):
    _, loss, args = problem(name)
    assert memory(perex.per_example_grad_norm(loss), *args) <= 1.5 * plain_memory(name)
    assert memory(perex.clipped_grad(loss, max_norm=1.0), *args) <= 1.5 * plain_memory(name)


@pytest.mark.parametrize("name", ["mlp", "cnn", "bag"])
def test_memory_of_moments_and_fisher_diagonals(name):
    apply, loss, args = problem(name)
    # Moments are two trees like the parameters, where a gradient is one.
    assert memory(perex.grad_moments(loss), *args) - parameter_bytes(name) <= 2 * plain_memory(name)
    assert memory(perex.empirical_fisher_diag(loss), *args) <= 2 * plain_memory(name)
    assert memory(perex.fisher_diag(apply, "categorical"), *args[:2]) <= 2 * plain_memory(name)


def test_covariances_and_projections_form_nothing_of_size_b_times_p():
    _, loss, args = problem("mlp")

    def everything(*args):
        f = perex.factored_grad(loss)(*args)
        c = perex.stats.covariance(f)
        return c.mv(args[0]), c.solve(args[0], 0.1), c.eigh(1), perex.stats.project(f, jax.random.key(0), 1024)

    assert memory(everything, *args) < 16 * parameter_bytes("mlp")  # B is 256


def test_flops_are_those_of_one_gradient():
    _, loss, args = problem("mlp")
    plain = flops(jax.grad(loss), *args)
    assert flops(perex.per_example_grad_norm(loss), *args) < 0.7 * plain
    assert flops(perex.clipped_grad(loss, max_norm=1.0), *args) < 1.05 * plain

    def together(*statistics):
        return flops(
            lambda *a: [statistic(f) for f in [perex.factored_grad(loss)(*a)] for statistic in statistics], *args
        )

    assert together(perex.stats.gram, perex.stats.norm) - together(perex.stats.gram) < 0.01 * plain


def test_the_variance_of_a_table_takes_no_second_table():
    _, loss, args = problem("bag")
    assert memory(lambda *a: perex.grad_moments(loss)(*a).variance, *args) < 1.2 * plain_memory("bag")


def test_a_weight_penalty_leaves_the_variance_factored():
    _, loss, args = problem("mlp")
    penalised = lambda p, *batch: loss(p, *batch) + sum((w**2).sum() for w in p.values())
    # A loop over the examples would be counted once, and fall below the range.
    assert 1.4 < flops(perex.grad_moments(penalised), *args) / flops(jax.grad(loss), *args) < 2


def two_layers(p, x):
    return jnp.tanh(jnp.tanh(x @ p[0]) @ p[0]) @ p[1]


@pytest.mark.parametrize(
    "job",
    [
        perex.jacobian(two_layers),
        perex.fisher_diag(two_layers, "categorical"),
        perex.grad_moments(lambda p, x: two_layers(p, x).sum()),
    ],
)
def test_ten_times_the_batch_is_ten_times_the_work(job):
    params = normal(16, 16), normal(16, 3)
    with perex.tuning(memory=1 << 16):  # so that both batches are looped over
        assert 5 < work(job, params, normal(2560, 16)) / work(job, params, normal(256, 16)) <= 11


def test_the_count_of_work_sees_a_loop_that_is_quadratic():
    pairs = lambda x: jax.lax.map(lambda row: x @ row, x)
    assert work(pairs, normal(80, 16)) == 100 * work(pairs, normal(8, 16))


def unrolled(steps, penalty):
    def loss(w, x):
        total = 0
        for i in range(steps):
            x = jnp.tanh(x @ (w if penalty else w[i]))
            total += penalty * (w**2).sum() if penalty else 0
        return x.mean() + total

    return loss, normal(512, 512) if penalty else normal(steps, 32, 32), normal(8, 512 if penalty else 32)


@pytest.mark.parametrize(("transform", "penalty"), [(perex.per_example_grad_norm, 1e-3), (perex.grad_gram, 0)])
def test_the_program_grows_no_faster_than_the_model(transform, penalty):
    small, large = (
        jax.jit(transform(loss)).lower(*args).as_text() for loss, *args in (unrolled(n, penalty) for n in (8, 32))
    )
    assert len(large) < 4.5 * len(small)


@pytest.mark.parametrize("samples", [None, 6])
def test_the_fisher_runs_one_forward_pass(samples, monkeypatch):
    calls = []

    def apply(w, x):
        jax.debug.callback(calls.append, x)
        return x @ w

    monkeypatch.setattr("perex._calling.plan.Plan.sizes", lambda *_: Sizes(4, 2))
    jax.block_until_ready(
        perex.fisher_diag(apply, "gaussian", samples=samples)(normal(8, 6), normal(4, 8), sample_key=jax.random.key(0))
    )
    assert len(calls) == 4  # once for each example


def test_the_jacobian_takes_the_cheaper_mode():
    wide, x = (normal(64, 64), normal(64, 2000)), normal(4, 2)
    by_input = perex.jacobian(lambda p, x: two_layers(p, jnp.tile(x, 32)), 1, batch_argnums=1)
    assert flops(by_input, wide, x) < 5 * flops(two_layers, wide, normal(4, 64))


def test_frozen_weights_cost_nothing():
    loss = lambda adapter, frozen, x: jnp.tanh(x @ frozen + x @ adapter[0] @ adapter[1]).sum()
    args = (normal(512, 4), normal(4, 512)), normal(512, 512), normal(64, 512)
    assert flops(perex.clipped_grad(loss, max_norm=1.0, batch_argnums=2), *args) < 1.1 * flops(loss, *args)


def test_remat_keeps_its_barrier():
    loss = lambda w, x: jax.checkpoint(lambda x: jnp.tanh(x @ w))(x).sum()
    assert "optimization_barrier" in jax.jit(perex.factored_grad(loss)).lower(normal(8, 8), normal(4, 8)).as_text()


def test_convolutions_in_microbatches_keep_the_fast_layout():
    _, loss, args = problem("cnn")
    text = compiled(perex.per_example_grad_norm(loss, microbatch_size=16), *args).as_text()
    assert "01oi->" not in text
