"""Moments, Gram matrices, covariances, Jacobians and Fisher diagonals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import perex
from perex._calling.sizes import Sizes
from perex._stats import gram
from tests import models
from tests.reference import check, close, flat, integers, loop, matrix, normal

FORMS = {
    "mlp": {"layers_0/kernel": "outer", "layers_2/kernel": "outer"},
    "cnn": {"Conv_0/kernel": "conv", "Conv_1/kernel": "conv"},
    "transformer": {"Embed_0/embedding": "outer + rows", "MultiHeadDotProductAttention_0/query/kernel": "outer"},
    "lstm": {"OptimizedLSTMCell_0/hf/kernel": "outer", "OptimizedLSTMCell_0/io/kernel": "outer"},
    "bag": {"Embed_0/embedding": "rows"},
}


def like(params, seed=3):
    return jax.tree.map(lambda x: normal(*x.shape, seed=seed, dtype=x.dtype), params)


def solved(rows, v, damping):
    """(rowsᵀ conj(rows) / B + damping)⁻¹ v, by an SVD."""
    u, s, _ = np.linalg.svd(rows.T, full_matrices=False)
    inside = u.conj().T @ v
    return u @ (inside / (s**2 / len(rows) + damping)) + (v - u @ inside) / damping


@pytest.mark.parametrize("name", models.MODELS)
def test_statistics_of_the_loss(name):
    _, loss, params, x, y = models.build(name)
    f, g, v = check(loss, params, x, y, form=FORMS[name]), matrix(loop(loss, params, x, y)), like(params)

    @jax.jit
    def statistics(f):
        c = perex.stats.covariance(f)
        other = perex.factored_grad(loss)(params, x[:2], y[:2])
        return (
            c.mv(v),
            c.trace(),
            c.solve(v, 0.1),
            c.eigh(2),
            perex.stats.covariance(f, centered=False).diag(),
            perex.stats.gram(f, other),
        )

    product, trace, solution, (values, vectors), squares, gram = statistics(f)
    centred = g - g.mean(0)
    close(product, centred.T @ (centred @ flat(v)) / len(g))
    close(trace, g.var(0).sum())
    close(solution, solved(centred, flat(v), 0.1))
    _, singular, directions = np.linalg.svd(centred, full_matrices=False)
    close(values, singular[:2] ** 2 / len(g))
    close(np.abs(matrix(vectors) @ directions[:2].T), np.eye(2), 1e-4)
    close(squares, (g**2).mean(0))
    close(gram, g @ g[:2].T)


@pytest.mark.parametrize("name", models.MODELS)
def test_statistics_of_the_outputs(name):
    apply, _, params, x, _ = models.build(name)
    expected = loop(None, params, x, derivative=jax.jacrev(lambda p, x: apply(p, x)[0]))
    j, p = matrix(expected, 2), np.asarray(jax.nn.softmax(apply(params, x)), "f8")
    close(perex.jacobian(apply)(params, x), expected)
    close(perex.ntk(apply)(params, x), np.einsum("iap,jbp->ijab", j, j))
    scores = j - np.einsum("ic,icp->ip", p, j)[:, None]
    close(perex.fisher_diag(apply, "categorical")(params, x), np.einsum("ic,icp->p", p, scores**2) / len(x))


@pytest.mark.parametrize("scanned", [False, True])
def test_statistics_of_the_outputs_through_remat(scanned):
    layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None))
    apply = lambda w, x: (jax.lax.scan(layer, x, w) if scanned else layer(layer(x, w[0])[0], w[1]))[0][:, :3]
    w, x = normal(2, 8, 8) / 3, normal(4, 8)
    j = matrix(jax.jacrev(apply)(w, x), 2)
    close(perex.ntk(apply)(w, x), np.einsum("iap,jbp->ijab", j, j))
    close(perex.fisher_diag(apply, "gaussian")(w, x), (j**2).sum((0, 1)) / 4)


def test_ntk_traced_and_between_batches():
    w, x, z = normal(12, 6), normal(5, 12), normal(3, 12)
    fun = lambda w, x: jnp.tanh(x @ w).reshape(-1, 2, 3)
    j, k = (np.asarray(jax.jacrev(fun)(w, batch)) for batch in (x, z))
    close(perex.ntk(fun, microbatch_size=2)(w, x, other=z), np.einsum("iabmn,jcdmn->ijabcd", j, k))
    close(perex.ntk(fun, trace=True)(w, x, other=(z,)), np.einsum("iabmn,jabmn->ij", j, k))
    close(perex.ntk(lambda w, x: fun(w, x)[:, 0, 0])(w, x), np.einsum("imn,jmn->ij", j[:, 0, 0], j[:, 0, 0]))


@pytest.mark.parametrize("outputs", [2, 40])
@pytest.mark.parametrize("custom", [False, True])
def test_jacobians_for_inputs_in_either_mode(outputs, custom):
    w, x, mask = normal(5, outputs), normal(4, 5), np.array([1, 1, 0, 1], bool)
    sin = jax.custom_vjp(jnp.sin) if custom else jnp.sin
    if custom:
        sin.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    got = perex.jacobian(lambda w, x: sin(x @ w), 1, batch_argnums=1, microbatch_size=3)(w, x, example_mask=mask)
    close(got, np.cos(x @ w)[:, :, None] * w.T * mask[:, None, None])


def test_a_jacobian_through_a_while_loop():
    fun = lambda w, x: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * w), (0, x))[1].sum(1)
    close(perex.jacobian(fun)(normal(3), normal(4, 3)), 2 * normal(3) * normal(4, 3))


@pytest.mark.parametrize("samples", [None, 4001])
@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli", "categorical"])
@pytest.mark.parametrize("shape", [(6, 5), (6, 2, 5)])
def test_the_fisher_of_linear_models(likelihood, samples, shape):
    w, x = normal(5, 3) / 2, normal(*shape)
    p = {"gaussian": None, "bernoulli": jax.nn.sigmoid, "categorical": jax.nn.softmax}[likelihood]
    curvature = np.ones((*shape[:-1], 3)) if p is None else p(x @ w) * (1 - p(x @ w))
    got = perex.fisher_diag(lambda w, x: x @ w, likelihood, samples=samples)(w, x, sample_key=jax.random.key(0))
    close(got, (x**2).reshape(-1, 5).T @ curvature.reshape(-1, 3) / 6, 0.04 if samples else 2e-5)


@pytest.mark.parametrize("samples", [None, 7])
def test_the_fisher_does_not_depend_on_how_work_is_split(samples, monkeypatch):
    w, x, key = normal(16, 7), normal(5, 16), jax.random.key(0)
    make = lambda **options: perex.fisher_diag(lambda w, x: x @ w, "categorical", samples=samples, **options)
    whole = make()(w, x, sample_key=key)
    monkeypatch.setattr("perex._calling.plan.Plan.sizes", lambda *_: Sizes(2, 3))
    close(make(microbatch_size=2)(w, x, sample_key=key), whole)


def test_fisher_refusals():
    apply, w = lambda w, x: x @ w, np.ones((2, 50_000), "f4")
    with pytest.raises(ValueError, match=r"samples=1.*sample_key"):
        perex.fisher_diag(apply, "categorical")(w, np.ones((4, 32, 2), "f4"))
    with pytest.raises(TypeError, match="sample_key"):
        perex.fisher_diag(apply, "categorical", samples=1)(w, np.ones((4, 2), "f4"))
    with pytest.raises(ValueError, match="bernoulli"):
        perex.fisher_diag(apply, "categorical")(w[:, :1], np.ones((4, 2), "f4"))
    with pytest.raises(ValueError, match=r"needs \[B, ...\]"):
        perex.fisher_diag(lambda w, x: apply(w, x).sum(), "gaussian")(w, np.ones((4, 2), "f4"))


def sine(w, x):
    return jnp.sin(x @ w).real.sum()


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_covariance_operator(centered, dtype):
    w, x = normal(8, 6, dtype=dtype) / 4, normal(5, 8, dtype=dtype)
    g, v = matrix(loop(sine, w, x)), like(w)
    g -= centered * g.mean(0)
    expected, c = g.T @ g.conj() / 5, perex.grad_covariance(sine, centered=centered)(w, x)
    close(c.dense(), expected)
    close(c.diag().ravel(), np.diag(expected))
    close(c.mv(v).ravel(), expected @ v.ravel())
    close(c.solve(v, 0.5).ravel(), solved(g, v.ravel(), 0.5))
    close(jax.scipy.sparse.linalg.cg(lambda u: c.mv(u) + 5 * u, v, tol=1e-7)[0], c.solve(v, 5.0))
    values, vectors = c.eigh(3)
    close(expected @ matrix(vectors).T, matrix(vectors).T * values)


def test_a_rank_deficient_batch_with_little_damping():
    w, x = normal(8, 6) / 4, np.tile(normal(3, 8), (3, 1))
    g, c = matrix(loop(sine, w, x)), perex.grad_covariance(sine, centered=False)(w, x)
    close(c.solve(like(w), 1e-7).ravel(), solved(g, flat(like(w)), 1e-7))
    tx = perex.optim.natural_gradient(1e-7)
    close(tx.update(perex.factored_grad(sine)(w, x), tx.init(w))[0].ravel(), solved(g, g.mean(0), 1e-7), 1e-4)
    values, vectors = c.eigh(5)
    assert (values[3:] == 0).all()
    assert np.isfinite(vectors).all()


def test_more_examples_than_parameters():
    w, x = normal(3, 2), normal(20, 3)
    g = matrix(loop(sine, w, x))
    close(
        perex.grad_covariance(sine)(w, x).solve(w, 1e-8).ravel(), np.linalg.solve(np.cov(g.T, ddof=0), w.ravel()), 1e-4
    )


def test_covariance_refusals():
    c = perex.grad_covariance(sine)(np.ones((1000, 1000), "f4"), normal(3, 1000))
    for call, message in [
        (c.dense, "mv, diag"),
        (lambda: c.eigh(4), "from 1 to 3"),
        (lambda: c.solve(None, 0.0), "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_cross_covariance():
    a, b, x = normal(6, 5), normal(5, 4), normal(7, 6)
    f, g = lambda a, b, x: sine(b, x @ a), lambda a, b, x: (jnp.tanh(x @ a) @ b).sum()
    fa, (ga, gb) = matrix(loop(lambda a, x: f(a, b, x), a, x)), map(matrix, loop(lambda p, x: g(*p, x), (a, b), x))
    cross = lambda u, v: (u - u.mean(0)).T @ (v - v.mean(0)) / 7
    c = perex.grad_cross_covariance(f, g, 0, g_argnums=1)(a, b, x)
    close(c.dense(), cross(fa, gb))
    close(c.mv(b).ravel(), cross(fa, gb) @ b.ravel())
    with pytest.raises(ValueError, match="same shapes"):
        c.trace()
    square = perex.grad_cross_covariance(f, g, batch_argnums=2)(a, b, x)
    close(square.diag().ravel(), np.diag(cross(fa, ga)))
    close(square.trace(), np.trace(cross(fa, ga)))


def test_noise_scale_and_merging():
    w, x = normal(8, 6) / 4, 1 + normal(9, 8)
    g, moments = matrix(loop(sine, w, x)), perex.grad_moments(sine)
    m, noise = moments(w, x[:4]).merge(moments(w, x[4:])), g.var(0, ddof=1).sum()
    assert m.count == 9
    close((m.mean, m.variance, m.second_moment), np.stack([g.mean(0), g.var(0), (g**2).mean(0)]))
    close(m.noise_scale, noise / ((g.mean(0) ** 2).sum() - noise / 9))


def test_projections_keep_inner_products_in_expectation():
    _, loss, *args = models.build("transformer")
    f = perex.factored_grad(loss)(*args)
    z = perex.stats.project(f, jax.random.key(0), 20_001)
    assert z.shape == (5, 20_001)
    close(z @ z.T, perex.stats.gram(f), 0.05)


def test_a_gram_matrix_a_row_at_a_time(monkeypatch):
    chunks, scan = [], gram.scan_examples
    monkeypatch.setattr(gram, "scan_examples", lambda fun, tree, size: chunks.append(size) or scan(fun, tree, size))
    monkeypatch.setattr(gram, "_factors_win", lambda *_: True)
    fun, args = lambda e, i: jnp.sin(e[i] @ e.T).sum(), (normal(80, 64) / 8, integers(80, 40, 16))
    g = matrix(loop(fun, *args))
    with perex.tuning("cpu", memory=4):
        close(perex.grad_gram(fun)(*args), g @ g.T)
    assert chunks and max(chunks) < 40


@pytest.mark.parametrize(
    "make",
    [
        perex.grad_moments,
        perex.empirical_fisher_diag,
        perex.per_example_grad_norm,
        lambda f: perex.clipped_grad(lambda w, x: (f(w, x), x[:, 0]), has_aux=True, max_norm=1.0),
        lambda f: perex.fisher_diag(lambda w, x: x @ w * f(w, jnp.ones((1, 8))), "categorical"),
    ],
)
def test_accumulate_equals_one_batch_and_traces_once(make):
    w, x, traces = normal(8, 6) / 4, normal(17, 8), []

    def counted(w, x):
        traces.append(1)
        return sine(w, x)

    def batches():
        yield x[:4]
        traces.clear()
        yield from (x[4:8], x[:0], (x[8:14],), [x[14:]])

    got = perex.accumulate(jax.jit(make(counted)), w, batches(), progress=False)
    assert not traces
    close(got, make(sine)(w, x))


def test_accumulate_draws_fresh_samples_and_shows_progress(capsys):
    w, x, key = normal(8, 6), normal(4, 8), jax.random.key(0)
    fisher = perex.fisher_diag(lambda w, x: x @ w, "gaussian", samples=1)
    parts = [fisher(w, x, sample_key=jax.random.fold_in(key, i)) for i in range(2)]
    close(perex.accumulate(fisher, w, [x, x], sample_key=key), sum(parts) / 2)
    assert "2/2" in capsys.readouterr().err
    with pytest.raises(ValueError, match="all examples at once"):
        perex.accumulate(perex.grad_gram(sine), w, [x])
    with pytest.raises(ValueError, match="no examples"):
        perex.accumulate(perex.grad_moments(sine), w, iter([]))


def test_dense_covariance_follows_ravel_pytree():
    _, loss, params, x, y = models.build("mlp")
    c = perex.grad_covariance(loss)(params, x, y)
    close(c.dense() @ ravel_pytree(params)[0], ravel_pytree(c.mv(params))[0])
