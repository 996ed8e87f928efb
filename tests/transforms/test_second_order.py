"""Every second-order statistic, on a model of each family."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests import models
from tests.reference import check, close, flat, loop, matrix, normal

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


def sine(w, x):
    return jnp.sin(x @ w).real.sum()


def test_noise_scale_and_merging():
    w, x = normal(8, 6) / 4, 1 + normal(9, 8)
    g, moments = matrix(loop(sine, w, x)), perex.grad_moments(sine)
    m, noise = moments(w, x[:4]).merge(moments(w, x[4:])), g.var(0, ddof=1).sum()
    assert m.count == 9
    close((m.mean, m.variance, m.second_moment), np.stack([g.mean(0), g.var(0), (g**2).mean(0)]))
    close(m.noise_scale, noise / ((g.mean(0) ** 2).sum() - noise / 9))
