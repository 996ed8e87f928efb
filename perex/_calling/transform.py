"""Turns a function and a job into the function that users call."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.call import Call, Convention
from perex._calling.checks import Checked, check
from perex._calling.job import Job
from perex._calling.plan import Plan
from perex._forms.factored import is_factored
from perex._forms.provenance import Source, remember
from perex._mesh import with_automatic_axes
from perex._numerics import PyTree, usual_promotion
from perex._tracing.staging import run_tuned

_run_cached = jax.jit(lambda plan, *xs: plan.run(*xs), static_argnums=0)

# For each function, the plans that passed `check`, so that un-jitted calls check once.
_CHECKED: WeakKeyDictionary[Any, dict[int, Checked]] = WeakKeyDictionary()


@usual_promotion
def compiled(plan: Any, *xs: PyTree) -> Any:
    """`plan.run(*xs)` under `jit`, which also drops the dense gradients that the cut left unused.

    An un-jitted call traces the user's function afresh, as `jax.grad` does, and then reuses the code
    of an equal plan. A plan that may hold tracers or be differentiated is not kept.
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(xs)):
        return run_tuned(jax.jit(lambda *ys: plan.run(*ys)), *xs)
    return run_tuned(functools.partial(_run_cached, plan), *xs)


class Engine:
    """Runs one job on one function."""

    def __init__(self, how: Convention, job: Job) -> None:
        self.how, self.job = how, job
        self._checked = _CHECKED.setdefault(how.fun, {}) if isinstance(how.fun, FunctionType) else {}

    def plan(self, call: Call, key: Array | None = None) -> tuple[Plan, list[Any], Checked]:
        """The plan, the arrays that the function closes over, and what checking the function found."""
        try:
            plan, constants = Plan.of(call, self.job, key)
        except Exception:
            check(call, is_loss=self.job.is_loss)  # usually knows the cause
            raise
        seen = hash((plan, self.how.keep_batch_dim, self.how.assume_independent, call.arguments.settings()))
        if seen not in self._checked:
            plan.check_collectives()
            self._checked[seen] = check(call, is_loss=self.job.is_loss)
        return plan, constants, self._checked[seen]

    def __call__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *operands: PyTree,
        key: Array | None = None,
        unbatched: Iterable[int] = (),
    ) -> tuple[PyTree, Array, PyTree]:
        """Returns the job's result, and each example's output and aux."""
        call = Call(self.how, args, kwargs, unbatched)
        sources: list[Source] = []

        @with_automatic_axes
        def run(arrays: list[Any], mask: Array | None, operands: PyTree, key: Array | None) -> Any:
            plan, constants, checked = self.plan(call, key)
            arrays = [*constants, *arrays, *([] if key is None else [key])]
            result, values, aux, state = compiled(plan, arrays, mask, operands)
            aux = [jnp.squeeze(x, [i + 1 for i in axes]) for x, axes in zip(aux, checked.aux_axes, strict=True)]
            changes = {i: x for (i, _), x in zip(plan.state, state, strict=True)}
            sources.append(Source(checked.pooling, self.how.axis_name is not None))
            return result, values, jax.tree.structure(plan.types[2]).unflatten(aux), changes

        result, values, aux, changes = run([slot.value for slot in call.slots], call.mask, operands, key)
        call.arguments.update(changes)
        return _labelled(result, sources[0]) if self.job.keeps else result, values, aux


def _labelled(gradients: PyTree, source: Source) -> PyTree:
    """Lets the optimizers see what kind of loss the gradients are of."""

    def label(x: Any) -> Any:
        if is_factored(x):
            return replace(x, source=source)
        if source != Source():
            remember(x, source)
        return x

    return jax.tree.map(label, gradients, is_leaf=is_factored)


def named_after(fun: Callable[..., Any], wrapper: Callable[..., Any], **attributes: Any) -> Callable[..., Any]:
    """Gives `wrapper` the name of `fun`, for profiles and error messages, and some attributes."""
    functools.update_wrapper(wrapper, fun, assigned=("__name__", "__qualname__"), updated=())
    del wrapper.__wrapped__  # the signature differs: it takes example_mask
    vars(wrapper).update(attributes)
    return wrapper


def transform(
    how: Convention,
    job: Job,
    *operands: PyTree,
    then: Callable[[PyTree], PyTree] = lambda result: result,
    with_values: bool = False,
    combine: str | None = None,
) -> Callable[..., Any]:
    """`then` takes the whole batch's result. `combine` tells `accumulate` how batches add up."""
    engine = Engine(how, job)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        result, values, aux = engine(args, kwargs, *operands)
        if with_values:
            return ((values, aux) if how.has_aux else values), then(result)
        return (then(result), aux) if how.has_aux else then(result)

    return named_after(how.fun, transformed, perex_combine=combine, perex_has_aux=how.has_aux)
