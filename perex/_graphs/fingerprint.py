"""A hashable value that is equal for jaxprs that compute the same thing."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.extend.core import primitives as prims

from perex._graphs.compat import is_jaxpr, opened
from perex._graphs.graph import inline

_WITH_RULES = (prims.custom_jvp_call_p, prims.custom_vjp_call_p)
_MOST_ENTRIES_BY_VALUE = 1 << 14


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.x is other.x


@dataclass(frozen=True)
class Code:
    """A jaxpr that compares by its fingerprint."""

    fingerprint: Hashable
    jaxpr: Any = field(compare=False)

    def run(self, arrays: list[Any]) -> list[Any]:
        """Takes its constants, and then its arguments."""
        return inline(self.jaxpr, constants_as_inputs=True)(*arrays)


def _constant(x: Any) -> Hashable:
    """A small NumPy array is made anew by every trace, so it counts by its value."""
    is_small = not isinstance(x, jax.Array) and hasattr(x, "__array__") and np.size(x) <= _MOST_ENTRIES_BY_VALUE
    return (np.shape(x), np.asarray(x).tobytes()) if is_small else _Identity(x)


def fingerprint(jaxpr: Any) -> Hashable:
    """Leaves out the outermost constants and custom derivatives, so it holds only for evaluation."""
    body, _ = opened(jaxpr)
    numbers = {v: i for i, v in enumerate([*body.constvars, *body.invars])}

    def atom(v: Any) -> Hashable:
        return (v.aval, np.asarray(v.val).tobytes()) if isinstance(v, Literal) else numbers[v]

    steps = []
    for eqn in body.eqns:
        params = [eqn.params["call_jaxpr"]] if eqn.primitive in _WITH_RULES else eqn.params.items()
        steps.append((eqn.primitive, parameter(tuple(params)), _settings(eqn), *map(atom, eqn.invars)))
        numbers.update((v, (len(steps), i)) for i, v in enumerate(eqn.outvars))  # type: ignore[misc]
    return tuple(v.aval for v in [*body.constvars, *body.invars]), tuple(steps), tuple(map(atom, body.outvars))


def _settings(eqn: Any) -> Hashable:
    """What a context manager inside the function has set for a step, such as how random bits are drawn."""
    return eqn.ctx


def parameter(x: Any, *, exact: bool = False) -> Hashable:
    """A hashable stand-in for a primitive's parameter. If `exact`, a jaxpr's custom derivatives count too."""
    if is_jaxpr(x):
        return _Identity(x) if exact else (fingerprint(x), tuple(map(_constant, opened(x)[1])))
    if isinstance(x, (tuple, list)):
        return tuple(parameter(part, exact=exact) for part in x)
    try:
        hash(x)
    except TypeError:
        return _Identity(x)
    return x
