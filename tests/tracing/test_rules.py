"""Each way of using a weight gives the right values, in the expected form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import perex
from tests.reference import check, close, integers, loop, normal

W, X = normal(16, 12) / 4, normal(4, 2, 16)
MASK = normal(16, 12, seed=1) > 0


def score(y):
    return jnp.sin(y).sum()


@jax.custom_vjp
def custom_matmul(x, w):
    return x @ w


custom_matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, jnp.einsum("bti,btj->ij", r[0], g)))

MATMULS = {
    "plain": lambda w, x: x @ w,
    "one position": lambda w, x: x[:, 0] @ w,
    "transposed": lambda w, x: jnp.einsum("ji,bti->btj", w.T, x),
    "reshaped": lambda w, x: jnp.einsum("btac,acde->bted", x.reshape(-1, 2, 4, 4), w.reshape(4, 4, 3, 4)),
    "permuted": lambda w, x: x @ w.reshape(2, 8, 3, 4).transpose(1, 0, 3, 2).reshape(16, 12),
    "interleaved": lambda w, x: x @ w.reshape(4, 4, 3, 4).transpose(0, 3, 2, 1).reshape(16, 12),
    "heads": lambda w, x: jnp.einsum("bhi,hij->bhj", x[..., :8], w.reshape(2, 8, 12)),
    "broadcast heads": lambda w, x: jnp.einsum("bhi,hij->bhj", x, jnp.broadcast_to(w, (2, 16, 12))),
    "reused": lambda w, x: jnp.tanh(x @ w) @ w.T,
    "scaled": lambda w, x: x @ (-w * 0.5 / 3),
    "scaled by column": lambda w, x: x @ (w * np.arange(12, dtype="f4") / 8),
    "scaled by row": lambda w, x: x @ (w / np.arange(1, 17, dtype="f4")[:, None]),
    "masked": lambda w, x: x @ (w * MASK),
    "masked, one position": lambda w, x: x[:, 0] @ jnp.where(MASK, w, 0),
    "sliced": lambda w, x: x[..., :10] @ w[3:13, 2:],
    "strided and flipped": lambda w, x: x[..., :8] @ w[::-2, ::-1],
    "overlapping slices": lambda w, x: x[:, 0] @ w[:, :8] * (x[:, 1] @ w[:, 4:]),
    "split": lambda w, x: sum(jnp.cos(x[:, 0] @ part) for part in jnp.split(w, 2, axis=1)),
    "indexed stack": lambda w, x: jnp.tanh(x[:, 0, :8] @ w.reshape(2, 8, 12)[0]) @ w.reshape(2, 8, 12)[1].T,
    "concatenated": lambda w, x: x @ jnp.concatenate([jnp.ones((16, 3)), w], 1),
    "stacked": lambda w, x: jnp.einsum("bhi,hij->bhj", x, jnp.stack([w, 2 * w])),
    "times a matrix": lambda w, x: x @ (normal(16, 16) / 4 @ w @ normal(12, 12) / 4),
    "jit": lambda w, x: jax.jit(lambda w, x: jax.jit(jnp.matmul)(x, w))(w, x),
    "remat": lambda w, x: jax.checkpoint(lambda w, x: jnp.tanh(x @ w))(w, x),
    "custom_vjp": lambda w, x: custom_matmul(x, w),
    "vmap": lambda w, x: jax.vmap(lambda row: row @ w)(x),
    "scan over time": lambda w, x: lax.scan(lambda h, u: (jnp.tanh(h + u @ w), None), x[:, 0, :12], x.swapaxes(0, 1))[
        0
    ],
}


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(name):
    check(lambda w, x: score(MATMULS[name](w, x)), W, X, form="outer")


def test_two_uses_give_twice_the_norm():
    once = perex.per_example_grad_norm(lambda w, x: (x @ w).sum())(W, X)
    close(perex.per_example_grad_norm(lambda w, x: (x @ w + x @ w).sum())(W, X), 2 * once)


@pytest.mark.parametrize("x", [X, X[:, 0]])
def test_a_weight_penalty_is_stored_once(x):
    check(lambda w, x: score(x @ w) + (w**2).sum(), W, x, form="outer + shared")


def test_learned_scales_and_merged_adapters():
    params = {"w": W, "gain": normal(), "columns": normal(12), "a": normal(16, 6) / 4, "b": normal(6, 12) / 4}
    loss = lambda p, x: score(x @ ((p["w"] + p["a"] @ p["b"]) * p["columns"] * p["gain"]))
    check(loss, params, X, form={"w": "outer", "a": "outer", "b": "outer"})


@pytest.mark.parametrize("remat", [False, True])
def test_scan_over_layers_with_a_tied_weight(remat):
    def loss(p, x):
        layer = lambda h, w: (jnp.tanh(h @ w["w"] + w["b"]) @ p["tied"], None)
        return score(lax.scan(jax.checkpoint(layer) if remat else layer, x @ p["tied"], p["layers"])[0])

    params = {"layers": {"w": normal(2, 16, 16) / 4, "b": normal(2, 16)}, "tied": normal(16, 16) / 4}
    check(loss, params, X, form={"layers/w": "outer", "layers/b": "dense", "tied": "outer"})


def test_masks_and_penalties_inside_a_scan():
    def loss(layers, x):
        layer = lambda h, w: (jnp.tanh(h @ (w * (normal(16, 16) > 0))), (w**2).sum())
        h, penalties = lax.scan(layer, x, layers)
        return score(h) + penalties.sum()

    check(loss, normal(2, 16, 16) / 4, X, form="outer + shared")


def test_a_scan_stacks_each_factor_once_and_none_of_its_inputs():
    def loss(p, x):
        cell = lambda h, u: (jnp.tanh(h @ p["h"] + u @ p["u"]), None)
        return score(lax.scan(cell, x[:, 0], x.swapaxes(0, 1))[0])

    params = {"h": normal(16, 16) / 4, "u": normal(16, 16, seed=1) / 4}
    check(loss, params, X, form="outer")
    inner = jax.make_jaxpr(perex.factored_grad(loss))(params, X)
    while not any(e.primitive.name == "scan" for e in inner.eqns):
        (inner,) = (e.params["jaxpr"] for e in inner.eqns if "jaxpr" in e.params)
    _, backward = (e for e in inner.eqns if e.primitive.name == "scan")
    assert [v.aval.size for v in backward.outvars if v.aval.shape[:2] == (2, 4)] == [2 * 4 * 16]  # the cotangents


def test_nested_scans():
    def loss(w, x):
        inner = lambda h, _: (jnp.tanh(h @ w), None)
        return score(lax.scan(lambda h, _: (lax.scan(inner, h, length=2)[0], None), x, length=3, reverse=True)[0])

    check(loss, normal(16, 16) / 4, X[:, 0], form="outer")


def test_a_dense_term_in_a_scan_is_summed_not_stacked():
    def loss(w, x):
        return score(lax.scan(lambda h, _: (jnp.tanh(h @ jnp.sin(w * h[:, :1, None]).mean(0)), None), x, length=3)[0])

    one = lambda w, x: jax.vmap(lambda row: loss(w, row[None]))(x)
    check(one, normal(16, 16) / 4, X[:, 0], form="dense")


CONVS = {
    "same": {},
    "valid": {"padding": "VALID"},
    "even kernel": {"kernel": (2, 4)},
    "strided": {"window_strides": (2, 3), "size": (5, 5)},
    "dilated": {"rhs_dilation": (2, 1)},
    "transposed": {"lhs_dilation": (2, 2), "padding": [(1, 0), (2, 1)], "size": (2, 2)},
    "negative padding": {"padding": [(-1, 2), (1, 1)]},
    "grouped": {"feature_group_count": 2},
    "1-D": {"kernel": (3,), "size": (6,), "numbers": ("NWC", "WIO", "NWC")},
    "3-D": {"kernel": (2, 1, 3), "size": (2, 2, 2), "numbers": ("NDHWC", "DHWIO", "NDHWC")},
    "NCHW": {"numbers": ("NCHW", "OIHW", "NCHW")},
    "odd layout": {"numbers": ("NWCH", "WOHI", "NHCW"), "feature_group_count": 2, "kernel": (2, 3)},
}


def convolution(channels, features, kernel=(3, 3), size=(3, 3), numbers=("NHWC", "HWIO", "NHWC"), **options):
    options = {"window_strides": (1,) * len(size), "padding": "SAME", **options}
    spatial = [c for c in "DHW" if c in numbers[0]]
    x = {"N": 3, "C": channels, **dict(zip(spatial, size, strict=True))}
    w = {
        "I": channels // options.get("feature_group_count", 1),
        "O": features,
        **dict(zip(spatial, kernel, strict=True)),
    }
    loss = lambda w, x: score(lax.conv_general_dilated(x, w, dimension_numbers=numbers, **options))
    return loss, normal(*map(w.get, numbers[1])) / 8, normal(*map(x.get, numbers[0]))


@pytest.mark.parametrize("name", CONVS)
def test_convolutions(name):
    check(*convolution(8, 32, **CONVS[name]), form="conv", everything=name in ("same", "odd layout"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"feature_group_count": 4},
        {"feature_group_count": 4, "window_strides": (2, 2), "numbers": ("NCHW", "OIHW", "NCHW")},
    ],
)
def test_wide_images_and_depthwise_kernels_are_multiplied_out(options):
    factored = check(*convolution(4, 8, size=(8, 7), **options), everything=False)
    assert factored.form == "conv"
    assert factored.nbytes == np.prod(factored.shape) * 4


@pytest.mark.on_cpu
@pytest.mark.parametrize("name", CONVS)
def test_many_pixels_are_multiplied_out_by_kernel_rows(name):
    options = CONVS[name] | {"size": {"1-D": (40,), "3-D": (4, 3, 3)}.get(name, (13, 16))}
    loss, w, x = convolution(32, 4, **options)
    close(jax.jit(perex.per_example_grad(loss))(w, x), loop(loss, w, x))
    assert "scan" in str(jax.make_jaxpr(perex.per_example_grad(loss))(w, x))


@pytest.mark.parametrize("name", CONVS)
def test_an_accelerator_shifts_both_factors_and_sums_by_a_convolution(name):
    options = CONVS[name] | {"size": {"1-D": (40,), "3-D": (4, 3, 3)}.get(name, (13, 16))}
    many, few = convolution(32, 4, **options), convolution(8, 32, **CONVS[name])
    with perex.tuning("gpu"):
        close(jax.jit(perex.per_example_grad(many[0]))(*many[1:]), loop(*many))
        close(jax.jit(perex.clipped_grad(few[0], max_norm=np.inf))(*few[1:]), loop(*few).sum(0))


def test_patches_that_tile_the_image():
    check(*convolution(8, 32, kernel=(2, 3), size=(4, 6), window_strides=(2, 3), padding="VALID"), form="conv")


def standardised(w, axes):
    return (w - w.mean(axes, keepdims=True)) * lax.rsqrt(w.var(axes, keepdims=True) + 1e-4) / 4


NORMALISED = {
    "columns": lambda w, x: x @ standardised(w, 0),
    "rows": lambda w, x: x @ standardised(w, 1),
    "transposed": lambda w, x: x @ standardised(w.T, 1).T,
    "by the deviation": lambda w, x: x @ ((w - w.mean(0)) / (w.std(0) + 1e-5)) / 4,
    "by the mean square": lambda w, x: x @ (w * lax.rsqrt((w**2).mean(0) - w.mean(0) ** 2)) / 4,
    "weight norm": lambda w, x: x @ (w / jnp.linalg.norm(w, axis=0)),
    "one norm": lambda w, x: x @ (w / jnp.linalg.norm(w)),
}


def stays_factored(loss, params, x, form):
    check(loss, params, x, form=form)
    assert all(row.method == "Gram matrix" for row in perex.explain(loss)(params, x))


@pytest.mark.parametrize("name", NORMALISED)
def test_normalised_weights(name):
    stays_factored(
        lambda w, x: score(NORMALISED[name](w, x)), normal(40, 32) + 1, normal(4, 2, 40), "broadcast + outer"
    )


@pytest.mark.parametrize(("name", "axes"), [("same", (0, 1, 2)), ("grouped", (0, 1, 2)), ("NCHW", (1, 2, 3))])
def test_standardised_kernels(name, axes):
    loss, w, x = convolution(16, 64, **CONVS[name])
    stays_factored(lambda w, x: loss(standardised(w, axes) / 4, x), w, x, "broadcast + conv")


def test_standardised_layers_in_a_scan_and_over_many_pixels():
    stack = lambda w, x: score(lax.scan(lambda h, w: (jnp.tanh(h @ standardised(w, 0)), None), x, w)[0])
    stays_factored(stack, normal(2, 32, 32), normal(4, 2, 32), "broadcast + outer")
    loss, w, x = convolution(4, 8, size=(8, 7))
    check(lambda w, x: loss(standardised(w, (0, 1, 2)), x), w, x)


def test_the_gram_matrix_of_a_strided_convolution_with_two_images_each():
    one, w, x = convolution(64, 64, size=(4, 3), window_strides=(2, 1))
    check(lambda w, x: one(w, x.reshape(-1, *x.shape[2:])), w / 4, np.stack([x, x[::-1] ** 2], 1), form="conv")


TABLE = normal(30, 6)
IDS = np.array([[0, 3, 3], [-1, 29, 5], [-100, 30, 2], [7, 7, 7]])
LOOKUPS = {
    "index": lambda e, i: e[i],
    "take": lambda e, i: jnp.nan_to_num(jnp.take(e, i, axis=0)),
    "clip": lambda e, i: jnp.take(e, i, axis=0, mode="clip"),
    "wrap": lambda e, i: jnp.take(e, i, axis=0, mode="wrap"),
    "fill": lambda e, i: e.at[i].get(mode="fill", fill_value=0),
    "scalar": lambda e, i: lax.map(lambda row: e[row[0]], i),
    "scalar, mapped": lambda e, i: jax.vmap(lambda row: e[row[0]] * e[row[1]])(i),
    "window": lambda e, i: lax.map(lambda row: lax.dynamic_slice_in_dim(e, row[0], 2), i),
    "columns": lambda e, i: e.T[:, i],
    "part of a row": lambda e, i: e[i, 1:4],
    "two indices": lambda e, i: e[i, i % 6],
    "along an axis": lambda e, i: jnp.take_along_axis(e, jnp.tile(i % 30, 2), 0),
    "scaled": lambda e, i: (e * 3)[i],
    "behind a padding row": lambda e, i: jnp.concatenate([jnp.zeros((1, 6)), e])[i],
    "in a slice": lambda e, i: e[28:3:-2][i],
    "and a fixed row": lambda e, i: e[i] * e[3],
    "in a scan": lambda e, i: lax.scan(lambda h, t: (jnp.tanh(h + e[t]), None), e[i[:, 0]], i.T)[0],
    "perex": lambda e, i: perex.embedding_bag(e, i % 30, padding_id=3),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(name):
    check(lambda e, i: score(LOOKUPS[name](e, i)), TABLE, IDS, form="rows")


def test_many_ids_in_one_example():
    check(lambda e, i: score(e[i]), normal(2000, 4), integers(200, 3, 300), form="rows")


def test_a_tied_table():
    check(lambda e, i: score(e[i] @ e.T), normal(30, 16) / 2, IDS % 30, form="outer + rows")
    check(lambda e, i: (e[i] @ e[:20].T).sum(), normal(30, 16), IDS % 30, form="outer + rows")


def test_experts():
    loss = lambda w, x, e: score(jax.vmap(lambda x, e: x @ w[e])(x, e))
    check(loss, normal(5, 16, 12) / 4, X[:, 0], integers(5, 4), form="rows")


def test_repeats_of_one_id_add_before_they_are_squared():
    close(
        perex.per_example_grad_norm(lambda e, i: e[i].sum())(jnp.ones((99, 1)), np.full((2, 16), 5)), np.full(2, 16.0)
    )


@pytest.mark.parametrize("positions", [lambda p: p[jnp.arange(4)], lambda p: p[:4]])
def test_positions_stay_apart_when_all_sizes_agree(positions):
    check(lambda p, i: score(p["e"][i] + positions(p["p"])), {"e": normal(9, 4), "p": normal(6, 4)}, integers(9, 4, 4))


def test_a_label_lookup_is_not_taken_for_the_gradient_of_the_last_weight():
    loss = lambda p, x, y: jnp.take_along_axis(x @ p["w"] + p["b"], y[:, None], 1).sum()
    check(loss, {"w": W, "b": normal(12)}, X[:, 0], integers(12, 4), form={"w": "outer"})


@pytest.mark.parametrize(
    ("use", "primitive"),
    [
        (lambda w, x: x @ jnp.cumsum(w, 0), "cumsum"),
        (lambda w, x: x @ jnp.fft.fft(w).real, "fft"),
    ],
)
def test_anything_else_is_dense_for_that_leaf_alone(use, primitive):
    loss = lambda p, x: score(use(p["odd"], x) @ p["plain"])
    params = {"odd": W, "plain": normal(12, 12) / 4}
    check(loss, params, X, form={"plain": "outer"}, everything=False)
    row = perex.explain(loss)(params, X)["odd"]
    assert "dense" in row.form
    assert f"`{primitive}` at test_rules.py:" in row.reason


@pytest.mark.parametrize("shape", [(), (5,), (1, 5)])
@pytest.mark.parametrize("op", [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.minimum, jnp.maximum, jnp.power])
def test_broadcast_parameters(op, shape, x64):
    params, x = 0.5 + abs(normal(*shape, dtype="f8")), 0.5 + abs(normal(5, 5, seed=1, dtype="f8"))
    perex.testing.check_grads(lambda p, x: score(op(p, x)) + score(op(x, p) / 2), params, x)


@pytest.mark.parametrize(
    "total", [jnp.sum, lambda y: y.sum(keepdims=True), lambda y: y.sum((1, 2)), lambda y: y.sum((1, 2), keepdims=True)]
)
def test_sums(total, x64):
    perex.testing.check_grads(lambda p, x: total(jnp.sin(p * x)), normal(5, dtype="f8"), normal(3, 4, 5, dtype="f8"))


def test_a_scalar_bias_over_tokens():
    close(perex.per_example_grad_norm(lambda b, x: (2 * (x + b)).sum())(0.0, np.ones((3, 4), "f4")), np.full(3, 8.0))


@pytest.mark.parametrize("dtype", [np.complex64, np.float32])
def test_complex_arithmetic(dtype):
    loss = lambda w, x: jnp.abs(jnp.sin(x @ w + x.conj() @ w.conj() / 2)).sum()
    check(loss, normal(24, 20, dtype=dtype) / 16, normal(4, 2, 24, dtype=np.complex64), form="outer")


def test_empty_leaves():
    params = {"w": W, "none": np.zeros((0, 3), "f4")}
    close(
        perex.per_example_grad_norm(lambda p, x: score(x @ p["w"]) + p["none"].sum())(params, X),
        perex.per_example_grad_norm(lambda w, x: score(x @ w))(W, X),
    )
