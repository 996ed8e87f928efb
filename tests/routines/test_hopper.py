"""The Hopper kernel's values: on such a card, or else in Pallas's interpreter."""

import contextlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from perex import _tuning
from perex._routines import hopper
from tests.kernel_cases import CASES, W, factors, linear
from tests.reference import close, loop

ON_HOPPER = _tuning.tuning_for(_tuning.site_of([]), _tuning.Request()).kernel
pytestmark = [
    pytest.mark.default_precision,
    pytest.mark.skipif(not ON_HOPPER and jax.__version_info__ < (0, 12), reason="the interpreter needs JAX 0.12"),
]


@pytest.fixture
def launches(monkeypatch):
    """Turns the kernel on, and counts how often it is traced."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    found, run = [], hopper._run
    monkeypatch.setattr(hopper, "_run", lambda *args: found.append(1) or run(*args))
    with_kernel = lambda *_: replace(_tuning.GPU, kernel=True)
    monkeypatch.setattr("perex._graphs.staging.tuning_for", with_kernel)
    jax.clear_caches()
    with contextlib.nullcontext() if ON_HOPPER else plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        yield found


@pytest.mark.parametrize("name", CASES)
def test_moments(name, launches):
    loss, *args = CASES[name]
    mask = np.arange(len(args[1])) != 2
    got, expected = perex.grad_moments(loss)(*args, example_mask=mask), loop(loss, *args)[mask]
    assert launches
    if name == "float32":  # every entry keeps the digits of TF32, however small its column
        np.testing.assert_allclose(got.variance, expected.var(0), rtol=5e-3, atol=1e-35)
    else:
        close(got[1:], (expected.mean(0), expected.var(0)))


def test_fisher_diagonals(launches):
    loss, *args = CASES["tied"]
    close(perex.empirical_fisher_diag(loss)(*args), (loop(loss, *args) ** 2).mean(0))
    assert len(launches) == 1
    apply, (a, _) = lambda w, a: (a @ w.astype(a.dtype)).astype("f4"), factors(2, 3)
    sampled = lambda: perex.fisher_diag(apply, "gaussian", samples=1)(W, a, sample_key=jax.random.key(0))
    with _tuning.pinned(_tuning.CPU):
        expected = sampled()
    close(sampled(), expected)
    assert len(launches) == 2


def test_a_variance_that_the_mean_dwarfs_gets_a_second_pass(launches):
    a, g = (np.repeat(1 + abs(x[:1]), 8, 0) for x in factors(8, 2, dtype="f4"))
    a[0, 0] *= 1.02
    args = W, a.astype(jnp.bfloat16), g.astype(jnp.bfloat16)
    np.testing.assert_allclose(perex.grad_moments(linear)(*args).variance, loop(linear, *args).var(0), rtol=2e-3)
    assert launches


def test_derivatives_and_vmap_take_the_other_route(launches):
    a, g = factors(8, 3)
    squares = lambda a: perex.empirical_fisher_diag(linear)(W, a, g)
    plain = lambda a: (jnp.einsum("btm,btn->bmn", a.astype("f4"), g.astype("f4"), precision="highest") ** 2).mean(0)
    for transformed in (lambda f: jax.grad(lambda a: f(a).sum())), (lambda f: lambda a: jax.vmap(f)(a[None])):
        close(transformed(squares)(a), transformed(plain)(a), 1e-2)
    assert not launches
    squares(a)
    assert launches
