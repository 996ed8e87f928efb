"""Jacobians and the neural tangent kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import perex
from tests.reference import close, normal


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
