"""Follows facts through a graph, and into every loop, branch and call that it holds."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perex._analysis.independence import moves, sorting, witness
from perex._analysis.independence.context import Context
from perex._analysis.independence.derivatives import with_rule
from perex._analysis.independence.entrywise import combined, joined
from perex._analysis.independence.facts import (
    Fact,
    Fault,
    all_axes,
    constant,
    faulty,
    first_fault,
    hashed,
    mix,
    shared,
)
from perex._analysis.independence.origins import with_origin
from perex._analysis.independence.rules import ENTRYWISE, POOLED_BY_EQUINOX, RULES, by_axes, stacked, without_rule
from perex._analysis.independence.tables import TooLarge, aligned, compressed, folded, is_symmetric
from perex._analysis.independence.units import PASSING
from perex._graphs.compat import called_jaxpr, expansion, is_high_level, named_axes, opened, scan_counts
from perex._graphs.graph import KNOWN, Graph, Step, Value, inline, is_jaxs_own

_MOST_ROUNDS = 64  # a fact can only change a few times, so this is for safety alone
# The steps with which `bincount` and `one_hot` count ids.
_COUNTING = PASSING | {
    "reshape", "squeeze", "broadcast_in_dim", "clamp", "max", "min", "lt", "eq", "add", "select_n", "scatter-add",
    "reduce_sum",
}  # fmt: skip


@dataclass(eq=False)
class Cell:
    """What a mutable `Ref` may hold. Writes add to it, since a loop or a branch may or may not make them."""

    fact: Fact


def graph_of(context: Context, jaxpr: Any, called_at: Any = None) -> Graph:
    key = id(jaxpr), id(called_at)
    if key not in context.graphs:
        context.graphs[key] = (jaxpr, called_at), inline(jaxpr, called_at=called_at)
    return context.graphs[key][1]


def follow(context: Context, graph: Graph, inputs: Sequence[Any], env: dict[Value, Any] | None = None) -> list[Any]:
    """The facts of a graph's outputs. `env`, if given, is left with those of all its values."""
    env = {} if env is None else env
    env.update(zip(graph.inputs, inputs, strict=True))

    def read(v: Value) -> Any:
        if v not in env:
            env[v] = _of_constant(v)
        return env[v]

    for step in graph.steps:
        operands = [read(v) for v in step.inputs]
        env.update(zip(step.outputs, _results(context, step, operands), strict=True))
    return [read(v) for v in graph.outputs]


def _of_constant(v: Value) -> Fact:
    """A tracer's value is not known, and a large array's is not worth fetching."""
    x = v.constant
    is_number = hasattr(v.aval, "dtype") and not jnp.issubdtype(v.aval.dtype, jax.dtypes.extended)
    is_array = isinstance(x, KNOWN) or (hasattr(x, "__array__") and not isinstance(x, (jax.core.Tracer, jax.Ref)))
    if not (is_number and is_array and getattr(x, "is_fully_addressable", True)):
        return shared(v.shape, hashed(id(x)))
    if math.prod(v.shape) == 1 and not isinstance(x, jax.Array):
        return constant(v.shape, np.asarray(x).reshape(())[()])
    return shared(v.shape, hashed(id(x)), known=(lambda: compressed(np.asarray(x))) if v.nbytes < 1 << 24 else None)


def _results(context: Context, step: Step, operands: list[Any]) -> list[Any]:
    name = step.primitive.name
    if name in _WITH_BODIES or name in _ON_REFS:
        with _inside(context, step):
            return (_WITH_BODIES.get(name) or _on_ref)(context, step, operands)
    if name not in RULES and (jaxpr := _body_of_call(context, step)) is not None:
        with _inside(context, step):
            return _call(context, step, jaxpr, operands)
    operands = [x.fact if isinstance(x, Cell) else x for x in operands]
    if named_axes(step):
        return _collective(context, step, operands)
    rule = RULES.get(name, without_rule)
    if any(x.order for x in operands) and not first_fault(operands):
        keeps_rows = sorting.keeps_rows(step, name in ENTRYWISE)
        results = sorting.with_order(step, operands, lambda plain: rule(context, step, plain), keeps_rows)
    else:
        results = rule(context, step, operands)
    results = [_with_root(step, v, x, operands) for v, x in zip(step.outputs, results, strict=True)]
    return witness.noted(context, step, operands, [with_origin(step, i, operands, x) for i, x in enumerate(results)])


def _body_of_call(context: Context, step: Step) -> Any:
    jaxpr = called_jaxpr(step)
    if jaxpr is not None or not is_high_level(step):
        return jaxpr
    if step not in context.expansions:
        context.expansions[step] = expansion(step)
    return context.expansions[step]


@contextlib.contextmanager
def _inside(context: Context, step: Step) -> Iterator[None]:
    """The steps in a function that JAX has cached carry the line of its first caller, not of this one."""
    before = context.outer_site
    context.outer_site = before or (step.site if step.site is not step.eqn.source_info else None)
    context.record.sites.add(context.site(step))
    try:
        yield
    finally:
        context.outer_site = before


def _with_root(step: Step, output: Value, result: Fact, operands: Sequence[Fact]) -> Fact:
    if result.is_shared or result.fault:
        return result
    roots = {x.root for x in operands if not x.is_shared}
    is_count = all(
        x.is_shared or x.is_flag or x.pool or not jnp.issubdtype(v.aval.dtype, jnp.inexact)
        for x, v in zip(operands, step.inputs, strict=True)
    )
    is_kept = len(roots) == 1 and is_count and step.primitive.name in _COUNTING
    root = roots.pop() if is_kept else hashed(id(output))
    return result if result.root == root else replace(result, root=root)


def _call(context: Context, step: Step, jaxpr: Any, operands: list[Any]) -> list[Any]:
    results = follow(context, graph_of(context, jaxpr, step.site), operands)
    if not (step.primitive.name.startswith("custom_") or step in context.expansions):
        return results
    # JAX's own forward rules are the derivatives of their steps.
    is_trusted = step.primitive.name == "custom_jvp_call" and is_jaxs_own(opened(jaxpr)[0])
    return with_rule(context, step, operands, results, None if is_trusted else follow)


def _collective(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    if context.axis_name in named_axes(step):  # the user has asked for this mixing
        has_gradient = any(x.has_gradient for x in operands)
        return [
            shared(v.shape, hashed("collective"), (), has_gradient=has_gradient, is_random=True) for v in step.outputs
        ]
    # The axes of a `shard_map` inside the function. Those of one around it are the business of `collectives.py`.
    if not operands:
        return [shared(v.shape, hashed(step.primitive.name)) for v in step.outputs]
    results = []
    for i, (x, v) in enumerate(zip(operands, step.outputs, strict=True)):
        same = [
            axis if v.shape[axis : axis + 1] == (n,) and len(v.shape) == len(x.shape) else None
            for axis, n in enumerate(x.shape)
        ]
        results.append(x if v.shape == x.shape else by_axes(context, step, [x], [same], i))
    return results


def _shard_map(context: Context, step: Step, operands: list[Fact]) -> list[Fact]:
    def resized(fact: Fact, v: Value) -> Fact:
        if fact.shape == v.shape:
            return fact
        kept = [axis if n == m else None for axis, (n, m) in enumerate(zip(fact.shape, v.shape, strict=True))]
        result = aligned(fact, kept, v.shape, step)
        return replace(result, varies=result.varies | (all_axes(v.shape) - set(kept)))

    graph = graph_of(context, step.params["jaxpr"])
    results = follow(context, graph, list(map(resized, operands, graph.inputs)))
    return list(map(resized, results, step.outputs))


def _by_implementation(context: Context, step: Step, operands: list[Fact]) -> list[Fact]:
    """For a primitive that is written in JAX, and is compiled from that very function."""
    if id(step) not in context.graphs:
        context.graphs[id(step)] = step, inline(expansion(step))
    return follow(context, context.graphs[id(step)][1], operands)


def _linear_solve(context: Context, step: Step, operands: list[Fact]) -> list[Fact]:
    lengths = step.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    inputs = [*operands[start : start + lengths.solve], *operands[sum(lengths) :]]
    results = follow(context, graph_of(context, step.params["jaxprs"].solve), inputs)
    has_gradient = any(x.has_gradient for x in operands)
    return [
        replace(x, has_gradient=has_gradient and jnp.issubdtype(v.aval.dtype, jnp.inexact))
        for x, v in zip(results, step.outputs, strict=True)
    ]


def _either(context: Context, step: Step, which: Fact, cases: Sequence[Fact]) -> Fact:
    """One of `cases`, as chosen by a value on their first axes."""
    if any(x.order for x in cases):
        return faulty(cases[0].shape, Fault("reorders", step))
    which = aligned(which, range(len(which.shape)), cases[0].shape, step)
    result = combined(context, step, "select_n", [replace(which, constant=None), *cases])
    return replace(result, is_flag=all(x.is_flag for x in cases))


def _cond(context: Context, step: Step, operands: list[Any]) -> list[Fact]:
    context.note_branches(step)
    graphs = [graph_of(context, branch) for branch in step.params["branches"]]
    if operands[0].tag.item() == POOLED_BY_EQUINOX:  # `error_if` raises from a callback, so that branch never returns
        graphs = [graph for graph in graphs if {x.primitive.name for x in graph.steps} != {"pure_callback"}] or graphs
    branches = [follow(context, graph, operands[1:]) for graph in graphs]
    return [_either(context, step, operands[0], cases) for cases in zip(*branches, strict=True)]


def _outline(context: Context, fact: Any) -> Hashable:
    """All of a fact but its tags, which a loop changes at every step."""
    fact = fact.fact if isinstance(fact, Cell) else fact
    is_alike = (fact.is_data or fact.pool) and is_symmetric(fact, context.examples)
    return (
        (fact.owner.shape, fact.owner.tobytes(), fact.varies | set(fact.table_axes), is_alike, fact.has_gradient),
        (repr(fact.unit[:4]), fact.pool and fact.pool[3:], bool(fact.fault), fact.constant is None, bool(fact.order)),
    )


def _settled(context: Context, step: Step, fixed: Sequence[Any], carry: list[Fact], advance: Any) -> list[Fact]:
    """Facts that hold for a loop's carry after any number of steps."""
    for _ in range(_MOST_ROUNDS):
        before = [_outline(context, x) for x in [*fixed, *carry]]
        carry = [_widened(context, step, old, new) for old, new in zip(carry, advance(carry), strict=True)]
        if [_outline(context, x) for x in [*fixed, *carry]] == before:
            return carry
    return [faulty(x.shape, Fault("opaque", step)) for x in carry]


def _widened(context: Context, step: Step, old: Fact, new: Fact) -> Fact:
    if new is old:
        return old
    result = _either(context, step, shared((), 1), [old, new])
    return replace(result, pool=result.pool._replace(parts=new.pool.parts)) if result.pool and new.pool else result


def _while(context: Context, step: Step, operands: list[Any]) -> list[Fact]:
    p = step.params
    i, j = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    test, body = graph_of(context, p["cond_jaxpr"]), graph_of(context, p["body_jaxpr"])
    until_all_end = False

    def advance(carry: list[Fact]) -> list[Fact]:
        nonlocal until_all_end
        (goes_on,), env = follow(context, test, [*operands[:i], *carry]), {}  # type: ignore[var-annotated]
        results = follow(context, body, [*operands[i:j], *carry], env)
        if goes_on.fault and goes_on.fault.any_of is not None:
            until_all_end = True
            held = _held_when_done(body, env, goes_on.fault.any_of, j - i)
            return [
                x if is_held or x.is_shared else faulty(x.shape, goes_on.fault)
                for x, is_held in zip(results, held, strict=True)
            ]
        return [_either(context, step, goes_on, [old, new]) for old, new in zip(carry, results, strict=True)]

    carry = _settled(context, step, operands[:j], operands[j:], advance)
    # The number of steps of such a loop, and what was computed from it, is that of the slowest example.
    return [faulty(x.shape, Fault("mixes", step)) if until_all_end and x.is_shared else x for x in carry]


def _held_when_done(body: Graph, env: dict[Value, Fact], flags: int, first: int) -> list[bool]:
    """For each carry, whether the body ends in `where(flags, new, old)`, as `vmap` of a loop does."""
    makers = {v: step for step in body.steps for v in step.outputs}

    def is_held(old: Value, new: Value) -> bool:
        step = makers.get(new)
        if step is None or step.primitive.name != "select_n":
            return new is old
        which = env[step.inputs[0]]
        return step.inputs[1] is old and which.tag.size == 1 and which.tag.item() == flags

    return list(map(is_held, body.inputs[first:], body.outputs))


def _scan(context: Context, step: Step, operands: list[Any]) -> list[Fact]:
    (consts, carried), length = scan_counts(step.params), step.params["length"]
    fixed, carry, xs = operands[:consts], operands[consts : consts + carried], operands[consts + carried :]
    body = graph_of(context, step.params["jaxpr"])
    grows = context.growth(step, "length", length) != 1
    is_over_batch = grows or any(0 in x.owner_axes for x in xs)
    if any(x.order for x in xs):
        return [faulty(v.shape, Fault("reorders", step)) for v in step.outputs]
    if not is_over_batch:
        results = _every_step_alike(context, step, body, fixed, carry, xs)
        # A counter may pick the examples, as in `fori_loop` over chunks of tokens. Only its values can tell.
        counts = any(x.constant is not None for x in carry) or any(x.known for x in xs)
        is_new = not any(isinstance(x, Fact) and x.fault for x in operands)
        if not (counts and is_new and any(x.fault and x.fault.cause == "reorders" for x in results)):
            return results
    context.step_budget -= length * len(body.steps)
    if context.step_budget < 0:
        raise TooLarge
    ys: list[Any] = []
    for i in reversed(range(length)) if step.params["reverse"] else range(length):
        results = follow(context, body, [*fixed, *carry, *(_step_of(context, step, x, i) for x in xs)])
        if (
            grows
            and not ys
            and any(_changes_all_examples(context, *pair) for pair in zip(carry, results, strict=False))
        ):
            return [faulty(v.shape, Fault("size", step)) for v in step.outputs]
        carry, ys = results[:carried], [*ys, results[carried:]]
    ys = ys[::-1] if step.params["reverse"] else ys
    return [*carry, *(stacked(context, step, column, 0) for column in zip(*ys, strict=True))]


def _changes_all_examples(context: Context, old: Fact, new: Fact) -> bool:
    """A loop that is as long as the batch must not do that at once, since alone an example would take fewer."""
    return context.has_batch_axis(new) and new.tag.size == 1 and not np.array_equal(old.tag, new.tag)


def _step_of(context: Context, step: Step, xs: Fact, i: int) -> Fact:
    fact = moves.entry(context, step, xs, 0, i)
    values = fact.values() if fact.size == 1 else None
    return fact if values is None else constant(fact.shape, values.reshape(())[()])


def _every_step_alike(
    context: Context, step: Step, body: Graph, fixed: list[Any], carry: list[Fact], xs: list[Fact]
) -> list[Fact]:
    slices = [aligned(folded(x, [0]), [None, *range(len(x.shape) - 1)], x.shape[1:], step) for x in xs]
    results: list[Fact] = []

    def advance(carry: list[Fact]) -> list[Fact]:
        results[:] = follow(context, body, [*fixed, *carry, *slices])
        return results[: len(carry)]

    start, carry = carry, _settled(context, step, fixed, carry, advance)
    if step.params["length"] > 1 and any(map(_statistic_in, results)):
        # A function of a sum over examples, or a division by a count, must be of the same one at every step.
        moving = [
            new if new is old or new.pool else _at_another_step(new) for old, new in zip(start, carry, strict=True)
        ]
        others = [
            _at_another_step(part) if 0 in (*x.varies, *x.table_axes) else part
            for x, part in zip(xs, slices, strict=True)
        ]
        again = follow(context, body, [*fixed, *moving, *others])
        for i, (x, y) in enumerate(zip(results, again, strict=True)):
            if _statistic_in(x) != _statistic_in(y):
                results[i] = faulty(x.shape, Fault("statistic", x.pool.step if x.pool else x.unit.step))
        carry = [new if new.fault else x for x, new in zip(carry, results, strict=False)]
    outputs = step.outputs[len(carry) :]
    ys = [
        aligned(y, range(1, len(v.shape)), v.shape, step) for y, v in zip(results[len(carry) :], outputs, strict=True)
    ]
    return [
        *carry,
        *(replace(y, varies=y.varies | (all_axes(y.shape) & {0}), known=None) if y.constant is None else y for y in ys),
    ]


def _statistic_in(fact: Fact) -> int | None:
    """The identity of the sum over examples in which a value is not linear."""
    return fact.pool.identity if fact.pool and fact.pool.stage != "sum" else fact.unit.divisor


def _at_another_step(fact: Fact) -> Fact:
    pool = fact.pool and fact.pool._replace(identity=hashed(fact.pool.identity))
    return replace(fact, tag=mix(fact.tag + np.uint64(1)), pool=pool)


def _on_ref(context: Context, step: Step, operands: list[Any]) -> list[Any]:
    """Only a read or a write of a whole `Ref` keeps its axes apart."""
    name = step.primitive.name
    if name in ("new_ref", "empty_ref"):
        return [Cell(operands[0] if operands else constant(step.outputs[0].shape, 0))]
    cell, *others = operands
    cell = cell if isinstance(cell, Cell) else Cell(cell)
    before = cell.fact

    def as_shape(facts: list[Fact], shape: tuple[int, ...]) -> Fact:
        if len(facts) == 1 and facts[0].shape == shape:
            return facts[0]
        return joined(
            context, step, [aligned(x, [None] * len(x.shape), shape, step) for x in facts], shape, all_axes(shape)
        )

    if name in ("swap", "addupdate"):
        cell.fact = combined(context, step, "concatenate", [before, as_shape(others, before.shape)])
        if cell is not operands[0] and not cell.fact.is_shared:  # the function's argument, which all examples share
            context.fault = Fault("opaque", step)
    indices = others[1:] if name in ("swap", "addupdate") else others
    return [as_shape([before, *indices], v.shape) for v in step.outputs]


_WITH_BODIES = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_linear_solve": _linear_solve,
    "maybe_set": _by_implementation,  # Equinox's write into a loop's buffer
}
_ON_REFS = ("new_ref", "empty_ref", "get", "swap", "addupdate", "freeze", "free_ref")
