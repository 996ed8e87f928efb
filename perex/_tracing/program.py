"""One example's gradient computation, cut before its last step and mapped over a batch."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr
from jax.extend.core import primitives as prims

from perex._chunks import chunk_size
from perex._forms.factored import example_axes
from perex._forms.sums import Terms
from perex._numerics import PyTree
from perex._tracing.compat import opened
from perex._tracing.graph import Graph, Step, Value, inline, run
from perex._tracing.interpreter import Interpreter
from perex._tracing.precision import highest_precision
from perex._tracing.rules import RULES
from perex._tracing.simplify import views_of


def constants(jaxpr: Any) -> list[Any]:
    return opened(jaxpr)[1]


def without_constants(jaxpr: Any) -> Any:
    """`jaxpr` with types in place of its constants, which may be tracers and must then not be kept."""
    body, _ = opened(jaxpr)
    return ClosedJaxpr(body, [v.aval for v in body.constvars])


def interpreter(jaxpr: Any, varying: Sequence[bool], *, rows_only: bool = False) -> Interpreter:
    """Takes the constants and arguments of `jaxpr`, of which `varying` marks those of one example."""
    graph = inline(jaxpr, constants_as_inputs=True)
    own = graph.dependents(itertools.compress(graph.inputs, varying), collectives=True)
    return Interpreter(graph, RULES, own, highest_precision(graph.steps), rows_only)


def _first(count: int, run: Interpreter) -> list[bool]:
    return [i < count for i in range(len(run.graph.outputs))]


def cut(run: Interpreter, arrays: Sequence[Any], count: int) -> tuple[list[Terms], list[Array]]:
    """Returns the first `count` outputs as terms, and the others as arrays."""
    outputs = run(arrays, _first(count, run))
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
    plain_bytes: int  # the activations of one example under `jax.grad`

    @classmethod
    def of(cls, jaxpr: Any, batched: Sequence[bool], count: int, axis: tuple[Any, int]) -> "Program":
        """`batched` marks the constants and arguments, apart from the seed, that have an example axis."""
        body, _ = opened(jaxpr)
        types = [v.aval for v in [*body.constvars, *body.invars]]
        cutter = interpreter(jaxpr, [*batched, True])
        cutter.find_tail(_first(count, cutter))
        # A weight's gradient, or one layer's in a scan, is there once for the whole batch.
        weights = {v.nbytes // (n or 1) for v in cutter.graph.outputs[:count] for n in (1, *v.shape[:1])}
        plain = cutter.graph.peak_bytes(cutter.varying.intersection(cutter.readers), without=weights)
        cutter.examples = chunk_size(axis[1], plain)
        trace = jax.make_jaxpr(lambda *xs: cut(cutter, xs, count), return_shape=True, axis_env=axis_env(*axis))
        traced, outputs = trace(*types)
        held, graph = constants(traced), inline(traced, constants_as_inputs=True)
        return cls(graph, held, [*[False] * len(held), *batched, False], jax.tree.structure(outputs), axis[0], plain)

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

    @property
    def factor_bytes(self) -> int:
        """What one example's terms take."""
        return sum(v.nbytes for v in self.varying.intersection(jax.tree.leaves(self.terms)))

    @property
    def stacked_bytes(self) -> int:
        """The part of them that scans stack, steps first. Statistics copy it to put the examples first."""
        scans = (step for step in self.graph.steps if step.primitive is prims.scan_p)
        views = views_of(self.graph, (v for step in scans for v in step.outputs if v in self.varying))
        factors = jax.tree.leaves([t for terms in self.terms for t in terms if t.form.name != "dense"])
        return sum(v.nbytes for v in {views[v] for v in factors if v in views})

    def example_bytes(self, seeds: int) -> int:
        """An estimate of the memory that each example takes."""
        return self.graph.peak_bytes(self.varying) + (seeds - 1) * self.graph.peak_bytes(self.seeded)

    @cached_property
    def _invariant(self) -> list[Step]:
        """The steps that only prepare weights. Those that expand their input are better left to fuse."""
        known, steps = set(self.graph.inputs) - self.varying - self.seeded, []
        for step in self.graph.steps:
            ready = all(v in known or v.constant is not None for v in step.inputs)
            shrinks = sum(v.nbytes for v in step.outputs) <= sum(v.nbytes for v in step.inputs)
            if ready and shrinks and not step.eqn.effects and step.primitive is not lax.optimization_barrier_p:
                known.update(step.outputs)
                steps.append(step)
        return steps

    def prepare(self, arrays: Sequence[Any]) -> dict[Value, Any]:
        """Does once what is the same for every microbatch."""
        inputs = zip(self.graph.inputs, [*self.held, *arrays], strict=False)
        env = {v: x for v, x in inputs if v not in self.varying}
        run(self._invariant, env)
        return env

    def __call__(
        self, prepared: dict[Value, Any], batch: Sequence[Array], size: int, common: int
    ) -> tuple[Callable[[Any], list[Terms]], PyTree]:
        """Returns a function from a seed to the gradients, and the other outputs.

        `batch` holds the batched arguments. The last `common` outputs must be the same for all
        examples, and get no example axis.
        """
        graph, seed = self.graph, self.graph.inputs[-1]
        terms, others = self.structure.unflatten(graph.outputs)
        late, after = [], {seed}
        for step in graph.steps:
            if not after.isdisjoint(step.inputs):
                late.append(step)
                after.update(step.outputs)
        done = {*late, *self._invariant}
        early = [step for step in graph.steps if step not in done]
        read = dict.fromkeys([*(v for step in late for v in step.inputs), *jax.tree.leaves(terms)])
        saved = [v for v in read if v not in after and v.constant is None]
        saved_axes = [0 if v in self.varying else None for v in saved]

        def forward(*xs: Any) -> Any:
            env = prepared | dict(zip(itertools.compress(graph.inputs, self.batched), xs, strict=True))
            run(early, env)
            return [env[v] for v in saved], [env.get(v, v.constant) for v in others]

        def backward(xs: list[Array], number: Any) -> list[Terms]:
            env = {**dict(zip(saved, xs, strict=True)), seed: number}
            run(late, env)
            return jax.tree.map(lambda v: jnp.asarray(env.get(v, v.constant)), terms)

        other_axes = [0] * (len(others) - common) + [None] * common
        residuals, outputs = jax.vmap(forward, 0, (saved_axes, other_axes), self.axis_name, size)(*batch)
        pull = jax.vmap(backward, (saved_axes, None), example_axes(terms), self.axis_name, size)
        return lambda number: pull(residuals, number), outputs


def axis_env(name: Any, size: int) -> list[tuple[Any, int]] | None:
    return None if name is None else [(name, size)]
