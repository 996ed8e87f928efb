"""The true Fisher information."""

from dataclasses import dataclass
from typing import Any, Unpack

from jax import Array

from perex._calling.call import Convention, Options
from perex._calling.combining import MEAN
from perex._calling.job import Job
from perex._calling.likelihoods import FisherRoots, Likelihood
from perex._calling.microbatch import Microbatch, Seeded
from perex._calling.transform import Engine, named_after
from perex._forms.factored import Factored
from perex._numerics import PyTree, abs2, safe_sqrt
from perex._stats.moments import mean_of_squares
from perex._transforms.gradients import Function


@dataclass(frozen=True)
class _Diagonal:
    samples: int

    def __call__(self, batch: Microbatch) -> PyTree:
        count = batch.total.astype(float) * self.samples

        def of_some(leaves: list[Seeded], seeds: int) -> list[Array]:
            return [mean_of_squares(with_equal_squares(leaf, seeds), count) for leaf in leaves]

        return batch.fill(batch.sum_over_seeds(of_some))


def with_equal_squares(leaf: Seeded, seeds: int) -> Factored:
    """Gradients whose Σ|g|² is that over examples and seeds."""
    as_stored = leaf.split.joined()
    if not any(leaf.has_seed_axis):
        return as_stored
    if len(as_stored.terms) == 1 and as_stored.terms[0].form.positions == 1 and sum(leaf.has_seed_axis) == 1:
        # Each entry is one product with one seeded factor, whose squares can be summed first.
        return leaf.edited(lambda x: safe_sqrt(abs2(x).sum(1)))
    return leaf.each_an_example(seeds)


def of_likelihood(how: Convention, job: Job, roots: FisherRoots) -> Function:
    """The transform for a job whose cotangents are `roots`. It also takes `sample_key=`."""
    engine = Engine(how, job)

    def transformed(*args: Any, sample_key: Array | None = None, **kwargs: Any) -> Any:
        found = engine(args, kwargs, key=roots.checked_key(sample_key))
        return (found.result, found.aux) if how.has_aux else found.result

    return named_after(how.fun, transformed, job.combiner.with_aux() if how.has_aux else job.combiner)


def fisher_diag(
    apply: Function,
    likelihood: Likelihood,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    samples: int | None = None,
    **options: Unpack[Options],
) -> Function:
    """The diagonal of the Fisher information, (1/B) Σᵢ E |∇ log p(y | xᵢ)|², with y drawn from the model.

    See Martens, "New Insights and Perspectives on the Natural Gradient Method" (2020).

    Args:
        apply: `apply(params, x)` returns logits or means, `[B, ...]`.
        likelihood: `"categorical"`, with classes on the last axis and independent positions on any others;
            `"bernoulli"`; or `"gaussian"`, with unit variance.
        samples: None is exact, with a backward pass for each of an example's outputs, up to 16,384. Otherwise this many
            labels are drawn for each example, and the returned function needs `sample_key=`.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives a tree like params.

    Example:
        >>> fisher = perex.fisher_diag(lambda w, x: x @ w, "gaussian")
        >>> fisher(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 0.0]])).tolist()
        [5.0, 2.0]
    """
    roots = FisherRoots(likelihood, samples)
    job = Job(_Diagonal(samples or 1), MEAN, roots)
    return of_likelihood(Convention(apply, argnums, has_aux, **options), job, roots)
