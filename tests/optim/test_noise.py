"""Noise does not repeat, and nothing voids the bound."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import perex
from tests.reference import flat, normal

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
