"""An accelerator's methods, with its rounding imitated: the clipping bound is exact, and the rest is accurate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import perex
from perex._routines import products
from tests.reference import clipped_sum, close, double, flat, integers, loop, matrix, normal

pytestmark = pytest.mark.default_precision
BF16, F16, TF32 = jnp.bfloat16, jnp.float16, jnp.float32
MOST_LOSS = {BF16: 5e-3, F16: 1e-3, TF32: 1e-3}  # of an ordinary example's norm, by clipping
UNIT = {BF16: 2.0**-8, F16: 2.0**-11, TF32: 2.0**-11}


def truncated(x):
    cut = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint32) >> 13 << 13, jnp.float32)
    return cut + (x - lax.stop_gradient(x))


def to_nearest(x):
    return lax.reduce_precision(x, 8, 10)


@pytest.fixture(autouse=True, scope="module")
def _tensor_cores():
    """An H100 takes float32 as TF32, in either way, and its sums come out short: 1e-4 for 16,384 terms of TF32."""
    exact = products._native

    def native(multiply, a, b, precision, stored):
        (spec,) = multiply.args  # of the einsum
        if precision == lax.Precision.HIGHEST and not products.is_half(a.dtype):
            return exact(multiply, a, b, precision, stored)
        inputs, _, output = spec.partition("->")
        sizes = dict(zip(reversed(inputs.split(",")[1]), reversed(b.shape), strict=False))
        length = np.prod([n for letter, n in sizes.items() if letter not in output])
        # The worst case: norms come out small, and sums do not.
        to_tf32 = truncated if spec == "ktx,ksx->kts" else to_nearest
        a, b = (to_tf32(x) if x.dtype == jnp.float32 else x for x in (a, b))
        found = exact(multiply, a, b, precision, stored)
        return (found * np.float32(1 - length * a.dtype.itemsize * 1e-4 / 65536)).astype(found.dtype)

    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            patch.setattr(products, "_native", native)
        yield


@pytest.fixture(autouse=True)
def _accelerator():
    with perex.tuning("gpu"):
        yield


def linear(w, a, g):
    """Its gradient is Σₜ aₜ ⊗ gₜ."""
    return ((a @ w.astype(a.dtype)).astype("f4") * g.astype("f4")).sum()


def factors(dtype, batch, positions, m=96, n=160):
    return np.zeros((m, n), "f4"), normal(batch, positions, m).astype(dtype), normal(batch, positions, n).astype(dtype)


def moves(loss, params, *batch, max_norms):
    """For each limit, the norm of what each example adds to the clipped sum, over the limit."""

    @jax.jit
    def alone(limit, i):
        return perex.clipped_grad(loss, max_norm=limit)(params, *batch, example_mask=jnp.arange(len(batch[0])) == i)

    return np.array([[np.linalg.norm(flat(alone(c, i))) / c for i in range(len(batch[0]))] for c in max_norms])


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
@pytest.mark.parametrize(
    ("positions", "m", "n"), [(1, 96, 160), (16, 96, 160), (16, 160, 96), (1, 40, 2), (80, 96, 160)]
)
def test_an_ordinary_example_is_clipped_to_just_under_the_limit(dtype, positions, m, n):
    args = factors(dtype, 2, positions, m, n)
    size = np.linalg.norm(matrix(loop(linear, *args))[0])
    # Scales just beside a power of two round every entry the same way.
    limits = np.float32([*(size / 16 * (1 + UNIT[dtype] * np.linspace(-2, 2, 41))), *np.linspace(0.5, 1, 20)])
    found = moves(linear, *args, max_norms=limits)
    assert found.max() <= 1 + 1e-6
    assert found.min() >= 1 - MOST_LOSS[dtype]


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
def test_entries_that_all_round_alike(dtype):
    w, a, g = factors(dtype, 1, 4)
    found = moves(linear, w, np.ones_like(a), g, max_norms=np.linspace(1, 2, 101, dtype="f4"))
    assert 1 - MOST_LOSS[dtype] <= found.min() <= found.max() <= 1 + 1e-6


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
@pytest.mark.parametrize("gap", [0.3, 3e-2, 1e-2, 1e-3, 0])
def test_cancelling_tokens(dtype, gap):
    w, a, g = factors(np.float32, 6, 1)
    a, g = np.concatenate([a, a + gap * normal(*a.shape, seed=1)], 1), 100 * np.concatenate([g, -g], 1)
    found = moves(linear, w, a.astype(dtype), g.astype(dtype), max_norms=np.float32([0.01, 0.7]))
    assert found.max() <= 1 + 1e-6
    assert not gap or found.min() > 0.98


def test_a_scale_that_underflows_float16_loses_nothing():
    w, a, g = factors(F16, 4, 3)
    args = w, a / F16(64), g * F16(512)
    close(
        perex.clipped_grad(linear, max_norm=1e-3)(*args).ravel(), clipped_sum(matrix(loop(linear, *args)), 1e-3), 2e-3
    )


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
@pytest.mark.parametrize("poison", ["nan in a", "inf in g", "cancels"])
def test_an_example_that_fails_the_check_changes_no_other(dtype, poison):
    w, a, g = factors(dtype, 64, 2)
    clip = jax.jit(perex.clipped_grad(linear, max_norm=0.3))
    without = np.asarray(clip(w, a, g, example_mask=np.arange(64) != 5))
    if poison == "cancels":
        a[5, 1], g[5] = a[5, 0] * dtype(1.01), g[5, 0] * np.array([[512], [-512]], dtype)
    else:
        (a if poison == "nan in a" else g)[5, 0, 0] = np.nan if poison == "nan in a" else np.inf
    moved = np.linalg.norm(flat(clip(w, a, g, example_mask=np.ones(64, bool))) - flat(without)) / 0.3
    assert 0.99 < moved <= 1 + 1e-5 if poison == "cancels" else moved < 1e-5
    close(clip(w, a, g, example_mask=np.arange(64) != 5), without, 1e-6)


def standardised(w):
    axes = tuple(range(w.ndim - 1))
    return (w - w.mean(axes)) * lax.rsqrt(w.var(axes) * w[..., 0].size + 1e-4)


def network(dtype):
    """Every form: tied rows, a stack, a mask, a penalty, convolutions with few and many pixels, and standardisation."""

    def loss(p, ids):
        cast = lambda w: w.astype(dtype if w.dtype == jnp.float32 else w.dtype)
        conv = lambda x, w: lax.conv_general_dilated(
            x, cast(w), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        h = cast(p["table"])[ids]
        h = lax.scan(lambda h, w: (jnp.tanh(h @ cast(w)), None), h, p["stack"])[0] + cast(p["bias"])
        h = jnp.tanh(h @ cast(p["masked"] * (normal(32, 32) > 0)))
        h = jnp.tanh(conv(h.reshape(-1, 2, 2, 32), standardised(p["few"])))
        many = conv(jnp.tile(h, (1, 4, 4, 1)), p["many"])
        logits = h.reshape(-1, 4, 32) @ cast(p["table"]).T
        return (jnp.sin(logits).mean() + jnp.sin(many).mean()).astype(p["bias"].dtype) + 1e-3 * (p["table"] ** 2).sum()

    shapes = {
        "table": (50, 32),
        "stack": (2, 32, 32),
        "bias": (32,),
        "masked": (32, 32),
        "few": (3, 3, 32, 32),
        "many": (3, 3, 32, 16),
    }
    return loss, {name: normal(*shape, seed=len(name)) / 5 for name, shape in shapes.items()}, integers(6, 8, 4)


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
def test_the_bound_holds_for_every_form(dtype):
    found = moves(*network(dtype), max_norms=np.float32([1e-3, 1.3e-3, 1.7e-3]))
    assert 1 - MOST_LOSS[dtype] <= found.min() <= found.max() <= 1 + 1e-6


@pytest.mark.parametrize("dtype", [BF16, TF32])
def test_the_bound_holds_through_stats_and_private_and_for_each_group(dtype):
    loss, params, ids = network(dtype)
    limits = dict.fromkeys(params, 1e-4)
    tx = perex.optim.private(optax.identity(), max_norm=limits, noise_multiplier=0, expected_batch_size=1, key=0)

    @jax.jit
    def routes(ids):
        g = perex.factored_grad(loss)(params, ids)
        clipped, one_by_one = perex.stats.clip(g, limits), {name: perex.stats.clip(x, 1e-4) for name, x in g.items()}
        arrays = perex.stats.dense(clipped), perex.stats.mean(clipped), perex.stats.sum(one_by_one)
        return [*arrays, tx.update(g, tx.init(params))[0], {name: perex.stats.norm(x) for name, x in clipped.items()}]

    sizes = np.array([np.linalg.norm(x) for i in range(8) for x in jax.tree.leaves(double(routes(ids[i : i + 1])))])
    assert 1 - MOST_LOSS[dtype] <= sizes.min() / 1e-4 <= sizes.max() / 1e-4 <= 1 + 1e-6


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
def test_statistics_are_as_accurate_as_the_models_gradient(dtype):
    loss, params, ids = network(dtype)
    g, v = matrix(loop(loss, params, ids)), jax.tree.map(lambda x: normal(*x.shape), params)
    own = matrix(double(jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(params, ids[:, None])))
    # A CPU computes the model itself in float32, where a card would round it as it does float16.
    error = max(np.linalg.norm(own - g) / np.linalg.norm(g), UNIT[dtype])

    @jax.jit
    def statistics(params):
        f = perex.factored_grad(loss)(params, ids)
        c, s = perex.stats.covariance(f), perex.stats
        return (
            s.norm(f),
            s.gram(f),
            s.mean(f),
            c.diag(),
            s.covariance(f, centered=False).diag(),
            c.mv(v),
            c.eigenvalues(),
        )

    centred = g - g.mean(0)
    expected = (
        np.linalg.norm(g, axis=1),
        g @ g.T,
        g.mean(0),
        g.var(0),
        (g**2).mean(0),
        centred.T @ (centred @ flat(v)) / 8,
    )
    for got, wanted in zip(
        statistics(params), (*expected, np.linalg.eigvalsh(centred @ centred.T / 8)[::-1]), strict=True
    ):
        assert np.linalg.norm(flat(got) - wanted.ravel()) <= 3 * error * np.linalg.norm(wanted)


def test_a_model_at_the_highest_precision_loses_nothing():
    loss, params, ids = network(jnp.float32)
    precise, g = jax.default_matmul_precision("highest")(loss), matrix(loop(loss, params, ids))
    close(perex.clipped_grad(precise, max_norm=0.01)(params, ids), clipped_sum(g, 0.01))
    close(perex.grad_moments(precise)(params, ids).variance, g.var(0))
    close(perex.grad_gram(precise)(params, ids), g @ g.T)


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
@pytest.mark.parametrize("spread", [0, 0.02, 0.2])
def test_variance_when_the_mean_dwarfs_it(dtype, spread):
    w, a, g = factors(np.float32, 50, 1)
    args = w, (1 + abs(a[:1]) + spread * a).astype(dtype), (1 + abs(g[:1]) + spread * g).astype(dtype)
    expected = loop(linear, *args).var(0) if spread else 0
    np.testing.assert_allclose(perex.grad_moments(linear)(*args).variance, expected, rtol=0.03)


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
def test_a_solve_does_not_amplify_rounding(dtype):
    args = factors(dtype, 8, 2)
    g = matrix(loop(linear, *args))
    expected = g.T @ np.linalg.solve(g @ g.T / 8 + np.eye(8), np.ones(8) / 8)
    solved = perex.grad_covariance(linear, centered=False)(*args).solve(np.float32(g.mean(0)).reshape(96, 160), 1.0)
    close(solved, expected, 0.02)  # the largest eigenvalue is 4,000 times the damping


@pytest.mark.parametrize("dtype", [BF16, TF32])
def test_derivatives_and_vmap(dtype):
    w, a, g = factors(dtype, 4, 3)
    clip = perex.clipped_grad(linear, max_norm=1.0)
    ours = lambda a: jnp.sin(50 * clip(w, a, g)).sum()

    def plain(a):
        each = jnp.einsum("btm,btn->bmn", a.astype("f4"), g.astype("f4"), precision="highest")
        return jnp.sin(50 * (each / jnp.linalg.norm(each, axis=(1, 2), keepdims=True)).sum(0)).sum()

    close(jax.jit(jax.grad(ours))(a), jax.grad(plain)(a), 8 * UNIT[dtype])
    close(jax.vmap(clip, (None, 0, None))(w, np.stack([a, -a]), g)[1], -clip(w, a, g), 1e-6)


def test_a_tpu_rounds_float32_to_bfloat16():
    with perex.tuning("tpu"):
        found = moves(linear, *factors(TF32, 2, 16), max_norms=np.linspace(0.5, 1, 20, dtype="f4"))
    assert 1 - MOST_LOSS[BF16] <= found.min() < 1 - MOST_LOSS[TF32]
    assert found.max() <= 1 + 1e-6
