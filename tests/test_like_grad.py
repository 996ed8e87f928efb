"""Unusual functions and settings, on which perex gives what `jax.grad` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.experimental.custom_partitioning import custom_partitioning

import perex
from tests.reference import close, flat, integers, loop, normal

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


def on_floats(f):
    return lambda x: f(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


MAPS = [
    on_floats(f) for f in (lambda x: x / 1024, jnp.abs, lambda x: x.astype(jnp.bfloat16), lambda x: jnp.clip(x, -1, 1))
]


@pytest.mark.parametrize("edit", [*MAPS, lambda x: x[2:3], lambda x: x[::-1]])
def test_a_map_that_would_change_the_gradient_is_noticed(edit):
    g = perex.factored_grad(lambda w, x: loss(w * (W > 0), x))(W, X)
    for statistic in (perex.stats.norm, perex.Factored.dense, lambda g: perex.stats.sum(perex.stats.clip(g, 1.0))):
        with pytest.raises(ValueError, match=r"jax\.tree\.map"):
            statistic(jax.tree.map(edit, g))
        try:
            assert np.isnan(jax.jit(lambda g, statistic=statistic: statistic(jax.tree.map(edit, g)))(g)).all()
        except ValueError as error:
            assert "jax.tree.map" in str(error)


def test_a_map_that_picks_examples_is_right():
    g = perex.factored_grad(loss)(W, X)
    close(perex.stats.dense(jax.tree.map(lambda x: x[:0:-2], g)), loop(loss, W, X)[:0:-2])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
def test_arrays_remember_their_mask(jit, dtype):
    hinge, mask = lambda p, x: jax.nn.relu(x @ p["w"] + p["b"]).sum(), np.array([1, 0, 1, 1], bool)
    args = jax.tree.map(
        lambda x: x.astype(dtype),
        ({"w": W[:, :1], "b": W[0, :1] * 0}, X * np.sign(X @ W[:, :1]) * [[1], [1], [-1], [1]]),
    )
    expected = jax.tree.map(lambda x: x[mask], loop(hinge, *args))  # example 2 has a gradient of zero, and counts
    g = jit(perex.per_example_grad(hinge))(*args, example_mask=mask)
    close(jit(perex.stats.mean)(g), jax.tree.map(lambda x: x.mean(0), expected))
    assert perex.stats.moments(g["w"]).count == perex.stats.moments(perex.stats.clip(g, 1.0)).count == 3
    assert perex.stats.moments(jax.vmap(jax.grad(hinge), (None, 0))(*args)).count == 4


def test_accumulate_keeps_a_projections_key_and_folds_the_others():
    def sketch(w, x, *, key, dropout, example_mask):
        g = perex.factored_grad(lambda w, x, key: 0 * dropped(w, x, key) + loss(w, x))(
            w, x, dropout, example_mask=example_mask
        )
        return perex.stats.project(g, key, 8), jax.random.normal(dropout, x.shape)

    run = lambda fn, **keys: perex.accumulate(jax.jit(fn), W, [X, X], combine="concatenate", progress=False, **keys)
    sketches, draws = run(sketch, key=KEY, dropout=jax.random.key(1))
    close(sketches, np.tile(perex.stats.project(perex.factored_grad(loss)(W, X), KEY, 8), (2, 1)))
    assert (draws[:4] != draws[4:]).all()
    with pytest.raises(ValueError, match="two keys"):
        run(lambda w, x, *, key, example_mask: sketch(w, x, key=key, dropout=key, example_mask=example_mask), key=KEY)


def test_accumulate_leaves_integers_that_only_look_like_a_key():
    total, c = perex.clipped_grad(lambda w, x, *, c: loss(w, x) * c[0], max_norm=1e9), jnp.array([2, 3], jnp.uint32)
    close(perex.accumulate(total, W, [X[:2], X[2:]], progress=False, c=c), total(W, X, c=c))


def token_mean(w, x, mask):
    return (jnp.sin(x @ w).sum(-1) * mask).sum() / mask.sum()


TOKENS = normal(5, 6, 16), np.arange(6) < np.array([[1], [6], [0], [3], [2]])


@pytest.mark.parametrize("transform", [perex.factored_grad, perex.per_example_grad])
def test_with_moments_only_watches(transform):
    tx, g, counts = perex.optim.with_moments(optax.sgd(1.0)), transform(token_mean)(W, *TOKENS), TOKENS[1].sum(1)
    with pytest.raises(ValueError, match="weights="):
        tx.update(g, tx.init(W))
    with pytest.raises(ValueError, match="function of a sum"):
        tx.update(transform(lambda w, x: jnp.exp(loss(w, x)))(W, X), tx.init(W))
    close(tx.update(g, tx.init(W), weights=counts)[0], -jax.grad(token_mean)(W, *TOKENS))
    close(perex.stats.mean(g, counts), jax.grad(token_mean)(W, *TOKENS))


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_weighted_moments(spread):
    x, weights = 1 + spread * normal(7, 2, 16), np.array([3, 0, 1, 9, 2, 2, 5])
    moments = lambda part: perex.stats.moments(perex.factored_grad(loss)(W, x[part]), weights[part])
    g = loop(loss, W, x)
    mean = np.average(g, 0, weights)
    variance, size = np.average((g - mean) ** 2, 0, weights), weights.sum() ** 2 / (weights**2).sum()
    noise = variance.sum() * size / (size - 1)
    for got in (moments(slice(None)), moments(slice(3)).merge(moments(slice(3, None)))):
        assert got.count == 6
        close(got.mean, mean)
        close(got.variance, variance, 2e-3)
        close(got.noise_scale, noise / ((mean**2).sum() - noise / size), 2e-3)
    with pytest.raises(ValueError, match="not negative"):
        perex.stats.mean(g, -weights)


@pytest.mark.parametrize("damping", [1e-1, 1e-4])
def test_natural_gradient_is_as_accurate_as_a_plain_solve(damping):
    params, x = [normal(2, 64) / 1.4, normal(64, 64) / 8, normal(64) / 8], abs(normal(48, 2)) / 2
    fun = lambda p, x: jnp.tanh(jnp.tanh(x @ p[0] + 0.1) @ p[1]) @ p[2] - jnp.sin(6 * x[:, 0])
    (r, g), tx = perex.factored_value_and_grad(fun)(params, x), perex.optim.natural_gradient(damping)
    j = np.concatenate([np.reshape(leaf, (48, -1)) for leaf in perex.stats.dense(g)], 1, dtype="f8")
    exact = j.T @ np.linalg.solve(j @ j.T / 48 + damping * np.eye(48), r) / 48
    plain = perex.stats.sum(g, jnp.linalg.solve(perex.stats.gram(g) / 48 + damping * jnp.eye(48), r) / 48)
    got = tx.update(g, tx.init(params), weights=r)[0]
    assert np.linalg.norm(flat(got) - exact) <= 2 * np.linalg.norm(flat(plain) - exact)


def test_natural_gradient_does_not_take_a_real_part_for_the_solution():
    tx, params = perex.optim.natural_gradient(0.1), {"r": W, "c": W.astype("c8")}
    g = perex.factored_grad(lambda p, x: loss(p["r"] * p["c"], x).real)(params, X)
    with pytest.raises(ValueError, match="real parameters together with complex"):
        tx.update(g, tx.init(params))
    with pytest.raises(ValueError, match="complex weights"):
        tx.update(g["r"], tx.init(W), weights=np.ones(4, "c8"))


def test_explain_names_the_true_cause_and_counts_what_a_mask_costs():
    def in_a_loop(w, x):
        f = jax.custom_vjp(loss)
        add = lambda r, g: lax.while_loop(
            lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] + g * jax.grad(loss)(*r)), (0, 0 * r[0])
        )[1]
        f.defvjp(lambda *r: (loss(*r), r), lambda r, g: (add(r, g), None))
        return jax.vmap(lambda row: f(w, row))(x).mean()

    assert "`while`" in perex.explain(in_a_loop)(W, X)["params"].reason
    masked, long = perex.explain(lambda w, x: loss(w * (W > 0), x))(W, X), perex.explain(loss)(W, normal(4, 50, 16))
    assert masked["params"].flops == 2 * 4 * W.size
    assert long["params"].flops == 2 * 4 * (50 + 1) * W.size
