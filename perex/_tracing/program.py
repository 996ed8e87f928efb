"""One example's gradient computation, cut before its last step and mapped over a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.factored import example_axes
from perex._forms.sums import Terms
from perex._numerics import PyTree
from perex._tracing.compat import opened
from perex._tracing.graph import Graph, Value, inline, run
from perex._tracing.interpreter import Interpreter
from perex._tracing.rules import RULES


def constants(jaxpr: Any) -> list[Any]:
    return opened(jaxpr)[1]


def cut(
    jaxpr: Any, arrays: Sequence[Any], varying: Sequence[bool], count: int, *, rows_only: bool = False
) -> tuple[list[Terms], list[Array]]:
    """Runs `jaxpr` on its constants and arguments, and returns its first `count` outputs as terms."""
    graph = inline(jaxpr, constants_as_inputs=True)
    own = graph.dependents((v for v, flag in zip(graph.inputs, varying, strict=True) if flag), collectives=True)
    outputs = Interpreter(graph, RULES, own, rows_only)(arrays, [i < count for i in range(len(graph.outputs))])
    return outputs[:count], outputs[count:]


@dataclass
class Program:
    """The cut of a jaxpr whose last argument is a *seed*: the number of an output to differentiate.

    What does not depend on the seed runs once for all seeds.
    """

    graph: Graph
    held: list[Any]  # constants that the cut added
    batched: list[bool]  # for each input of the graph
    structure: Any
    axis_name: Any

    @classmethod
    def of(cls, jaxpr: Any, batched: Sequence[bool], count: int, axis: tuple[Any, int]) -> "Program":
        """`batched` marks the constants and arguments, apart from the seed, that have an example axis."""
        body, _ = opened(jaxpr)
        types = [v.aval for v in [*body.constvars, *body.invars]]
        trace = jax.make_jaxpr(
            lambda *xs: cut(jaxpr, xs, [*batched, True], count), return_shape=True, axis_env=axis_env(*axis)
        )
        traced, outputs = trace(*types)
        held = constants(traced)
        graph = inline(traced, constants_as_inputs=True)
        return cls(graph, held, [*[False] * len(held), *batched, False], jax.tree.structure(outputs), axis[0])

    @cached_property
    def varying(self) -> set[Value]:
        own = (v for v, flag in zip(self.graph.inputs, self.batched, strict=True) if flag)
        return self.graph.dependents(own, collectives=True)

    @cached_property
    def seeded(self) -> set[Value]:
        return self.graph.dependents(self.graph.inputs[-1:])

    @property
    def terms(self) -> list[Terms]:
        """The gradients, with the graph's values for arrays."""
        return self.structure.unflatten(self.graph.outputs)[0]

    def example_bytes(self, seeds: int) -> int:
        """An estimate of the memory that each example takes."""
        return self.graph.peak_bytes(self.varying) + (seeds - 1) * self.graph.peak_bytes(self.seeded)

    def __call__(self, arrays: Sequence[Any], size: int, common: int) -> tuple[Callable[[Any], list[Terms]], PyTree]:
        """Returns a function from a seed to the gradients, and the other outputs.

        The last `common` outputs must be the same for all examples, and get no example axis.
        """
        graph, seed = self.graph, self.graph.inputs[-1]
        terms, others = self.structure.unflatten(graph.outputs)
        late = [step for step in graph.steps if not self.seeded.isdisjoint(step.outputs)]
        early = [step for step in graph.steps if self.seeded.isdisjoint(step.outputs)]
        read = dict.fromkeys([*(v for step in late for v in step.inputs), *jax.tree.leaves(terms)])
        saved = [v for v in read if v not in self.seeded and v.constant is None]
        saved_axes = [0 if v in self.varying else None for v in saved]

        def forward(*xs: Any) -> Any:
            env = dict(zip(graph.inputs, xs, strict=False))
            run(early, env)
            return [env[v] for v in saved], [env.get(v, v.constant) for v in others]

        def backward(xs: list[Array], number: Any) -> list[Terms]:
            env = {**dict(zip(saved, xs, strict=True)), seed: number}
            run(late, env)
            return jax.tree.map(lambda v: jnp.asarray(env.get(v, v.constant)), terms)

        in_axes = tuple(0 if flag else None for flag in self.batched[:-1])
        other_axes = [0] * (len(others) - common) + [None] * common
        residuals, outputs = jax.vmap(forward, in_axes, (saved_axes, other_axes), self.axis_name, size)(
            *self.held, *arrays
        )
        pull = jax.vmap(backward, (saved_axes, None), example_axes(terms), self.axis_name, size)
        return lambda number: pull(residuals, number), outputs


def axis_env(name: Any, size: int) -> list[tuple[Any, int]] | None:
    return None if name is None else [(name, size)]
