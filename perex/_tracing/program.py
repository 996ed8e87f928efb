"""One example's gradient computation, cut before its last step and mapped over a batch."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives as prims

from perex._analysis.precision import highest_precision
from perex._analysis.shardings import batch_mesh_axes
from perex._chunks import chunk_size
from perex._forms.examples import example_axes, split_examples
from perex._forms.sums import Terms
from perex._graphs.compat import all_equations, constants
from perex._graphs.graph import Graph, Step, Value, evaluate, inline
from perex._graphs.simplify import views_of, without_repeats
from perex._tracing.canonical import Mapping
from perex._tracing.interpreter import Interpreter, Setting
from perex._tracing.rules import RULES
from perex._tracing.storage import Storage
from perex._tuning import current

_COTANGENT = "perex.cotangent"


def marked_grad(fun: Callable[[Any], tuple[Array, Any]], primals: Any) -> tuple[Any, Any]:
    """`jax.grad(fun, has_aux=True)(primals)`, with a mark from which the cut can follow the cotangents."""
    value, pull, aux = jax.vjp(fun, primals, has_aux=True)
    return pull(checkpoint_name(jnp.ones_like(value), _COTANGENT))[0], aux


@dataclass
class Cut:
    """Runs a jaxpr whose first `gradients` outputs are gradients, and leaves those as terms."""

    interpreter: Interpreter
    gradients: int

    @classmethod
    def of(cls, jaxpr: Any, gradients: int, varying: Sequence[bool], storage: Storage) -> "Cut":
        """`varying` marks the constants and arguments of `jaxpr` that belong to one example."""
        graph = inline(jaxpr, constants_as_inputs=True)
        own = graph.dependents(itertools.compress(graph.inputs, varying), collectives=True)
        marks = [step for step in graph.steps if step.primitive is prims.name_p and step.params["name"] == _COTANGENT]
        cotangents = graph.dependents(step.outputs[0] for step in marks)
        setting = Setting(RULES if storage.finds_factors else {}, storage, highest_precision(graph.steps), Mapping())
        return cls(Interpreter(graph, setting, own, cotangents, complete=set(graph.outputs[:gradients])), gradients)

    @property
    def _is_gradient(self) -> list[bool]:
        return [i < self.gradients for i in range(len(self.interpreter.graph.outputs))]

    def plain_bytes(self) -> int:
        """What the activations of one example take under `jax.grad`."""
        run = self.interpreter
        run.find_tail(self._is_gradient)
        # A weight's gradient, or one layer's in a scan, is there once for the whole batch.
        weights = {v.nbytes // (n or 1) for v in run.graph.outputs[: self.gradients] for n in (1, *v.shape[:1])}
        return run.graph.peak_bytes(run.varying.intersection(run.readers), without=weights)

    def __call__(self, *arrays: Any) -> tuple[list[Terms], list[Array]]:
        outputs = self.interpreter(arrays, self._is_gradient)
        return outputs[: self.gradients], outputs[self.gradients :]


def _with_one_object_for_each_value(values: list[Terms], found: list[Terms]) -> list[Terms]:
    """Lets a statistic see by identity that several weights have the same factor."""
    split, first = split_examples(found), dict[Value, Array]()
    return split.with_own([first.setdefault(v, x) for v, x in zip(split_examples(values).own, split.own, strict=True)])


class BatchAxis(NamedTuple):
    name: Any  # for collectives between examples, or None
    size: int

    @property
    def env(self) -> list[tuple[Any, int]] | None:
        return None if self.name is None else [(self.name, self.size)]


class Forward(NamedTuple):
    """A microbatch after its forward pass."""

    pull: Callable[[Any], list[Terms]]  # the backward pass, from a seed
    outputs: list[Array]  # the jaxpr's other outputs


@dataclass
class Program:
    """The cut of a jaxpr whose last argument is a *seed*, which says what to differentiate.

    What does not depend on the seed runs once for all seeds.
    """

    graph: Graph
    held: list[Any]  # constants that the cut added
    batched: list[bool]  # for each input of the graph
    structure: Any
    axis_name: Any
    mesh_axes: tuple[str, ...]  # over which the function says that its batch is sharded
    plain_bytes: int  # the activations of one example under `jax.grad`

    @classmethod
    def of(
        cls,
        jaxpr: Any,
        batched: Sequence[bool],
        gradients: int,
        storage: Storage,
        axis: BatchAxis,
        has_one_cotangent: bool,
    ) -> "Program":
        """`batched` marks the constants and arguments, apart from the seed, that have an example axis."""
        if current().shards_weights:  # a dense term is stored flat, and XLA would gather a sharded one to flatten it
            storage = replace(storage, compacts=False)
        cut = Cut.of(jaxpr, gradients, [*batched, True], storage)
        run, plain_bytes = cut.interpreter, cut.plain_bytes()
        mapping = Mapping(
            chunk_size(axis.size, plain_bytes), batch_mesh_axes(run.graph, run.varying), has_one_cotangent
        )
        run.setting = run.setting._replace(mapping=mapping)
        trace = jax.make_jaxpr(lambda *xs: cut(*xs), return_shape=True, axis_env=axis.env)
        traced, outputs = trace(*(v.aval for v in run.graph.inputs))
        held, graph = constants(traced), inline(traced, constants_as_inputs=True)
        return cls(
            graph=without_repeats(graph) if storage.keeps_positions else graph,
            held=held,
            batched=[*[False] * len(held), *batched, False],
            structure=jax.tree.structure(outputs),
            axis_name=axis.name,
            # `vmap` would add these axes to a `shard_map` that has just been rid of them.
            mesh_axes=() if any(x.primitive.name == "shard_map" for x in all_equations(traced)) else mapping.mesh_axes,
            plain_bytes=plain_bytes,
        )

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
        factors = jax.tree.leaves([t for terms in self.terms for t in terms if not t.form.is_array])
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
        evaluate(self._invariant, env, ())
        return env

    @cached_property
    def _backward(self) -> list[Step]:
        """The steps that must wait for the seed."""
        steps, waiting = [], {self.graph.inputs[-1]}
        for step in self.graph.steps:
            if not waiting.isdisjoint(step.inputs):
                steps.append(step)
                waiting.update(step.outputs)
        return steps

    @cached_property
    def _residuals(self) -> list[Value]:
        """What the forward pass must save for those."""
        made = {self.graph.inputs[-1], *(v for step in self._backward for v in step.outputs)}
        needed = dict.fromkeys([*(v for step in self._backward for v in step.inputs), *jax.tree.leaves(self.terms)])
        return [v for v in needed if v not in made and v.constant is None]

    def forward(self, prepared: dict[Value, Any], batch: Sequence[Array], shared_outputs: int) -> Forward:
        """Runs a microbatch, of which `batch` holds the batched arguments, up to where it needs the seed.

        The last `shared_outputs` must be the same for all examples, and get no example axis.
        """
        graph, residuals = self.graph, self._residuals
        terms, others = self.structure.unflatten(graph.outputs)
        done = {*self._backward, *self._invariant}
        steps = [step for step in graph.steps if step not in done]

        def forward(*xs: Any) -> tuple[list[Any], list[Any]]:
            env = prepared | dict(zip(itertools.compress(graph.inputs, self.batched), xs, strict=True))
            found = evaluate(steps, env, [*residuals, *others])
            return found[: len(residuals)], found[len(residuals) :]

        def backward(saved: list[Array], seed: Any) -> list[Terms]:
            env = dict(zip([*residuals, graph.inputs[-1]], [*saved, seed], strict=True))
            found = evaluate(self._backward, env, jax.tree.leaves(terms))
            return jax.tree.unflatten(jax.tree.structure(terms), map(jnp.asarray, found))

        def mapped(fun: Callable[..., Any], in_axes: Any, out_axes: Any) -> Callable[..., Any]:
            return jax.vmap(fun, in_axes, out_axes, self.axis_name, len(batch[0]), self.mesh_axes or None)

        residual_axes = [0 if v in self.varying else None for v in residuals]
        other_axes = [0] * (len(others) - shared_outputs) + [None] * shared_outputs
        saved, outputs = mapped(forward, 0, (residual_axes, other_axes))(*batch)

        def pull(seed: Any) -> list[Terms]:
            """A seed is one number for all examples, or an array with an example axis."""
            found = mapped(backward, (residual_axes, 0 if jnp.ndim(seed) else None), example_axes(terms))(saved, seed)
            return _with_one_object_for_each_value(terms, found)

        return Forward(pull, outputs)
