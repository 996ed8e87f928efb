"""Runs a gradient's graph, but leaves its last linear steps as sums of terms.

A backward sweep finds the *tail*: the steps that have a rule, and whose results lead only to the
gradients. A forward sweep then gives tail steps to their rules and runs all others as they are.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import primitives as prims
from jax.lax import Precision

from perex._forms.base import Notes, Unfactorable
from perex._forms.sums import Terms, compact, materialise, tidy
from perex._forms.term import SUMMED, Term
from perex._graphs.graph import KNOWN, Graph, Step, Value, nominal
from perex._mesh import manual_axes, vary
from perex._tracing.canonical import Mapping, bind_for_mapping
from perex._tracing.storage import Storage

_PASSING_ON = (prims.reduce_sum_p, prims.add_jaxvals_p, prims.pad_p)  # these are never the cause of a dense term
_KEEPING_NORM = (
    prims.transpose_p, prims.reshape_p, prims.squeeze_p, prims.copy_p, prims.sharding_constraint_p,
    prims.convert_element_type_p,
)  # fmt: skip


class Rule(NamedTuple):
    """`apply` returns each output's terms, or raises `Unfactorable` to run the step as it is."""

    apply: Callable[["Interpreter", Step], Sequence[Terms | Array]]
    linear: Callable[["Interpreter", Step], Sequence[int]]  # the operands that it can take as terms
    starts: bool  # whether it can make terms out of arrays alone
    runs_everywhere: bool = False  # whether it also takes steps outside the tail


class Setting(NamedTuple):
    """What holds for a gradient's graph, and for all graphs within it."""

    rules: dict[str, Rule]  # by the primitive's name
    storage: Storage
    precision: Precision  # of the whole model, for the forms that come from no product
    mapping: Mapping


class Choice(NamedTuple):
    """The result of a `cond`, with what each branch gave for it."""

    chooser: Value  # the index of the branch
    arrays: list[Any]
    varies: list[bool]


@dataclass
class Interpreter:
    graph: Graph
    setting: Setting
    varying: set[Value]  # what differs between examples
    cotangents: set[Value]  # what the backward pass computes from the output's cotangent
    zeros: set[Value] = field(default_factory=set)
    # The outputs that are all of a parameter's gradient, so that nothing will be added to them.
    complete: set[Value] = field(default_factory=set)

    # Found by the backward sweep.
    readers: dict[Value, Step | None] = field(default_factory=dict)  # who needs a value as an array
    summed: set[Value] = field(default_factory=set)  # what the tail goes on to sum over some axes
    same_norm: dict[Value, Value] = field(default_factory=dict)  # the complete output that only rearranges a value

    # Found by the forward sweep.
    env: dict[Value, Any] = field(default_factory=dict)
    makers: dict[Value, Step] = field(default_factory=dict)
    choices: dict[Value, Choice] = field(default_factory=dict)
    replaced: dict[Value, Terms] = field(default_factory=dict)  # complete outputs, by the norms of their layers

    def __call__(self, inputs: Sequence[Any], gradients: Sequence[bool]) -> list[Any]:
        """Returns terms for the outputs marked in `gradients`, and arrays for the others."""
        tail = self.find_tail(gradients)
        self.env.update(zip(self.graph.inputs, inputs, strict=True))
        for step in self.graph.steps:
            self.makers.update(dict.fromkeys(step.outputs, step))
            if _keeps_zeros(step) and self.is_zero(step.inputs[0]):
                self.zeros.update(step.outputs)
            self.env.update(zip(step.outputs, self._run(step, step in tail), strict=True))
        outputs = zip(self.graph.outputs, gradients, strict=True)
        results = [self.finished(v) if is_gradient else self.array(v) for v, is_gradient in outputs]
        self.env, self.choices, self.replaced = {}, {}, {}  # no tracer may outlive its trace
        return results

    def find_tail(self, gradients: Sequence[bool]) -> set[Step]:
        """The backward sweep."""
        graph, tail = self.graph, set()
        self.readers = {v: None for v, is_gradient in zip(graph.outputs, gradients, strict=True) if not is_gradient}
        uses = Counter([*graph.outputs, *(v for step in graph.steps for v in step.inputs)])
        self.same_norm = {v: v for v in self.complete if uses[v] == 1}
        for step in reversed(graph.steps):
            rule = self.setting.rules.get(step.primitive.name)
            linear: Sequence[int] = ()
            if rule and any(map(self.is_wanted, step.outputs)) and all(v.nbytes for v in step.inputs):
                tail.add(step)
                linear = rule.linear(self, step)
                if step.primitive is prims.reduce_sum_p or not self.summed.isdisjoint(step.outputs):
                    self.summed.update(step.inputs[i] for i in linear)
                if _keeps_norm(step) and step.outputs[0] in self.same_norm and uses[step.inputs[0]] == 1:
                    self.same_norm[step.inputs[0]] = self.same_norm[step.outputs[0]]
            self.readers.update((v, step) for i, v in enumerate(step.inputs) if i not in linear)
        return tail

    def _run(self, step: Step, in_tail: bool) -> Sequence[Any]:
        rule, is_factored = self.setting.rules.get(step.primitive.name), any(map(self.is_factored, step.inputs))
        if rule and (rule.runs_everywhere or (in_tail and (is_factored or rule.starts))):
            try:
                return rule.apply(self, step)
            except Unfactorable:
                pass
        outputs = bind_for_mapping(step, [self.array(v) for v in step.inputs], self.setting.mapping)
        if is_factored and in_tail:
            return [(Term.of(x, self.broken_by(step)),) for x in outputs]
        return outputs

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
        x, reason = jnp.asarray(self.array(v)), self.why_dense(v)
        return (Term.of(x, Notes(reason=reason)) if v in self.varying else Term.of_shared(x, reason),)

    def finished(self, v: Value) -> Terms:
        """The terms of an output, stored as the job wants them."""
        terms = self._with_precision(self.replaced.get(v) or self.terms(v))
        terms = tidy(terms, aligns=self.setting.storage.keeps_products)
        return self._with_precision(compact(terms)) if self.setting.storage.compacts else terms

    def _with_precision(self, terms: Terms) -> Terms:
        """A product already has that of its own step."""
        precision = self.setting.precision
        return tuple(t if t.form.is_product else replace(t, form=replace(t.form, precision=precision)) for t in terms)

    def broken_by(self, step: Step) -> Notes:
        return Notes(reason=f"`{step.primitive.name}` at {step.where()} does not keep the factors apart")

    def why_dense(self, v: Value) -> str:
        """Follows an array back through the tail to the step that made it dense."""
        while step := self.makers.get(v):
            size = math.prod(nominal(v.shape))
            if step.primitive is prims.reduce_sum_p and math.prod(nominal(step.inputs[0].shape)) > size:
                return SUMMED
            if (reader := self.readers.get(v)) and step.primitive.name in self.setting.rules:
                if size in nominal(v.shape) and reader.primitive is prims.dot_general_p:
                    return SUMMED  # a bias at one position, whose cotangent is also a factor of the layer's weight
                return f"`{reader.primitive.name}` at {reader.where()} needs it as an array"
            rule = self.setting.rules.get(step.primitive.name)
            sources = [x for x in step.inputs if x in self.varying and math.prod(x.shape) == size]
            sources = [x for x in sources if not self.is_zero(x)]
            makes_terms = rule and rule.starts and step.primitive not in _PASSING_ON
            if not rule or makes_terms or not sources or step.primitive is prims.mul_p:
                verb = "is used densely by" if rule else "has no factored form through"
                return f"{verb} `{step.primitive.name}` at {step.where()}"
            v = sources[0]
        return "passed through unchanged"


def _keeps_zeros(step: Step) -> bool:
    """The last two only change a value's sharding type. JAX exports no objects for them."""
    return step.primitive.name in ("broadcast_in_dim", "convert_element_type", "pvary", "reshard")


def _keeps_norm(step: Step) -> bool:
    """A cast does so, unless it takes a real part or rounds to 8 bits."""
    if step.primitive not in _KEEPING_NORM:
        return False
    before, after = step.inputs[0].aval.dtype, step.outputs[0].aval.dtype
    return before == after or (jnp.issubdtype(before, jnp.floating) and after.itemsize > 1)
