"""The Fisher information: its diagonal, the whole operator, and its Kronecker-factored approximations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack, get_args

from jax import Array

from perex._calling.call import Convention, Options
from perex._calling.combining import MEAN, SUM
from perex._calling.job import Job
from perex._calling.likelihoods import FisherRoots, Likelihood
from perex._calling.transform import Bound, Engine, Result, named_after, transform
from perex._curvature.fisher import Diagonal, Fisher, product_job
from perex._curvature.kfac import MOST_SIDE, Approximation, Eigenvalues, Factors, check_real
from perex._curvature.kronecker import Kronecker
from perex._numerics import PyTree, check_count
from perex._tracing.storage import ALL_FACTORS, Storage
from perex._transforms.gradients import Function


def _of_likelihood(how: Convention, job: Job, roots: FisherRoots, run: Callable[..., Result] | None = None) -> Function:
    """The transform for a job whose cotangents are `roots`. `run(engine, args, kwargs, key=)` may call the engine."""
    engine = Engine(how, job)

    def transformed(*args: Any, sample_key: Array | None = None, **kwargs: Any) -> Any:
        found = (run or Engine.__call__)(engine, args, kwargs, key=roots.checked_key(sample_key))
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

    Examples:
        >>> fisher = perex.fisher_diag(lambda w, x: x @ w, "gaussian")
        >>> fisher(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 0.0]])).tolist()
        [5.0, 2.0]
    """
    roots = FisherRoots(likelihood, samples)
    job = Job(Diagonal(samples or 1), MEAN, roots)
    return _of_likelihood(Convention(apply, argnums, has_aux, **options), job, roots)


def fisher(
    apply: Function,
    likelihood: Likelihood,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    samples: int | None = None,
    **options: Unpack[Options],
) -> Function:
    """The Fisher information, or Gauss-Newton matrix, (1/B) Σᵢ Jᵢᵀ Hᵢ Jᵢ, as an operator.

    Jᵢ is the Jacobian of example i's outputs, and Hᵢ the likelihood's Fisher in them. See Schraudolph, "Fast Curvature
    Matrix-Vector Products for Second-Order Gradient Descent" (2002).

    Args:
        apply: `apply(params, x)` returns logits or means, `[B, ...]`.
        likelihood: As for `fisher_diag`.
        samples: As for `fisher_diag`. None is exact.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the `Fisher`.

    Examples:
        >>> apply, w, x = lambda w, x: x @ w, jnp.ones((2, 1)), jnp.array([[1.0, 2.0], [3.0, 0.0]])
        >>> perex.fisher(apply, "gaussian")(w, x).mv(w).tolist()
        [[6.0], [3.0]]
    """
    roots = FisherRoots(likelihood, samples)

    def operator(bound: Bound, bind: Callable[[Job], Bound]) -> Fisher:
        types = bound.plan.trace.types
        check_real([g.dtype for g in types.gradients])
        return Fisher(bound, bind(product_job(roots, types.output)), roots)

    def run(engine: Engine, *call: Any, key: Array | None) -> Result:
        return engine(*call, key=key, instead=operator)

    job = Job(Diagonal(samples or 1), MEAN, roots)
    transformed = _of_likelihood(Convention(apply, argnums, has_aux, **options), job, roots, run)
    vars(transformed).update(perex_combiner=None)  # an operator needs all its examples at once
    return transformed


def _factors(approximation: Approximation, max_side: int, samples: int | None = None) -> Factors:
    if approximation not in get_args(Approximation):
        raise ValueError(f"approximation must be 'expand' or 'reduce'; got {approximation!r}.")
    check_count("max_side", max_side)
    return Factors(approximation, int(max_side), samples or 1)


def kfac(
    apply: Function,
    likelihood: Likelihood,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    approximation: Approximation = "expand",
    max_side: int = MOST_SIDE,
    samples: int | None = None,
    **options: Unpack[Options],
) -> Function:
    """The Fisher with one block A ⊗ G for each weight: the mean of a aᵀ over positions, times (1/B) Σᵢₜ c cᵀ.

    Here a is an activation and c a cotangent. A table's A is diagonal, a bias has the block G, and any other parameter
    gets its exact diagonal. See Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored Approximate
    Curvature" (2015), and Eschenhagen et al., "Kronecker-Factored Approximate Curvature for Modern Neural Network
    Architectures" (2023).

    Args:
        apply: `apply(params, x)` returns logits or means, `[B, ...]`.
        likelihood: As for `fisher_diag`.
        samples: As for `fisher_diag`. None is exact.
        approximation: `"expand"` takes each position as an example of its own. `"reduce"` first averages an example's
            activations and sums its cotangents.
        max_side: A side that is wider than this, such as a vocabulary, gets a diagonal factor.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the `Kronecker`.

    Examples:
        >>> apply, w, x = lambda w, x: x @ w, jnp.ones((2, 1)), jnp.array([[1.0, 2.0], [3.0, 0.0]])
        >>> perex.kfac(apply, "gaussian")(w, x).dense().tolist()
        [[5.0, 1.0], [1.0, 2.0]]
    """
    roots = FisherRoots(likelihood, samples)
    job = Job(_factors(approximation, max_side, samples), SUM, roots, ALL_FACTORS)
    return _of_likelihood(Convention(apply, argnums, has_aux, **options), job, roots)


def empirical_kfac(
    fun: Function,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    approximation: Approximation = "expand",
    max_side: int = MOST_SIDE,
    **options: Unpack[Options],
) -> Function:
    """The blocks A ⊗ G of `kfac`, with the cotangents of a loss. They approximate (1/B) Σᵢ gᵢ gᵢᵀ.

    See Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored Approximate Curvature" (2015).

    Args:
        fun: The batched loss.
        approximation: `"expand"` takes each position as an example of its own. `"reduce"` first averages an example's
            activations and sums its cotangents.
        max_side: A side that is wider than this, such as a vocabulary, gets a diagonal factor.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the `Kronecker`.

    Examples:
        >>> float(perex.empirical_kfac(lambda w, x: (x @ w).mean())(jnp.ones(2), jnp.array([[3.0, 4.0]])).trace())
        25.0
    """
    job = Job(_factors(approximation, max_side), SUM, storage=ALL_FACTORS)
    return transform(Convention(fun, argnums, has_aux, **options), job)


def ekfac(
    apply: Function,
    likelihood: Likelihood,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    samples: int | None = None,
    **options: Unpack[Options],
) -> Function:
    """KFAC's eigenvectors U, with the eigenvalues that fit the Fisher F best: diag(Uᵀ F U).

    See George et al., "Fast Approximate Natural Gradient Descent in a Kronecker-factored Eigenbasis" (2018).

    Args:
        apply: `apply(params, x)` returns logits or means, `[B, ...]`.
        likelihood: As for `fisher_diag`.
        samples: As for `fisher_diag`. None is exact.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that takes `basis=`, the result of `kfac`, and gives a `Kronecker`.

    Examples:
        >>> apply, w, x = lambda w, x: x @ w, jnp.ones((2, 1)), jnp.array([[1.0, 2.0], [3.0, 0.0]])
        >>> basis = perex.kfac(apply, "gaussian")(w, x)
        >>> round(float(perex.ekfac(apply, "gaussian")(w, x, basis=basis).trace()), 3)
        7.0
    """
    roots = FisherRoots(likelihood, samples)

    def run(engine: Engine, args: tuple[PyTree, ...], kwargs: dict[str, Any], key: Array | None) -> Result:
        basis = kwargs.pop("basis", None)
        if not isinstance(basis, Kronecker):
            raise TypeError("EKFAC corrects the result of perex.kfac. Pass that to the returned function as basis=.")
        basis = basis.diagonalised()
        found = engine(args, kwargs, basis, key=key)
        return replace(found, result=replace(found.result, bases=basis.bases))

    job = Job(Eigenvalues(samples or 1), SUM, roots, Storage(compacts=False))
    return _of_likelihood(Convention(apply, argnums, has_aux, **options), job, roots, run)
