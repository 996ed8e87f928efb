"""Factors survive `while` loops whose steps can be counted, as in diffrax's fixed-step solvers."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests.reference import check, close, loop, matrix, normal

W, X = normal(384, 384) / 20, normal(3, 384)


def solved(solver, step=0.25, **options):
    def loss(w, x):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(y @ w))
        return jnp.sin(diffrax.diffeqsolve(term, solver, 0.0, 1.0, step, x, args=w, **options).ys).sum()

    return loss


CASES = {
    "Euler": solved(diffrax.Euler(), 0.1),
    "few checkpoints": solved(diffrax.Euler(), 0.125, adjoint=diffrax.RecursiveCheckpointAdjoint(2)),
    "saved times, under vmap": lambda w, x: jax.vmap(
        solved(diffrax.Heun(), saveat=diffrax.SaveAt(ts=[0.3, 1.0])), (None, 0)
    )(w, x),
}


@pytest.mark.parametrize("name", CASES)
def test_fixed_steps_stay_factored(name):
    check(CASES[name], W, X, form="outer", everything=False)


def test_the_stages_of_a_runge_kutta_step():
    loss = solved(diffrax.Tsit5())
    g, expected = jax.jit(perex.factored_grad(loss))(W, X), loop(loss, W, X)
    assert g.form == "outer" and not g.is_array
    close(perex.stats.dense(g), expected)
    close(perex.stats.norm(g), np.linalg.norm(matrix(expected), axis=1))
