"""Moments, Gram matrices and covariances of the gradients."""

from functools import partial
from typing import Any, Unpack

from perex._calling.arguments import as_tuple, position
from perex._calling.call import Convention, Options
from perex._calling.combining import MEAN, SUM
from perex._calling.job import FACTORS, Job, OfTree
from perex._calling.microbatch import Microbatch
from perex._calling.transform import Engine, named_after, transform
from perex._numerics import PyTree
from perex._stats.covariance import CrossCovariance, covariance
from perex._stats.gram import gram
from perex._stats.moments import mean_of_squares, moments
from perex._transforms.gradients import Function


def grad_moments(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]) -> Function:
    """The `Moments` of the gradients: count, mean, variance, second moment and noise scale.

    Example:
        >>> m = perex.grad_moments(lambda w, x: (w * x).mean())(0.0, jnp.array([1.0, 3.0]))
        >>> float(m.mean), float(m.variance)
        (2.0, 1.0)
    """
    return transform(Convention(fun, argnums, has_aux, **options), Job(OfTree(moments), SUM))


def _mean_of_squares(batch: Microbatch) -> PyTree:
    return batch.fill([mean_of_squares(leaf, batch.total) for leaf in batch.pull()])


def empirical_fisher_diag(
    fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]
) -> Function:
    """(1/B) Σᵢ |gᵢ|², entry by entry, like params."""
    return transform(Convention(fun, argnums, has_aux, **options), Job(_mean_of_squares, MEAN))


def grad_gram(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]) -> Function:
    """`[B, B]`: ⟨gᵢ, gⱼ⟩. Between two batches, use `perex.stats.gram`."""
    return transform(Convention(fun, argnums, has_aux, **options), FACTORS, then=gram)


def grad_covariance(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, centered: bool = True, **options: Unpack[Options]
) -> Function:
    """The `Covariance` (1/B) Σᵢ (gᵢ − ḡ)(gᵢ − ḡ)ᴴ, as an operator. `centered=False` is the empirical Fisher."""
    return transform(Convention(fun, argnums, has_aux, **options), FACTORS, then=partial(covariance, centered=centered))


def grad_cross_covariance(
    f: Function,
    g: Function,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    g_argnums: Any = None,
    centered: bool = True,
    **options: Unpack[Options],
) -> Function:
    """The `CrossCovariance` (1/B) Σᵢ (∇fᵢ − mean)(∇gᵢ − mean)ᴴ of two losses of the same arguments.

    `f` is differentiated by `argnums`, and `g` by `g_argnums`, which defaults to the same. The batch
    is by default every positional argument that neither names. With `has_aux`, the aux is a pair.
    """
    both = argnums, argnums if g_argnums is None else g_argnums
    engines = [
        Engine(Convention(fun, nums, has_aux, **options), FACTORS) for fun, nums in zip((f, g), both, strict=True)
    ]

    def transformed(*args: Any, **kwargs: Any) -> Any:
        named = {position(entry, len(args), "argnums") for nums in both for entry in as_tuple(nums)}
        (left, _, f_aux), (right, _, g_aux) = (engine(args, kwargs, unbatched=named) for engine in engines)
        result = CrossCovariance(left, right, centered)
        return (result, (f_aux, g_aux)) if has_aux else result

    return named_after(f, transformed)
