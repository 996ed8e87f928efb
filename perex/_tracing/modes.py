"""Which modes of differentiation a function allows."""

from typing import Any

from jax.extend.core import Primitive, jaxprs_in_params
from jax.extend.core import primitives as prims

from perex._tracing.compat import opened


def allows_forward_mode(jaxpr: Any) -> bool:
    return not _uses(jaxpr, prims.custom_vjp_call_p)


def allows_reverse_mode(jaxpr: Any) -> bool:
    return not _uses(jaxpr, prims.while_p)


def _uses(jaxpr: Any, primitive: Primitive) -> bool:
    return any(
        eqn.primitive is primitive or any(_uses(inner, primitive) for inner in jaxprs_in_params(eqn.params))
        for eqn in opened(jaxpr)[0].eqns
    )
