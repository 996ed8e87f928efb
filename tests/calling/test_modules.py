"""Flax NNX, Linen and Equinox models as arguments."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import perex
from tests.reference import check, close, forms, integers, loop, matrix, normal

X, SEQUENCES, IMAGES = normal(3, 16), normal(3, 2, 16), normal(3, 2, 2, 16)


def score(out):
    return sum(jnp.sin(y + normal(*y.shape[1:], seed=5)).sum() for y in jax.tree.leaves(out))


# A layer, its input, and the form of its kernels.
LINEN = {
    "Dense": (nn.Dense(16), X, "outer"),
    "DenseGeneral": (nn.DenseGeneral((4, 6), axis=(-2, -1)), IMAGES, "outer"),
    "Einsum": (nn.Einsum((16, 4, 6), "bti,ijk->btjk"), SEQUENCES, "outer"),
    "Conv": (nn.Conv(16, (3, 3), padding="CIRCULAR"), IMAGES, "conv"),
    "Conv, causal and masked": (nn.Conv(16, (3,), padding="CAUSAL", mask=normal(3, 16, 16) > 0), SEQUENCES, "conv"),
    "ConvTranspose": (nn.ConvTranspose(32, (3,), strides=(2,)), SEQUENCES, "conv"),
    "ConvTranspose, flipped": (nn.ConvTranspose(32, (3,), strides=(2,), transpose_kernel=True), SEQUENCES, "conv"),
    "ConvLocal": (nn.ConvLocal(16, (2,)), SEQUENCES, "outer"),
    "Embed": (nn.Embed(20, 4), integers(20, 3, 2), "rows"),
    "MultiHeadAttention": (nn.MultiHeadAttention(2, normalize_qk=True), SEQUENCES, "outer"),
    "BatchNorm": (nn.BatchNorm(True), X, None),
    "LayerNorm": (nn.LayerNorm(), X, None),
    "RMSNorm": (nn.RMSNorm(), X, None),
    "GroupNorm": (nn.GroupNorm(2), IMAGES, None),
    "InstanceNorm": (nn.InstanceNorm(), IMAGES, None),
    "PReLU": (nn.PReLU(), X, None),
    "WeightNorm": (nn.WeightNorm(nn.Dense(16)), X, "broadcast + outer"),
    "SpectralNorm": (
        nn.Sequential([lambda x: nn.SpectralNorm(nn.Dense(16))(x, update_stats=False)]),
        X,
        "dense + outer",
    ),
    **{
        cell.__name__: (nn.RNN(cell(16)), SEQUENCES, "outer")
        for cell in (nn.SimpleCell, nn.LSTMCell, nn.OptimizedLSTMCell, nn.GRUCell, nn.MGUCell)
    },
    "ConvLSTMCell": (nn.RNN(nn.ConvLSTMCell(8, (3,))), IMAGES, "conv"),
    "Bidirectional": (nn.Bidirectional(nn.RNN(nn.SimpleCell(16)), nn.RNN(nn.SimpleCell(16))), SEQUENCES, "outer"),
}


def assert_kernels(found, form):
    kernels = {
        found[name]
        for name in found
        if name.endswith(("kernel", "embedding", "lora_a", "lora_b")) and "scale" not in name
    }
    assert kernels == ({form} if form else set())
    assert "zero" not in found.values()


def agrees(fun, model, x, expected):
    f = (
        jax.jit(lambda x: perex.factored_grad(fun)(model, x))(x)
        if isinstance(model, dict)
        else perex.factored_grad(fun)(model, x)
    )
    dense, norms = jax.jit(lambda f: (perex.stats.dense(f), perex.stats.norm(f)))(f)
    close(dense, expected)
    close(norms, np.linalg.norm(matrix(expected), axis=1))


def one_by_one(grad, x):
    """Flax's recurrent layers fix their carry to float32, so this loop is too."""
    return jax.tree.map(lambda *parts: np.stack(parts), *(grad(x[i : i + 1]) for i in range(len(x))))


@pytest.mark.parametrize("name", LINEN)
def test_linen_layers(name):
    layer, x, form = LINEN[name]
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    fun, params = lambda p, x: score(layer.apply({**variables, "params": p}, x)), variables["params"]
    agrees(fun, params, x, one_by_one(jax.jit(lambda x: jax.grad(fun)(params, x)), x))
    assert_kernels(forms(fun, params, x), form)


class Recurrent(nnx.Module):
    def __init__(self, cell, rngs):
        self.rnn = nnx.RNN(cell(16, 16, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.rnn(x)


NNX = {
    "Linear": (lambda r: nnx.Linear(16, 16, rngs=r), X, "outer"),
    "LinearGeneral": (lambda r: nnx.LinearGeneral((2, 16), (4, 6), axis=(-2, -1), rngs=r), IMAGES, "outer"),
    "Einsum": (lambda r: nnx.Einsum("bti,ijk->btjk", (16, 4, 6), (4, 6), rngs=r), SEQUENCES, "outer"),
    "Conv": (lambda r: nnx.Conv(16, 16, (3, 3), rngs=r), IMAGES, "conv"),
    "ConvTranspose": (lambda r: nnx.ConvTranspose(16, 32, (3,), 2, rngs=r), SEQUENCES, "conv"),
    "Embed": (lambda r: nnx.Embed(20, 4, rngs=r), integers(20, 3, 2), "rows"),
    "MultiHeadAttention": (lambda r: nnx.MultiHeadAttention(2, 16, decode=False, rngs=r), SEQUENCES, "outer"),
    "LoRA": (lambda r: nnx.LoRA(16, 4, 16, b_initializer=nn.initializers.normal(1), rngs=r), X, "outer"),
    "LoRALinear": (lambda r: nnx.LoRALinear(16, 16, lora_rank=4, rngs=r), X, "outer"),
    "BatchNorm": (lambda r: nnx.BatchNorm(16, use_running_average=True, rngs=r), X, None),
    "LayerNorm": (lambda r: nnx.LayerNorm(16, rngs=r), X, None),
    "RMSNorm": (lambda r: nnx.RMSNorm(16, rngs=r), X, None),
    "GroupNorm": (lambda r: nnx.GroupNorm(16, 2, rngs=r), IMAGES, None),
    "InstanceNorm": (lambda r: nnx.InstanceNorm(16, rngs=r), IMAGES, None),
    "PReLU": (lambda r: nnx.PReLU(), X, None),
    "WeightNorm": (lambda r: nnx.WeightNorm(nnx.Linear(16, 16, rngs=r), rngs=r), X, "broadcast + outer"),
    "SpectralNorm": (lambda r: nnx.SpectralNorm(nnx.Linear(16, 16, rngs=r), rngs=r), X, "dense + outer"),
    **{
        cell.__name__: (lambda r, cell=cell: Recurrent(cell, r), SEQUENCES, "outer")
        for cell in (nnx.SimpleCell, nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell)
    },
}


@pytest.mark.parametrize("name", NNX)
def test_nnx_layers(name):
    make, x, form = NNX[name]
    model, fun = make(nnx.Rngs(0)), lambda m, x: score(m(x))
    grad, twin = nnx.jit(nnx.grad(fun)), nnx.clone(model)
    expected = one_by_one(lambda x: grad(nnx.clone(twin), x), x)
    assert_kernels(forms(fun, model, x), form)
    agrees(fun, model, x, expected)


class Net(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.first = nnx.LoRALinear(16, 16, lora_rank=4, rngs=rngs)
        self.second = nnx.Linear(16, 16, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(self.dropout(x))))


def loss(model, x):
    return score(model(x))


@pytest.mark.parametrize("argnums", [0, nnx.DiffState(0, nnx.LoRAParam)])
@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_results_are_those_of_nnx_grad(argnums, wrap):
    model = Net()
    expected = one_by_one(lambda x: nnx.grad(loss, argnums=argnums)(model, x), X)
    got = wrap(perex.per_example_grad(loss, argnums))(model, X)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    close(got, expected)
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model))


def test_every_transform_takes_a_module():
    model, apply = Net(), lambda m, x: m(x)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    pure = lambda f: lambda p, x: f(nnx.merge(graph, p, rest, copy=True), x)
    jobs = [
        (lambda f: perex.clipped_grad(f, max_norm={"first": 1.0, "second": 0.1}), loss),
        (perex.grad_moments, loss),
        (perex.grad_gram, loss),
        (lambda f: lambda *a: perex.grad_covariance(f)(*a).mv(params), loss),
        (lambda f: lambda *a: perex.grad_cross_covariance(f, f)(*a).trace(), loss),
        (lambda f: lambda p, x: perex.accumulate(perex.empirical_fisher_diag(f), p, [x], progress=False), loss),
        (perex.sparse_grad, loss),
        (perex.jacobian, apply),
        (lambda f: perex.ntk(f, trace=True), apply),
        (lambda f: perex.fisher_diag(f, "gaussian"), apply),
    ]
    for transform, fun in jobs:
        close(transform(fun)(model, X), transform(pure(fun))(params, X))
    perex.testing.check_grads(loss, Net(0.5), X)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_rngs_are_split_and_advance(wrap):
    model, twin, x = Net(0.5), Net(0.5), np.ones((32, 16), "f4")
    grads = wrap(perex.per_example_grad(loss, microbatch_size=5))
    seen = np.concatenate([matrix(grads(model, x)) for _ in range(2)])
    assert len(np.unique(seen, axis=0)) == 64
    for _ in range(2):
        nnx.grad(loss)(twin, x)
    assert model.dropout.rngs.count[...] == twin.dropout.rngs.count[...] == 2


def test_rngs_and_frozen_modules_as_other_arguments():
    rngs, x = nnx.Rngs(dropout=0), np.ones((8, 16), "f4")
    fun = lambda m, teacher, x, rngs: ((m(nnx.Dropout(0.5)(x, rngs=rngs)) - teacher(x)) ** 2).sum()
    assert len(np.unique(perex.per_example_grad_norm(fun)(Net(), Net(), x, rngs))) == 8
    assert rngs.dropout.count[...] == 1


def test_dropout_in_a_scanned_stack():
    @nnx.split_rngs(splits=2)
    @nnx.vmap
    def make(rngs):
        return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(16, 16, rngs=rngs))

    fun = lambda m, x: score(nnx.scan(lambda h, layer: layer(h), out_axes=nnx.Carry)(x, m))
    model, x = make(nnx.Rngs(0)), np.ones((8, 16), "f4")
    assert forms(fun, model, x)["layers/1/kernel"] == "outer"
    assert len(np.unique([perex.per_example_grad_norm(fun)(model, x) for _ in range(2)])) == 16


def test_batch_statistics():
    make = lambda **options: nnx.Sequential(
        nnx.Linear(16, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0), **options)
    )
    plain, named = make(), make(axis_name="batch")
    with pytest.raises(ValueError, match=r"mixes examples: BatchNorm"):
        perex.per_example_grad(loss)(plain, X)
    close(perex.stats.sum(perex.factored_grad(loss, axis_name="batch")(named, X)), nnx.grad(loss)(plain, X))
    close(nnx.state(named, nnx.BatchStat), nnx.state(plain, nnx.BatchStat))


def test_other_state_is_kept_or_refused_by_name():
    model = Net()
    model.calls = nnx.Variable(jnp.zeros(()))

    def counting(model, x, amount):
        model.calls[...] += amount(x)
        return loss(model, x)

    perex.per_example_grad(counting)(model, X, amount=lambda x: 1)
    with pytest.raises(ValueError, match="assigns to calls"):
        perex.per_example_grad(counting)(model, X, amount=jnp.sum)
    with pytest.raises(ValueError, match=r"calls.*batch's size"):
        perex.per_example_grad(counting)(model, X, amount=len)
    metric = nnx.metrics.Average()
    perex.sparse_grad(lambda m, x, metric: (metric.update(values=x), loss(m, x))[1])(model, X, metric)
    close(metric.compute(), X.mean())
    with pytest.raises(ValueError, match=r"adds or removes.*seen"):
        perex.per_example_grad(lambda m, x: (m.sow(nnx.Intermediate, "seen", x), loss(m, x))[1])(model, X)
    assert model.calls[...] == 1


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_linen_rngs(make):
    model, x = nn.Sequential([nn.Dropout(0.5, deterministic=False), nn.Dense(4)]), np.ones((8, 64), "f4")
    variables = model.init(jax.random.key(0), x)
    norms = perex.per_example_grad_norm(lambda v, x, rngs: score(model.apply(v, x, rngs=rngs)))
    assert len(np.unique(norms(variables, x, rngs={"dropout": make(0)}))) == 8
    assert len(np.unique(norms(variables, x, {"dropout": make(0)}))) == 8


def test_mixed_precision():
    model = nn.Sequential([nn.Dense(16, dtype=jnp.bfloat16), nn.tanh, nn.Dense(16, dtype=jnp.bfloat16)])
    params, fun = model.init(jax.random.key(0), X), lambda p, x: score(model.apply(p, x).astype("f4"))
    check(fun, params, SEQUENCES, form={"params/layers_0/kernel": "outer"}, tolerance=2**-6)


def test_equinox():
    model = eqx.nn.Sequential([eqx.nn.MLP(16, 4, 16, 1, key=jax.random.key(0)), eqx.nn.Dropout(inference=True)])
    fun = lambda m, x: score(jax.vmap(m)(x))
    arrays, rest = eqx.partition(model, eqx.is_array)
    got = eqx.filter_jit(perex.per_example_grad(fun))(model, X)
    assert jax.tree.structure(got) == jax.tree.structure(arrays)
    close(got, loop(lambda p, x: fun(eqx.combine(p, rest), x), arrays, X))
    assert forms(fun, model, X)["layers/0/layers/0/weight"] == "outer"


def test_scanned_and_rematerialised_layers_with_dropout():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    make = nnx.split_rngs(splits=3)(nnx.vmap(Block, in_axes=0))
    layer = lambda h, block: block.dropout(block.linear(h))

    def norms_and_counts(layer):
        model, net = make(nnx.Rngs(0)), nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        norms = nnx.jit(perex.per_example_grad_norm(lambda m, x: score(net(x, m))))(model, X)
        return norms, nnx.state(model, nnx.RngCount)

    close(norms_and_counts(nnx.remat(layer)), norms_and_counts(layer))


def test_a_variable_outside_any_module_is_assigned_to():
    def fun(model, x, steps):
        steps[...] += 1
        return score(model(x))

    model, steps = nnx.Linear(16, 4, rngs=nnx.Rngs(0)), nnx.Variable(jnp.zeros(()))
    perex.per_example_grad_norm(fun)(model, X, steps)
    perex.per_example_grad_norm(fun)(model, X, steps=steps)
    assert steps[...] == 2


def test_tree_mode_gives_the_modules_own_type():
    fun = lambda model, x: score(model(x))
    with nnx.set_graph_mode(False):
        model = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
        got, expected = perex.clipped_grad(fun, max_norm=1e9)(model, X), nnx.grad(fun)(model, X)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    close(got, expected)


def test_embed_takes_the_options_of_flax():
    to_16_bits, ids = lambda xs, **_: tuple(x.astype("bfloat16") for x in xs), jnp.arange(2)
    theirs, ours = (cls(10, 4, promote_dtype=to_16_bits, rngs=nnx.Rngs(0)) for cls in (nnx.Embed, perex.nnx.Embed))
    assert ours(ids, out_sharding=None).dtype == jnp.bfloat16
    close(ours(ids), theirs(ids))
