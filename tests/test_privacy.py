"""`perex.privacy`: the noise meets the target, and the batches are Poisson samples."""

import dp_accounting
import numpy as np
import pytest

import perex

SETTING = {"examples": 1000, "expected_batch_size": 50, "steps": 200, "epsilon": 2.0, "delta": 1e-5}


@pytest.fixture(scope="module")
def run():
    return perex.privacy.plan(**SETTING)


def test_the_noise_is_just_enough(run):
    def epsilon(noise, steps):
        step = dp_accounting.PoissonSampledDpEvent(0.05, dp_accounting.GaussianDpEvent(noise))
        return dp_accounting.pld.PLDAccountant().compose(step, steps).get_epsilon(1e-5)

    assert epsilon(run.noise_multiplier, 200) <= 2.0 < epsilon(0.99 * run.noise_multiplier, 200)
    assert run.epsilon(0) == 0
    assert run.epsilon(np.int32(50)) == pytest.approx(epsilon(run.noise_multiplier, 50), rel=1e-3)


def test_samples_are_poisson_and_nothing_is_cut_off(run):
    samples = list(run.batches(seed=2**100, size=16))
    assert len(samples) == 200
    assert {batch.indices.shape for sample in samples for batch in sample} == {(16,)}
    drawn = [np.concatenate([indices[mask] for indices, mask in sample]) for sample in samples]
    sizes, uses = np.array(list(map(len, drawn))), np.bincount(np.concatenate(drawn), minlength=1000)
    assert all(len(set(x)) == len(x) for x in drawn)
    assert abs(sizes.mean() - 50) < 2 and abs(sizes.var() - 47.5) < 15
    assert abs(uses.var() - 9.5) < 1.5


def test_a_resumed_run_draws_what_it_would_have(run):
    np.testing.assert_equal(list(run.batches(7, 32, start=190)), list(run.batches(7, 32))[190:])
    assert not np.array_equal(next(run.batches(7, 128))[0].indices, next(run.batches(7 + 2**64, 128))[0].indices)


def test_an_empty_sample_still_has_a_batch(run):
    rare = perex.privacy.Plan(**vars(run) | {"expected_batch_size": 1e-9})
    assert [batch.mask.any() for batch in next(rare.batches(0, 4))] == [False]


@pytest.mark.parametrize("wrong", [{"delta": 1}, {"epsilon": 0}, {"steps": 0.5}, {"expected_batch_size": 1001}])
def test_bad_settings(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        perex.privacy.plan(**SETTING | wrong)
