"""Which modes of differentiation a function allows."""

from typing import Any

from jax.extend.core import Primitive
from jax.extend.core import primitives as prims

from perex._graphs.compat import all_equations


def allows_forward_mode(jaxpr: Any) -> bool:
    return not _uses(jaxpr, prims.custom_vjp_call_p)


def allows_reverse_mode(jaxpr: Any) -> bool:
    return not _uses(jaxpr, prims.while_p)


def _uses(jaxpr: Any, primitive: Primitive) -> bool:
    return any(eqn.primitive is primitive for eqn in all_equations(jaxpr))
