"""The rule for `scan`: the body's factors leave the loop as stacked outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._analysis.accumulators import accumulators
from perex._forms.sums import Terms, notes
from perex._forms.term import Term
from perex._graphs.compat import constants, scan_counts
from perex._graphs.graph import Graph, Step, Value, dependents_in_scan, inline, passed_in, scan_parts
from perex._graphs.simplify import views_of, without_repeats
from perex._mesh import zeros
from perex._numerics import Static, wide_dtype
from perex._tracing.interpreter import Interpreter

_WIDE_STEP = 32  # positions from which one step's matmul takes longer than adding its result to a total


def linear_operands(run: Interpreter, step: Step) -> list[int]:
    """The sums that a loop or a branch adds to, and that nothing needs as arrays."""
    return [i for i, output in step.remembered(accumulators).items() if run.is_wanted(step.outputs[output])]


class _Outputs(NamedTuple):
    """The numbers of a scan's outputs, by what becomes of them."""

    carried: list[int]  # ordinary carries
    summed: list[int]  # carries that add up the gradient of a weight that all steps use
    stacked: list[int]  # ordinary stacked arrays
    layered: list[int]  # stacked gradients, of a weight that each step has its own of
    measured: list[int]  # the same, where only their norms leave the loop

    @classmethod
    def of(cls, run: Interpreter, step: Step) -> "_Outputs":
        n_consts, n_carry = scan_counts(step.params)
        summed = [i - n_consts for i in linear_operands(run, step)]
        found = cls([i for i in range(n_carry) if i not in summed], summed, [], [], [])
        for i, v in list(enumerate(step.outputs))[n_carry:]:
            is_measured = run.setting.storage.layer_norms and v in run.same_norm
            (found.stacked if not run.is_wanted(v) else found.measured if is_measured else found.layered).append(i)
        return found


class _State(NamedTuple):
    """What the new loop carries, by the number of the old loop's output."""

    carry: dict[int, Array]
    totals: dict[int, Array]  # the sum of the terms that are not worth stacking


class _Emitted(NamedTuple):
    """What each step of the new loop puts out, by the number of the old loop's output."""

    results: dict[int, Any]  # arrays, terms or norms
    total_notes: dict[int, Static]  # for the totals that anything was added to


def scan_rule(run: Interpreter, step: Step) -> list[Terms | Array]:
    """A weight that each step has its own of gains an axis; one that all steps use gains positions."""
    outputs, operands = _Outputs.of(run, step), scan_parts(step, step.inputs)
    start = _State(
        {i: run.array(operands.carry[i]) for i in outputs.carried},
        {i: zeros(step.outputs[i].aval, wide_dtype(step.outputs[i].aval.dtype)) for i in outputs.summed},
    )
    end, emitted = _lean_scan(_body(run, step, outputs), start, list(map(run.array, operands.sliced)), step.params)
    results: dict[int, Any] = end.carry | {i: emitted.results[i] for i in outputs.stacked}
    for i in outputs.layered:
        results[i] = tuple(term.stack() for term in emitted.results[i])
    for i in outputs.measured:
        results[i], run.replaced[run.same_norm[step.outputs[i]]] = (), (Term.of(emitted.results[i]),)
    for i in outputs.summed:
        total = [Term.of(end.totals[i], emitted.total_notes[i].value)] if i in emitted.total_notes else []
        results[i] = (*run.terms(operands.carry[i]), *(term.fold() for term in emitted.results[i]), *total)
    return [results[i] for i in range(len(step.outputs))]


Body = Callable[[_State, list[Array]], tuple[_State, _Emitted]]


def _body(run: Interpreter, step: Step, outputs: _Outputs) -> Body:
    graph, storage = step.body, run.setting.storage
    carry_inputs = scan_parts(step, graph.inputs).carry
    varying = graph.dependents([*passed_in(run.varying, step.inputs, graph), *carry_inputs], collectives=True)
    cotangents = dependents_in_scan(step, run.cotangents)
    known_zeros = passed_in(set(filter(run.is_zero, step.inputs)), step.inputs, graph).difference(carry_inputs)
    is_gradient = [i not in (*outputs.carried, *outputs.stacked) for i in range(len(graph.outputs))]
    fixed = list(map(run.array, scan_parts(step, step.inputs).constants))

    def body(state: _State, slices: list[Array]) -> tuple[_State, _Emitted]:
        complete = {graph.outputs[i] for i in outputs.measured}
        inner = Interpreter(graph, run.setting, varying, cotangents, set(known_zeros), complete)
        carry = [state.carry.get(i, ()) for i in range(len(carry_inputs))]  # a sum starts each step with no terms
        found = inner([*fixed, *carry, *slices], is_gradient)
        emitted, totals = _Emitted({i: found[i] for i in (*outputs.stacked, *outputs.layered)}, {}), dict(state.totals)
        if outputs.measured and storage.layer_norms:
            norms = storage.layer_norms([found[i] for i in outputs.measured])
            emitted.results.update(zip(outputs.measured, norms, strict=True))
        for i in outputs.summed:
            stacks = [_stacks_well(term, step.params["length"], storage.compacts) for term in found[i]]
            emitted.results[i] = tuple(term for term, flag in zip(found[i], stacks, strict=True) if flag)
            if rest := [term for term, flag in zip(found[i], stacks, strict=True) if not flag]:
                emitted.total_notes[i] = Static(notes(rest))
                totals[i] += jnp.asarray(sum(term.dense() for term in rest), totals[i].dtype)
        return _State({i: found[i] for i in outputs.carried}, totals), emitted

    return body


def _stacks_well(term: Term, steps: int, compacts: bool) -> bool:
    """Whether keeping the term of every step beats adding it to a running total."""
    if not term.is_plain:
        return False
    if term.form.is_lookup or (term.form.has_factors and not compacts):
        return True
    entries = math.prod(term.layout.shape)
    # Narrow steps, as an RNN's are, are much quicker to multiply out together afterwards.
    return term.size * (steps if term.form.positions >= _WIDE_STEP else 1) < entries


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Recipe:
    """How to make all that a loop emits from the few arrays that it stacks."""

    structure: Any
    wanted: list[Value]  # one for each emitted array, with repeats
    stacked: list[Value]  # the distinct ones that the loop computes
    views: Graph  # from the loop's sliced inputs to the other distinct ones

    def finish(self, stacked: list[Array], sliced: list[Array]) -> _Emitted:
        found = {v: x.reshape(x.shape[0], *v.shape) for v, x in zip(self.stacked, stacked, strict=True)}
        if self.views.outputs:
            found.update(zip(self.views.outputs, jax.vmap(self.views)(*sliced), strict=True))
        return self.structure.unflatten(found[v] for v in self.wanted)


def _lean_scan(body: Body, start: _State, sliced: list[Array], options: dict[str, Any]) -> tuple[_State, _Emitted]:
    """`lax.scan`, which stacks equal results once, and takes those that are its inputs from `sliced`.

    Weights that read one input or feed one sum have equal factors, and an RNN's inputs are factors.
    """
    state_structure: Any = jax.tree.structure(start)
    carried = state_structure.num_leaves

    def step(state: _State, slices: list[Array]) -> tuple[_State, Any]:
        jaxpr, (_, emitted) = jax.make_jaxpr(body, return_shape=True)(state, slices)
        graph = without_repeats(inline(jaxpr, constants_as_inputs=True))
        ends, wanted = graph.outputs[:carried], graph.outputs[carried:]
        slice_inputs = graph.inputs[len(graph.inputs) - len(slices) :]
        views, distinct = views_of(graph, slice_inputs), dict.fromkeys(wanted)
        view_steps = [s for s in graph.steps if not views.keys().isdisjoint(s.outputs)]
        view_graph = Graph(slice_inputs, view_steps, [v for v in distinct if v in views])
        recipe = _Recipe(jax.tree.structure(emitted), wanted, [v for v in distinct if v not in views], view_graph)
        lean = Graph(graph.inputs, graph.steps, ends + recipe.stacked)
        outputs = lean(*constants(jaxpr), *jax.tree.leaves((state, slices)))
        # XLA cancels the transposes that `vmap` and the statistics put after the loop, but not across axes of length 1.
        return state_structure.unflatten(outputs[:carried]), (list(map(jnp.squeeze, outputs[carried:])), recipe)

    end, (stacked, recipe) = lax.scan(step, start, sliced, options["length"], options["reverse"], options["unroll"])
    return end, recipe.finish(stacked, sliced)
