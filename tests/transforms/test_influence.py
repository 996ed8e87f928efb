"""`influence`, against inner products of whole gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import perex
from perex._curvature.queries import preconditioned
from tests import models
from tests.reference import close, integers, loop, matrix, normal

CURVATURES = {
    "none": lambda apply, params, x: None,
    "ekfac": lambda apply, *args: perex.ekfac(apply, "categorical")(
        *args, basis=perex.kfac(apply, "categorical")(*args)
    ),
    "fisher": lambda apply, *args: perex.fisher(apply, "categorical")(*args),
}


@pytest.mark.parametrize(("name", "kind"), [("transformer", "none"), ("bag", "ekfac"), ("mlp", "fisher")])
def test_scores(name, kind):
    apply, loss, params, x, y = models.build(name)
    curvature, g = CURVATURES[kind](apply, params, x), matrix(loop(loss, params, x, y))
    solved = (
        g[:2]
        if curvature is None
        else np.linalg.solve(np.asarray(curvature.dense(), "f8") + 0.1 * np.eye(g.shape[1]), g[:2].T).T
    )
    args, options = (loss, params, [(x[:3], y[:3]), (x[3:], y[3:])], (x[:2], y[:2])), {"progress": False}
    options |= {"curvature": curvature, "damping": 0.1} if curvature else {}
    close(perex.influence(*args, **options), solved @ g.T)
    scores, indices = perex.influence(*args, top_k=2, **options)
    np.testing.assert_array_equal(indices, np.argsort(-solved @ g.T)[:, :2])
    close(scores, -np.sort(-solved @ g.T)[:, :2])


@pytest.mark.parametrize("damping", [1e-2, 1e-5])
def test_queries_stay_factored_under_kfac(damping):
    apply, w, x, y = lambda w, x: jnp.tanh(x @ w), normal(300, 280) / 17, normal(64, 300), integers(280, 64)
    loss = lambda w, x, y: optax.softmax_cross_entropy_with_integer_labels(apply(w, x), y).mean()
    curvature = perex.kfac(apply, "categorical", samples=1)(w, x, sample_key=jax.random.key(0))
    queries = perex.factored_grad(loss)(w, x[:3] + normal(3, 300), y[:3])
    (found,) = preconditioned(queries, curvature, damping)
    assert not found.is_array
    close(found.dense(), jax.vmap(lambda v: curvature.solve(v, damping))(queries.dense()))


def test_a_module_with_keywords_and_a_progress_bar(capsys):
    model, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), normal(6, 4)
    loss = lambda model, x, *, power, shift: ((model(x) + shift) ** power).sum() if power > 1 else 0.0
    keywords = {"power": 2, "shift": normal(3)}
    close(perex.influence(loss, model, [x], x[:2], **keywords), perex.grad_gram(loss)(model, x, **keywords)[:2])
    assert "batch" in capsys.readouterr().err
    with pytest.raises(ValueError, match="together"):
        perex.influence(loss, model, [x], x, damping=0.1)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16", jnp.bfloat16])
def test_a_search_of_narrow_sketches_neither_overflows_nor_rounds(dtype):
    sketches = np.repeat([[101], [1], [99]], 9, axis=1).astype(dtype)
    scores, indices = perex.search(sketches[:1], sketches, top_k=3)
    assert (scores.tolist(), indices.tolist()) == ([[9 * 101 * 101, 9 * 101 * 99, 9 * 101]], [[0, 2, 1]])
