"""cuDNN's attention under perex. Its kernels need a GPU, so elsewhere a plain formula stands in for them."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir

import perex
from perex._graphs.compat import all_equations
from perex._tracing.attention import PRIMITIVES
from tests.reference import close, normal

X, KEEP = normal(4, 8, 32), (normal(4, 8) > -0.5) | (jnp.arange(8) == 0)
P = {"w": normal(32, 96) / 8, "bias": normal(1, 2, 8, 8)}
CASES = {
    "a mask for all heads": lambda p, keep, dtype: {"mask": keep[:, None, None, :] & jnp.ones((8, 1), bool)},
    "one mask for all": lambda p, keep, dtype: {"mask": jnp.tri(8, dtype=bool)[None, None]},
    "a learned bias": lambda p, keep, dtype: {"bias": p["bias"].astype(dtype)},
    "no mask": lambda p, keep, dtype: {},
}


def loss_with(case, implementation):
    def loss(p, x, keep):
        q, k, v = jnp.split(
            (x @ p["w"]).astype("f2" if implementation == "cudnn" else "f4").reshape(len(x), 8, 6, 16), 3, axis=2
        )
        out = jax.nn.dot_product_attention(q, k, v, implementation=implementation, **CASES[case](p, keep, q.dtype))
        return jnp.sin(out.astype("f4")).sum()

    return loss


def formula(q, k, v, bias, scale):
    scores = scale * jnp.einsum("btnh,bsnh->bnts", q.astype("f4"), k.astype("f4")) + (bias if bias.size else 0)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), v.astype("f4")).astype(q.dtype)


def forward(*xs, scale, is_training, **_):
    (batch, length, heads, _), out = xs[0].shape, formula(*xs[:4], scale)
    return [out, jnp.zeros((batch, heads, length))][: 1 + is_training]


def backward(*xs, scale, variadic_args, **_):
    return jax.vjp(lambda *inputs: formula(*inputs, scale), *xs[:4])[1](xs[12])[: 3 + variadic_args[1]]


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    if jax.default_backend() != "cpu":
        return
    module = jax.nn.dot_product_attention.__globals__["cudnn_dot_product_attention"].__globals__
    monkeypatch.setitem(module, "check_cudnn_version", lambda: math.inf)
    for check in ("check_is_flash_attention", "is_cuda_compute_capability_equal"):
        monkeypatch.setitem(module, check, lambda *args, **kwargs: True)
    jaxpr = jax.make_jaxpr(jax.grad(loss_with("no mask", "cudnn")))(P, X, KEEP)
    primitives = {eqn.primitive.name: eqn.primitive for eqn in all_equations(jaxpr)}
    for name, fun in zip(PRIMITIVES, (forward, backward), strict=True):
        mlir.register_lowering(primitives[name], mlir.lower_fun(fun), "cpu")


@pytest.mark.parametrize("case", CASES)
def test_values(case):
    got, expected = (jax.jit(perex.per_example_grad(loss_with(case, kind)))(P, X, KEEP) for kind in ("cudnn", "xla"))
    close(got["w"], expected["w"], 5e-3)
    close(got["bias"], expected["bias"], 5e-3)
