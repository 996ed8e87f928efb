"""Transforms over a data set."""

import jax
import jax.numpy as jnp
import pytest

import perex
from tests.reference import close, normal


def sine(w, x):
    return jnp.sin(x @ w).real.sum()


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
