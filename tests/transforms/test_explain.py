"""What `explain` reports."""

import jax
import jax.numpy as jnp
from jax import lax

import perex
from tests.reference import normal

W, X, KEY = normal(16, 12) / 4, normal(4, 16), jax.random.key(0)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def test_explain_names_the_true_cause_and_counts_what_a_mask_costs():
    def in_a_loop(w, x):
        f = jax.custom_vjp(loss)
        add = lambda r, g: lax.while_loop(
            lambda s: s[0] < (r[1][0] ** 2 >= 0), lambda s: (s[0] + 1, s[1] + g * jax.grad(loss)(*r)), (0, 0 * r[0])
        )[1]
        f.defvjp(lambda *r: (loss(*r), r), lambda r, g: (add(r, g), None))
        return jax.vmap(lambda row: f(w, row))(x).mean()

    assert "`while`" in perex.explain(in_a_loop)(W, X)["params"].reason
    masked, long = perex.explain(lambda w, x: loss(w * (W > 0), x))(W, X), perex.explain(loss)(W, normal(4, 50, 16))
    assert masked["params"].flops == 2 * 4 * W.size
    assert long["params"].flops == 2 * 4 * (50 + 1) * W.size


def test_explain_blames_no_step_for_a_bias():
    def two_layers(p, x):
        return jnp.tanh(jnp.tanh(x @ p["w"] + p["b"].reshape(1, -1)) @ p["w"].T).mean()

    assert perex.explain(two_layers)({"w": W, "b": W[0]}, X)["b"].reason == "a vector has no smaller factors"
