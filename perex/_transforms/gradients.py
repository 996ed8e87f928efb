"""Per-example gradients, their norms, and their clipped sum."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from perex._calling.call import Convention, Options
from perex._calling.combining import SUM
from perex._calling.job import FACTORS, Job, OfTree
from perex._calling.transform import transform
from perex._forms.factored import guarded
from perex._numerics import PyTree
from perex._stats import basic, clipping, norms
from perex._stats.layer_norms import layer_norms
from perex._tracing.storage import ALL_FACTORS, Storage

Function = Callable[..., Any]

_ARRAYS = Job(OfTree(basic.dense), returns="arrays")
_NORMS = Job(OfTree(norms.norm), storage=Storage(layer_norms=layer_norms))


def per_example_grad(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]) -> Function:
    """Every example's gradient, gᵢ = ∇ fun(params, batch[i : i + 1]), as arrays.

    Every transform takes the arguments below, and the function that it returns also takes `example_mask=`, `[B]`
    booleans. See Goodfellow, "Efficient Per-Example Gradient Computations" (2015).

    Args:
        fun: The batched loss. It returns a scalar, or one loss for each example.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether `fun` returns `(loss, aux)`. The result is then `(result, aux)`, with a leading axis B on each
            leaf of `aux`.
        **options: The keywords below.

    Keyword Args:
        batch_argnums (int | Sequence[int]): The arguments to split along axis 0. By default, all other positional ones.
        keep_batch_dim (bool): False if `fun` is written for one example with no batch axis.
        microbatch_size (int): How many examples to run at a time. By default perex chooses.
        axis_name (Hashable): A name for the batch axis, for collectives inside `fun`.
        assume_independent (bool): True vouches that the calls which perex cannot see into, such as a Pallas kernel or a
            callback, keep the examples apart. Mixing that it can see is still refused.

    Returns:
        A function with the arguments of `fun`. It gives a tree like params, with leaves `[B, *leaf.shape]`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> perex.per_example_grad(loss)(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 4.0]])).tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """
    return transform(Convention(fun, argnums, has_aux, **options), _ARRAYS)


def per_example_value_and_grad(
    fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]
) -> Function:
    """Every example's loss and gradient, (ℓᵢ, gᵢ), as `per_example_grad` computes them.

    Args:
        fun: The batched loss.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives `(losses[B], grads)`, or with `has_aux`, `((losses, aux), grads)`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> [part.tolist() for part in perex.per_example_value_and_grad(loss)(w, x)]
        [[7.0, 1.0], [[3.0, 4.0], [1.0, 0.0]]]
    """
    return transform(Convention(fun, argnums, has_aux, **options), _ARRAYS, with_values=True)


def factored_grad(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, keep_factors: bool = False, **options: Unpack[Options]
) -> Function:
    """Every example's gradient, kept as its factors: gᵢ = Σₜ activationᵢₜ ⊗ cotangentᵢₜ.

    The result holds the factors of the whole batch. To work in the memory of a microbatch, use `grad_stats`. See
    Goodfellow, "Efficient Per-Example Gradient Computations" (2015).

    Args:
        fun: The batched loss.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        keep_factors: Whether to keep all factors for `stats.factors`, even those larger than their product.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives a tree like params with `Factored` leaves, for `perex.stats` and `perex.optim`.

    Examples:
        >>> loss = lambda w, x: jnp.tanh(x @ w).mean()
        >>> perex.factored_grad(loss)(jnp.ones((100, 100)), jnp.ones((8, 100)))
        Factored(shape=(8, 100, 100), dtype=float32, form=outer, size=6.4 kB for 320 kB)
    """
    job = replace(FACTORS, storage=ALL_FACTORS) if keep_factors else FACTORS
    return transform(Convention(fun, argnums, has_aux, **options), job, then=guarded)


def factored_value_and_grad(
    fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]
) -> Function:
    """Every example's loss and gradient, (ℓᵢ, gᵢ), as `factored_grad` computes them.

    Args:
        fun: The batched loss.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives `(losses[B], grads)`, or with `has_aux`, `((losses, aux), grads)`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> losses, grads = perex.factored_value_and_grad(loss)(w, x)
        >>> losses.tolist(), perex.stats.norm(grads).tolist()
        ([7.0, 1.0], [5.0, 1.0])
    """
    return transform(Convention(fun, argnums, has_aux, **options), FACTORS, then=guarded, with_values=True)


def per_example_grad_norm(
    fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]
) -> Function:
    """The L2 norm of each example's gradient over all parameters, ‖gᵢ‖.

    A weight's part comes from its factors, as Σₜₛ ⟨aₜ, aₛ⟩ ⟨cₜ, cₛ⟩. See Li et al., "Large Language Models Can Be
    Strong Differentially Private Learners" (2022).

    Args:
        fun: The batched loss.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the norms, `[B]`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> perex.per_example_grad_norm(loss)(jnp.ones(2), jnp.array([[3.0, 4.0], [0.0, 2.0]])).tolist()
        [5.0, 2.0]
    """
    return transform(Convention(fun, argnums, has_aux, **options), _NORMS)


def clipped_grad(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, max_norm: PyTree, **options: Unpack[Options]
) -> Function:
    """The sum of the clipped gradients, Σᵢ gᵢ · min(1, max_norm / ‖gᵢ‖). It is not divided by B.

    An example whose gradient is not finite adds nothing. For `optim.private`, use `clipped_sum`. See Abadi et al.,
    "Deep Learning with Differential Privacy" (2016).

    Args:
        fun: The batched loss.
        max_norm: A number, or a pytree prefix of the parameters to clip each group by itself.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives the sum, like params, in float32 or wider.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> perex.clipped_grad(loss, max_norm=2.0)(jnp.ones(2), jnp.array([[8.0, 0.0], [0.0, 1.0]])).tolist()
        [2.0, 1.0]
    """
    max_norm = clipping.checked_limits(max_norm)
    return transform(Convention(fun, argnums, has_aux, **options), Job(OfTree(clipping.sum_of_clipped), SUM), max_norm)
