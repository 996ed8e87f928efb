"""The rule for `cond`: the result holds the terms of every branch, and those of the branches not taken are zero."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._analysis.accumulators import accumulators
from perex._forms.base import Unfactorable
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._graphs.compat import constants, with_inner_equations
from perex._graphs.graph import Step, inline, passed_in
from perex._mesh import zeros
from perex._tracing.interpreter import Choice, Interpreter
from perex._tracing.scan import linear_operands

_USING_WEIGHTS = {"dot_general", "conv_general_dilated", "ragged_dot_general", "gather", "scatter-add"}


class _Branch(NamedTuple):
    run: Callable[[], list[Any]]  # gives terms for the gradients, and arrays for the other outputs
    varies: list[bool]  # for each output


def cond_rule(run: Interpreter, step: Step) -> list[Any]:
    index = step.inputs[0]
    summed = {step.remembered(accumulators)[i]: i for i in linear_operands(run, step)}  # an output's operand
    is_gradient = [i in summed or (run.is_wanted(v) and v in run.cotangents) for i, v in enumerate(step.outputs)]
    by_example = index in run.varying and run.setting.storage.keeps_products
    uses_weights = any(eqn.primitive.name in _USING_WEIGHTS for eqn in with_inner_equations(step))
    if step.eqn.effects or not uses_weights or not (by_example or any(is_gradient)):
        raise Unfactorable
    branches = [_branch(run, step, number, is_gradient) for number in range(len(step.branches))]
    which = jnp.asarray(run.array(index))
    outputs = _all_branches(run, step, which, branches) if by_example else _one_branch(which, branches)
    for output, operand in summed.items():
        outputs[output] = run.terms(step.inputs[operand]) + outputs[output]
    return outputs


def _branch(run: Interpreter, step: Step, number: int, is_gradient: list[bool]) -> _Branch:
    graph, linear = step.branches[number], linear_operands(run, step)
    operands, own = list[Any](), []
    for place, (v, inner) in enumerate(zip(step.inputs[1:], graph.inputs, strict=True), 1):
        # The forward `cond` hands its weights to the backward one. Within one branch they are still shared.
        choice = run.choices.get(v)
        if choice and choice.chooser is step.inputs[0]:
            x, varies = choice.arrays[number], choice.varies[number]
        else:
            x, varies = () if place in linear else run.array(v), v in run.varying
        operands.append(x)
        own += [inner] if varies else []
    varying = graph.dependents(own, collectives=True)
    cotangents = graph.dependents(passed_in(run.cotangents, step.inputs[1:], graph))

    def results() -> list[Any]:
        found = Interpreter(graph, run.setting, varying, cotangents)(operands, is_gradient)
        return [tuple(map(_with_own_arrays, x)) if flag else x for x, flag in zip(found, is_gradient, strict=True)]

    return _Branch(results, [v in varying for v in graph.outputs])


def _with_own_arrays(term: Term) -> Term:
    """What examples share cannot be zero for just some of them."""
    return term if term.is_plain else Term.of(term.dense(), term.notes)


def _all_branches(run: Interpreter, step: Step, which: Array, branches: list[_Branch]) -> list[Any]:
    """Each example keeps the results of its own. `vmap` would do the same, but first copy the weights for each."""
    outputs: list[Any] = []
    for i, cases in enumerate(zip(*(branch.run() for branch in branches), strict=True)):
        if isinstance(cases[0], tuple):
            outputs.append(tuple(term.kept_if(which == n) for n, terms in enumerate(cases) for term in terms))
        else:
            outputs.append(lax.select_n(which, *cases))
            run.choices[step.outputs[i]] = Choice(step.inputs[0], list(cases), [x.varies[i] for x in branches])
    return outputs


def _one_branch(which: Array, branches: list[_Branch]) -> list[Any]:
    """All examples take the same branch, so no other has to run."""
    traces = [jax.make_jaxpr(branch.run, return_shape=True)() for branch in branches]

    def blank(terms: Terms) -> Terms:
        return tuple(term.edited(lambda form: form.zeros()) for term in jax.tree.map(zeros, terms))

    def taken(number: int) -> list[Any]:
        jaxpr, types = traces[number]
        results = jax.tree.unflatten(
            jax.tree.structure(types), inline(jaxpr, constants_as_inputs=True)(*constants(jaxpr))
        )
        for i, own in enumerate(results):
            if isinstance(own, tuple):
                results[i] = sum((own if n == number else blank(other[i]) for n, (_, other) in enumerate(traces)), ())
        return results

    return lax.switch(which, [partial(taken, number) for number in range(len(branches))])
