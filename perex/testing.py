"""Checks perex on your own function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._calling.batch import split_key
from perex._calling.call import Call, Convention
from perex._calling.job import FACTORS
from perex._calling.transform import Engine
from perex._display import path_name
from perex._numerics import wide_dtype
from perex._stats import basic, norms

__all__ = ["check_grads"]


def check_grads(
    fun: Callable[..., Any],
    *args: Any,
    argnums: Any = 0,
    has_aux: bool = False,
    batch_argnums: Any = None,
    keep_batch_dim: bool = True,
    assume_independent: bool = False,
    rtol: float | None = None,
    finite_differences: bool = True,
    **kwargs: Any,
) -> None:
    """Raises `AssertionError` unless perex agrees with two references on `fun(*args, **kwargs)`.

    Gradients, norms and sums are compared with a loop of `jax.grad`, and each gradient's slope in a
    random direction with finite differences. The loop stores every gradient, so use a small batch.

    Args:
        fun: The batched loss.
        *args: Its arguments.
        argnums: As for [`per_example_grad`][perex.per_example_grad], like the next four.
        has_aux: Whether `fun` returns `(loss, aux)`.
        batch_argnums: The arguments to split along axis 0.
        keep_batch_dim: False if `fun` is written for one example.
        assume_independent: Vouches for calls that perex cannot see into.
        **kwargs: The keyword arguments of `fun`.
        rtol: The error allowed, relative to an example's norm. By default it follows the dtype.
        finite_differences: False for a function whose gradient is not its slope by design, as with
            `stop_gradient`, or for one that computes in 16 bits.

    Examples:
        >>> perex.testing.check_grads(lambda w, x: jnp.tanh(x @ w).mean(), jnp.ones((3, 2)) / 4, jnp.eye(3))
    """
    how = Convention(fun, argnums, has_aux, batch_argnums, keep_batch_dim, assume_independent=assume_independent)
    call = Call(how, args, kwargs)  # holds the modules' state from before perex advances it
    wanted, structure = call.arguments.wanted, call.arguments.structure
    tree = Engine(how, FACTORS)(args, kwargs).result
    found = jax.tree.leaves_with_path(structure.fill(range(len(wanted))))
    leaves = dict(zip((i for _, i in found), jax.tree.leaves(tree, is_leaf=lambda x: hasattr(x, "terms")), strict=True))
    factored, names = [leaves[i] for i in range(len(wanted))], {i: path_name(path) for path, i in found}
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in factored)
    rtol = max(eps**0.5, 8 * eps) if rtol is None else rtol
    got, got_norms = basic.dense(factored), norms.norm(factored)
    sums: list[Any] = [0.0] * len(wanted)
    keys = {slot: split_key(slot.value, call.size) for slot in call.slots if slot.is_key}

    def loss(primals: list[Array], values: list[Array]) -> Array:
        return call.apply_to_example(call.arguments.with_primals(values, primals))[0].sum()

    value_and_grad, scale = jax.jit(jax.value_and_grad(loss)), 0.0
    for i in range(call.size):
        if call.mask is not None and not call.mask[i]:
            continue
        values = [keys[s][i] if s.is_key else s.value[i] if s.batched else s.value for s in call.slots]
        primals = list(map(jnp.asarray, call.arguments.primals(values)))
        expected = [np.asarray(g, wide_dtype(g.dtype)) for g in value_and_grad(primals, values)[1]]
        size = float(np.sqrt(sum(np.sum(np.abs(g) ** 2) for g in expected)))
        for j, g in enumerate(expected):
            _compare(got[j][i], g, rtol * size, f"Example {i}'s gradient for {names[j]} differs from jax.grad")
        _compare(got_norms[i], size, rtol * size, f"Example {i}'s norm differs from that of jax.grad")
        sums, scale = [a + g for a, g in zip(sums, expected, strict=True)], scale + size
        if finite_differences:
            _check_slope(
                lambda xs, v=values: value_and_grad(xs, v)[0], primals, expected, max(rtol, eps ** (1 / 3)), eps, i
            )
    for j, x in enumerate(basic.sum(factored)):
        _compare(x, sums[j], rtol * scale, f"The sum for {names[j]} differs from that of jax.grad")


def _compare(got: Any, expected: Any, tolerance: float, message: str) -> None:
    error = float(np.linalg.norm(np.ravel(np.asarray(got, wide_dtype(got.dtype)) - expected)))
    if not error <= tolerance:
        raise AssertionError(f"{message} by {error:.3g}, where {tolerance:.3g} is allowed.")


def _check_slope(
    f: Callable[..., Array], primals: list[Array], gradient: list[Any], rtol: float, eps: float, i: int
) -> None:
    """Passes if any of several steps agrees, since a long one may cross a kink and a short one drowns in rounding."""
    random = np.random.default_rng(i)
    # Half along the gradient, to stand out from rounding; half at random, to find what it leaves out.
    parts = [g.conj() for g in gradient], [random.normal(size=x.shape) for x in primals]
    sizes = [np.sqrt(sum(np.sum(np.abs(x) ** 2) for x in part)) or 1.0 for part in parts]
    direction = [a / sizes[0] + b / sizes[1] / 2 for a, b in zip(*parts, strict=True)]
    slope = sum(np.sum(g * d).real for g, d in zip(gradient, direction, strict=True))
    estimates = []
    for step in eps ** (1 / 3) * np.array([1, 0.1, 10, 0.01]):
        up, down = (
            float(f([(x + s * d).astype(x.dtype) for x, d in zip(primals, direction, strict=True)]))
            for s in (step, -step)
        )
        estimates.append((up - down) / (2 * step))
        rounding = 4 * eps * max(abs(up), abs(down)) / eps ** (1 / 3)
        if abs(estimates[-1] - slope) <= 2 * rtol * abs(slope) + rounding:
            return
    raise AssertionError(
        f"Example {i}'s gradient gives the slope {slope:.4g}, but finite differences give {estimates[0]:.4g}. Check "
        "any custom_vjp or custom_jvp, or pass finite_differences=False if the difference is intended."
    )
