"""Compiles for an H100, with no card. `make test-h100` runs this file where JAX's CUDA plugin is installed."""

import jax
import jax.numpy as jnp
import pytest

import perex
from benchmarks.gpu import h100
from perex._tuning import KERNEL_JAX_VERSIONS
from tests.kernel_cases import CASES, linear

pytestmark = pytest.mark.default_precision
S = jax.ShapeDtypeStruct
LAYER = S((768, 3072), "float32"), S((128, 128, 768), jnp.bfloat16), S((128, 128, 3072), jnp.bfloat16)


def has_kernel(fun, *args):
    return "mosaic_gpu" in h100.estimate(fun, *args).hlo


def test_this_version_is_listed():
    assert jax.__version__ in KERNEL_JAX_VERSIONS


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_compiles_and_is_the_default(name):
    loss, *args = CASES[name]
    assert has_kernel(perex.grad_moments(loss), *args)


@pytest.mark.parametrize("setting", [jax.enable_x64, lambda: jax.default_matmul_precision("highest")])
def test_the_kernel_compiles_under_other_settings(setting):
    with setting():
        assert has_kernel(perex.grad_moments(linear, microbatch_size=64), *LAYER)


def test_other_versions_and_derivatives_take_the_other_route(monkeypatch):
    squares = perex.empirical_fisher_diag(linear)
    assert not has_kernel(jax.grad(lambda *args: jax.jit(squares)(*args).sum(), 1), *LAYER)
    monkeypatch.setattr("perex._tuning.KERNEL_JAX_VERSIONS", ())
    perex._tuning.tuning_for.cache_clear()
    assert not has_kernel(squares, *LAYER)
    perex._tuning.tuning_for.cache_clear()


@pytest.mark.parametrize("job", [perex.grad_moments(linear), perex.clipped_grad(linear, max_norm=1.0)])
def test_no_gradient_of_a_layer_is_written_out(job):
    cost = h100.estimate(job, *LAYER)
    assert max(cost.launches.values()) < 10
    assert not [kernel for kernel in cost.launches if "[128, 768, 3072]" in kernel]
