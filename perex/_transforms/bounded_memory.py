"""Transforms that give several results from one backward pass, in the memory of a microbatch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.call import Convention, Options
from perex._calling.combining import Combine, Combiner
from perex._calling.job import Job, OfTree
from perex._calling.microbatch import Microbatch
from perex._calling.transform import Engine, named_after, transform
from perex._forms.clipped import ClippedSum, Group
from perex._forms.examples import map_examples
from perex._forms.factored import guarded, is_factored
from perex._forms.provenance import is_mean, remember
from perex._numerics import PyTree
from perex._stats import clipping
from perex._stats.factors import MultipliedOut
from perex._tracing.storage import ALL_FACTORS
from perex._transforms.gradients import Function

Statistic = Callable[[PyTree], PyTree]

_ADDED_THEN_CONCATENATED = Combiner((Combine.SUM, Combine.CONCATENATE))
_CONCATENATED_THEN_ADDED = Combiner((Combine.CONCATENATE, Combine.SUM))


@dataclass(frozen=True)
class _UsersStatistics:
    summed: Statistic | None
    per_example: Statistic | None

    def __call__(self, batch: Microbatch) -> tuple[PyTree, PyTree]:
        g = batch.tree()
        summed = self.summed and self.summed(guarded(g))
        if any(is_factored(x) or is_mean(x) for x in jax.tree.leaves(summed, is_leaf=is_factored)):
            raise ValueError(
                "The results of summed= are added over microbatches, so it cannot return a mean or per-example "
                "gradients. Return perex.stats.sum and divide afterwards, or return perex.stats.moments, which merge."
            )
        if self.per_example is None:
            return summed, None
        per_example = self.per_example(guarded(g))
        self._check_per_example(g, per_example, batch.size)
        return summed, jax.tree.map(batch.masked, per_example)

    def _check_per_example(self, g: PyTree, result: PyTree, size: int) -> None:
        leaves = jax.tree.leaves(result, is_leaf=is_factored)
        shapes = [None if is_factored(x) else jnp.shape(x) for x in leaves]
        is_fit = all(shape and shape[0] == size for shape in shapes)
        if is_fit and any(size in shape[1:] for shape in shapes if shape):  # by chance, or as in a Gram matrix?
            doubled = jax.eval_shape(self._for_twice_the_examples, g)
            is_fit = [x.shape[1:] for x in jax.tree.leaves(doubled)] == [shape and shape[1:] for shape in shapes]
        if not is_fit:
            raise ValueError(
                f"per_example= must return arrays with one entry for each example, but for a microbatch of {size} it "
                f"gave the shapes {shapes}. For factors, or for anything that pairs examples, use perex.factored_grad."
            )

    def _for_twice_the_examples(self, g: PyTree) -> PyTree:
        return self.per_example and self.per_example(map_examples(lambda x: jnp.concatenate([x, x]), g))


def grad_stats(
    fun: Function,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    summed: Statistic | None = None,
    per_example: Statistic | None = None,
    **options: Unpack[Options],
) -> Function:
    """Any statistics of the gradients, from one backward pass, in the memory of one microbatch.

    With microbatches g¹, g², …, the results are Σₖ summed(gᵏ) and the concatenation of per_example(gᵏ). How the
    batch is split is perex's choice, so neither function may relate one example to another.

    Args:
        fun: The batched loss.
        summed: A function of one microbatch's factored tree. Its results are added, or merged if they are `Moments`.
        per_example: Another, whose results have an entry for each example.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether `fun` returns `(loss, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives `(summed, per_example)`, with None for a function that was not given.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> both = perex.grad_stats(loss, summed=perex.stats.sum, per_example=perex.stats.norm)
        >>> [x.tolist() for x in both(jnp.ones(2), jnp.array([[3.0, 4.0], [0.0, 2.0]]))]
        [[3.0, 6.0], [5.0, 2.0]]
    """
    given = [statistic for statistic in (summed, per_example) if statistic is not None]
    if not given or not all(map(callable, given)):
        raise TypeError("grad_stats needs a function as summed= or per_example=, such as perex.stats.sum or norm.")
    job = Job(_UsersStatistics(summed, per_example), _ADDED_THEN_CONCATENATED, runs_users_code=True)
    how = Convention(fun, argnums, has_aux, **options)
    usual, with_all_factors = transform(how, job), transform(how, replace(job, storage=ALL_FACTORS))

    @functools.wraps(usual)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        try:
            return usual(*args, **kwargs)
        except MultipliedOut:  # the statistic asks `stats.factors` for what would have been multiplied out
            return with_all_factors(*args, **kwargs)

    return transformed


class ClipReport(NamedTuple):
    """What `clipped_sum` tells of each example. None of it is private.

    Attributes:
        losses: `[B]`.
        norms: `[B]`: the norms before clipping, over all parameters.
        aux: The function's aux, with a leading axis B, or None.
    """

    losses: Array
    norms: Array
    aux: PyTree


def clipped_sum(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, max_norm: PyTree, **options: Unpack[Options]
) -> Function:
    """The sum Σᵢ gᵢ · min(1, max_norm / ‖gᵢ‖) for `optim.private`, with each example's loss and norm.

    It takes the memory of `clipped_grad`. See Abadi et al., "Deep Learning with Differential Privacy" (2016).

    Args:
        fun: The batched loss.
        max_norm: A number, which may be traced, or a pytree prefix with one for each group of parameters.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether `fun` returns `(loss, aux)`. The aux is then in the report.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives a `ClipReport` and the total. The total is like params, with `ClippedSum` leaves.

    Examples:
        >>> clip = perex.clipped_sum(lambda w, x: (x @ w).mean(), max_norm=2.0)
        >>> report, total = clip(jnp.ones(2), jnp.array([[8.0, 0.0], [0.0, 1.0]]))
        >>> report.norms.tolist(), perex.stats.sum(total).tolist()
        ([8.0, 1.0], [2.0, 1.0])
    """
    max_norm = clipping.checked_limits(max_norm)
    job = Job(OfTree(clipping.norms_and_sum_of_clipped), _CONCATENATED_THEN_ADDED)
    engine = Engine(Convention(fun, argnums, has_aux, **options), job)

    def transformed(*args: Any, **kwargs: Any) -> tuple[ClipReport, PyTree]:
        found = engine(args, kwargs, max_norm)
        norms, sums = found.result
        arrays, structure = jax.tree.flatten(sums)
        dtypes = jax.tree.leaves(found.facts.dtypes)
        for number, (limit, members) in enumerate(clipping.groups_of(sums, max_norm)):
            group = Group(number, len(members), None if isinstance(limit, jax.core.Tracer) else float(limit))
            for i in members:
                arrays[i] = remember(ClippedSum.of(arrays[i], limit, group, dtypes[i]), found.facts.source)
        return ClipReport(found.values, norms, found.aux), structure.unflatten(arrays)

    return named_after(fun, transformed, _CONCATENATED_THEN_ADDED)
