"""Runs a gradient's graph, but leaves its last linear steps as sums of terms.

A backward sweep finds the *tail*: the steps that have a rule, and whose results lead only to the
gradients. A forward sweep then gives tail steps to their rules and runs all others as they are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.core import primitives as prims
from jax.lax import Precision

from perex._forms.base import Unfactorable
from perex._forms.outer import Outer
from perex._forms.sums import Terms, compact, materialise, tidy
from perex._forms.term import SUMMED, Term
from perex._mesh import manual_axes, vary
from perex._tracing.canonical import bind_for_loops
from perex._tracing.graph import KNOWN, Graph, Step, Value

_PASSING_ON = (prims.reduce_sum_p, prims.add_jaxvals_p, prims.pad_p)  # these are never the cause of a dense term


class Rule(NamedTuple):
    """`apply` returns each output's terms, or raises `Unfactorable` to run the step as it is."""

    apply: Callable[["Interpreter", Step], Sequence[Terms | Array]]
    linear: Callable[["Interpreter", Step], Sequence[int]]  # the operands that it can take as terms
    starts: bool  # whether it can make terms out of arrays alone


@dataclass
class Interpreter:
    graph: Graph
    rules: dict[Primitive, Rule]
    varying: set[Value]  # what differs between examples
    precision: Precision  # of the whole model, for the forms that come from no product
    rows_only: bool = False  # keep lookups as rows whatever their size, and nothing else
    examples: int = 1  # about how many will run at a time
    zeros: set[Value] = field(default_factory=set)
    env: dict[Value, Any] = field(default_factory=dict)
    readers: dict[Value, Step | None] = field(default_factory=dict)  # who needs a value as an array
    summed: set[Value] = field(default_factory=set)  # what the tail goes on to sum over some axes
    makers: dict[Value, Step] = field(default_factory=dict)

    def __call__(self, inputs: Sequence[Any], gradients: Sequence[bool]) -> list[Any]:
        """Returns terms for the outputs marked in `gradients`, and arrays for the others."""
        outputs, tail = list(zip(self.graph.outputs, gradients, strict=True)), self.find_tail(gradients)
        self.env.update(zip(self.graph.inputs, inputs, strict=True))
        for step in self.graph.steps:
            self.makers.update(dict.fromkeys(step.outputs, step))
            if step.primitive in (prims.broadcast_in_dim_p, prims.convert_element_type_p) or _is_marker(step):
                self.zeros.update(step.outputs if self.is_zero(step.inputs[0]) else ())
            self.env.update(zip(step.outputs, self._run(step, step in tail), strict=True))
        results = [self.finished(v) if gradient else self.array(v) for v, gradient in outputs]
        self.env = {}  # no tracer may outlive its trace
        return results

    def find_tail(self, gradients: Sequence[bool]) -> set[Step]:
        """Also fills in `readers` and `summed`."""
        self.readers = {v: None for v, gradient in zip(self.graph.outputs, gradients, strict=True) if not gradient}
        tail = set()
        for step in reversed(self.graph.steps):
            rule = self.rules.get(step.primitive)
            linear: Sequence[int] = ()
            if rule and any(map(self.is_wanted, step.outputs)) and all(v.nbytes for v in step.inputs):
                tail.add(step)
                linear = rule.linear(self, step)
                if step.primitive is prims.reduce_sum_p or not self.summed.isdisjoint(step.outputs):
                    self.summed.update(step.inputs[i] for i in linear)
            self.readers.update((v, step) for i, v in enumerate(step.inputs) if i not in linear)
        return tail

    def _run(self, step: Step, in_tail: bool) -> Sequence[Any]:
        factored = any(map(self.is_factored, step.inputs))
        if in_tail and (factored or self.rules[step.primitive].starts):
            try:
                return self.rules[step.primitive].apply(self, step)
            except Unfactorable:
                pass
        outputs = bind_for_loops(step, [self.array(v) for v in step.inputs], self.examples)
        return [(Term.of(x, reason=self.broken_by(step)),) for x in outputs] if factored and in_tail else outputs

    def is_wanted(self, v: Value) -> bool:
        """Whether nothing needs `v` as an array."""
        return v not in self.readers and v.nbytes > 0 and jnp.issubdtype(v.aval.dtype, jnp.inexact)

    def is_factored(self, v: Value) -> bool:
        return isinstance(self.env.get(v), tuple)

    def is_zero(self, v: Value) -> bool:
        return v in self.zeros or (isinstance(v.constant, KNOWN) and not v.shape and bool(v.constant == 0))

    def array(self, v: Value) -> Any:
        if not self.is_factored(v):
            return self.env.get(v, v.constant)
        dense = materialise(tidy(self.env[v]), v.shape, v.aval.dtype).astype(v.aval.dtype)
        return vary(dense, manual_axes([v.aval]))

    def terms(self, v: Value) -> Terms:
        if self.is_factored(v):
            return self.env[v]
        if self.is_zero(v) or not v.nbytes:
            return ()
        return (Term.of(jnp.asarray(self.array(v)), shared=v not in self.varying, reason=self.why_dense(v)),)

    def finished(self, v: Value) -> Terms:
        terms = tidy(self._with_precision(self.terms(v)))
        return terms if self.rows_only else self._with_precision(compact(terms))

    def _with_precision(self, terms: Terms) -> Terms:
        return tuple(
            term if isinstance(term.form, Outer) else replace(term, form=replace(term.form, precision=self.precision))
            for term in terms
        )

    def broken_by(self, step: Step) -> str:
        return f"`{step.primitive.name}` at {step.where()} does not keep the factors apart"

    def why_dense(self, v: Value) -> str:
        """Follows an array back through the tail to the step that made it dense."""
        while step := self.makers.get(v):
            size = math.prod(v.shape)
            if step.primitive is prims.reduce_sum_p and math.prod(step.inputs[0].shape) > size:
                return SUMMED
            if (reader := self.readers.get(v)) and step.primitive in self.rules:
                return f"`{reader.primitive.name}` at {reader.where()} needs it as an array"
            rule = self.rules.get(step.primitive)
            sources = [x for x in step.inputs if x in self.varying and math.prod(x.shape) == size]
            sources = [x for x in sources if not self.is_zero(x)]
            makes_terms = rule and rule.starts and step.primitive not in _PASSING_ON
            if not rule or makes_terms or not sources or step.primitive is prims.mul_p:
                verb = "is used densely by" if rule else "has no factored form through"
                return f"{verb} `{step.primitive.name}` at {step.where()}"
            v = sources[0]
        return "passed through unchanged"


def _is_marker(step: Step) -> bool:
    """Steps that only change a value's sharding type. JAX exports no objects for them."""
    return step.primitive.name in ("pvary", "reshard")
