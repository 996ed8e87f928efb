"""Sharded models: what moves between devices, and what each one holds and computes, beside `jax.grad`."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import NamedSharding, P, lax
from jax.sharding import AxisType

import perex
from tests.reference import close, compiled, normal

PARAMS = {"up": normal(2, 128, 256) / 12, "down": normal(2, 256, 128) / 16, "bias": normal(256)}
X = normal(64, 8, 128)
LAYOUTS = {
    "data": ((8, 1), {"up": P(), "down": P(), "bias": P()}),
    "fsdp": ((8, 1), {"up": P(None, "data"), "down": P(None, "data"), "bias": P("data")}),
    "data and model": ((2, 4), {"up": P(None, None, "model"), "down": P(None, "model"), "bias": P("model")}),
}
JOBS = {
    "clip": lambda loss: perex.clipped_grad(loss, max_norm=1.0),
    "moments": lambda loss: lambda *args: perex.grad_moments(loss)(*args).variance,
}


def model(place, scanned=False):
    def layer(h, w, bias):
        return place(h + jax.nn.relu(h @ w[0] + bias) @ w[1])

    def loss(p, x):
        if scanned:
            x = lax.scan(lambda h, w: (layer(h, w, p["bias"]), None), x, (p["up"], p["down"]))[0]
        for i in range(0 if scanned else 2):
            x = layer(x, (p["up"][i], p["down"][i]), p["bias"])
        return (x**2).mean()

    return loss


def placed(layout, kind=AxisType.Auto):
    shape, specs = LAYOUTS[layout]
    mesh = jax.make_mesh(shape, ("data", "model"), (kind, kind))
    params = {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in PARAMS.items()}
    return mesh, params, jax.device_put(X, NamedSharding(mesh, P("data")))


def moved(program):
    """The entries in the result of each collective, but for all-reduces."""
    found = re.findall(r"= \(?\w+\[([\d,]*)\].* (all-gather|all-to-all|collective-permute)[-\w]*\(", program.as_text())
    return [(name, jnp.prod(jnp.array([int(n) for n in shape.split(",") if n])).item()) for shape, name in found]


def work(program):
    return program.cost_analysis()["flops"]


def scratch(program):
    return program.memory_analysis().temp_size_in_bytes


@pytest.fixture(scope="module")
def expected():
    return {name: jax.device_get(jax.jit(job(model(lambda h: h)))(PARAMS, X)) for name, job in JOBS.items()}


@pytest.mark.parametrize("job", JOBS)
def test_nor_are_the_gradients_of_long_sequences(job):
    """Their factors would be larger than they are."""
    mesh, params, _ = placed("data and model")
    x = jax.device_put(normal(16, 128, 128), NamedSharding(mesh, P("data")))
    assert not moved(compiled(JOBS[job](model(lambda h: h)), params, x))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_but_weights_is_gathered(layout, job, expected):
    mesh, params, x = placed(layout)
    loss = model(lambda h: lax.with_sharding_constraint(h, NamedSharding(mesh, P("data"))))
    program, plain = compiled(JOBS[job](loss), params, x), compiled(jax.grad(loss), params, x)
    got = program(params, x)
    close(got, expected[job])
    assert all(got[name].sharding.is_equivalent_to(w.sharding, w.ndim) for name, w in params.items())
    weights = {("all-gather", n) for n in (2 * 128 * 256, 128 * 256, 256)}
    assert set(moved(program)) <= (weights if layout == "fsdp" else set())
    assert work(program) < {"clip": 1.6, "moments": 2}[job] * work(plain)
    # Moments multiply out a device's own examples. All 64 gradients would take 34 MB.
    assert scratch(program) < (3 * scratch(plain) if job == "clip" else 16e6)


def ways(mesh):
    data = NamedSharding(mesh, P("data"))
    return {
        "flattened": lambda h: lax.with_sharding_constraint(h.reshape(-1, 128), data).reshape(h.shape),
        "time first": lambda h: lax.with_sharding_constraint(
            h.swapaxes(0, 1), data.update(spec=P(None, "data"))
        ).swapaxes(0, 1),
        "shard_map": jax.shard_map(
            lambda h: jax.nn.relu(h) - jax.nn.relu(-h), mesh=mesh, in_specs=P("data"), out_specs=P("data")
        ),
        "shard_map on both axes": jax.shard_map(
            lambda h: h + 0 * lax.psum(h.sum(-1, keepdims=True), "model"),
            mesh=mesh,
            in_specs=P("data", None, "model"),
            out_specs=P("data", None, "model"),
        ),
    }


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("way", ["flattened", "time first", "shard_map", "shard_map on both axes"])
def test_examples_stay_on_their_devices(way, scanned, expected):
    mesh, params, x = placed("data and model" if "both" in way else "data")
    loss = model(ways(mesh)[way], scanned)
    program, plain = compiled(JOBS["clip"](loss), params, x), compiled(jax.grad(loss), params, x)
    close(program(params, x), expected["clip"])
    assert {name for name, _ in moved(program)} <= {name for name, _ in moved(plain)}
    assert work(program) < 2 * work(plain)


def test_a_weight_inside_shard_map_stays_factored_and_a_collective_is_refused():
    mesh, params, x = placed("data")
    mapped = lambda f: (
        lambda w, x: jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))(w, x).mean()
    )
    layer, w = lambda w, h: jnp.tanh(h @ w), params["up"][0]
    assert perex.explain(mapped(layer))(w, x)["params"].form == "outer"
    close(
        perex.per_example_grad_norm(mapped(layer))(w, x), perex.per_example_grad_norm(lambda *a: layer(*a).mean())(w, x)
    )
    with pytest.raises(ValueError, match="mixes examples"):
        perex.per_example_grad_norm(mapped(lambda w, h: layer(w, h - lax.pmean(h, "data"))))(w, x)


def test_on_explicit_axes_each_result_is_sharded_like_its_own_parameter():
    def loss(p, x):
        return (jnp.einsum("bi,ij->bj", jnp.tanh(x @ p["a"]), p["b"], out_sharding=P("data")) ** 2).mean()

    tx = perex.optim.private(optax.adam(1.0), max_norm=1.0, noise_multiplier=1.0, expected_batch_size=16, key=0)

    @jax.jit
    def results(p, x):
        g, total = perex.factored_grad(loss)(p, x), perex.clipped_sum(loss, max_norm=1.0)(p, x)[1]
        like_params = perex.clipped_grad(loss, max_norm=1.0)(p, x), perex.grad_moments(loss)(p, x).variance
        like_params += (
            perex.stats.mean(g),
            perex.stats.sum(total),
            tx.update(total, tx.init(p))[0],
            tx.update(g, tx.init(p))[0],
        )
        return like_params, perex.per_example_grad(loss)(p, x), perex.stats.norm(g)

    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"))):
        p = jax.device_put({"a": normal(16, 16), "b": normal(16, 16, seed=1)}, {"a": P(None, "model"), "b": P("model")})
        like_params, grads, norms = results(p, jax.device_put(normal(16, 16), P("data")))
    types = [jax.tree.map(jax.typeof, tree) for tree in like_params]
    assert types == [jax.tree.map(jax.typeof, p)] * len(types)
    assert (grads["a"].sharding.spec, norms.sharding.spec) == (P("data", None, "model"), P("data"))
