"""Preconditions a gradient by Kronecker-factored curvature."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from perex._curvature.kronecker import Kronecker
from perex._numerics import PyTree, check_count, check_number


class KfacState(NamedTuple):
    """The state of `kfac`. Unless it was given `like=`, both matrices are None until the first update."""

    count: Array  # type: ignore[assignment]
    average: Kronecker | None
    diagonalised: Kronecker | None  # the average, as it was when it was last decomposed


def kfac(
    damping: optax.ScalarOrSchedule, *, decay: float = 0.95, invert_every: int = 10, like: Kronecker | None = None
) -> optax.GradientTransformationExtraArgs:
    """The step (K + damping · I)⁻¹ g, where K is a running average of Kronecker-factored curvature.

    Its updates are ordinary gradients. Pass the batch's `Kronecker` as `update(..., curvature=)`, or after the first
    step None to keep the average as it is. Chain a learning rate after it. See Martens and Grosse, "Optimizing Neural
    Networks with Kronecker-factored Approximate Curvature" (2015).

    Args:
        damping: A number above zero, or a schedule.
        decay: How much of the average each new curvature leaves. The result of `ekfac` replaces the average instead.
        invert_every: The steps between eigendecompositions.
        like: A `Kronecker` of the model, or its `jax.eval_shape`. With it the state has its structure from the start,
            as `nnx.Optimizer`, `lax.scan` and restoring a checkpoint need.

    Returns:
        An Optax transformation, whose state is a `KfacState`.

    Examples:
        >>> w, x, tx = jnp.ones(2), jnp.array([[2.0, 0.0]]), perex.optim.kfac(1.0)
        >>> curvature = perex.kfac(lambda w, x: x @ w, "gaussian")(w, x)
        >>> [round(step, 3) for step in tx.update(jnp.ones(2), tx.init(w), curvature=curvature)[0].tolist()]
        [0.2, 1.0]
    """
    if not callable(damping):
        check_number("damping", damping, positive=True)
    if not 0 <= decay < 1:
        raise ValueError(f"decay must be in [0, 1); got {decay!r}.")
    check_count("invert_every", invert_every)

    def blank(curvature: Kronecker) -> KfacState:
        types = curvature, jax.eval_shape(Kronecker.diagonalised, curvature)
        return KfacState(jnp.zeros((), jnp.int32), *jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types))

    def init(params: PyTree) -> KfacState:
        return KfacState(jnp.zeros((), jnp.int32), None, None) if like is None else blank(like)

    @jax.jit
    def step(updates: PyTree, state: Any, curvature: Kronecker | None) -> tuple[PyTree, KfacState]:
        average = state.average
        if curvature is not None and curvature.bases:
            # Eigenvalues in another basis cannot be averaged. They replace the old ones, unless they are of no example.
            average = optax.tree.where(curvature.count > 0, curvature, average)
        elif curvature is not None:
            average = average.decayed(decay).merge(curvature)
        is_due = (state.count % invert_every == 0) | (state.diagonalised.count == 0)
        inverse = jax.lax.cond(is_due, Kronecker.diagonalised, lambda _: state.diagonalised, average)
        solved = inverse.solve(updates, damping(state.count) if callable(damping) else damping)
        arrays = [x.astype(g.dtype) for x, g in zip(jax.tree.leaves(solved), jax.tree.leaves(updates), strict=True)]
        return jax.tree.unflatten(jax.tree.structure(updates), arrays), KfacState(state.count + 1, average, inverse)

    def update(
        updates: PyTree, state: KfacState, params: PyTree = None, *, curvature: Kronecker | None = None, **_: Any
    ) -> tuple[PyTree, KfacState]:
        if not isinstance(curvature, Kronecker) and (curvature is not None or state.average is None):
            raise TypeError("perex.optim.kfac needs the result of perex.kfac, as update(..., curvature=).")
        return step(updates, blank(curvature) if curvature and state.average is None else state, curvature)

    return optax.GradientTransformationExtraArgs(init, update)
