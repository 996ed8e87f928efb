"""Sharded results equal those on one device. `test_devices` runs this file with four CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import perex
from tests.reference import close, compiled, integers, loop, normal

PARAMS = {
    "table": normal(64, 32) / 4,
    "layers": normal(2, 32, 32) / 6,
    "conv": normal(3, 32, 32) / 9,
    "bias": normal(32),
}
IDS = integers(64, 16, 3)
KINDS = [AxisType.Auto, AxisType.Explicit]


def apply(p, ids):
    h = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w + p["bias"]), None), p["table"][ids], p["layers"])[0]
    h = jax.lax.conv_general_dilated(h, p["conv"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    return (h @ p["table"].T).mean(1)[:, :3]


def loss(p, ids):
    return jnp.sin(apply(p, ids)).sum()


def private_step(p, ids, **options):
    tx = perex.optim.private(
        optax.sgd(1.0), max_norm=1.0, noise_multiplier=0.1, expected_batch_size=16, key=0, **options
    )
    return optax.apply_updates(p, tx.update(perex.factored_grad(loss)(p, ids), tx.init(p))[0])


JOBS = {
    "grad": perex.per_example_grad(loss),
    "norm": perex.per_example_grad_norm(loss),
    "clip": perex.clipped_grad(loss, max_norm=1.0),
    "norm in microbatches": perex.per_example_grad_norm(loss, microbatch_size=8),
    "clip in microbatches": perex.clipped_grad(loss, max_norm=1.0, microbatch_size=8),
    "private": private_step,
    "the rest": lambda *a: (
        perex.grad_moments(loss, microbatch_size=5)(*a, example_mask=np.arange(16) > 2),
        perex.grad_gram(loss)(*a),
        perex.grad_covariance(loss)(*a).mv(a[0]),
        perex.fisher_diag(apply, "categorical")(*a),
        perex.ntk(apply, trace=True)(*a),
    ),
}


def agree(got, expected):
    jax.tree.map(close, got, expected)


@pytest.fixture(scope="module")
def expected():
    return {name: jax.device_get(jax.jit(job)(PARAMS, IDS)) for name, job in JOBS.items()}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in JOBS for kind in KINDS if kind == AxisType.Explicit or name not in ("norm", "clip")],
)
def test_a_sharded_batch(name, kind, expected):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        args = jax.device_put(PARAMS, P()), jax.device_put(IDS, P("data"))
        program = compiled(JOBS[name], *args)
        got = program(*args)
    agree(got, expected[name])
    if name != "the rest":
        moves = set(re.findall(r" (all-gather|all-to-all|collective-permute|all-reduce)[-\w]*\(", program.as_text()))
        assert moves <= {"all-reduce"}
    if name.startswith("norm"):
        assert got.sharding.spec == P("data")


@pytest.mark.parametrize("kind", KINDS)
def test_careful_passes_and_tiles_on_a_sharded_batch(kind):
    linear, w = lambda w, a, g: (a @ w * g).sum(), np.zeros((70, 24), "f4")
    a, g = normal(8, 2, 70), normal(8, 2, 24)
    a[[1, 6], 1], g[[1, 6]] = a[[1, 6], 0] + 1e-3 * normal(2, 70), 1e3 * g[[1, 6], :1] * np.array([[1], [-1]])
    near = [1 + 1e-3 * x[:, :1] * (abs(x[:, :1]) < 9) for x in (a, g)]
    norms, moments = jax.jit(perex.per_example_grad_norm(linear)), jax.jit(perex.grad_moments(linear))
    expected = loop(linear, w, a, g)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))), perex.tuning(memory=1 << 14):
        sharded, sharded_near = jax.device_put(((a, g), near), P("data"))
        got = norms(w, *sharded), moments(w, *sharded).variance, moments(w, *sharded_near).variance
    np.testing.assert_allclose(got[0], np.linalg.norm(expected, axis=(1, 2)), rtol=1e-3)
    close(got[1], expected.var(0), 1e-3)
    np.testing.assert_allclose(got[2], loop(linear, w, *near).var(0), rtol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_sharded_parameters_without_jit_or_a_mesh_context(kind, expected):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    specs = {"table": P("model"), "layers": P(None, None, "model"), "conv": P(None, "model"), "bias": P()}
    params = {name: jax.device_put(x, jax.NamedSharding(mesh, specs[name])) for name, x in PARAMS.items()}
    ids = jax.device_put(IDS, jax.NamedSharding(mesh, P("data")))
    agree(JOBS["norm"](params, ids), expected["norm"])
    clipped = JOBS["clip in microbatches"](params, ids)
    agree(clipped, expected["clip"])
    assert kind == AxisType.Auto or clipped["table"].sharding.spec[0] == "model"


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_states_its_shardings(kind):
    def fun(p, ids, spec=None):
        if spec and kind == AxisType.Explicit:
            h = p["table"].at[ids].get(out_sharding=spec)
            layer = lambda h, w: (jax.nn.softplus(jnp.dot(h, w, out_sharding=spec)), None)
            return jax.lax.scan(layer, jax.reshard(h, spec), p["layers"])[0].sum()
        h = jax.lax.with_sharding_constraint(p["table"][ids], spec) if spec else p["table"][ids]
        return jax.nn.softplus(jax.nn.softplus(h @ p["layers"][0]) @ p["layers"][1]).sum()

    clip = perex.clipped_grad(fun, max_norm=1.0)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        args = jax.device_put(PARAMS, P()), jax.device_put(IDS, P("data"))
        program = compiled(lambda *a: clip(*a, spec=P("data")), *args)
        got = program(*args)
    agree(got, clip(PARAMS, IDS))
    assert "all-gather" not in program.as_text()


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma, expected):
    def local(p, ids):
        clipped = perex.clipped_grad(loss, max_norm=1.0, microbatch_size=3)(p, ids)
        sums = jax.lax.psum((clipped, perex.fisher_diag(apply, "categorical")(p, ids)), "data")
        return JOBS["norm"](p, ids), sums, private_step(p, ids, axis_name="data")

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(P(), P("data")), out_specs=(P("data"), P(), P()), check_vma=check_vma
    )
    norms, (clipped, fisher), stepped = jax.jit(mapped)(PARAMS, IDS)
    agree((norms, clipped, stepped), (expected["norm"], expected["clip"], expected["private"]))
    agree(jax.tree.map(lambda x: x / 4, fisher), expected["the rest"][3])


@pytest.mark.parametrize("tx", [perex.optim.lazy(optax.adam(0.1)), perex.optim.lazy_adamw(0.1)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_lazy_step_on_sharded_rows(kind, tx):
    table = normal(4096, 8)

    def step(table, state, ids):
        updates, state = tx.update(perex.sparse_grad(lambda t, i: jnp.sin(t[i]).sum())(table, ids), state, table)
        return optax.apply_updates(table, updates), state

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        sharded = jax.device_put(table, P("data"))
        args = sharded, tx.init(sharded), jax.device_put(IDS * 60, P("data"))
        program = compiled(step, *args)
        got = program(*args)
    agree(got, step(table, tx.init(table), IDS * 60))
    assert got[0].sharding.spec[0] == "data"
    assert "f32[4096,8]" not in program.as_text()


def test_a_lookup_that_states_its_sharding_stays_sparse():
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        table = jax.device_put(PARAMS["table"], P("data"))
        g = jax.jit(perex.sparse_grad(lambda t, i: jnp.sin(t.at[i].get(out_sharding=P())).sum()))(table, IDS[:2])
    agree(jax.device_get(g).dense(), jax.grad(lambda t: jnp.sin(t[IDS[:2]]).sum())(PARAMS["table"]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_data_set_with_uneven_batches(kind):
    w, x, model = normal(16, 16) / 4, normal(24, 16), lambda w, x: jnp.tanh(x @ w)
    mean = lambda w, x: model(w, x).mean()

    def run(w, batches):
        curvature = perex.accumulate(perex.kfac(model, "gaussian"), w, batches, progress=False)
        return perex.influence(mean, w, batches, batches[1], curvature=curvature, damping=0.1, progress=False)

    batches = np.split(x, [8, 12])
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        got = run(jax.device_put(w, P()), jax.device_put(batches, P("data")))
    agree(got, run(w, batches))


def test_sparse_grad_inside_shard_map_sums_over_devices_as_grad_does():
    fun, table = lambda t, i: jnp.sin(perex.embedding_lookup(t, i)).sum(), normal(64, 8)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    step = jax.shard_map(
        lambda t, i: t + perex.sparse_grad(fun)(t, i), mesh=mesh, in_specs=(P(), P("data")), out_specs=P()
    )
    close(jax.jit(step)(table, IDS), table + jax.grad(fun)(table, IDS))


REPLICATED = P()


def on_devices(fun, *specs, out=REPLICATED, check_vma=True):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    return jax.jit(jax.shard_map(fun, mesh=mesh, in_specs=specs, out_specs=out, check_vma=check_vma))


def linear(w, x):
    return jnp.sin(x @ w).mean()


def scatters_backward():
    f = jax.custom_vjp(lambda w: w)
    f.defvjp(lambda w: (w, None), lambda _, g: (g + jax.lax.ppermute(g, "data", [(i, (i + 1) % 4) for i in range(4)]),))
    return f


W, X, DATA = normal(8, 8), normal(8, 8, seed=1), P("data")
COLLECTIVES = {
    "a mean of the loss": (lambda w, x: jax.lax.pmean(linear(w, x), "data"), P(), DATA),
    "a count of tokens": (lambda w, x: linear(w, x) / jax.lax.psum((x > 0).sum(), "data"), P(), DATA),
    "gathered weights": (lambda w, x: linear(jax.lax.all_gather(w, "data", tiled=True), x), DATA, DATA),
    "tensor parallelism": (lambda w, x: jnp.sin(jax.lax.psum(x @ w, "data")).mean(), P(None, "data"), P()),
    "in a scan": (
        lambda w, x: jax.lax.map(lambda s: jax.lax.psum(s * linear(w, x), "data"), jnp.ones(2)).sum(),
        P(),
        DATA,
    ),
    "in a backward rule": (lambda w, x: linear(scatters_backward()(w), x), P(), DATA),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_that_would_pair_examples_are_refused(name, check_vma):
    fun, *specs = COLLECTIVES[name]
    with pytest.raises(ValueError, match=r"(?s)on_four_devices.py:\d+.* over the axis 'data'.*What works"):
        on_devices(perex.per_example_grad_norm(fun), *specs, out=DATA, check_vma=check_vma)(W, X)


def test_the_ways_that_the_refusal_names_work():
    def fsdp(w, x):
        total = perex.clipped_grad(linear, max_norm=0.1)(jax.lax.all_gather(w, "data", tiled=True), x)
        return jax.lax.psum_scatter(total, "data", tiled=True)

    frozen = lambda w, shard, x: linear(w + jax.lax.all_gather(shard, "data", tiled=True), x)
    norms = on_devices(perex.per_example_grad_norm(frozen, batch_argnums=2), P(), DATA, DATA, out=DATA)
    close(on_devices(fsdp, DATA, DATA, out=DATA)(W, X), perex.clipped_grad(linear, max_norm=0.1)(W, X))
    close(norms(W, W, X), perex.per_example_grad_norm(linear)(2 * W, X))


@pytest.mark.parametrize("check_vma", [True, False])
def test_private_must_be_told_of_the_devices(check_vma):
    with pytest.raises(ValueError, match="pass axis_name='data'"):
        on_devices(private_step, P(), DATA, out=DATA, check_vma=check_vma)(PARAMS, IDS)
    with pytest.raises(ValueError, match="count several times"):
        on_devices(lambda *args: private_step(*args, axis_name="data"), P(), P())(PARAMS, IDS)


def test_the_number_of_devices_is_that_of_the_call():
    args = [jax.ShapeDtypeStruct((64, 64), "f4")] * 2, jax.ShapeDtypeStruct((2048, 64, 64), "f4")
    clip = perex.clipped_grad(lambda w, x: linear(w[1], jnp.tanh(x @ w[0])), max_norm=1.0)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    sharded = compiled(clip, *args, in_shardings=(None, jax.NamedSharding(mesh, DATA)))
    for program in (compiled(clip, *args), sharded):
        assert 4e6 < program.memory_analysis().temp_size_in_bytes < 24e6
    assert "all-gather" not in sharded.as_text()


@pytest.mark.default_precision
def test_an_accelerators_clipping_moves_no_factors():
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))), perex.tuning("gpu"):
        program = compiled(JOBS["clip"], jax.device_put(PARAMS, P()), jax.device_put(IDS, DATA))
        close(program(PARAMS, jax.device_put(IDS, DATA)), JOBS["clip"](PARAMS, IDS))
    assert not re.findall(r" (all-gather|all-to-all|collective-permute)[-\w]*\(", program.as_text())
