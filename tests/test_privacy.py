"""One example moves the clipped sum by at most `max_norm`, and `private` refuses what would void that or its noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import perex
from tests.reference import clipped_sum, close, flat, loop, matrix, normal

W, X = normal(16, 12) / 4, normal(8, 16)
NOTHING = np.zeros((8, 16, 12), "f4")


def loss(w, x):
    return jnp.sin(x @ w).mean()


def private(key=123, **options):
    defaults = {"max_norm": 1.0, "noise_multiplier": 1.0, "expected_batch_size": 1}
    return perex.optim.private(optax.scale_by_schedule(lambda _: 1.0), key=key, **defaults | options)


def noise(tx, state=None, params=None):
    return np.asarray(tx.update(NOTHING, tx.init(W) if state is None else state, params)[0])


def are_independent(*draws):
    correlations = np.corrcoef([x.ravel() for x in draws]) - np.eye(len(draws))
    return np.abs(correlations).max() < 0.35 and all(0.75 < x.std() < 1.25 for x in draws)


@pytest.mark.parametrize("positions", [200, 4096])
@pytest.mark.parametrize("form", ["rows", "outer", "conv"])
def test_a_long_example_whose_gradient_cancels(form, positions):
    shape, apply = {
        "rows": ((10_000, 8), lambda w, a: w[a[..., 0].astype(int)]),
        "outer": ((512, 512), lambda w, a: (jnp.tile(a, 64) @ w)[..., :8]),
        "conv": (
            (1, 8, 8),
            lambda w, a: lax.conv_general_dilated(a, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")),
        ),
    }[form]
    clip = jax.jit(perex.clipped_grad(lambda w, a, g: (apply(w, a) * g).sum(), max_norm=1.0))
    for seed in range(8):
        half = np.tile(np.round(4 * abs(normal(8, seed=seed)) + 1) * 2.0 ** (10 + 2 * seed), (positions // 2, 1))
        g = np.concatenate([half, -half])[None].astype("f4")
        assert np.linalg.norm(clip(np.zeros(shape, "f4"), np.ones_like(g), g)) <= 1 + 1e-6


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("transform", [perex.factored_grad, perex.per_example_grad])
def test_clipped_16_bit_gradients_keep_their_type_and_their_bound(transform, dtype):
    clipped = perex.stats.dense(perex.stats.clip(transform(loss)(W.astype(dtype), X.astype(dtype)), 0.1))
    norms = np.linalg.norm(np.asarray(clipped, "f8"), axis=(1, 2))
    assert clipped.dtype == dtype
    assert 0.099 < norms.min() <= norms.max() <= 0.1


@pytest.mark.parametrize("positions", [1, 3])
@pytest.mark.parametrize("size", [1e20, 1e30])
def test_a_huge_but_finite_gradient_is_clipped_and_not_dropped(size, positions):
    fun = lambda p, x, s: (jnp.sin(x @ p["w"] + p["b"]).sum((1, 2)) * s).sum()
    args = {"w": W, "b": W[0]}, normal(4, positions, 16), np.float32([1, size, 2, 3])
    g = matrix(loop(fun, *args))
    np.testing.assert_allclose(perex.per_example_grad_norm(fun)(*args), np.linalg.norm(g, axis=1), rtol=2e-5)
    close(perex.clipped_grad(fun, max_norm=1.0)(*args), clipped_sum(g, 1.0))


@pytest.mark.parametrize("positions", [slice(2, 3), slice(None)])
def test_a_huge_fill_value_that_is_masked_changes_nothing(positions):
    fun = lambda p, x: jnp.where(x[..., 0] < 1e19, jnp.tanh(x @ p["w"] + p["b"]).sum(-1), 0).sum() + p["b"].sum()
    params, x = {"w": W, "b": W[0]}, normal(4, 3, 16)
    x[0, 2] = 1e20
    expected = clipped_sum(matrix(loop(fun, params, x[:, positions])), 5.0)
    close(perex.clipped_grad(fun, max_norm=5.0)(params, x[:, positions]), expected)


def test_noise_does_not_repeat_when_the_state_is_reset():
    tx = private()
    first, state = tx.update(NOTHING, tx.init(W), W)
    moved, zeroed = W + first, jax.tree.map(jnp.zeros_like, state)
    later = noise(tx, optax.tree.set(state, count=jnp.int32(0)), W), noise(tx, state, moved), noise(tx, None, moved)
    of_zeros = noise(tx, zeroed), noise(tx, zeroed, moved), noise(private(0)), noise(private(5), zeroed)
    assert are_independent(first, *later, *of_zeros)


def test_every_bit_of_a_seed_counts():
    assert are_independent(*(noise(private(key)) for key in (5, 5 + 2**32, 5 + 2**61, 5 + 2**100, -5)))
    np.testing.assert_array_equal(noise(private(5)), noise(private(jax.random.key(5))))
    assert are_independent(*(noise(private(jax.random.key(seed, impl="rbg"))) for seed in (1, 2)))


def test_two_groups_with_one_key_get_other_noise():
    both = optax.multi_transform({"a": private(), "b": private()}, {"a": "a", "b": "b"})
    steps, _ = both.update(dict.fromkeys("ab", NOTHING), both.init(dict.fromkeys("ab", W)))
    assert are_independent(*map(np.asarray, steps.values()))


@pytest.mark.parametrize("bound", [jnp.array(65536), np.uint8(16), 2**40, np.float16(300), 1e-25])
def test_the_noise_is_that_of_the_bound_whatever_its_type(bound):
    assert 0.75 < (noise(private(max_norm=bound)).astype("f8") / float(bound)).std() < 1.25


@pytest.mark.parametrize("transform", [perex.factored_grad, perex.per_example_grad])
def test_examples_that_interact_are_refused(transform):
    fun, tx = lambda w, x: loss(w, x - lax.pmean(x.mean(0), "batch")), private()
    step = lambda w, x: tx.update(transform(fun, axis_name="batch")(w, x), tx.init(w))
    for run in (step, jax.jit(step)):
        with pytest.raises(ValueError, match="one example changes those of the others"):
            run(W, X)


@pytest.mark.parametrize("params", [None, W])
def test_examples_on_another_axis_are_refused(params):
    tx = private()
    with pytest.raises(ValueError, match=r"\[B, \*param.shape\]"):
        tx.update(jnp.moveaxis(NOTHING, 0, -1), tx.init(W), params)
    assert flat(tx.update(NOTHING, tx.init(W), params)[0]).any()
