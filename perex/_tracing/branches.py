"""The rule for `cond`: every branch runs, and each example keeps the results of its own.

`vmap` would do much the same, but only after it had copied every operand, weights included, for each example.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from perex._forms.base import Unfactorable
from perex._graphs.compat import with_inner_equations
from perex._graphs.graph import Step, Value, passed_in
from perex._tracing.interpreter import Choice, Interpreter

_USING_WEIGHTS = {"dot_general", "conv_general_dilated", "ragged_dot_general", "gather", "scatter-add"}


def cond_rule(run: Interpreter, step: Step) -> list[Any]:
    index, operands = step.inputs[0], step.inputs[1:]
    is_gradient = [run.is_wanted(v) and v in run.cotangents for v in step.outputs]
    if not _is_worth_opening(run, step, any(is_gradient)):
        raise Unfactorable
    results, varies = [], []  # both [branches][outputs]
    for number, graph in enumerate(step.branches):
        arrays, are_own = zip(*(_operand(run, v, index, number) for v in operands), strict=True)
        own = [inner for inner, is_own in zip(graph.inputs, are_own, strict=True) if is_own]
        varying = graph.dependents(own, collectives=True)
        cotangents = graph.dependents(passed_in(run.cotangents, operands, graph))
        results.append(Interpreter(graph, run.setting, varying, cotangents)(arrays, is_gradient))
        varies.append([v in varying for v in graph.outputs])
    which, outputs = jnp.asarray(run.array(index)), list[Any]()
    for i, v in enumerate(step.outputs):
        cases = [found[i] for found in results]
        if is_gradient[i]:
            outputs.append(tuple(term.kept_if(which == n) for n, terms in enumerate(cases) for term in terms))
        else:
            outputs.append(lax.select_n(which, *cases))
            run.choices[v] = Choice(index, cases, [flags[i] for flags in varies])
    return outputs


def _is_worth_opening(run: Interpreter, step: Step, has_gradient: bool) -> bool:
    names = {eqn.primitive.name for eqn in with_inner_equations(step)}
    if step.eqn.effects or len(step.inputs) == 1 or names.isdisjoint(_USING_WEIGHTS):
        return False
    if step.inputs[0] in run.varying and run.setting.storage.keeps_products:
        return True
    # No example takes the other branches, and in those a loop need not end nor a callback succeed.
    return has_gradient and names.isdisjoint({"while", "pure_callback"})


def _operand(run: Interpreter, v: Value, index: Value, branch: int) -> tuple[Any, bool]:
    """An operand as one branch sees it, and whether it differs between examples.

    The forward `cond` hands its weights to the backward one. Within one branch they are still shared.
    """
    choice = run.choices.get(v)
    if choice and choice.chooser is index:
        return choice.arrays[branch], choice.varies[branch]
    return run.array(v), v in run.varying
