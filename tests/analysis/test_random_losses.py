"""The promise, on random programs that may mix examples.

If a loss is accepted, `jax.grad` of it is c · Σ gᵢ plus the shared terms, or for a mean over tokens, the gᵢ weighted by
their counts. And a program with only independent steps is accepted.
"""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import perex
from tests.reference import normal

B, T, D = 4, 4, 4  # equal, so that no shape gives a wrong axis away
W, X = normal(D, D, dtype="f8") / 2, normal(B, T, D, dtype="f8")
MASK = np.arange(T) < np.array([[4], [1], [3], [2]])

# Each takes an array and an axis, and keeps the shape. Along an axis of one example, each is independent.
ALONG = [
    lambda h, a: h - h.mean(a, keepdims=True),
    lambda h, a: h / (1 + jnp.abs(h).max(a, keepdims=True)),
    lambda h, a: jax.nn.softmax(h, a),
    lambda h, a: jnp.cumsum(h, a),
    lambda h, a: h * jnp.flip(h, a),
    lambda h, a: h * jnp.roll(h, 1, a),
    lambda h, a: jnp.roll(h, 1, a),
    lambda h, a: jnp.sort(h, a),
    lambda h, a: jnp.take_along_axis(h, jnp.argsort(h * h, a), a),
    lambda h, a: jnp.concatenate(
        [jnp.zeros_like(lax.slice_in_dim(h, 0, 1, axis=a)), lax.slice_in_dim(h, 0, -1, axis=a)], a
    ),
    lambda h, a: h * (1 + lax.broadcasted_iota(h.dtype, h.shape, a)),
    lambda h, a: h * h.shape[a],
    lambda h, a: h + jnp.take(h, jnp.array([0]), a),
    lambda h, a: jnp.moveaxis(jnp.moveaxis(h, a, -1) @ jnp.tri(h.shape[a]), -1, a),
    lambda h, a: jnp.moveaxis(
        lax.scan(lambda c, x: (c / 2 + x,) * 2, jnp.zeros_like(h.sum(a)), jnp.moveaxis(h, a, 0))[1], 0, a
    ),
    lambda h, a: jnp.moveaxis(jnp.moveaxis(h, a, 0).at[0].multiply(2), 0, a),
    lambda h, a: jnp.fft.fft(h, axis=a).real,
    lambda h, a: lax.reduce_window(h, 0.0, lax.add, [1 + 2 * (i == a) for i in range(h.ndim)], (1,) * h.ndim, "SAME"),
]
# Each is (into, out of, the axes that then lie within one example), for [B, T, D].
LAYOUTS = [
    (lambda h: h, lambda h: h, (1, 2)),
    (lambda h: h.swapaxes(0, 1), lambda h: h.swapaxes(0, 1), (0, 2)),
    (lambda h: h.reshape(-1, D), lambda h: h.reshape(-1, T, D), (1,)),
    (lambda h: h.swapaxes(0, 1).reshape(-1, D), lambda h: h.reshape(T, -1, D).swapaxes(0, 1), (1,)),
    (lambda h: h.reshape(-1, 2, D), lambda h: h.reshape(-1, T, D), (1, 2)),
    (lambda h: jnp.concatenate([h, h * h]), lambda h: jnp.subtract(*jnp.split(h, 2)), (1, 2)),
    (lambda h: h.reshape(-1, D), lambda h: h.reshape(T, -1, D).swapaxes(0, 1), ()),
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda h: lax.scan(lambda h, _: (f(h), None), h, length=2)[0],
    lambda f: lambda h: lax.cond(jnp.sin(1.0) > 0, f, jnp.cos, h),
]
# Each is (the loss of [B, T] values and a mask, whether it keeps the promise, whether it is a mean over tokens).
ENDINGS = [
    (lambda v, m: v.mean(), True, False),
    (lambda v, m: v.sum(1).sum() / 3, True, False),
    (lambda v, m: v.mean(0).sum() + (v * v).sum() / len(v), True, False),
    (lambda v, m: (v * m).sum() / m.sum(), True, True),
    (lambda v, m: (v * m / jnp.maximum(m.sum(), 1)).sum(), True, True),
    (lambda v, m: ((v * m).sum(1) / m.sum(1)).mean(), True, False),
    (lambda v, m: v.mean() + (v * v).sum(), False, False),
    (lambda v, m: v.mean() + (v * v * m).sum() / m.sum(), False, False),
    (lambda v, m: (v.mean(0) ** 2).sum(), False, False),
    (lambda v, m: v.mean() * m.mean(), False, False),
    (lambda v, m: v.var(), False, False),
    (lambda v, m: v[: (len(v) + 1) // 2].sum(), False, False),
]


def index(options):
    return st.integers(0, len(options) - 1)


steps = st.tuples(index(LAYOUTS), index(ALONG), st.sampled_from([2, 1, 1, 2, 0]), index(WRAPPERS))
endings = st.one_of(st.integers(0, 5), index(ENDINGS))


@settings(max_examples=4 * settings().max_examples)
@given(st.lists(steps, max_size=3), endings, st.booleans())
def test_an_accepted_loss_keeps_the_promise(program, ending, is_penalised):
    end, is_fair, is_token_mean = ENDINGS[ending]
    penalty = lambda w: is_penalised * jnp.sum(w**4)

    def loss(w, x, mask):
        h = jnp.tanh(x @ w)
        for layout, along, axis, wrapper in program:
            into, out_of, _ = LAYOUTS[layout]

            def step(h, into=into, out_of=out_of, along=along, axis=axis):
                return out_of(ALONG[along](into(h), min(axis, into(h).ndim - 1)))

            h = jnp.tanh(WRAPPERS[wrapper](step)(h) @ w) + h / 2
        return end(jnp.sin(h).sum(-1), mask) + penalty(w)

    def is_own(layout, axis):
        into, _, own = LAYOUTS[layout]
        return min(axis, into(X).ndim - 1) in own

    with jax.enable_x64():
        try:
            perex.explain(loss)(W, X, MASK)
        except ValueError:
            assert not (is_fair and all(is_own(layout, axis) for layout, _, axis, _ in program))
            return
        # By its definition, example i's gradient is that of a batch of one. Other tests hold perex to that.
        grad = jax.jit(jax.grad(lambda w, x, mask: loss(w, x, mask) - penalty(w)))
        each, whole = np.stack([grad(W, X[[i]], MASK[[i]]) for i in range(B)]), np.asarray(grad(W, X, MASK))
    combined = np.tensordot(MASK.sum(1) if is_token_mean else np.ones(B), each, 1)
    c = np.vdot(combined, whole) / np.vdot(combined, combined)
    np.testing.assert_allclose(whole, c * combined, atol=1e-9 * np.abs(whole).max())
