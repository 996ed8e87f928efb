"""The rule for `scan`: the body's factors leave the loop as stacked outputs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import primitives as prims

from perex._forms.shared import Shared
from perex._forms.sums import Terms, notes
from perex._forms.term import Term
from perex._mesh import zeros
from perex._numerics import wide_dtype
from perex._tracing.compat import opened, scan_counts
from perex._tracing.graph import Graph, Step, Value, inline
from perex._tracing.interpreter import Interpreter
from perex._tracing.simplify import views_of, without_repeats


def _accumulators(step: Step) -> list[int]:
    """The carries that the body only ever adds to."""
    body, (n_consts, n_carry) = step.body, scan_counts(step.params)
    return [i for i in range(n_carry) if _only_added(body, body.inputs[n_consts + i], i)]


def _only_added(body: Graph, v: Value, output: int) -> bool:
    for step in body.steps:
        if v not in step.inputs:
            continue
        at = step.inputs.index(v)
        if v in body.outputs or sum(s.inputs.count(v) for s in body.steps) > 1:
            return False
        if step.primitive is prims.add_jaxvals_p or (step.primitive is prims.scatter_add_p and at == 0):
            v = step.outputs[0]
        elif step.primitive is prims.scan_p and (i := at - scan_counts(step.params)[0]) in _accumulators(step):
            v = step.outputs[i]
        else:
            return False
    return [i for i, out in enumerate(body.outputs) if out is v] == [output]


def linear_operands(run: Interpreter, step: Step) -> list[int]:
    n_consts, _ = scan_counts(step.params)
    return [n_consts + i for i in _accumulators(step) if run.is_wanted(step.outputs[i])]


def scan_rule(run: Interpreter, step: Step) -> list[Terms | Array]:
    """A weight that each step has its own of gains an axis; one that all steps use gains positions."""
    p, body = step.params, step.body
    n_consts, n_carry = scan_counts(p)
    sums = [i - n_consts for i in linear_operands(run, step)]
    carried = [i for i in range(n_carry) if i not in sums]
    stacked = range(n_carry, len(step.outputs))
    wanted = [i in sums or (i in stacked and run.is_wanted(v)) for i, v in enumerate(step.outputs)]
    is_carry = range(n_consts, n_consts + n_carry)
    operands = list(enumerate(zip(body.inputs, step.inputs, strict=True)))
    varying = body.dependents(
        (inner for i, (inner, outer) in operands if outer in run.varying or i in is_carry), collectives=True
    )
    known_zeros = {inner for i, (inner, outer) in operands if i not in is_carry and run.is_zero(outer)}
    consts = [run.array(v) for v in step.inputs[:n_consts]]
    seen: dict[Any, Any] = {}  # what tracing the body finds out

    def loop(state: Any, xs: list[Array]) -> tuple[Any, Any]:
        carry, totals = state
        inner = Interpreter(body, run.rules, varying, run.precision, run.rows_only, run.examples, set(known_zeros))
        outputs = inner([*consts, *(carry.get(i, ()) for i in range(n_carry)), *xs], wanted)
        emitted = {i: outputs[i] for i in stacked}
        for i in sums:
            emitted[i] = tuple(term for term in outputs[i] if _stacks_well(term))
            if rest := [term for term in outputs[i] if not _stacks_well(term)]:
                seen[i] = notes(rest)
                totals[i] += sum(term.dense() for term in rest).astype(totals[i].dtype)  # type: ignore[union-attr]
        return ({i: outputs[i] for i in carried}, totals), emitted

    start = (
        {i: run.array(step.inputs[n_consts + i]) for i in carried},
        {i: zeros(step.outputs[i].aval, wide_dtype(step.outputs[i].aval.dtype)) for i in sums},
    )
    xs = [run.array(v) for v in step.inputs[n_consts + n_carry :]]
    (results, totals), emitted = _lean_scan(loop, start, xs, p["length"], p["reverse"], p["unroll"])
    for i in stacked:
        results[i] = tuple(term.stack() for term in emitted[i]) if wanted[i] else emitted[i]
    for i in sums:
        dense = (Term.of(totals[i], **seen[i]),) if i in seen else ()
        results[i] = (*run.terms(step.inputs[n_consts + i]), *(term.fold() for term in emitted[i]), *dense)
    return [results[i] for i in range(len(step.outputs))]


def _lean_scan(body: Callable[[Any, list[Array]], tuple[Any, Any]], start: Any, xs: list[Array], *options: Any) -> Any:
    """`lax.scan`, which stacks equal results once, and takes those that are its inputs from `xs`.

    Weights that read one input or feed one sum have equal factors, and an RNN's inputs are factors.
    """
    finish: Any = None

    def step(state: Any, x: list[Array]) -> tuple[Any, list[Array]]:
        nonlocal finish
        jaxpr, (state_type, results) = jax.make_jaxpr(body, return_shape=True)(state, x)
        graph = without_repeats(inline(jaxpr, constants_as_inputs=True))
        carry: Any = jax.tree.structure(state_type)
        ends, wanted = graph.outputs[: carry.num_leaves], graph.outputs[carry.num_leaves :]
        slices = graph.inputs[len(graph.inputs) - len(x) :]
        views = views_of(graph, slices)
        kept, taken = (list(dict.fromkeys(v for v in wanted if (v in views) == kind)) for kind in (False, True))

        def finish(stacked: list[Array]) -> Any:
            steps = [s for s in graph.steps if not views.keys().isdisjoint(s.outputs)]
            again = jax.vmap(Graph(slices, steps, taken))(*xs) if taken else []
            stacked = [x.reshape(len(x), *v.shape) for x, v in zip(stacked, kept, strict=True)]
            found = dict(zip(kept + taken, stacked + again, strict=True))
            return jax.tree.unflatten(jax.tree.structure(results), [found[v] for v in wanted])

        outputs = Graph(graph.inputs, graph.steps, ends + kept)(*opened(jaxpr)[1], *jax.tree.leaves((state, x)))
        # XLA cancels the transposes that `vmap` and the statistics put after the loop, but not across axes of length 1.
        return carry.unflatten(outputs[: len(ends)]), list(map(jnp.squeeze, outputs[len(ends) :]))

    end, stacked = lax.scan(step, start, xs, *options)
    return end, finish(stacked)


def _stacks_well(term: Term) -> bool:
    """Whether keeping the term of every step beats adding it to a running total."""
    plain = term.shared is None and not isinstance(term.form, Shared)
    return plain and (term.form.name == "rows" or term.cost < math.prod(term.layout.shape))
