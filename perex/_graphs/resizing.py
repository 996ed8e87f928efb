"""Runs a function that calls `shard_map` over its batch on a batch of any size, such as one example.

`shard_map` takes only a batch that its devices divide. So the function is traced for three such batches. Every length
and number in those traces must lie on a line in the batch's size, which then gives them for any other size. The mesh
axes that split the batch become a sharding constraint.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from perex._graphs.compat import all_equations, is_jaxpr, named_axes, names_in
from perex._graphs.graph import KNOWN, Step, Value, inline
from perex._graphs.nested import CONTROL_FLOW, rebuilt
from perex._numerics import Static

_MULTIPLES = (2, 3, 4)  # examples on each device; with 1, JAX would leave some steps out


class _Target(NamedTuple):
    examples: int
    multiple: Fraction  # where that lies among `_MULTIPLES`
    inside: Step | None = None  # the `shard_map` that the steps are in
    batch_axes: frozenset[str] = frozenset()  # those of its mesh axes that split the batch


class _Versions(NamedTuple):
    """A parameter that is a jaxpr, from each trace."""

    jaxprs: Sequence[Any]


def is_indivisible(error: Exception) -> bool:
    return isinstance(error, ValueError) and "shard_map" in str(error) and "divisible" in str(error)


def resized(fun: Callable[..., Any], types: Callable[[int], Any], fitting: int, examples: int) -> Any:
    """`fun` for so many `examples`. It takes a list of arrays of `types(size)`, and works at the `fitting` size."""
    maps = [x for x in all_equations(jax.make_jaxpr(fun)(types(fitting))) if x.primitive.name == "shard_map"]
    devices = math.lcm(*(eqn.params["mesh"].size for eqn in maps))
    traces = [jax.make_jaxpr(fun, return_shape=True)(types(n * devices)) for n in _MULTIPLES]
    run = partial(_run, _Target(examples, Fraction(examples, devices)), _Versions([jaxpr for jaxpr, _ in traces]))
    return lambda arrays: jax.tree.unflatten(jax.tree.structure(traces[0][1]), run(*arrays))


def _refusal(step: Step | None) -> ValueError:
    return ValueError(
        "The function calls shard_map over its batch, and perex must run it on one example at a time. It cannot tell "
        f"what {f'`{step.primitive.name}` at {step.where()}' if step else 'the function'} would be for that size. Take "
        "the shard_map out of the function and call the transform inside one, or use with_sharding_constraint."
    )


def _on_line(target: _Target, step: Step | None, values: Sequence[Any]) -> Any:
    """What a parameter or a constant would be for the target, from what it is in each trace."""
    first, second, third = values
    if is_jaxpr(first):
        return _Versions(values)
    if type(first) in (tuple, list) and len(first) == len(second) == len(third):
        return type(first)(_on_line(target, step, parts) for parts in zip(*values, strict=True))
    if first is third or (np.array_equal(first, third, equal_nan=True) if _is_numeric(first) else first == third):
        return first
    if (
        not _is_numeric(first)
        or np.ndim(first)
        or not np.isclose(float(third) - float(second), float(second) - float(first))
    ):
        raise _refusal(step)
    found = Fraction(float(first)) + (target.multiple - _MULTIPLES[0]) * Fraction(float(second) - float(first))
    if np.issubdtype(np.asarray(first).dtype, np.integer) and found.denominator != 1:
        raise _refusal(step)
    return int(found) if isinstance(first, int) else np.asarray(float(found), np.asarray(first).dtype)


def _is_numeric(x: Any) -> bool:
    return isinstance(x, KNOWN) or (hasattr(x, "__array__") and not isinstance(x, jax.core.Tracer))


def _run(target: _Target, versions: _Versions, *args: Any) -> list[Any]:
    graphs = [inline(jaxpr) for jaxpr in versions.jaxprs]
    if len({tuple(step.primitive for step in graph.steps) for graph in graphs}) > 1:
        raise _refusal(None)
    env = dict(zip(graphs[0].inputs, args, strict=True))

    def read(step: Step | None, *values: Value) -> Any:
        if values[0] in env or isinstance(values[0].constant, jax.core.Tracer):
            return env.get(values[0], values[0].constant)
        found = _on_line(target, step, [v.constant for v in values])
        # A literal's type names the mesh of the `shard_map` that it was in.
        return found if isinstance(found, jax.Array) else np.array(found, values[0].aval.dtype)

    for steps in zip(*(graph.steps for graph in graphs), strict=True):
        operands = list(map(partial(read, steps[0]), *(step.inputs for step in steps)))
        with source_info_util.user_context(steps[0].site.traceback):
            env.update(zip(steps[0].outputs, _bind(target, steps, operands), strict=True))
    return list(map(partial(read, None), *(graph.outputs for graph in graphs)))


def _bind(target: _Target, steps: Sequence[Step], args: list[Any]) -> Sequence[Any]:
    step, name = steps[0], steps[0].primitive.name
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return _with_custom_derivative(target, steps)(*args)
    if name == "shard_map":
        return _shard_map(target, steps, args)
    params = {key: _on_line(target, step, [s.params[key] for s in steps]) for key in step.params}
    if step.primitive in CONTROL_FLOW:
        return rebuilt(replace(step, params=params), args, partial(_run, target))
    if name == "pvary":
        params["axes"] = tuple(axis for axis in params["axes"] if axis not in target.batch_axes)
        if not params["axes"]:
            return args
    elif not target.batch_axes.isdisjoint(named_axes(step)):
        raise ValueError(f"The function mixes examples: `{name}` at {step.where()} is a collective over the batch.")
    for key, value in params.items():
        if isinstance(value, _Versions):  # a scalar function, such as the one that a scatter combines with
            params[key] = value.jaxprs[0]
        elif isinstance(value, jax.NamedSharding) and name != "sharding_constraint":
            params[key] = None
    out = step.primitive.bind(*args, **params)
    return out if step.primitive.multiple_results else [out]


def _with_custom_derivative(target: _Target, steps: Sequence[Step]) -> Callable[..., Any]:
    """The step's own rule knows only the traced sizes, so its backward pass is resized too."""
    moving = [i for i, v in enumerate(steps[0].inputs) if jnp.issubdtype(v.aval.dtype, jnp.inexact)]
    moved = [i for i, v in enumerate(steps[0].outputs) if jnp.issubdtype(v.aval.dtype, jnp.inexact)]

    def trace_backward(step: Step) -> Any:
        def backward(args: list[Any], cotangents: list[Any]) -> Any:
            def call(*xs: Any) -> list[Any]:
                found = step.bind([dict(zip(moving, xs, strict=True)).get(i, x) for i, x in enumerate(args)])
                return [found[i] for i in moved]

            return jax.vjp(call, *(args[i] for i in moving))[1](cotangents)

        def trace() -> Static:
            types = [v.aval for v in step.inputs], [step.outputs[i].aval for i in moved]
            return Static(jax.make_jaxpr(backward)(*types))

        if target.inside is None:
            return trace().value
        mesh, check_vma = target.inside.params["mesh"], target.inside.params["check_vma"]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # the rule expects the types that it had in there
            mapped = jax.shard_map(trace, mesh=mesh, in_specs=(), out_specs=jax.P(), check_vma=check_vma)
            return jax.eval_shape(mapped).value

    def backward(args: Sequence[Any], cotangents: list[Any]) -> tuple[Any, ...]:
        found = _run(target, _Versions(list(map(trace_backward, steps))), *args, *(cotangents[i] for i in moved))
        return tuple(dict(zip(moving, found, strict=True)).get(i) for i in range(len(args)))

    def forward(*args: Any) -> list[Any]:
        return _run(target, _Versions([step.params["call_jaxpr"] for step in steps]), *args)

    call = jax.custom_vjp(forward)
    call.defvjp(lambda *args: (forward(*args), args), backward)
    return call


def _shard_map(target: _Target, steps: Sequence[Step], args: list[Any]) -> Sequence[Any]:
    mesh, in_specs, out_specs = (steps[0].params[key] for key in ("mesh", "in_specs", "out_specs"))
    batch_axes: set[str] = set()
    for spec, a, b in zip(in_specs, steps[0].inputs, steps[1].inputs, strict=True):
        growing = (entry for entry, m, n in zip(spec, a.shape, b.shape, strict=False) if m != n)
        batch_axes.update(name for entry in growing for name in names_in(entry))
    on_each_device = Fraction(math.prod(mesh.shape[name] for name in batch_axes)) * target.multiple
    inside = _Target(target.examples, on_each_device, steps[0], target.batch_axes | batch_axes)
    body = partial(_run, inside, _Versions([step.params["jaxpr"] for step in steps]))

    def only(spec: jax.P, keeps: Callable[[str], bool]) -> jax.P:
        return jax.P(*(tuple(filter(keeps, names_in(entry))) or None for entry in spec))

    def is_other(name: str) -> bool:
        return name not in batch_axes

    for i, (spec, a, b) in enumerate(zip(in_specs, steps[0].inputs, steps[1].inputs, strict=True)):
        if a.shape != b.shape and not mesh.explicit_axes:
            args[i] = jax.lax.with_sharding_constraint(args[i], jax.NamedSharding(mesh, spec))
        elif a.shape == b.shape and only(spec, is_other) != only(spec, lambda name: True):
            raise _refusal(steps[0])  # each device has another part of a weight, for its own examples
    others = {name for spec in (*in_specs, *out_specs) for entry in spec for name in names_in(entry)} - batch_axes
    if not others:
        return body(*args)
    in_specs, out_specs = (tuple(only(spec, is_other) for spec in specs) for specs in (in_specs, out_specs))
    options = {"axis_names": others, "check_vma": steps[0].params["check_vma"]}
    return jax.shard_map(lambda *xs: tuple(body(*xs)), mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)(
        *args
    )
