"""Per-example gradients, their norms, and their clipped sum."""

from collections.abc import Callable
from typing import Any, Unpack

from perex._calling.call import Convention, Options
from perex._calling.combining import SUM
from perex._calling.job import FACTORS, Job, OfTree
from perex._calling.transform import transform
from perex._forms.factored import guarded
from perex._numerics import PyTree
from perex._stats import basic, clipping, norms
from perex._stats.layer_norms import layer_norms
from perex._tracing.storage import Storage

Function = Callable[..., Any]

_ARRAYS = Job(OfTree(basic.dense), returns="arrays")
_NORMS = Job(OfTree(norms.norm), storage=Storage(layer_norms=layer_norms))


def per_example_grad(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]) -> Function:
    """Every example's gradient, as arrays with leaves `[B, *leaf.shape]`.

    Example i's gradient is that of `fun` on the batch that holds example i alone. Every transform
    takes the arguments below, and returns a function that also takes `example_mask=`, `[B]` booleans.

    Args:
        fun: The batched loss. It returns a scalar, or one loss for each example.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether `fun` returns `(loss, aux)`. The result is then `(result, aux)`, with a
            leading axis B on each leaf of `aux`.
        batch_argnums: The arguments to split along axis 0. By default, all other positional ones.
        keep_batch_dim: False if `fun` is written for one example with no batch axis.
        microbatch_size: How many examples to run at a time. By default perex chooses.
        axis_name: A name for the batch axis, for collectives inside `fun`.
        assume_independent: True vouches that the calls which perex cannot see into, such as a Pallas kernel or a
            callback, keep the examples apart. Mixing that it can see is still refused.

    Example:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> perex.per_example_grad(loss)(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 4.0]])).tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """
    return transform(Convention(fun, argnums, has_aux, **options), _ARRAYS)


def per_example_value_and_grad(
    fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]
) -> Function:
    """`(losses[B], grads)`; with `has_aux`, `((losses, aux), grads)` as in `jax.value_and_grad`."""
    return transform(Convention(fun, argnums, has_aux, **options), _ARRAYS, with_values=True)


def factored_grad(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]) -> Function:
    """Every example's gradient, with compact `Factored` leaves, for `perex.stats` and `perex.optim`.

    Example:
        >>> loss = lambda w, x: jnp.tanh(x @ w).mean()
        >>> perex.factored_grad(loss)(jnp.ones((100, 100)), jnp.ones((8, 100)))
        Factored(shape=(8, 100, 100), dtype=float32, form=outer, size=6.4 kB for 320 kB)
    """
    return transform(Convention(fun, argnums, has_aux, **options), FACTORS, then=guarded)


def factored_value_and_grad(
    fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]
) -> Function:
    """`(losses[B], factored grads)`; with `has_aux`, `((losses, aux), grads)`."""
    return transform(Convention(fun, argnums, has_aux, **options), FACTORS, then=guarded, with_values=True)


def per_example_grad_norm(
    fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]
) -> Function:
    """`[B]`: the L2 norm of each example's gradient, over all parameters.

    Example:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> perex.per_example_grad_norm(loss)(jnp.ones(2), jnp.array([[3.0, 4.0], [0.0, 2.0]])).tolist()
        [5.0, 2.0]
    """
    return transform(Convention(fun, argnums, has_aux, **options), _NORMS)


def clipped_grad(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, max_norm: PyTree, **options: Unpack[Options]
) -> Function:
    """Σᵢ gᵢ · min(1, max_norm / ‖gᵢ‖), like params, in float32 or wider. It is not divided by B.

    A pytree prefix as `max_norm` clips each group by itself. An example whose gradient is not finite
    adds nothing.

    Example:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> perex.clipped_grad(loss, max_norm=2.0)(jnp.ones(2), jnp.array([[8.0, 0.0], [0.0, 1.0]])).tolist()
        [2.0, 1.0]
    """
    max_norm = clipping.checked_limits(max_norm)
    return transform(Convention(fun, argnums, has_aux, **options), Job(OfTree(clipping.sum_of_clipped), SUM), max_norm)
