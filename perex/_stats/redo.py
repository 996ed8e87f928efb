"""Replaces a quick result by a careful one, in the rare case that it has lost its digits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from perex._mesh import manual_axes, vary


def redo_if(lost: Array, quick: Array, careful: Callable[..., Array], *args: Any) -> Array:
    """`careful(*args)` if `lost`, else `quick`. They are one function, so `quick` gives the derivative."""
    return _redo(careful, lost, quick, lax.stop_gradient(args))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _redo(careful: Callable[..., Array], lost: Array, quick: Array, args: tuple[Any, ...]) -> Array:
    # A loop that runs at most once. Unlike `cond`, it keeps `quick` in place, and is still skipped under `vmap`.
    def once(state: tuple[Array, Array]) -> tuple[Array, Array]:
        flag, held = lax.optimization_barrier((state[0], args))  # or XLA may hoist the work out of the loop
        return ~flag, vary(careful(*held).astype(quick.dtype), manual_axes([jax.typeof(quick)]))

    return lax.while_loop(lambda state: state[0], once, (lost, quick))[1]


@_redo.defjvp
def _redo_jvp(careful: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _redo(careful, *primals), tangents[1]
