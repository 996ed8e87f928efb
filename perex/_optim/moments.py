"""Running gradient statistics beside any optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from perex._numerics import PyTree, abs2, wide_dtype
from perex._optim.common import Shapes, in_own_dtype, rank_record, refuse_unused, sources
from perex._stats.weighted import moments

_NEEDS_WEIGHTS = {
    "count": "The loss is a sum over a count, such as a mean over tokens, so the plain mean of the examples' gradients "
    "is not the gradient of the batch. Pass each example's count, as in update(grads, state, params, "
    "weights=mask.sum(1)). Or divide each example's sum by a number that you compute before the call.",
    "function": "The loss is a function of a sum over the examples, such as a root, so the mean of their gradients is "
    "not the gradient of the batch. Return the sum or mean itself, or pass weights= to say what each example counts.",
    "lopsided": "The loss has a term that all examples share, such as a weight penalty, and it counts for more in a "
    "batch of one than in this batch, or for less. So the mean of the examples' gradients is not the gradient of the "
    "batch. Add that term to the mean of the examples' losses, with a factor that is not taken from the batch's size.",
}


class WithMomentsState(NamedTuple):
    """Running averages over the steps with two or more examples, corrected for their start at zero."""

    count: Array  # type: ignore[assignment]
    mean: PyTree
    variance: PyTree  # within a batch, ddof 0
    snr: PyTree  # |mean|² / variance, entry by entry
    noise_scale: Array  # noise / signal
    noise: Array  # tr Σ, unbiased
    signal: Array  # ‖G‖², unbiased
    rank: Array
    inner: optax.OptState


def with_moments(tx: optax.GradientTransformation, *, decay: float = 0.99) -> optax.GradientTransformationExtraArgs:
    """Gives `tx` the mean gradient, and keeps running averages m ← decay · m + (1 − decay) · new of the moments.

    Its updates are per-example gradients. If the loss is a mean over tokens, pass each example's number of them to
    `update` as `weights=`, so that the step is that of `jax.grad`. See McCandlish et al., "An Empirical Model of
    Large-Batch Training" (2018).

    Args:
        tx: The whole optimizer.
        decay: How much of each running average a step keeps.

    Returns:
        An Optax transformation, whose state is a `WithMomentsState`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> tx = perex.optim.with_moments(optax.sgd(1.0))
        >>> step, state = tx.update(g, tx.init(jnp.zeros(2)))
        >>> step.tolist(), [round(x, 3) for x in state.variance.tolist()]
        ([-2.0, -2.0], [1.0, 4.0])
    """
    if not 0 <= decay < 1:
        raise ValueError(f"decay must be in [0, 1); got {decay!r}.")
    inner, shapes = optax.with_extra_args_support(tx), Shapes("with_moments")

    def init(params: PyTree) -> WithMomentsState:
        shapes.note(params)
        mean = jax.tree.map(lambda x: jnp.zeros_like(x, wide_dtype(jnp.result_type(x))), params)
        dtype = jnp.finfo(jnp.result_type(*jax.tree.leaves(mean))).dtype
        return WithMomentsState(
            jnp.zeros((), jnp.int32), mean, jax.tree.map(abs2, mean), jax.tree.map(abs2, mean),
            jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.zeros((), dtype), rank_record(params), inner.init(params),
        )  # fmt: skip

    def update(
        updates: PyTree, state: WithMomentsState, params: PyTree = None, *, weights: Array | None = None, **extra: Any
    ) -> tuple[PyTree, WithMomentsState]:
        shapes.check(updates, state.rank, params)
        refuse_unused(extra, "example_mask")
        if weights is None and (poolings := {source.pooling for source in sources(updates)} - {"sum"}):
            raise ValueError(_NEEDS_WEIGHTS[min(poolings)])
        batch = moments(updates, weights)
        step, inner_state = inner.update(in_own_dtype(batch.mean, updates), state.inner, params, **extra)
        counted = batch.count > 1
        count = state.count + counted.astype(jnp.int32)
        share = (1 - decay) / (1 - decay ** jnp.maximum(count, 1).astype(state.noise.dtype))

        def blend(old: Array, new: Array) -> Array:
            return jnp.where(counted, old + share.astype(old.dtype) * (new - old), old).astype(old.dtype)

        old = state.mean, state.variance, state.noise, state.signal
        mean, variance, noise, signal = jax.tree.map(
            blend, old, (batch.mean, batch.variance, *batch.noise_and_signal())
        )
        snr = jax.tree.map(lambda m, v: _ratio(abs2(m), v), mean, variance)
        return step, WithMomentsState(
            count, mean, variance, snr, _ratio(noise, signal), noise, signal, state.rank, inner_state
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _ratio(a: Array, b: Array) -> Array:
    return a / jnp.where(a == 0, 1, b)
