"""Natural gradient with the empirical Fisher, and stochastic reconfiguration."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from perex._numerics import PyTree, check_number
from perex._optim.common import Shapes, in_own_dtype, rank_record, refuse_unused
from perex._optim.outputs import stacked
from perex._stats import basic
from perex._stats.covariance import Covariance
from perex._stats.trees import flatten_deferred

_REAL_AND_COMPLEX = (
    "natural_gradient got real parameters together with complex ones, or with complex weights. The solve would treat "
    "them as complex, and a real part alone is not the solution. Store complex parameters as real and imaginary parts. "
    "For a complex log ψ of real parameters, pass its complex Jacobian, from perex.jacobian."
)


class NaturalGradientState(NamedTuple):
    """The state of `natural_gradient`."""

    count: Array  # type: ignore[assignment]
    rank: Array


def natural_gradient(
    damping: optax.ScalarOrSchedule, *, centered: bool = False
) -> optax.GradientTransformationExtraArgs:
    """The step (F + λI)⁻¹ ḡ for the empirical Fisher F = (1/B) Σᵢ gᵢgᵢᴴ, solved in the B × B space.

    Chain a learning rate after it, such as `optax.sgd`. Its updates are per-example gradients, a result of `jacobian`,
    or a pytree of several of those, whose matrices then add.

    `update(..., weights=w)` replaces ḡ by (1/B) Σᵢ wᵢ gᵢ, with w shaped like the outputs. With residuals that is
    Gauss-Newton. With conjugate local energies and centring it is stochastic reconfiguration, as in Chen and Heyl,
    "Empowering Deep Neural Quantum States Through Efficient Optimization" (2024).

    Args:
        damping: λ > 0, or a schedule.
        centered: Whether to use gᵢ − ḡ in F, and with the weights. Each output is centred by itself.

    Returns:
        An Optax transformation, whose state is a `NaturalGradientState`.

    Examples:
        >>> tx, g = perex.optim.natural_gradient(1.0), jnp.array([[2.0, 0.0], [0.0, 0.0]])
        >>> [round(x, 3) for x in tx.update(g, tx.init(jnp.zeros(2)))[0].tolist()]
        [0.333, 0.0]
    """
    if not callable(damping):
        check_number("damping", damping, positive=True)

    shapes = Shapes("natural_gradient")

    def init(params: PyTree) -> NaturalGradientState:
        shapes.note(params)
        return NaturalGradientState(jnp.zeros((), jnp.int32), rank_record(params))

    def update(
        updates: PyTree, state: NaturalGradientState, params: PyTree = None, *, weights: PyTree = None, **extra: Any
    ) -> tuple[PyTree, NaturalGradientState]:
        refuse_unused(extra, "example_mask")
        models = [known for known in shapes.known(params) if len(rank_record(known)) == len(state.rank)]
        several = next(filter(None, (stacked(updates, weights, known) for known in models)), None)
        has_weights = weights is not None
        updates, weights, outputs = several or (updates, weights, None)
        shapes.check(updates, state.rank, params)
        shift = damping(state.count) if callable(damping) else damping
        matrix, size = Covariance(updates, None, centered, outputs), flatten_deferred(updates)[0][0].shape[0]
        if weights is not None and jnp.shape(weights) != (size,):
            raise ValueError(f"weights must have shape ({size},), one for each example; got {jnp.shape(weights)}.")
        kinds = {jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in flatten_deferred(updates)[0]}
        if False in kinds and (True in kinds or (weights is not None and jnp.iscomplexobj(weights))):
            raise ValueError(_REAL_AND_COMPLEX)
        if centered and not has_weights:
            mean = (
                basic.mean(updates) if weights is None else basic.sum(updates, weights / jnp.maximum(matrix.count, 1))
            )
            step = matrix.solve(mean, shift)
        else:
            step = matrix.solve_weighted(jnp.ones(size, jnp.float32) if weights is None else weights, shift)
        return in_own_dtype(step, updates), state._replace(count=state.count + 1)

    return optax.GradientTransformationExtraArgs(init, update)
