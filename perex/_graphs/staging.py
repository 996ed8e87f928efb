"""Runs perex's code with the tuning of the devices that it ends up on.

Under `jit`, those devices are not known while tracing: the program may be exported for another platform, or
sharded by `in_shardings`. So a call is traced for a guess, and staged as one primitive. When that is lowered for
other devices than were guessed, it is traced again. The user's function is traced only once either way.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir
from jax.interpreters import partial_eval as pe

from perex._graphs.compat import opened
from perex._graphs.graph import STAGED_CALL
from perex._numerics import PyTree
from perex._tuning import Request, Tuning, is_pinned, pinned, requested, site_of, site_on, tuning_for


@dataclass(frozen=True, eq=False, repr=False)
class _Source:
    """What it takes to trace a staged call again."""

    fun: Callable[..., PyTree]  # of the flat arguments
    guess: Tuning
    request: Request
    x64: bool

    def __repr__(self) -> str:
        return f"<{self.guess.products} products on {self.guess.devices} devices>"


class _TunedCall(Primitive):
    """Only `jit` sees this primitive. Under any other transformation, binding it runs its steps."""

    multiple_results = True

    def is_high(self, *args: Any, **params: Any) -> bool:
        """Its steps may be of JAX's high-level kind, but those are expanded when it is lowered."""
        return False

    def bind(self, *args: Any, **params: Any) -> Any:
        return super().bind(*args, **params) if _are_staged(args) else _inlined(**params)(*args)


tuned_p = _TunedCall(STAGED_CALL)


def run_tuned(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fun(*args)`, with `current()` set for the call's devices."""
    if is_pinned():
        return fun(*args)
    fun = jax.debug_key_reuse(False)(fun)  # the user's function was checked when it was traced
    leaves, structure = jax.tree.flatten(args)
    guess = tuning_for(site_of(leaves), requested())
    # Inside shard_map, the mesh has told all there is to know.
    if not _are_staged(leaves) or jax.sharding.get_abstract_mesh().manual_axes:
        is_transformed = any(isinstance(x, jax.core.Tracer) for x in leaves)
        with pinned(replace(guess, kernel=False) if is_transformed else guess):
            return fun(*args)
    x64 = jax.config.jax_enable_x64
    source = _Source(lambda *xs: fun(*structure.unflatten(xs)), guess, requested(), x64)
    with pinned(guess), jax.debug_key_reuse(False):
        jaxpr, types = jax.make_jaxpr(source.fun, return_shape=True)(*leaves)
    # JAX must see effects, such as callbacks and collectives, where they are. A closed-over tracer will not last.
    stays_here = jaxpr.effects or any(isinstance(x, jax.core.Tracer) for x in opened(jaxpr)[1])
    outputs = _inlined(jaxpr, source)(*leaves) if stays_here else tuned_p.bind(*leaves, jaxpr=jaxpr, source=source)
    return jax.tree.structure(types).unflatten(outputs)


def _are_staged(args: Sequence[Any]) -> bool:
    tracers = [x for x in args if isinstance(x, jax.core.Tracer)]
    return bool(tracers) and all(isinstance(x, pe.DynamicJaxprTracer) for x in tracers)


def _traced_for(choices: Tuning, jaxpr: Any, source: _Source) -> Callable[..., list[Any]]:
    if choices == source.guess:
        return jaxpr_as_fun(jaxpr)

    def again(*args: Any) -> list[Any]:
        with pinned(choices), jax.enable_x64(source.x64):
            outputs = jax.tree.leaves(source.fun(*args))
        # A factored result has the same arrays on every platform, but may store them in another type.
        return [x if x.dtype == t.dtype else x.astype(t.dtype) for x, t in zip(outputs, jaxpr.out_avals, strict=True)]

    return again


def _inlined(jaxpr: Any, source: _Source) -> Callable[..., list[Any]]:
    """The call for JAX's transformations, which have no rules for the kernel."""
    return _traced_for(replace(source.guess, kernel=False), jaxpr, source)


def _lower(ctx: Any, *args: Any, jaxpr: Any, source: _Source, platform: str | None) -> Any:
    module, choices = ctx.module_context, source.guess
    if platform:
        devices = getattr(module.axis_context, "num_devices", choices.devices)
        choices = tuning_for(site_on(platform, devices, module.backend), source.request)
        choices = replace(choices, shards_weights=source.guess.shards_weights)

    def without_dead_code(*xs: Any) -> list[Any]:
        found = jaxpr if choices == source.guess else jax.make_jaxpr(_traced_for(choices, jaxpr, source))(*xs)
        live, _ = pe.dce_jaxpr(_without_constants(found), [True] * len(found.out_avals), instantiate=True)
        return jax.core.eval_jaxpr(live, [], *opened(found)[1], *xs)

    with jax.debug_key_reuse(False):
        return mlir.lower_fun(without_dead_code)(ctx, *args)


def _without_constants(jaxpr: Any) -> Any:
    """A jaxpr that takes its constants as its first arguments."""
    body, _ = opened(jaxpr)
    inputs = [*body.constvars, *body.invars]
    return Jaxpr([], inputs, body.outvars, body.eqns, body.effects, body.debug_info.with_unknown_names())


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any, source: _Source) -> list[Any]:
    linear = [i for i, x in enumerate(args) if ad.is_undefined_primal(x)]

    def call(*vectors: Any) -> list[Any]:
        given = dict(zip(linear, vectors, strict=True))
        return _inlined(jaxpr, source)(*(given.get(i, x) for i, x in enumerate(args)))

    transposed = jax.linear_transpose(call, *(args[i].aval for i in linear))
    found = dict(zip(linear, transposed([ad.instantiate_zeros(c) for c in cotangents]), strict=True))
    return [found.get(i) for i in range(len(args))]


tuned_p.def_abstract_eval(lambda *_, jaxpr, source: jaxpr.out_avals)
ad.primitive_transposes[tuned_p] = _transpose
for _platform in (None, "cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(tuned_p, functools.partial(_lower, platform=_platform), _platform)
