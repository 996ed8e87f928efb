"""KFAC and EKFAC: where theory makes them exact, their factors, and the `Kronecker` that holds them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import scipy.linalg
from flax import nnx
from jax import lax

import perex
from tests import models
from tests.reference import close, fisher_matrix, flat, flops, integers, loop, matrix, normal

P = {"a": normal(5, 6) / 2, "b": normal(6), "c": normal(4, 6) / 2, "d": normal(4)}
X = normal(7, 3, 5)


def mlp(p, x):
    return jnp.tanh(x @ p["a"] + p["b"]) @ p["c"].T + p["d"]


def linear(p, x):
    return (x @ p["a"] + p["b"]) @ p["c"].T + p["d"]


def blocks(full, sizes):
    return full * scipy.linalg.block_diag(*(np.ones((n, n)) for n in sizes))


def sizes_of(params):
    return [x.size for x in jax.tree.leaves(params)]


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_one_example_without_positions_is_exact(likelihood):
    expected = blocks(fisher_matrix(mlp, P, X[:1, 0], likelihood), sizes_of(P))
    close(perex.kfac(mlp, likelihood)(P, X[:1, 0]).dense(), expected)


@pytest.mark.parametrize(("approximation", "fun"), [("expand", linear), ("reduce", lambda p, x: linear(p, x).mean(1))])
def test_deep_linear_nets_are_exact(approximation, fun):
    found = perex.kfac(fun, "gaussian", approximation=approximation, microbatch_size=3)(P, X)
    close(found.dense(), blocks(fisher_matrix(fun, P, X, "gaussian"), sizes_of(P)))


NUMBERS = ("NCHW", "OIHW", "NCHW")
ONE_EXAMPLE = {  # the function, its parameter, its input, and the sizes of the blocks
    "heads": (lambda w, x: jnp.sin(jnp.einsum("bi,hij->bhj", x, w)), normal(2, 5, 3), X[:1, 0], [30]),
    "scanned layers": (
        lambda w, x: lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), x, w)[0],
        normal(3, 5, 5) / 2,
        X[:1, 0],
        [25] * 3,
    ),
    "slices": (lambda w, x: jnp.tanh(x @ w[0]) @ w[2], normal(3, 5, 5) / 2, X[:1, 0], [25] * 3),
    "a table": (lambda w, i: jnp.sin(w[i]), normal(6, 3), np.array([4]), [18]),
    "one pixel": (
        lambda w, x: jnp.sin(lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=NUMBERS)),
        normal(3, 2, 2, 2),
        normal(1, 2, 2, 2),
        [24],
    ),
    "a scale": (lambda w, x: jnp.tanh(x * w) @ P["a"], normal(5), X, [1] * 5),
    "no factored form": (lambda w, x: jnp.sin(x @ jnp.cumsum(w, 0)), normal(5, 3), X, [1] * 15),
}


@pytest.mark.parametrize("name", ONE_EXAMPLE)
def test_each_kind_of_block(name):
    fun, w, x, sizes = ONE_EXAMPLE[name]
    found, expected = perex.kfac(fun, "gaussian")(w, x), blocks(fisher_matrix(fun, w, x, "gaussian"), sizes)
    close(found.dense(), expected)
    close(found.solve(w, 0.1), np.linalg.solve(expected + 0.1 * np.eye(w.size), flat(w)))
    close(found.logdet(0.1), np.linalg.slogdet(expected + 0.1 * np.eye(w.size))[1])


def test_the_factors_of_a_convolution_and_of_a_weight_used_over_time():
    conv = lambda w, x: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NUMBERS)
    w, x = normal(3, 2, 3, 3), normal(4, 2, 5, 5)
    a = np.moveaxis(lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME"), 1, -1).reshape(-1, 18)
    g = np.moveaxis(np.asarray(conv(w, x)) > 0, 1, -1).reshape(-1, 3).astype("f8")
    found = perex.empirical_kfac(lambda w, x: jax.nn.relu(conv(w, x)).sum())(w, x)
    close(found.dense(), np.kron(g.T @ g / 4, a.T @ a / len(a)))
    over_time = lambda w, x: lax.scan(lambda t, u: (t + jnp.sin(u @ w).sum(), None), 0.0, x.swapaxes(0, 1))[0]
    a, g = X.reshape(-1, 5), np.cos(X @ P["a"]).reshape(-1, 6)
    close(perex.empirical_kfac(over_time)(P["a"], X).dense(), np.kron(a.T @ a / 21, g.T @ g / 7))


@pytest.mark.parametrize("approximation", ["expand", "reduce"])
def test_padding_and_masked_examples_dilute_nothing(approximation):
    params = P | {"table": normal(9, 5)}
    fun = lambda p, ids: mlp(p, p["table"][ids]) * (ids > 0)[..., None]
    ids, transform = 1 + integers(8, 4, 3), perex.kfac(fun, "categorical", approximation=approximation)
    padded = transform(params, np.pad(ids, ((0, 1), (0, 2))), example_mask=np.arange(5) < 4)
    assert padded.count == 4
    close(padded.dense(), transform(params, ids).dense())


@pytest.mark.parametrize("name", ["mlp", "transformer", "lstm"])
def test_ekfac_has_the_best_eigenvalues_for_its_basis(name):
    apply, _, params, x, _ = models.build(name)
    basis = jax.jit(perex.kfac(apply, "categorical"))(params, x)
    corrected = jax.jit(perex.ekfac(apply, "categorical"))(params, x, basis=basis)
    exact, before, after = (
        fisher_matrix(apply, params, x, "categorical"),
        basis.dense(),
        np.asarray(corrected.dense(), "f8"),
    )
    assert np.linalg.norm(after - exact) < np.linalg.norm(before - exact)
    close(np.sum(after * exact), np.sum(after * after))  # it is an orthogonal projection of the Fisher
    close(corrected.trace(), np.trace(exact))
    close(corrected.diag(), np.diag(after))


def test_tied_and_wide_weights():
    fun, w, ids = lambda w, i: jnp.tanh(w[i]) @ w.T, normal(12, 4), integers(12, 5, 2)
    assert "diag(12) ⊗ 4²" in repr(perex.kfac(fun, "categorical")(w, ids))
    wide = perex.kfac(linear, "gaussian", max_side=5)(P, X)
    assert "5² ⊗ diag(6)" in repr(wide)
    close(wide.diag(), np.diag(fisher_matrix(linear, P, X, "gaussian")))
    # Where only one of two uses has a gradient, the block is that of this use.
    one_use = lambda w, x: jnp.sin(x @ w).sum() + 0 * (x @ w @ w.T).sum()
    g = matrix(loop(one_use, P["a"], X[:1, 0]))
    close(perex.empirical_kfac(one_use)(P["a"], X[:1, 0]).dense(), g.T @ g)


def test_explain_shows_each_block():
    loss = lambda p, x: jnp.sin(mlp(p, x * p["scale"])).sum()
    rows = perex.explain(loss)(P | {"scale": normal(5)}, X)
    assert [row.block for row in rows] == ["5² ⊗ 6²", "6²", "4² ⊗ 6²", "4²", "exact diagonal"]


@pytest.mark.on_cpu
def test_a_factor_of_several_weights_is_computed_once():
    params = {name: (normal(512, 8), normal(8)) for name in "qkv"}
    loss = lambda p, x: sum(jnp.sin(x @ w + b).sum() for w, b in p.values())
    x, transform = normal(4, 64, 512), perex.empirical_kfac(loss, microbatch_size=4)
    shapes = sorted(mean.value.shape for mean in jax.eval_shape(transform, params, x).means)
    assert shapes == [(1, 1)] * 3 + [(1, 8, 8)] * 3 + [(1, 512, 512)]
    assert flops(transform, params, x) < 0.9 * 2 * 256 * 512**2


def test_a_rank_deficient_factor_with_little_damping():
    w, x = normal(40, 30) / 6, normal(1, 40)
    fun, v = lambda w, x: jnp.tanh(x @ w)[:, :2], normal(40, 30, seed=1)
    expected = np.linalg.solve(fisher_matrix(fun, w, x, "gaussian") + 1e-8 * np.eye(1200), flat(v))
    close(perex.kfac(fun, "gaussian")(w, x).solve(v, 1e-8), expected)


def test_samples_have_the_inverse_as_their_covariance():
    found = perex.kfac(mlp, "categorical")(P, X)
    draws = matrix(jax.vmap(lambda key: found.sample(key, 0.5))(jax.random.split(jax.random.key(0), 20_000)))
    close(draws.T @ draws / len(draws), np.linalg.inv(found.dense() + 0.5 * np.eye(64)), 0.05)


def test_a_data_set_and_a_checkpoint(tmp_path):
    factors, values = perex.kfac(mlp, "categorical"), perex.ekfac(mlp, "categorical")
    basis = perex.accumulate(factors, P, [X[:4], X[4:]], progress=False)
    close(basis.dense(), factors(P, X).dense())
    corrected = perex.accumulate(jax.jit(values), P, [X[:4], X[4:]], basis=basis, progress=False)
    close(corrected.dense(), values(P, X, basis=basis).dense())
    with pytest.raises(ValueError, match="different eigenvectors"):
        corrected.merge(values(P, X, basis=factors(P, X[:2])))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "curvature", (basis, corrected))
        checkpointer.wait_until_finished()
        like = jax.eval_shape(lambda: (k := factors(P, X), values(P, X, basis=k)))
        restored = checkpointer.restore(tmp_path / "curvature", like)
    np.testing.assert_array_equal(
        flat([k.solve(P, 0.1) for k in restored]), flat([basis.solve(P, 0.1), corrected.solve(P, 0.1)])
    )


def test_the_optimizer_averages_and_inverts_now_and_then():
    first, second = (perex.kfac(linear, "gaussian")(P, x) for x in (X[:3], X[3:6]))
    tx, steps = perex.optim.kfac(0.1, decay=0.5, invert_every=2), []
    state = tx.init(P)
    for curvature in (first, second, None):
        step, state = tx.update(P, state, curvature=curvature)
        steps.append(step)
    close(steps[:2], [first.solve(P, 0.1)] * 2)
    close(steps[2], np.linalg.solve((first.dense() + 2 * second.dense()) / 3 + 0.1 * np.eye(64), flat(P)))


def test_the_optimizer_passes_over_a_batch_of_no_examples():
    basis, nobody = perex.kfac(linear, "gaussian")(P, X), np.zeros(len(X), bool)
    for transform in (perex.kfac(linear, "gaussian"), partial(perex.ekfac(linear, "gaussian"), basis=basis)):
        empty, full, tx = transform(P, X, example_mask=nobody), transform(P, X), perex.optim.kfac(0.1, invert_every=2)
        _, state = tx.update(P, tx.init(P), curvature=empty)
        for curvature in (full, empty):
            step, state = tx.update(P, state, curvature=curvature)
            close(step, full.solve(P, 0.1))


def test_the_optimizer_with_nnx():
    model, apply, x = nnx.Linear(5, 3, use_bias=False, rngs=nnx.Rngs(0)), lambda m, x: m(x), X[:, 0]
    curvature = perex.kfac(apply, "gaussian")
    tx = optax.chain(perex.optim.kfac(1e-6, like=curvature(model, x)), optax.sgd(1.0))
    optimizer, loss = nnx.Optimizer(model, tx, wrt=nnx.Param), lambda m: ((m(x) - x[:, :3]) ** 2).sum(1).mean() / 2
    nnx.jit(lambda m, o: o.update(m, nnx.grad(loss)(m), curvature=curvature(m, x)))(model, optimizer)
    close(model.kernel[...], np.eye(5, 3), 1e-3)  # Newton's method solves least squares in one step
