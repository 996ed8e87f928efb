"""Products in which each token meets one of several experts, as in `jax.lax.ragged_dot`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import Precision

from perex._routines.products import with_operands

_OVER_TOKENS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


def expert_of_each_token(sizes: Array, tokens: int) -> Array:
    """[T], for tokens in runs of `sizes`. Those past the last run get the number `len(sizes)`."""
    return jnp.sum(jnp.arange(tokens)[:, None] >= jnp.cumsum(sizes), axis=1, dtype=jnp.int32)


def _in_runs(experts: Array, count: int) -> tuple[Array, Array]:
    """The order that sorts tokens by expert, and the size of each expert's run."""
    return jnp.argsort(experts), jnp.zeros(count, jnp.int32).at[experts].add(1, mode="drop")


def sum_by_expert(left: Array, right: Array, experts: Array, count: int, precision: Precision) -> Array:
    """Σₜ leftₜ ⊗ rightₜ over each expert's tokens: [T, m], [T, n] and [T] to [count, m, n]."""
    order, sizes = _in_runs(experts, count)

    def multiply(a: Array, b: Array, **options: Any) -> Array:
        return lax.ragged_dot_general(a, b, sizes, _OVER_TOKENS, **options)

    return with_operands(multiply, left[order], right[order], precision)


def routes_rows(params: dict[str, Any], left: tuple[int, ...], right: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    """Whether a `ragged_dot_general` multiplies each row of a matrix by its expert's weight."""
    numbers = params["ragged_dot_dimension_numbers"]
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    is_by_rows = tuple(numbers.lhs_ragged_dimensions) == (0,) and tuple(contracted) == (1,) and not batch
    return is_by_rows and (len(left), len(right), len(sizes)) == (2, 3, 1)


def for_each_example(multiply: Callable[[Array, Array, Array], Array], *operands: Array) -> Array:
    """`multiply(tokens, weights, sizes)`. Under `vmap`, all examples' tokens are sorted together for one product."""
    call = jax.custom_batching.custom_vmap(multiply)

    @call.def_vmap
    def together(
        examples: int, is_mapped: list[bool], tokens: Array, weights: Array, sizes: Array
    ) -> tuple[Array, bool]:
        tokens = jnp.broadcast_to(tokens, (examples, *tokens.shape[-2:]))  # [B, T, m]
        sizes = jnp.broadcast_to(sizes, (examples, sizes.shape[-1]))  # [B, experts]
        if is_mapped[1]:
            return lax.map(lambda xs: call(*xs), (tokens, weights, sizes)), True
        experts = jax.vmap(lambda own: expert_of_each_token(own, tokens.shape[1]))(sizes).ravel()
        order, all_sizes = _in_runs(experts, sizes.shape[1])
        found = call(tokens.reshape(len(order), -1)[order], weights, all_sizes.astype(sizes.dtype))
        return found[jnp.argsort(order)].reshape(*tokens.shape[:2], -1), True

    return call(*operands)
