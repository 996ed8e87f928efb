"""Finds the mesh axes over which a function shards its batch.

Large models put `with_sharding_constraint(h, P("data"))` after each layer. In the trace of one example that names an
axis of length 1, and what it means is that the examples are spread over "data".
"""

from collections.abc import Collection
from typing import Any

import jax

from perex._graphs.compat import names_in, with_inner_equations
from perex._graphs.graph import Graph, Value


def batch_mesh_axes(graph: Graph, varying: set[Value]) -> tuple[str, ...]:
    """Those on an axis of length 1, or failing that, on the first axis of an example's flattened tokens."""
    on_ones: list[tuple[str, ...]] = []
    on_tokens: list[tuple[str, ...]] = []
    for step in graph.steps:
        for eqn in with_inner_equations(step):
            if eqn.primitive.name != "sharding_constraint" or not hasattr(eqn.params["sharding"], "spec"):
                continue
            shape, spec = (step.outputs if eqn is step else eqn.outvars)[0].aval.shape, eqn.params["sharding"].spec
            on_ones += [names_in(entry) for entry, length in zip(spec, shape, strict=False) if length == 1]
            if eqn is step and step.inputs[0] in varying and 1 not in shape and not on_tokens:
                on_tokens = [names_in(entry) for entry in spec[:1]]
    return next(filter(None, on_ones or on_tokens), ())


def without_axes(sharding: Any, names: Collection[str]) -> jax.NamedSharding | None:
    """A constraint that no longer uses these mesh axes, or None if it names none."""
    if not hasattr(sharding, "spec"):
        return None

    def entry_without(entry: Any) -> Any:
        if set(names).isdisjoint(names_in(entry)):
            return entry
        return tuple(name for name in names_in(entry) if name not in names) or jax.P.UNCONSTRAINED

    return sharding.update(spec=jax.P(*map(entry_without, sharding.spec)))
