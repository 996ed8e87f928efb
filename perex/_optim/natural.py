"""Natural gradient with the empirical Fisher, and stochastic reconfiguration."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from perex._numerics import PyTree, check_number
from perex._optim.common import Shapes, in_own_dtype, rank_record
from perex._stats import basic
from perex._stats.covariance import covariance
from perex._stats.trees import flatten_deferred

_REAL_AND_COMPLEX = (
    "natural_gradient got real parameters together with complex ones, or with complex weights. The solve would treat "
    "them as complex, and a real part alone is not the solution. Store complex parameters as real and imaginary parts. "
    "For a complex log ψ of real parameters, add the covariances of its real and its imaginary part, as the manual's "
    "page on Flax and Optax shows."
)


class NaturalGradientState(NamedTuple):
    count: Array  # type: ignore[assignment]
    rank: Array


def natural_gradient(
    damping: optax.ScalarOrSchedule, *, centered: bool = False
) -> optax.GradientTransformationExtraArgs:
    """(F + λI)⁻¹ ḡ, solved in the B×B space. Chain a learning rate after it, such as `optax.sgd`.

    F is the empirical Fisher (1/B) Σ gᵢgᵢᴴ, or with `centered=True` the covariance. Its updates are
    the tree from `factored_grad` or `per_example_grad`.

    `update(..., weights=w)` replaces ḡ by (1/B) Σ wᵢ gᵢ, or with centring (1/B) Σ wᵢ (gᵢ − ḡ).
    That is stochastic reconfiguration, when gᵢ is the gradient of log ψ and w the local energies.

    Args:
        damping: λ > 0, or a schedule.
    """
    if not callable(damping):
        check_number("damping", damping, positive=True)

    shapes = Shapes("natural_gradient")

    def init(params: PyTree) -> NaturalGradientState:
        shapes.note(params)
        return NaturalGradientState(jnp.zeros((), jnp.int32), rank_record(params))

    def update(
        updates: PyTree, state: NaturalGradientState, params: PyTree = None, *, weights: Array | None = None, **_: Any
    ) -> tuple[PyTree, NaturalGradientState]:
        shapes.check(updates, state.rank, params)
        shift = damping(state.count) if callable(damping) else damping
        matrix, size = covariance(updates, centered=centered), flatten_deferred(updates)[0][0].shape[0]
        if weights is not None and jnp.shape(weights) != (size,):
            raise ValueError(f"weights must have shape ({size},), one for each example; got {jnp.shape(weights)}.")
        kinds = {jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in flatten_deferred(updates)[0]}
        if False in kinds and (True in kinds or (weights is not None and jnp.iscomplexobj(weights))):
            raise ValueError(_REAL_AND_COMPLEX)
        if weights is None and centered:
            step = matrix.solve(basic.mean(updates), shift)
        else:
            step = matrix.solve_weighted(jnp.ones(size, jnp.float32) if weights is None else weights, shift)
        return in_own_dtype(step, updates), state._replace(count=state.count + 1)

    return optax.GradientTransformationExtraArgs(init, update)
