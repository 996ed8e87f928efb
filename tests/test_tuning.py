"""The platform, the devices and the memory come from the call, and the lowered program shows the choices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import perex
from benchmarks import jobs
from benchmarks.gpu import models
from tests.reference import close, compiled, integers, normal

pytestmark = [pytest.mark.default_precision, pytest.mark.on_cpu]
S = jax.ShapeDtypeStruct


def depthwise(w, x):
    return jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=32)).mean()


IMAGES = S((32, 1, 3, 3), "float32"), S((256, 32, 32, 32), "float32")


def exported(fun, *args, platform="cuda"):
    return jax.export.export(jax.jit(fun), platforms=[platform])(*args).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("transform", [perex.per_example_grad_norm, perex.factored_grad])
def test_an_export_is_tuned_for_its_own_platform(transform, platform):
    fun = lambda *args: (
        perex.stats.norm(transform(depthwise)(*args))
        if transform is perex.factored_grad
        else transform(depthwise)(*args)
    )
    there, here = exported(fun, *IMAGES, platform=platform), exported(fun, *IMAGES, platform="cpu")
    assert "stablehlo.convolution" in there and "stablehlo.while" not in there
    assert "stablehlo.convolution" not in here and "stablehlo.while" in here


def test_an_export_for_two_platforms_runs_here():
    fun = lambda w, x: jnp.tanh(x @ w.astype(x.dtype)).astype("f4").sum()
    args = normal(8, 8), normal(4, 40, 8).astype(jnp.bfloat16)  # the platforms store these gradients in other types
    norms = lambda *args: perex.stats.norm(perex.factored_grad(fun)(*args))
    close(jax.export.export(jax.jit(norms), platforms=["cpu", "cuda"])(*args).call(*args), norms(*args))


def test_tuning_is_part_of_every_cache():
    clip = jax.jit(perex.clipped_grad(depthwise, max_norm=1.0))
    assert "stablehlo.convolution" not in clip.lower(*IMAGES).as_text()
    with perex.tuning("gpu"):
        assert "stablehlo.convolution" in clip.lower(*IMAGES).as_text()
        with perex.tuning(memory=10**9):
            assert "stablehlo.convolution" in clip.lower(*IMAGES).as_text()
    assert "stablehlo.convolution" not in clip.lower(*IMAGES).as_text()


@pytest.mark.parametrize("bad", [{"platform": "cuda"}, {"memory": 0}, {"memory": "1GB"}, {"memory": 1.5}])
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        perex.tuning(**bad)


def test_a_staged_call_keeps_no_tracer_and_can_be_transposed():
    w, x = normal(8, 6), normal(5, 8)

    @jax.jit
    def solve(scale):
        c = perex.grad_covariance(lambda w, x: jnp.sin(x @ w * scale).sum())(w, x)
        (transposed,) = jax.linear_transpose(c.mv, w)(jnp.asarray(w))
        return transposed, c.mv(w)

    with jax.checking_leaks():
        close(*solve(jnp.ones(6)))


def two_layers(p, x):
    return jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]).mean()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "job", [perex.per_example_grad_norm, perex.grad_moments, lambda f: perex.clipped_grad(f, max_norm=1.0)]
)
def test_scratch_stays_within_the_memory_asked_for(job, platform):
    args = [S((256, 256), "float32")] * 2, S((512, 32, 256), "float32")
    with perex.tuning(platform, memory=8e6):
        assert compiled(job(two_layers), *args).memory_analysis().temp_size_in_bytes <= 8e6


def microbatch(name, batch):
    problem = models.build(name, "bf16", abstract=True)
    params, frozen, x, y = problem.args
    x, y = (np.broadcast_to(np.asarray(a[:1]), (batch, *a.shape[1:])) for a in (x, y))
    with perex.tuning("gpu"):
        return int(perex.explain(problem.loss(frozen))(params, x, y).caption.split()[-1])


def test_a_batch_runs_whole_unless_it_is_too_large_for_the_card():
    assert microbatch("0.9b", 16) == 16  # more than jax.grad's memory, but less than a quarter of the card
    assert microbatch("wrn", 8192) == 8192  # more than a quarter of the card, but as much as jax.grad
    assert 1024 <= microbatch("wrn", 65536) <= 16384


def model(dtype, precision=None):
    """A tied table, a convolution, matmuls over several positions and over one, and one that is multiplied out."""
    shapes = {"table": (96, 48), "conv": (3, 48, 48), "up": (48, 80), "narrow": (80, 8), "out": (80, 40)}

    def apply(p, ids):
        p = jax.tree.map(lambda w: w.astype(dtype), p)
        dot = lambda x, w: jnp.dot(x, w, precision=precision)
        numbers = ("NWC", "WIO", "NWC")
        h = lax.conv_general_dilated(
            p["table"][ids], p["conv"], (1,), "SAME", dimension_numbers=numbers, precision=precision
        )
        wide = jnp.tanh(dot(h, p["up"]))
        more = dot(h, p["table"].T)[:, 0, :40] + dot(wide, p["narrow"]).sum((1, 2))[:, None]
        return (dot(wide[:, 0], p["out"]) + more).astype("f4")

    return apply, {name: S(shape, "float32") for name, shape in shapes.items()}, integers(96, 24, 12)


def lowered(job, dtype, precision=None):
    apply, params, ids = model(dtype, precision)
    loss = lambda p, x, y: optax.softmax_cross_entropy_with_integer_labels(apply(p, x), y).mean()

    def run(params, x, y):
        if job not in OPTIMIZERS:
            return jobs.with_perex(job, jobs.Inputs(apply, loss, params, x, y))
        tx = OPTIMIZERS[job]
        return tx.update(perex.factored_grad(loss)(params, x, y, example_mask=y > 0), tx.init(params), params)[0]

    with perex.tuning("gpu"):
        return jax.jit(run).lower(params, ids, ids[:, 0] % 40).as_text()


OPTIMIZERS = {
    "private": perex.optim.private(optax.sgd(1.0), max_norm=1.0, noise_multiplier=1.0, expected_batch_size=24, key=0),
    "with_moments": perex.optim.with_moments(optax.sgd(1.0)),
}
JOBS = ["dense", "norms", "clip", "variance", "empirical", "sampled", "gram", "covariance", "projection", *OPTIMIZERS]


def products(text):
    found = re.findall(r".*stablehlo\.(?:dot_general|convolution).*", text)
    assert found
    return found


def operand_types(line):
    return set(re.findall(r"(\w+?\d+)>", line.rpartition(" : ")[2].partition("->")[0].replace("x", " ")))


@pytest.mark.parametrize("job", JOBS)
def test_bfloat16_factors_are_never_widened_for_a_matmul(job):
    assert [line for line in products(lowered(job, jnp.bfloat16)) if operand_types(line) != {"bf16"}] == []


@pytest.mark.parametrize("job", ["norms", "clip", "private"])
def test_nor_are_float16_factors(job):
    assert [line for line in products(lowered(job, jnp.float16)) if operand_types(line) != {"f16"}] == []


@pytest.mark.parametrize("job", JOBS)
def test_products_follow_the_models_precision(job):
    assert [line for line in products(lowered(job, jnp.float32)) if "HIGHEST" in line] == []
    highest = products(lowered(job, jnp.float32, "highest"))
    assert [line for line in highest if "HIGHEST" not in line and operand_types(line) != {"bf16"}] == []


@pytest.mark.parametrize("job", ["norms", "clip", "variance", "empirical", "sampled"])
def test_a_batch_that_fits_is_not_looped_over(job):
    def run(params, frozen, x, y):
        return jobs.with_perex(job, jobs.Inputs(problem.apply(frozen), problem.loss(frozen), params, x, y))

    def scans(jaxpr):
        """Outside the `while` loops, which hold the careful passes that are seldom entered."""
        inner = (
            sub
            for eqn in jaxpr.eqns
            if eqn.primitive.name != "while"
            for sub in jax.extend.core.jaxprs_in_params(eqn.params)
        )
        return sum(eqn.primitive.name == "scan" for eqn in jaxpr.eqns) + sum(map(scans, inner))

    problem = models.build("mlp", "bf16", abstract=True)
    with perex.tuning("gpu"):
        assert scans(jax.make_jaxpr(run)(*problem.args)) == 0
    with perex.tuning("gpu", memory=10**8):
        assert scans(jax.make_jaxpr(run)(*problem.args)) > 0
