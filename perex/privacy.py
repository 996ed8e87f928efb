"""Plans a whole private run: its noise, its batches and the privacy that it has spent.

It needs `dp_accounting`, which the `privacy` extra installs.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import dp_accounting
import numpy as np

from perex._numerics import check_count, check_number

__all__ = ["Batch", "Plan", "plan"]

_RELATIVE_PRECISION = 1e-3  # of the noise multiplier
_GRID_POINTS_PER_EPSILON = 1e4  # the accountant rounds privacy losses up to such a grid
_MOST_NOISE = 2.0**20


class Batch(NamedTuple):
    """A part of one step's sample, padded to a fixed size.

    Attributes:
        indices: The examples' numbers in the data set. The padding is 0.
        mask: False for the padding. Pass it as `example_mask=`.
    """

    indices: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True)
class Plan:
    """A run of DP-SGD with Poisson sampling, from `plan`.

    Attributes:
        noise_multiplier: For `perex.optim.private`.
        expected_batch_size: Likewise.
    """

    examples: int
    expected_batch_size: float
    steps: int
    delta: float
    noise_multiplier: float
    target_epsilon: float

    def epsilon(self, step: int) -> float:
        """The ε that has been spent, at the plan's δ, once `step` steps are done."""
        if np.ndim(step) or not np.issubdtype(np.asarray(step).dtype, np.integer) or step < 0:
            raise ValueError(f"step must be the number of steps that are done, an int ≥ 0; got {step!r}.")
        rate = self.expected_batch_size / self.examples
        return _epsilon(rate, self.noise_multiplier, int(step), self.delta, self.target_epsilon)

    def batches(self, seed: int, size: int, start: int = 0) -> Iterator[list[Batch]]:
        """Draws each step's sample, in which every example is with probability `expected_batch_size / examples`.

        A sample depends on the seed and the step's number alone, so a run that resumes draws what it would have.

        Args:
            seed: An int of any size, such as `secrets.randbits(128)`. Keep it secret, and with the checkpoint.
            size: The length of every batch, so that the step compiles once.
            start: The first step to draw: the number of steps that are done.

        Returns:
            For each step, a list of as many batches as its sample fills, and at least one. No example is left out.
        """
        check_count("size", size)
        seed, start = int(seed), int(start)
        if seed < 0 or not 0 <= start <= self.steps:
            raise ValueError(f"seed must not be negative, and start must be from 0 to the plan's {self.steps} steps.")
        return (self._sample(seed, step, size) for step in range(start, self.steps))

    def _sample(self, seed: int, step: int, size: int) -> list[Batch]:
        random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(step,)))
        count = random.binomial(self.examples, self.expected_batch_size / self.examples)
        padded = max(math.ceil(count / size), 1) * size
        indices = np.pad(random.choice(self.examples, count, replace=False), (0, padded - count))
        return list(map(Batch, indices.reshape(-1, size), (np.arange(padded) < count).reshape(-1, size)))


@functools.lru_cache(maxsize=256)
def _epsilon(rate: float, noise_multiplier: float, steps: int, delta: float, target: float) -> float:
    if not steps:
        return 0.0
    one_step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise_multiplier))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=target / _GRID_POINTS_PER_EPSILON)
    return float(accountant.compose(one_step, steps).get_epsilon(delta))


def plan(*, examples: int, expected_batch_size: float, steps: int, epsilon: float, delta: float) -> Plan:
    """Finds the least noise with which a run of DP-SGD is (ε, δ)-private, for adding or removing one example.

    It composes the Poisson-sampled Gaussian mechanism by its privacy loss distribution, as in Doroshenko et al.,
    "Connect the Dots: Tighter Discrete Approximations of Privacy Loss Distributions" (2022).

    Args:
        examples: The size of the data set. For privacy by user, the number of users.
        expected_batch_size: The mean size of a step's sample.
        steps: The number of steps in the whole run.
        epsilon: The ε of the whole run.
        delta: Its δ, which should be well below `1 / examples`.

    Returns:
        The `Plan`.

    Examples:
        >>> run = perex.privacy.plan(examples=60_000, expected_batch_size=600, steps=100, epsilon=1.0, delta=1e-5)
        >>> round(run.noise_multiplier, 1), run.epsilon(100) <= 1.0
        (0.9, True)
    """
    check_count("examples", examples)
    check_count("steps", steps)
    for name, value in (("expected_batch_size", expected_batch_size), ("epsilon", epsilon), ("delta", delta)):
        check_number(name, value, positive=True)
    if expected_batch_size > examples or delta >= 1:
        raise ValueError(f"expected_batch_size must be at most the {examples} examples, and delta must be below 1.")
    rate, epsilon, delta = float(expected_batch_size) / int(examples), float(epsilon), float(delta)

    def is_enough(noise_multiplier: float) -> bool:
        return _epsilon(rate, noise_multiplier, int(steps), delta, epsilon) <= epsilon

    # The accountant is slow for little noise, so the search comes from above.
    enough = 4.0
    while not is_enough(enough):
        enough *= 2
        if enough > _MOST_NOISE:
            raise ValueError(f"The accountant cannot show ε = {epsilon} at δ = {delta} for any noise. Raise delta.")
    too_little = enough / 1.5
    while is_enough(too_little) and too_little > 1 / _MOST_NOISE:
        enough, too_little = too_little, too_little / 1.5
    while enough - too_little > _RELATIVE_PRECISION * enough:
        middle = (enough + too_little) / 2
        enough, too_little = (middle, too_little) if is_enough(middle) else (enough, middle)
    return Plan(int(examples), float(expected_batch_size), int(steps), delta, enough, epsilon)
