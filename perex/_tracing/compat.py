"""The parts of a jaxpr that differ between JAX versions."""

from collections.abc import Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, (Jaxpr, ClosedJaxpr))


def opened(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. Newer versions have one class for open and closed jaxprs."""
    return (jaxpr.jaxpr, list(jaxpr.consts)) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
