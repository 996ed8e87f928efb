"""Gram matrices and projections."""

import jax
import jax.numpy as jnp

import perex
from perex._stats import gram
from tests import models
from tests.reference import close, integers, loop, matrix, normal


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
