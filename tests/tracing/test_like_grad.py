"""Unusual programs give what `jax.grad` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.experimental.custom_partitioning import custom_partitioning

import perex
from tests.reference import close, integers, loop, normal

W, X, KEY = normal(16, 12) / 4, normal(4, 16), jax.random.key(0)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def one_by_one(fun, w, *batch):
    """In the function's own types, where `loop` takes float64."""
    return np.stack([jax.grad(fun)(w, *(x[i : i + 1] for x in batch)) for i in range(len(batch[0]))])


def test_a_custom_vjp_that_stays_in_a_loops_backward_pass():
    def fun(table, ids):
        step = jax.checkpoint(lambda h, i: (jnp.tanh(h + perex.embedding_lookup(table, i)), None))
        return lax.scan(step, jnp.zeros((len(ids), 12), table.dtype), ids.T)[0].mean()

    ids = integers(16, 4, 3)
    close(perex.per_example_grad(fun)(W, ids), loop(fun, W, ids))
    close(perex.sparse_grad(fun)(W, ids).dense(), jax.grad(fun)(W, ids))


def derivative(statistic, by):
    return jax.jit(jax.grad(lambda x: (statistic(x) * normal(16, 12)).sum()))(by)


@pytest.mark.parametrize("gate", [np.zeros((16, 12), "f4"), np.zeros(12, "f4"), np.float32(0)])
def test_the_derivative_by_a_gate_that_is_zero(gate):
    fun = lambda w, x, *, gate: ((x @ (w * gate) - 1) ** 2).sum()
    got = derivative(lambda gate: perex.clipped_grad(fun, max_norm=1e9)(W, X, gate=gate), gate)
    close(got, derivative(lambda gate: jax.grad(fun)(W, X, gate=gate), gate))


def test_the_derivative_through_a_microbatch_of_masked_examples():
    fun, x = lambda w, x: jnp.linalg.norm(x @ w, axis=-1).mean(), normal(8, 16)
    clip = perex.clipped_grad(fun, max_norm=1.0, microbatch_size=2)
    close(derivative(lambda w: clip(w, x, example_mask=np.arange(8) < 3), W), derivative(lambda w: clip(w, x[:3]), W))


def test_inner_loops_that_differ_only_in_a_custom_derivative():
    def rounding(slope):
        f = jax.custom_jvp(lambda z: jnp.round(z * 4) / 4)
        f.defjvp(lambda p, t: (f(p[0]), slope * t[0]))
        return lambda z: lax.scan(lambda c, _: (f(c), None), z, length=2)[0]

    steep, flat_, odd = rounding(1.0), rounding(0.25), jax.custom_vjp(jnp.tanh)
    odd.defvjp(lambda z: (jnp.tanh(z), z), lambda z, g: (g * (jnp.sin(steep(z)) + jnp.cos(flat_(z))),))
    fun = lambda w, x: (lax.scan(lambda h, _: (odd(h @ w @ w.T), None), x, length=2)[0] ** 2).sum()
    close(
        derivative(lambda w: perex.per_example_grad(fun)(w, X).sum(0), W), derivative(lambda w: jax.grad(fun)(w, X), W)
    )


WHERE = {
    "a padding row": (
        lambda t, i: jnp.linalg.norm(jnp.where(np.arange(16)[:, None] == 0, 0, t)[i], axis=-1).sum(),
        integers(3, 4, 3),
    ),
    "pruned columns": (
        lambda w, x: jnp.linalg.norm((x @ jnp.where(np.arange(12) >= 4, w, 0)).reshape(-1, 3, 4), axis=-1).sum(),
        X,
    ),
}


@pytest.mark.parametrize("name", WHERE)
def test_where_on_a_weight_discards_a_nan(name):
    fun, x = WHERE[name]
    expected = loop(fun, W, x)
    f = perex.factored_grad(fun)(W, x)
    close(perex.clipped_grad(fun, max_norm=1e6)(W, x), expected.sum(0))
    close(perex.stats.gram(f), np.einsum("imn,jmn->ij", expected, expected))
    close(perex.stats.moments(f).variance, expected.var(0))


@pytest.mark.parametrize(
    "round_", [lambda w: lax.reduce_precision(w, 4, 3), lambda w: w.astype(jnp.float8_e4m3fn).astype("f4")]
)
def test_a_weight_that_is_rounded_coarsely(round_):
    fun = lambda w, x: 50 * loss(round_(w), x)
    close(perex.per_example_grad(fun)(W, X), one_by_one(fun, W, X))


def dropped(w, x, key):
    step = lambda h, key: (h * jax.random.bernoulli(key, 0.8, h.shape), None)
    return loss(w, lax.scan(step, x, jax.random.split(key, 2) if key.dtype == "u4" or not key.ndim else key)[0])


@pytest.mark.parametrize("microbatch_size", [None, 2])
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_rbg_keys(make, microbatch_size):
    with jax.default_prng_impl("rbg"):
        expected = np.stack([jax.grad(dropped)(W, X[[i]], key) for i, key in enumerate(jax.random.split(make(0), 4))])
        close(perex.per_example_grad(dropped, microbatch_size=microbatch_size)(W, X, key=make(0)), expected)


def test_an_array_of_keys_is_split_key_by_key():
    keys = jax.random.split(KEY, 3)
    own = jax.vmap(lambda key: jax.random.split(key, 4), out_axes=1)(keys)
    close(
        perex.per_example_grad(dropped)(W, X, key=keys),
        np.stack([jax.grad(dropped)(W, X[[i]], own[i]) for i in range(4)]),
    )


def test_under_debug_key_reuse():
    def statistics(key):
        g = perex.factored_grad(dropped, microbatch_size=2)(W, X, key)
        return perex.stats.norm(g), perex.stats.mean(g)

    expected = statistics(KEY)
    with jax.debug_key_reuse(True):
        close(jax.jit(statistics)(jax.random.key(0)), expected)
        close(statistics(jax.random.key(0)), expected)


def test_a_setting_inside_the_function_is_not_cached_away():
    for flag in (True, False):

        def fun(w, x, key, flag=flag):
            with jax.threefry_partitionable(flag):
                return loss(w, x + jax.random.normal(key, x.shape))

        close(perex.per_example_grad(fun)(W, X, KEY)[0], jax.grad(fun)(W, X[:1], jax.random.split(KEY, 4)[0]))


def test_under_checkify():
    fun, args = lambda t, ids: jnp.tanh(t[ids]).sum(), (normal(5000, 4), integers(99, 2, 300))
    error, norms = checkify.checkify(perex.per_example_grad_norm(fun))(*args)
    assert error.get() is None
    close(norms, np.linalg.norm(loop(fun, *args), axis=(1, 2)))


def test_a_convolution_with_an_empty_result():
    fun = lambda w, x: jnp.tanh(lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=8)).sum()
    assert not perex.per_example_grad_norm(fun)(np.ones((8, 1, 4), "f4"), np.ones((3, 8, 2), "f4")).any()


def partitioned():
    f = custom_partitioning(lambda h: jnp.sin(h))
    f.def_partition(partition=lambda m, a, r: (m, jnp.sin, r.sharding, (a[0].sharding,)), sharding_rule="i j -> i j")
    return f


def exported():
    return jax.export.export(jax.jit(jnp.sin))(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), "f4")).call


@pytest.mark.parametrize(
    "make",
    [partitioned, exported, lambda: lambda x: (io_callback(lambda _: None, None, x, ordered=True), jnp.sin(x))[1]],
)
def test_steps_that_have_no_rule_for_vmap(make):
    sin = make()
    got = perex.per_example_grad(lambda w, x: loss(w, sin(x)), assume_independent=make is exported)(W, X)
    close(got, loop(loss, W, np.sin(X)))


def test_a_ref_that_is_only_read():
    scale = jax.new_ref(jnp.full(16, 2.0))
    close(perex.per_example_grad(lambda w, x: loss(w, x * scale[...]))(W, X), loop(loss, W, 2 * X))
