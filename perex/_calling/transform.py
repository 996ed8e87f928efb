"""Turns a function and a job into the function that users call."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.call import Call, Convention
from perex._calling.checks import Checked, check
from perex._calling.combining import CONCATENATE, Combiner
from perex._calling.cotangents import LOSS
from perex._calling.example import ExampleTrace
from perex._calling.job import Job
from perex._calling.microbatch import Microbatch
from perex._calling.plan import Outcome, Plan
from perex._forms.base import static
from perex._forms.factored import is_factored
from perex._forms.provenance import Source, remember
from perex._graphs.compat import constants, without_constants
from perex._graphs.fingerprint import Code, fingerprint
from perex._graphs.staging import run_tuned
from perex._mesh import sharded_like, with_automatic_axes
from perex._numerics import PyTree, Static, usual_promotion
from perex._tracing.storage import ARRAYS

_run_cached = jax.jit(lambda plan, *xs: plan.run(*xs), static_argnums=0)

# For each function, the plans that passed `check`, so that un-jitted calls check once.
_CHECKED: WeakKeyDictionary[Any, dict[int, Checked]] = WeakKeyDictionary()


@usual_promotion
def compiled(plan: Any, *xs: PyTree, afresh: bool = False) -> Any:
    """`plan.run(*xs)` under `jit`, which also drops the dense gradients that the cut left unused.

    An un-jitted call traces the user's function afresh, as `jax.grad` does, and then reuses the code
    of an equal plan. A plan that may hold tracers or be differentiated is not kept.
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(xs)):
        return run_tuned(jax.jit(lambda *ys: plan.run(*ys)), *xs)
    return run_tuned(functools.partial(_run_traced_afresh if afresh else _run_cached, plan), *xs)


def _run_traced_afresh(plan: Any, *xs: PyTree) -> Any:
    """The user's own statistic may read globals that have changed, or close over tracers."""
    jaxpr, types = jax.make_jaxpr(plan.run, return_shape=True)(*xs)
    code, arrays = Code(fingerprint(jaxpr), without_constants(jaxpr)), [*constants(jaxpr), *jax.tree.leaves(xs)]
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    return jax.tree.unflatten(
        jax.tree.structure(types), jax.jit(code.run)(arrays) if is_traced else _run_cached(code, arrays)
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bound:
    """A plan with the arrays of one call. It is a pytree, so a result can hold it and run it later."""

    arrays: list[Any]
    mask: Array | None
    plan: Plan = static()

    @property
    def size(self) -> int:
        return self.plan.batch_size(self.arrays)

    def run(self, *operands: PyTree) -> Outcome:
        return compiled(self.plan, self.arrays, self.mask, operands, afresh=self.plan.job.runs_users_code)

    def with_job(self, **changes: Any) -> "Bound":
        return replace(self, plan=self.plan.with_job(**changes))

    def whole_batch(self) -> Microbatch:
        return self.plan.whole_batch(self.arrays, self.mask)


class Facts(NamedTuple):
    """What is known of a call without running it."""

    source: Source
    dtypes: PyTree  # of the parameters


@dataclass(frozen=True)
class Result:
    result: PyTree
    values: Array  # the function's output for each example
    aux: PyTree
    facts: Facts


class Engine:
    """Runs one job on one function."""

    def __init__(self, how: Convention, job: Job) -> None:
        self.how, self.job = how, job
        self._checked = _CHECKED.setdefault(how.fun, {}) if isinstance(how.fun, FunctionType) else {}

    def plan(self, call: Call, key: Array | None, job: Job) -> tuple[Plan, list[Any], Checked]:
        """The plan, the arrays that the function closes over, and what checking the function found."""
        how, is_loss = self.how, job.cotangents.is_loss
        try:
            trace, closed_over = ExampleTrace.of(call, job.cotangents, key)
        except Exception:
            check(call, is_loss=is_loss)  # usually knows the cause
            raise
        # Whether factors are smaller than their product cannot be told for a symbolic number of positions.
        job = replace(job, storage=ARRAYS) if call.has_symbolic_examples else job
        plan = Plan(job, trace, call.arguments.structure, call.axis, how.microbatch_size, call.manual_axes)
        seen = hash((plan, call.size, how.keep_batch_dim, how.assume_independent, call.arguments.settings()))
        if seen not in self._checked:
            trace.check_collectives(how.axis_name)
            self._checked[seen] = check(call, is_loss=is_loss)
        return plan, closed_over, self._checked[seen]

    def __call__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *operands: PyTree,
        key: Array | None = None,
        unbatched: Iterable[int] = (),
        instead: Callable[[Bound, Callable[[Job], Bound]], PyTree] | None = None,
    ) -> Result:
        """`instead` makes the result without running the job, from its bound plan and a function that binds others."""
        call = Call(self.how, args, kwargs, unbatched)

        def run(arrays: list[Any], mask: Array | None, operands: PyTree, key: Array | None) -> Any:
            def bind(job: Job) -> tuple[Bound, Checked]:
                plan, closed_over, checked = self.plan(call, key, job)
                return Bound([*closed_over, *arrays, *([] if key is None else [key])], mask, plan), checked

            bound, checked = bind(self.job)
            if instead:
                outcome = bound.with_job(statistic=_nothing, combiner=CONCATENATE, cotangents=LOSS).run()
                outcome = outcome._replace(result=instead(bound, lambda job: bind(job)[0]))
            else:
                outcome = bound.run(*operands)
            axes = zip(outcome.aux, checked.aux_axes, strict=True)
            aux = [jnp.squeeze(x, [axis + 1 for axis in batch_axes]) for x, batch_axes in axes]
            changes = {index: x for (index, _), x in zip(bound.plan.trace.assigned, outcome.state, strict=True)}
            aux = jax.tree.unflatten(jax.tree.structure(bound.plan.trace.types.aux), aux)
            return outcome._replace(aux=aux, state=changes), Static(checked.pooling)

        values = [slot.value for slot in call.slots]
        params = call.arguments.structure.fill(call.arguments.primals(values))
        outcome, pooling = with_automatic_axes(run, like=params)(values, call.mask, operands, key)
        call.arguments.update(outcome.state)
        facts = Facts(Source(pooling.value, self.how.axis_name is not None), jax.tree.map(jnp.result_type, params))
        result = _labelled(outcome.result, facts.source) if self.job.returns else sharded_like(params, outcome.result)
        return Result(result, outcome.values, outcome.aux, facts)


def _nothing(batch: Microbatch) -> None:
    return None


def _labelled(gradients: PyTree, source: Source) -> PyTree:
    """Lets the optimizers see what kind of loss the gradients are of."""
    return jax.tree.map(lambda x: remember(x, source), gradients, is_leaf=is_factored)


def named_after(
    fun: Callable[..., Any], wrapper: Callable[..., Any], combiner: Combiner | None = None, *, takes_mask: bool = True
) -> Any:
    """Gives `wrapper` the name of `fun`, for profiles and error messages, and what `accumulate` must know."""
    functools.update_wrapper(wrapper, fun, assigned=("__name__", "__qualname__"), updated=())
    del vars(wrapper)["__wrapped__"]  # the signature differs: it takes example_mask
    vars(wrapper).update(perex_combiner=combiner, perex_takes_mask=takes_mask)
    return wrapper


def transform(
    how: Convention,
    job: Job,
    *operands: PyTree,
    then: Callable[[PyTree], PyTree] | None = None,
    with_values: bool = False,
) -> Callable[..., Any]:
    """`then` takes the whole batch's result, after which the job's combiner no longer applies."""
    engine = Engine(how, job)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        found = engine(args, kwargs, *operands)
        result = then(found.result) if then else found.result
        if with_values:
            return ((found.values, found.aux) if how.has_aux else found.values), result
        return (result, found.aux) if how.has_aux else result

    combiner = job.combiner.with_aux() if how.has_aux and not with_values else job.combiner
    return named_after(how.fun, transformed, None if then else combiner)
