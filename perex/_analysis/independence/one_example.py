"""The two mistakes that a function of one example can still make: a shared key, and shared labels."""

from collections.abc import Iterator, Sequence
from typing import Any

from perex._analysis.independence.facts import Fault
from perex._graphs.compat import inner_jaxprs
from perex._graphs.graph import Graph, Step, Value, inline

_DRAWS = ("random_bits", "random_gamma", "rng_bit_generator", "rng_uniform")


def first_mistake(jaxpr: Any, kinds: Sequence[str], batch_size: int) -> Fault | None:
    """`kinds` says of each argument whether it is "data", a "key", a "parameter", a "keyword" or something else."""
    graph = inline(jaxpr, rules_too=True)

    def reached(*wanted: str) -> set[Value]:
        return graph.dependents(v for v, kind in zip(graph.inputs, kinds, strict=True) if kind in wanted)

    data, parameters, keywords = reached("data"), reached("parameter"), reached("keyword")
    if draw := next(_shared_draws(graph, reached("data", "key")), None):
        return Fault("random", draw)
    for step in graph.steps:
        if (
            batch_size > 1
            and step.primitive.name in ("sub", "add", "mul", "eq")
            and sum(v in data for v in step.inputs) == 1
        ):
            other, own = sorted(step.inputs, key=lambda v: v in data)
            is_given = other in keywords or (other.constant is not None and step.primitive.name == "sub")
            if (
                is_given
                and other not in parameters
                and other.shape[:1] == (batch_size,)
                and own.shape[:1] in ((), (1,))
            ):
                return Fault("labels", step)
    return None


def _shared_draws(graph: Graph, own: set[Value]) -> Iterator[Step]:
    for step in graph.steps:
        if step.primitive.name in _DRAWS and step.inputs[0] not in own:
            yield step
        for inner in (inline(jaxpr, rules_too=True) for jaxpr in inner_jaxprs(step)):
            # A body's arguments are the last operands of its step, but a loop's carry may change hands.
            is_key = any(v in own and str(v.aval.dtype).startswith(("key", "uint32")) for v in step.inputs)
            yield from _shared_draws(
                inner, inner.dependents(inner.inputs) if is_key else inner.dependents(_data(inner, step, own))
            )


def _data(inner: Graph, step: Step, own: set[Value]) -> list[Value]:
    return [x for x, v in zip(reversed(inner.inputs), reversed(step.inputs), strict=False) if v in own]
