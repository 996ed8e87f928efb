"""AdamW whose rows catch up on the steps that they have missed."""

from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax import Array

from perex._display import path_keys
from perex._forms.sparse_rows import is_sparse
from perex._numerics import PyTree, check_number, leading, widen
from perex._optim.adagrad import row_shape
from perex._optim.lazy import lazy

_TICKS = 1024  # of the decay, for each unit of its logarithm
_LAP = 4096  # steps
# The states of wrappers that hand on the steps of the optimizer inside as they are, or skip it altogether.
_HANDING_ON = (
    optax.MaskedState, optax.ApplyIfFiniteState, optax.MultiStepsState, optax.InjectHyperparamsState,
    optax.InjectStatefulHyperparamsState,
)  # fmt: skip


class _Reading(NamedTuple):
    """The clock after some step. Each count has two digits, so that float32 loses no step of a long run."""

    ticks: Array  # with `fraction`: −log of all decay so far
    fraction: Array
    laps: Array  # with `steps`: the number of steps so far
    steps: Array
    rate: Array  # the learning rate of that step

    @classmethod
    def of(cls, stored: Array) -> "_Reading":
        return cls(*(stored[..., i] for i in range(len(cls._fields))))

    def advanced(self, rate: Any, weight_decay: Any) -> Array:
        decay = -jnp.log1p(-jnp.minimum(rate * weight_decay, 1 - jnp.finfo(self.rate.dtype).eps))
        ticks, fraction = jnp.divmod(self.fraction + _TICKS * decay, 1)
        laps, steps = jnp.divmod(self.steps + 1, _LAP)
        return jnp.stack([self.ticks + ticks, fraction, self.laps + laps, steps, rate]).astype(self.rate.dtype)


class LazyAdamwState(NamedTuple):
    """The state of `lazy_adamw`. A row of the parameters and of the moments is as it was when it was last settled."""

    adam: optax.ScaleByAdamState
    options: Array  # [3]: b1, b2 and eps
    clock: Array  # [5]: the decay so far and the steps so far, with two digits each, and the last learning rate
    settled_at: PyTree  # [*rows, 5]: the clock when each row was last settled


class _Settled(NamedTuple):
    owed: Array  # what to add to the parameter; it has no derivative, so a gradient is that by the sum
    mu: Array
    nu: Array


def _settled(options: Array, clock: Array, x: Array, mu: Array, nu: Array, settled_at: Array) -> _Settled:
    """Takes the k steps since `settled_at` at once, as AdamW takes them with a gradient of zero.

    Step j keeps κ of the row, and moves it by rʲ times the last direction, where r = b1 / √b2.
    """
    (b1, b2, eps), then, now = options, _Reading.of(settled_at), _Reading.of(clock)
    k = _LAP * (now.laps - then.laps) + (now.steps - then.steps)
    log_kept = -((now.ticks - then.ticks) + (now.fraction - then.fraction)) / _TICKS
    tiny = jnp.finfo(k.dtype).tiny
    log_b1, log_b2 = jnp.log(jnp.maximum(b1, tiny)), jnp.log(jnp.maximum(b2, tiny**0.5))
    log_r, log_kappa = log_b1 - log_b2 / 2, log_kept / jnp.maximum(k, 1)
    # Σⱼ rʲ κᵏ⁻ʲ, in a form that neither overflows nor cancels.
    gap = -jnp.maximum(jnp.abs(log_r - log_kappa), tiny**0.5)
    largest = jnp.exp(log_r + jnp.maximum(k - 1, 0) * jnp.maximum(log_r, log_kappa))
    distance = then.rate * largest * jnp.expm1(k * gap) / jnp.expm1(gap)
    # The bias is corrected as for the step at the centre of that sum.
    centre = _LAP * then.laps + then.steps + jnp.clip((k + 1) / 2, 1, -1 / jnp.expm1(log_r))
    mu_gain, nu_gain = (leading(-1 / jnp.expm1(centre * log_b), x) for log_b in (log_b1, log_b2))
    drift = leading(distance, x) * mu_gain * widen(mu) / (jnp.sqrt(nu_gain * widen(nu)) + eps)
    owed = jax.lax.stop_gradient(widen(x) * leading(jnp.expm1(log_kept), x) - drift)
    mu_kept, nu_kept = (leading(jnp.exp(k * log_b), x) for log_b in (log_b1, log_b2))
    return _Settled(owed, (mu * mu_kept).astype(mu.dtype), (nu * nu_kept).astype(nu.dtype))


def _settled_tree(params: PyTree, state: LazyAdamwState) -> tuple[PyTree, optax.ScaleByAdamState]:
    """What each parameter is owed, and Adam's state as of now."""
    found = jax.tree.map(
        partial(_settled, state.options, state.clock), params, state.adam.mu, state.adam.nu, state.settled_at
    )
    owed, mu, nu = jax.tree.transpose(jax.tree.structure(params), None, found)
    return owed, state.adam._replace(mu=mu, nu=nu)


def lazy_adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 1e-4,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """AdamW at the cost of the touched rows: w ← w − learning_rate · (m̂ / (√v̂ + eps) + weight_decay · w).

    A row takes the steps that it has missed when it is next touched, so read the parameters through `settle`. The decay
    of the row and of its moments is then that of dense AdamW. How far its momentum has carried it is computed with the
    learning rate of its last step, and one bias correction for all missed steps. See Loshchilov and Hutter, "Decoupled
    Weight Decay Regularization" (2019).

    Args:
        learning_rate: A number or a schedule.
        weight_decay: As for `optax.adamw`.
        b1: The decay of the first moment. It must be zero, or below √b2.
        b2: The decay of the second moment.
        eps: Keeps the step finite.

    Returns:
        An Optax transformation that takes sparse and dense gradients alike.

    Examples:
        >>> table, tx = jnp.ones((2, 1)), perex.optim.lazy_adamw(0.5, weight_decay=1.0)
        >>> g = perex.SparseRows.from_rows(jnp.array([0]), jnp.zeros((1, 1)), 2)
        >>> updates, state = tx.update(g, tx.init(table), table)
        >>> optax.apply_updates(table, updates).round(3).tolist()
        [[0.5], [1.0]]
    """
    check_number("weight_decay", weight_decay)
    is_known = not any(isinstance(b, jax.core.Tracer) for b in (b1, b2))
    if is_known and not (0 <= b2 < 1 and (b1 == 0 or 0 < b1 < b2**0.5)):
        raise ValueError(f"An untouched row comes to rest only if 0 ≤ b1 < √b2 < 1; got b1={b1} and b2={b2}. Lower b1.")
    adam = optax.scale_by_adam(b1, b2, eps)

    def init(params: PyTree) -> LazyAdamwState:
        clock = jnp.zeros(len(_Reading._fields))
        readings = jax.tree.map(lambda x: jnp.zeros((*row_shape(x), len(clock))), params)
        return LazyAdamwState(adam.init(params), jnp.array([b1, b2, eps], clock.dtype), clock, readings)

    def step(updates: PyTree, state: LazyAdamwState, params: PyTree) -> tuple[PyTree, LazyAdamwState]:
        rate = learning_rate(state.adam.count) if callable(learning_rate) else learning_rate
        owed, moments = _settled_tree(params, state)
        directions, moments = adam.update(updates, moments)
        clock = _Reading.of(state.clock).advanced(rate, weight_decay)

        def of_leaf(direction: Array, x: Array, owed: Array) -> Array:
            return (owed - rate * (direction + weight_decay * (x + owed))).astype(direction.dtype)

        def reading(step: Array, settled_at: Array) -> Array:
            """It depends on the step, so that XLA sees the old readings used up and writes over them."""
            first_entries = step[..., :1] if step.ndim > 1 else step[..., None]
            return jnp.where(jnp.isnan(first_entries), settled_at, clock)

        steps, options = jax.tree.map(of_leaf, directions, params, owed), jnp.array([b1, b2, eps], clock.dtype)
        return steps, LazyAdamwState(moments, options, clock, jax.tree.map(reading, steps, state.settled_at))

    on_rows = lazy(optax.GradientTransformation(init, step))

    def update(
        updates: PyTree, state: LazyAdamwState, params: PyTree = None, **_: Any
    ) -> tuple[PyTree, LazyAdamwState]:
        if params is None:
            raise ValueError("lazy_adamw decays the parameters, so pass them: update(grads, state, params).")
        tables = filter(is_sparse, jax.tree.leaves(updates, is_leaf=is_sparse))
        if any(g.axes[-1] >= len(row_shape(g)) for g in tables):
            raise ValueError(
                "lazy_adamw keeps a clock for each row, but got a lookup of columns. Store that table transposed."
            )
        return on_rows.update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_ours(node: Any) -> bool:
    return isinstance(node, LazyAdamwState)


def _our_states(state: PyTree) -> list[LazyAdamwState]:
    return list(filter(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))


def _check_steps_are_final(state: PyTree) -> None:
    """Missed steps are added as `lazy_adamw` would make them, so nothing may stand between it and the parameters."""
    if _is_ours(state) or not _our_states(state):
        return
    if isinstance(state, optax.PartitionState):
        parts = list(state.inner_states.values())
    elif isinstance(state, _HANDING_ON):
        parts = list(state)
    elif type(state) in (tuple, list, dict, OrderedDict):  # that of a chain
        parts = list(state.values() if isinstance(state, dict) else state)
        for place, part in enumerate(parts):
            if not all(_is_masked_in(later, ours) for ours in _our_states(part) for later in parts[place + 1 :]):
                _refuse("another transformation follows it in a chain")
    else:
        _refuse(f"it is inside a {type(state).__name__}")
    for part in parts:
        _check_steps_are_final(part)


def _is_masked_in(later: PyTree, ours: LazyAdamwState) -> bool:
    """Whether `later` is the state of an `optax.masked` that shows itself to leave our parameters out."""
    if not isinstance(later, optax.MaskedState):
        return False
    leaves = jax.tree.leaves_with_path(later, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    left_out = [path_keys(path) for path, x in leaves if isinstance(x, optax.MaskedNode)]
    trained = (path_keys(path) for path, _ in jax.tree.leaves_with_path(ours.settled_at))
    return all(any(path[-len(name) :] == name for path in left_out) for name in trained)


def _refuse(why: str) -> NoReturn:
    raise ValueError(
        f"settle cannot tell which steps the rows of lazy_adamw have missed, because {why}, which may change them. "
        "Put lazy_adamw last, give it any schedule as its learning_rate, and use optax.multi_transform for other "
        "parameters. Pass settle the optimizer's state alone."
    )


def settle(params: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
    """Takes every row through the steps of `lazy_adamw` that it has missed.

    That is w ← w · Π (1 − learning_rate · weight_decay), less the way that the row's momentum has carried it.

    Call it before evaluating or exporting, and at the start of the loss that `sparse_grad` takes. There it settles only
    the rows that are looked up, and the gradient is that by the true parameters.

    Args:
        params: The stored parameters.
        state: The optimizer's state, also that of a `multi_transform`, or of a `chain` that ends in `lazy_adamw`.

    Returns:
        The true parameters, and the state that goes with them. To go on training from the one, use the other too.

    Examples:
        >>> table, tx = jnp.ones((2, 1)), perex.optim.lazy_adamw(0.5, weight_decay=1.0)
        >>> g = perex.SparseRows.from_rows(jnp.array([0]), jnp.zeros((1, 1)), 2)
        >>> updates, state = tx.update(g, tx.init(table), table)
        >>> perex.optim.settle(optax.apply_updates(table, updates), state)[0].round(3).tolist()
        [[0.5], [0.5]]
    """

    def by_path(tree: PyTree) -> dict[tuple[str, ...], Array]:
        return {path_keys(path): x for path, x in jax.tree.leaves_with_path(tree)}

    stored, owed = by_path(params), dict[tuple[str, ...], Array]()
    ours = _our_states(state)
    if not ours or any(not by_path(node.settled_at).keys() <= stored.keys() for node in ours):
        raise ValueError(
            "settle takes the parameters that perex.optim.lazy_adamw trains, and a state that holds its own."
        )

    _check_steps_are_final(state)

    def of_state(node: Any) -> Any:
        if not _is_ours(node):
            return node
        # `nnx.Optimizer` wraps each array, so the trees are matched by their paths.
        (options,), (clock,) = map(jax.tree.leaves, (node.options, node.clock))
        mu, nu, readings = map(by_path, (node.adam.mu, node.adam.nu, node.settled_at))
        found = {key: _settled(options, clock, stored[key], mu[key], nu[key], x) for key, x in readings.items()}
        owed.update((key, x.owed) for key, x in found.items())
        adam = node.adam._replace(
            mu=jax.tree.map_with_path(lambda path, _: found[path_keys(path)].mu, node.adam.mu),
            nu=jax.tree.map_with_path(lambda path, _: found[path_keys(path)].nu, node.adam.nu),
        )
        return node._replace(
            adam=adam, settled_at=jax.tree.map(lambda x: jnp.broadcast_to(clock, x.shape), node.settled_at)
        )

    def of_param(path: Any, x: Array) -> Array:
        return (x + owed[path_keys(path)]).astype(x.dtype) if path_keys(path) in owed else x

    state = jax.tree.map(of_state, state, is_leaf=_is_ours)
    return jax.tree.map_with_path(of_param, params), state
