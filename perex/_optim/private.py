"""Differentially private SGD."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from perex._chunks import add
from perex._forms.clipped import is_clipped_sum
from perex._mesh import manual_axes
from perex._numerics import PyTree, check_count, check_number, is_key, wide_dtype
from perex._optim.common import Shapes, in_own_dtype, rank_record, refuse_unused, sources
from perex._optim.noise import advance, fingerprint, seed_data, with_noise
from perex._stats import clipping


class PrivateState(NamedTuple):
    """The state of `private`. Keep it secret: with its key, the noise can be removed."""

    key: Array  # raw key data, which every checkpoint format can hold; it moves on at every call
    count: Array  # type: ignore[assignment]  # the calls so far
    pending: PyTree  # the clipped sum of an unfinished logical batch; None without accumulation
    rank: Array
    inner: optax.OptState


def _check_devices(updates: PyTree, axis_name: Any) -> None:
    """Inside `shard_map`, the sum must run over just the axes along which the examples differ."""
    mesh, told = jax.sharding.get_abstract_mesh(), set(axis_name if isinstance(axis_name, tuple) else (axis_name,))
    varying = manual_axes(map(jax.typeof, jax.tree.leaves(updates)))
    for axis in (axis for axis in mesh.manual_axes if mesh.shape[axis] > 1):
        is_tracked = bool(manual_axes([jax.typeof(jax.lax.axis_index(axis))]))  # check_vma is on
        if axis not in told and (axis in varying or not is_tracked):
            raise ValueError(
                f"perex.optim.private runs inside shard_map over the axis {axis!r}, but was not told of it. Each "
                "device would add the same noise to its own sum, and their difference would have none. If the batch is "
                f"split over it, pass axis_name={axis!r}. Otherwise, call the optimizer outside shard_map."
            )
        if axis in told and is_tracked and axis not in varying:
            raise ValueError(
                f"perex.optim.private has axis_name={axis_name!r}, but every device along {axis!r} has the same "
                "examples, so each would count several times. Split the batch over that axis, or leave it out of "
                "axis_name."
            )


def _at(step: Array, setting: PyTree) -> PyTree:
    """Evaluates the schedules in a setting."""
    return jax.tree.map(lambda x: x(step) if callable(x) else x, setting)


def _joint_bound(max_norm: PyTree) -> Array:
    """The bound over all groups, in floating point: an integer's square could wrap round, or a 16-bit one's round."""
    limits = jnp.stack([jnp.asarray(limit, float) for limit in jax.tree.leaves(max_norm)])
    largest = jnp.maximum(limits.max(), jnp.finfo(limits.dtype).tiny)
    return largest * jnp.linalg.norm(limits / largest)


def _clipped_sum(updates: PyTree, max_norm: PyTree) -> PyTree:
    """Clips per-example gradients, or takes the total from `clipped_sum` if it has this very bound."""
    leaves, structure = jax.tree.flatten(updates, is_leaf=is_clipped_sum)
    if not is_clipped_sum(leaves[0]):
        return clipping.sum_of_clipped(updates, max_norm)
    if any(leaf.sealed.ndim for leaf in leaves):
        raise ValueError("These clipped sums were stacked by vmap or scan. Add them with perex.stats.add instead.")
    message = (
        "This total was clipped to another max_norm than perex.optim.private has, so the noise would not fit it. Give "
        "clipped_sum the same max_norm, with the same groups, or for a schedule its value at this step."
    )
    for limit, members in clipping.groups_of(updates, max_norm):
        groups = {leaves[i].group for i in members}
        if len(groups) > 1 or groups.pop().leaves != len(members):
            raise ValueError(message)
        first = leaves[members[0]].total_if_clipped_to(limit, message)
        for i in members:
            leaves[i] = first if i == members[0] else leaves[i].total
    return structure.unflatten(leaves)


def private(
    tx: optax.GradientTransformation,
    *,
    max_norm: PyTree,
    noise_multiplier: optax.ScalarOrSchedule,
    expected_batch_size: float,
    key: Array | int,
    accumulation_steps: int = 1,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """DP-SGD: gives `tx` the gradient (Σᵢ clip(gᵢ) + N(0, σ²C²)) / expected_batch_size.

    Its updates are the total from `clipped_sum`, or per-example gradients, which it clips itself. A schedule is called
    with the number of logical batches that are done. See Abadi et al., "Deep Learning with Differential Privacy"
    (2016).

    Args:
        tx: The whole optimizer. One that is chained after `private` would also step between logical batches.
        max_norm: The clipping norm C or its schedule, or a pytree prefix with one for each group. C² is then the sum of
            their squares.
        noise_multiplier: σ, or its schedule.
        expected_batch_size: The mean size of a logical batch. The true size is private.
        key: A key, or an int of any size such as `secrets.randbits(64)`. Keep it and the optimizer's state secret.
        accumulation_steps: How many calls make one logical batch. All but the last return zero updates; the last adds
            noise once and steps `tx`.
        axis_name: Inside `shard_map`, the mesh axis over which the batch is split.

    Returns:
        An Optax transformation, whose state is a `PrivateState`.

    Examples:
        >>> loss = lambda w, x: (x @ w).mean()
        >>> w, x = jnp.ones(2), jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> tx = perex.optim.private(optax.sgd(1.0), max_norm=2.5, noise_multiplier=0, expected_batch_size=2, key=0)
        >>> report, total = perex.clipped_sum(loss, max_norm=2.5)(w, x)
        >>> tx.update(total, tx.init(w))[0].tolist()
        [-1.25, -1.0]
    """
    fixed = clipping.checked_limits(_at(jnp.int32(0), max_norm), finite=True)
    max_norm = jax.tree.map(lambda given, checked: given if callable(given) else checked, max_norm, fixed)
    check_number("noise_multiplier", _at(jnp.int32(0), noise_multiplier))
    check_number("expected_batch_size", expected_batch_size, positive=True)
    check_count("accumulation_steps", accumulation_steps)
    seed, inner, shapes = seed_data(key), optax.with_extra_args_support(tx), Shapes("private", takes_clipped_sums=True)

    def init(params: PyTree) -> PrivateState:
        shapes.note(params)
        pending = None
        if accumulation_steps > 1:
            pending = jax.tree.map(lambda x: jnp.zeros_like(x, wide_dtype(jnp.result_type(x))), params)
        return PrivateState(jnp.array(seed), jnp.zeros((), jnp.int32), pending, rank_record(params), inner.init(params))

    def update(
        updates: PyTree, state: PrivateState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PrivateState]:
        shapes.check(updates, state.rank, params)
        refuse_unused(extra, "example_mask", "weights")
        if any(source.interacts for source in sources(updates)):
            raise ValueError(
                "These gradients come from a transform with axis_name, under which one example changes those of the "
                "others, so clipping bounds nothing. Use layers that treat examples separately, such as GroupNorm."
            )
        _check_devices(updates, axis_name)
        bounds, multiplier = _at(state.count // accumulation_steps, (max_norm, noise_multiplier))
        clipped, start = _clipped_sum(updates, bounds), fingerprint(params)
        if axis_name is not None:
            clipped, start = jax.lax.psum(clipped, axis_name), jax.lax.pmax(start, axis_name)
        for_noise, data = advance(jnp.asarray(state.key), jnp.asarray(state.count), seed, start)
        count, state = state.count + 1, state._replace(key=data)

        def release(sums: PyTree) -> tuple[PyTree, optax.OptState]:
            deviation = jnp.asarray(multiplier, float) * _joint_bound(bounds)
            noisy = jax.tree.map(lambda x: x / expected_batch_size, with_noise(sums, deviation, for_noise))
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
