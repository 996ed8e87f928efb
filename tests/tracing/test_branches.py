"""Factors survive `lax.cond` and `lax.switch`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import perex
from tests.reference import check, close, integers, memory, normal

PARAMS, X = {"a": normal(24, 20) / 4, "b": normal(24, 20, seed=1) / 4}, normal(6, 2, 24)


def routed(p, x):
    # The second branch is NaN, with its gradient, for the examples that do not take it.
    branches = lambda x: jnp.tanh(x @ p["a"]), lambda x: jnp.sin(x @ p["b"] * jnp.sqrt(-x[0, 0]))
    return lax.cond(x[0, 0] > 0, *branches, x).sum()


CASES = {
    "by example": lambda p, x: lax.map(lambda row: routed(p, row), x),
    "rematerialised": lambda p, x: lax.map(jax.checkpoint(lambda row: routed(p, row)), x),
    "shared": lambda p, x: jnp.sin(lax.cond(p["a"][0, 0] > -9, lambda: x @ p["a"], lambda: x @ p["b"])).sum(),
    "three ways": lambda p, x: lax.map(
        lambda r: lax.switch(
            r[0, :3].argmax(), [lambda: r @ p["a"], lambda: jnp.sin(r @ p["b"]), lambda: r[:, :20]]
        ).sum(),
        x,
    ),
    "in a scan": lambda p, x: lax.scan(
        lambda t, i: (t + jnp.sin(lax.cond(i > 0, lambda: x @ p["a"], lambda: x @ p["b"])).sum(), None),
        0.0,
        jnp.arange(2),
    )[0],
}


@pytest.mark.parametrize("name", CASES)
def test_products(name):
    check(CASES[name], PARAMS, X, form="outer", everything=name == "by example")


def test_a_lookup_and_a_penalty():
    def loss(e, ids):
        return lax.map(lambda i: lax.cond(i[0] > 10, lambda: jnp.sin(e[i]).sum(), lambda: e[i[:1]].sum()), ids)

    check(loss, normal(30, 6), integers(30, 5, 3), form="rows")
    penalised = lambda p, x: lax.map(
        lambda r: lax.cond(r[0, 0] > 0, lambda: (r @ p["a"]).sum(), lambda: (p["a"] ** 2).sum()), x
    )
    check(penalised, PARAMS, X, everything=False)


def test_a_branch_that_is_not_taken_touches_no_row():
    loss = lambda e, ids, flag: lax.cond(flag, lambda: e[ids].sum(), lambda: e[ids + 1].sum())
    g = perex.sparse_grad(loss)(normal(30, 6), jnp.array([3, 7]), jnp.array(False))
    assert sorted(g.ids.tolist()) == [4, 8, 30, 30]
    close(g.dense(), np.isin(np.arange(30), [4, 8])[:, None] * np.ones(6))


@pytest.mark.on_cpu
def test_weights_are_not_copied_for_each_example():
    params = dict.fromkeys("ab", jax.ShapeDtypeStruct((512, 512), "f4"))
    norms = perex.per_example_grad_norm(routed, keep_batch_dim=False, microbatch_size=64)
    assert memory(norms, params, normal(64, 2, 512)) < 8 * 512 * 512 * 4
