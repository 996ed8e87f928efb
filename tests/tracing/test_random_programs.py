"""Random programs over a few shared weights, against the float64 loop."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from tests.reference import check, integers, normal

D = 24
VIEWS = [
    lambda w: w.T,
    lambda w: w[::-1],
    lambda w: w * 0.7,
    lambda w: w * (normal(D, D) > 0),
    lambda w: w * normal(D),
    lambda w: w.reshape(4, 6, D).transpose(1, 0, 2).reshape(D, D),
    lambda w: w.reshape(D, 2, 12).transpose(1, 0, 2).reshape(D, D),
    lambda w: w.reshape(32, 18).T.reshape(D, D),
    lambda w: jnp.pad(w[2:, :20], ((0, 2), (3, 1))),
    lambda w: jnp.concatenate(jnp.split(w, 3, 1)[::-1], 1),
    lambda w: jnp.tile(w[::2], (2, 1)),
    lambda w: jnp.tril(w),
    lambda w: w.reshape(D, 2, 12).sum(1).repeat(2, 1),
    lambda w: w - w.T,
    lambda w: w @ normal(D, D) / 5,
    jnp.tanh,
]
USES = [
    lambda w, h, ids: h @ w,
    lambda w, h, ids: h * w[ids],
    lambda w, h, ids: h + w[1],
    lambda w, h, ids: h + (w**2).mean(),
    lambda w, h, ids: jnp.einsum(
        "btki,kij->btkj", h.reshape(*h.shape[:2], 2, 12), w[:, :12].reshape(2, 12, 12)
    ).reshape(h.shape),
    lambda w, h, ids: lax.conv_general_dilated(
        h[..., :8], w.reshape(3, 8, D), (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda w, h, ids: lax.scan(lambda h, _: (f(w, h, ids), None), h, length=2)[0],
    lambda f: lambda w, h, ids: lax.scan(lambda h, w: (f(w, h, ids), None), h, jnp.stack([w, w.T]))[0],
]


def index(options):
    return st.integers(0, len(options) - 1)


layers = st.tuples(st.sampled_from("ab"), st.lists(index(VIEWS), max_size=2), index(USES), index(WRAPPERS))


@given(st.lists(layers, min_size=1, max_size=3), st.integers(1, 3))
def test_random_programs(program, positions):
    def loss(params, h, ids):
        for name, views, use, wrapper in program:

            def layer(w, h, ids, views=views, use=use):
                for view in views:
                    w = VIEWS[view](w)
                return jnp.tanh(USES[use](w, h, ids)) + h / 2

            h = WRAPPERS[wrapper](layer)(params[name], h, ids)
        return jnp.sin(h).mean()

    params = {"a": normal(D, D, seed=1) / 5, "b": normal(D, D, seed=2) / 5}
    check(loss, params, normal(3, positions, D), integers(3, 3, positions).astype(np.int32))
