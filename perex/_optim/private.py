"""Differentially private SGD."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from perex._chunks import add
from perex._numerics import PyTree, check_count, check_number, is_key, wide_dtype
from perex._optim.common import check_per_example, in_own_dtype, rank_record
from perex._stats import basic, clipping


class PrivateState(NamedTuple):
    key: Array  # raw key data, which every checkpoint format can hold
    count: Array  # type: ignore[assignment]  # the calls so far
    pending: PyTree  # the clipped sum of an unfinished logical batch; None without accumulation
    rank: Array
    inner: optax.OptState


def _noise(key: Array, like: Array) -> Array:
    """Unit variance in each real coordinate; a complex normal has half in each."""
    return jax.random.normal(key, like.shape, like.dtype) * (math.sqrt(2) if jnp.iscomplexobj(like) else 1)


def private(
    tx: optax.GradientTransformation,
    *,
    max_norm: PyTree,
    noise_multiplier: float,
    expected_batch_size: float,
    key: Array | int,
    accumulation_steps: int = 1,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """DP-SGD: gives `tx` the gradient (Σᵢ clip(gᵢ) + noise) / expected_batch_size.

    Its updates are the tree from `factored_grad` or `per_example_grad`. See Abadi et al., "Deep
    Learning with Differential Privacy" (2016).

    Args:
        max_norm: The clipping norm, or a pytree prefix with one for each group.
        noise_multiplier: The noise's standard deviation, divided by the bound on one example's
            norm: `max_norm`, or the root of the sum of its squares.
        expected_batch_size: The mean size of a logical batch. The true size is private.
        key: Seeds the noise, so keep it and the optimizer's state secret.
        accumulation_steps: How many calls make one logical batch. All but the last return zero
            updates; the last adds noise once and steps `tx`.
        axis_name: Inside `shard_map`, the mesh axis over which the batch is split.
    """
    for limit in jax.tree.leaves(max_norm) or [None]:
        check_number("max_norm", limit)
    check_number("noise_multiplier", noise_multiplier)
    check_number("expected_batch_size", expected_batch_size, positive=True)
    check_count("accumulation_steps", accumulation_steps)
    seed = jax.random.key(key) if isinstance(key, (int, np.integer)) else key
    seed = seed if is_key(seed) else jax.random.wrap_key_data(seed)
    inner = optax.with_extra_args_support(tx)

    def init(params: PyTree) -> PrivateState:
        pending = None
        if accumulation_steps > 1:
            pending = jax.tree.map(lambda x: jnp.zeros_like(x, wide_dtype(jnp.result_type(x))), params)
        data = jnp.array(jax.random.key_data(seed))
        return PrivateState(data, jnp.zeros((), jnp.int32), pending, rank_record(params), inner.init(params))

    def update(
        updates: PyTree, state: PrivateState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PrivateState]:
        check_per_example(updates, state.rank, "private")
        clipped = basic.sum(clipping.clip(updates, max_norm))
        clipped = clipped if axis_name is None else jax.lax.psum(clipped, axis_name)
        count = state.count + 1

        def release(sums: PyTree) -> tuple[PyTree, optax.OptState]:
            leaves = jax.tree.leaves(sums)
            stream = jax.random.wrap_key_data(state.key, impl=jax.random.key_impl(seed))
            keys = jax.random.split(jax.random.fold_in(stream, count), len(leaves))
            scale = noise_multiplier * sum(limit**2 for limit in jax.tree.leaves(max_norm)) ** 0.5
            noisy = [(x + scale * _noise(k, x)) / expected_batch_size for x, k in zip(leaves, keys, strict=True)]
            return inner.update(in_own_dtype(noisy, updates), state.inner, params, **extra)

        if accumulation_steps == 1:
            step, inner_state = release(clipped)
            return step, state._replace(count=count, inner=inner_state)
        pending, last = add(state.pending, clipped), count % accumulation_steps == 0
        step_type, inner_type = jax.eval_shape(release, pending)

        def wait(_: PyTree) -> tuple[PyTree, optax.OptState]:
            kept = jax.tree.map(lambda x, t: x if is_key(x) else jnp.asarray(x, t.dtype), state.inner, inner_type)
            return jax.tree.map(jnp.zeros_like, step_type), kept

        step, inner_state = jax.lax.cond(last, release, wait, pending)
        pending = jax.tree.map(lambda x: jnp.where(last, 0, x), pending)
        return step, state._replace(count=count, pending=pending, inner=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
