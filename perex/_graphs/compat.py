"""The parts of a jaxpr that differ between JAX versions."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, (Jaxpr, ClosedJaxpr))


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. Newer versions have one class for open and closed jaxprs."""
    return (jaxpr.jaxpr, list(jaxpr.consts)) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def inner_jaxprs(step: Any) -> list[Any]:
    """Every jaxpr that a step holds, with its constants."""
    found = [x for value in step.params.values() for x in (value if isinstance(value, tuple) else (value,))]
    found += [getattr(step.params.get("_prim"), "jaxpr", None)]  # the newer `remat` keeps it in an object
    return list(filter(is_jaxpr, found))


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Those of a jaxpr, and of every jaxpr within it."""
    for eqn in opened(jaxpr)[0].eqns:
        yield from with_inner_equations(eqn)


def with_inner_equations(step: Any) -> Iterator[Any]:
    """A step or an equation, and all the equations within it."""
    yield step
    for inner in inner_jaxprs(step):
        yield from all_equations(inner)


def constants(jaxpr: Any) -> list[Any]:
    return opened(jaxpr)[1]


def without_constants(jaxpr: Any) -> Any:
    """`jaxpr` with types in place of its constants, which may be tracers and must then not be kept."""
    body, _ = opened(jaxpr)
    return ClosedJaxpr(body, [v.aval for v in body.constvars])


def called_jaxpr(step: Any) -> Any:
    """The jaxpr that a step only calls, as `jit`, `remat` and `custom_vjp` do, or else None."""
    held = (step.params.get(key) for key in ("call_jaxpr", "jaxpr", "call"))
    jaxpr = next(filter(is_jaxpr, (*held, getattr(step.params.get("_prim"), "jaxpr", None))), None)
    if jaxpr is None or step.primitive.name in ("pallas_call", "reduce", "reduce_window", "scan"):
        return None
    body, _ = opened(jaxpr)
    inner, outer = (
        [getattr(v.aval, "shape", ()) for v in vs]
        for vs in ([*body.invars, *body.outvars], [*step.inputs, *step.outputs])
    )
    return jaxpr if inner == outer else None


def is_high_level(step: Any) -> bool:
    """Whether a step is of the kind that newer versions write in JAX itself, as they do `jnp.searchsorted`."""
    has_arrays = all(isinstance(v.aval, jax.core.ShapedArray) for v in [*step.inputs, *step.outputs])
    return step.primitive.name == "call_hi_primitive" and has_arrays


def expansion(step: Any) -> Any:
    """The jaxpr that a step is compiled from, if its primitive is written in JAX."""
    written = step.primitive.to_lojax if is_high_level(step) else step.primitive.impl
    return jax.make_jaxpr(lambda *xs: written(*xs, **step.params))(*(v.aval for v in step.inputs))


def named_axes(step: Any) -> tuple[Any, ...]:
    """The named axes of a collective."""
    axes = step.params.get("axis_name", step.params.get("axes", ()))
    return tuple(axis for axis in (axes if isinstance(axes, tuple) else (axes,)) if not isinstance(axis, Integral))


def names_in(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return tuple(name for name in (entry if isinstance(entry, tuple) else (entry,)) if isinstance(name, str))


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
