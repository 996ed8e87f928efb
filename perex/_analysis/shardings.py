"""Finds the mesh axes over which a function shards its batch.

Large models put `with_sharding_constraint(h, P("data"))` after each layer. In the trace of one example that names an
axis of length 1, and what it means is that the examples are spread over "data".
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax

from perex._graphs.compat import inner_jaxprs, names_in, with_inner_equations
from perex._graphs.graph import Graph, Value, dependents_in_scan, inline


def batch_mesh_axes(graph: Graph, varying: set[Value]) -> tuple[str, ...]:
    """Those on an axis of length 1, or failing that, on the first axis of an example's flattened tokens."""
    constraints = list(_constraints(graph, varying))
    on_ones = [entry for spec, shape, _ in constraints for entry, n in zip(spec, shape, strict=False) if n == 1]
    on_tokens = [entry for spec, shape, varies in constraints if varies and 1 not in shape for entry in spec[:1]]
    return next(filter(None, map(names_in, on_ones or on_tokens[:1])), ())


def _constraints(graph: Graph, varying: set[Value]) -> Iterator[tuple[jax.P, tuple[int, ...], bool]]:
    """Each constraint's spec, the shape of its operand, and whether that is known to differ between examples."""
    for step in graph.steps:
        if step.primitive.name == "sharding_constraint" and hasattr(step.params["sharding"], "spec"):
            yield step.params["sharding"].spec, step.inputs[0].shape, step.inputs[0] in varying
        elif step.primitive.name == "scan":
            yield from _constraints(step.body, dependents_in_scan(step, varying))
        elif any(eqn.primitive.name == "sharding_constraint" for eqn in with_inner_equations(step)):
            for jaxpr in inner_jaxprs(step):
                yield from _constraints(inline(jaxpr), set())


def without_axes(sharding: Any, names: Collection[str]) -> jax.NamedSharding | None:
    """A constraint that no longer uses these mesh axes, or None if it names none."""
    if not hasattr(sharding, "spec"):
        return None

    def entry_without(entry: Any) -> Any:
        if set(names).isdisjoint(names_in(entry)):
            return entry
        return tuple(name for name in names_in(entry) if name not in names) or jax.P.UNCONSTRAINED

    return sharding.update(spec=jax.P(*map(entry_without, sharding.spec)))
