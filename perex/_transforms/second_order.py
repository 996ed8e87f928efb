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
    """The mean ḡ and the variance (1/B) Σᵢ |gᵢ − ḡ|² of the gradients, entry by entry.

    For the noise scale that follows from them, see McCandlish et al., "An Empirical Model of Large-Batch Training"
    (2018).

    Args:
        fun: The batched loss.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the `Moments`.

    Examples:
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
    """The mean of the squared gradients, (1/B) Σᵢ |gᵢ|², entry by entry.

    For how it differs from `fisher_diag`, see Kunstner et al., "Limitations of the Empirical Fisher Approximation for
    Natural Gradient Descent" (2019).

    Args:
        fun: The batched loss.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives a tree like params.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.empirical_fisher_diag(loss)(w, x).tolist()
        [5.0, 8.0]
    """
    return transform(Convention(fun, argnums, has_aux, **options), Job(_mean_of_squares, MEAN))


def grad_gram(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]) -> Function:
    """The inner products of all pairs of gradients, ⟨gᵢ, gⱼ⟩.

    Between two batches, use `perex.stats.gram`. For their use as influence, see Pruthi et al., "Estimating Training
    Data Influence by Tracing Gradient Descent" (2020).

    Args:
        fun: The batched loss.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the matrix, `[B, B]`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.grad_gram(loss)(w, x).tolist()
        [[25.0, 3.0], [3.0, 1.0]]
    """
    return transform(Convention(fun, argnums, has_aux, **options), FACTORS, then=gram)


def grad_covariance(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, centered: bool = True, **options: Unpack[Options]
) -> Function:
    """The covariance of the gradients, (1/B) Σᵢ (gᵢ − ḡ)(gᵢ − ḡ)ᴴ, as an operator.

    It solves and finds eigenvectors in the B × B space, as in Dangel et al., "ViViT: Curvature Access Through the
    Generalized Gauss-Newton's Low-Rank Structure" (2022).

    Args:
        fun: The batched loss.
        centered: False leaves ḡ out, which gives the empirical Fisher.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the `Covariance`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.grad_covariance(loss)(w, x).dense().tolist()
        [[1.0, 2.0], [2.0, 4.0]]
    """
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
    """The cross-covariance of the gradients of two losses, (1/B) Σᵢ (∇fᵢ − mean)(∇gᵢ − mean)ᴴ, as an operator.

    Args:
        f: A batched loss.
        g: Another, of the same arguments.
        argnums: What to differentiate `f` by.
        has_aux: Whether both return `(loss, aux)`. The result's aux is then a pair.
        g_argnums: What to differentiate `g` by, if not `argnums`. The batch is by default what neither names.
        centered: False leaves the means out.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the `CrossCovariance`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> float(perex.grad_cross_covariance(loss, lambda w, x: -loss(w, x))(w, x).trace())
        -5.0
    """
    both = argnums, argnums if g_argnums is None else g_argnums
    engines = [
        Engine(Convention(fun, nums, has_aux, **options), FACTORS) for fun, nums in zip((f, g), both, strict=True)
    ]

    def transformed(*args: Any, **kwargs: Any) -> Any:
        named = {position(entry, len(args), "argnums") for nums in both for entry in as_tuple(nums)}
        left, right = (engine(args, kwargs, unbatched=named) for engine in engines)
        result = CrossCovariance(left.result, right.result, centered)
        return (result, (left.aux, right.aux)) if has_aux else result

    return named_after(f, transformed)
