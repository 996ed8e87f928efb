"""What each primitive does to terms, and which primitives make them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.core import primitives as prims

from perex._analysis.forwarding import keeps_precision
from perex._analysis.precision import precision_of
from perex._forms.base import Notes, Unfactorable
from perex._forms.layout import Shape
from perex._forms.sums import Terms, compact, materialise
from perex._forms.term import Term
from perex._graphs.graph import Step, Value
from perex._numerics import wide_dtype, widen
from perex._tracing import branches, scan, sources
from perex._tracing.interpreter import Interpreter, Rule
from perex._tuning import current

RULES: dict[str, Rule] = {
    "scan": Rule(scan.scan_rule, scan.linear_operands, starts=True),
    "cond": Rule(branches.cond_rule, scan.linear_operands, starts=True, runs_everywhere=True),
}

_LEAST_REPEATS = 8  # a broadcast that repeats less saves too little to be a form of its own

Apply = Callable[[Interpreter, Step], Sequence[Terms]]
Edit = Callable[[Term, Step], Term | None]


def rule(*primitives: Primitive | str, linear: Any = (0,), starts: bool = False) -> Callable[[Apply], Apply]:
    """Registers a rule for primitives, or for their names.

    `linear` lists the operands that it can take as terms, or is a function that does. `starts` is as in `Rule`.
    """

    def register(apply: Apply) -> Apply:
        operands = linear if callable(linear) else lambda *_: linear
        for primitive in primitives:
            RULES[getattr(primitive, "name", str(primitive))] = Rule(apply, operands, starts)
        return apply

    return register


def _all_operands(run: Interpreter, step: Step) -> range:
    return range(len(step.inputs))


def _each(run: Interpreter, step: Step, v: Value, edit: Callable[[Term], Term | None]) -> Terms:
    """Edits every term of `v`. A term that cannot take the edit is multiplied out, and it alone."""
    edited = []
    for term in run.terms(v):
        try:
            edited.append(edit(term))
        except Unfactorable:
            edited.append(edit(Term.of(term.dense(), term.notes if term.form.is_array else run.broken_by(step))))
    return tuple(term for term in edited if term is not None)


def unary_rule(*primitives: Primitive | str) -> Callable[[Edit], Edit]:
    """Registers what a primitive with one operand and one result does to each term. None is zero."""

    def register(edit: Edit) -> Edit:
        rule(*primitives)(lambda run, step: [_each(run, step, step.inputs[0], lambda term: edit(term, step))])
        return edit

    return register


unary_rule(prims.copy_p, prims.name_p, prims.sharding_constraint_p, "reshard")(lambda term, _: term)
unary_rule(prims.neg_p)(lambda term, _: term.times(-1, shared=True))
unary_rule(prims.conj_p)(lambda term, _: term.conj())
unary_rule(prims.transpose_p)(lambda term, step: term.transpose(step.params["permutation"]))


@rule(prims.reduce_precision_p)
def _reduce_precision(run: Interpreter, step: Step) -> list[Terms]:
    if not keeps_precision(step):
        raise Unfactorable
    return [run.terms(step.inputs[0])]


@rule(prims.convert_element_type_p, prims.real_p)
def _cast(run: Interpreter, step: Step) -> list[Terms]:
    """Terms are multiplied out in float32 or wider, so a cast to 16 bits or more is left to the end."""
    if step.outputs[0].aval.dtype.itemsize < 2:  # that rounds the gradient too coarsely to leave out
        raise Unfactorable
    before, after = (jnp.issubdtype(v.aval.dtype, jnp.complexfloating) for v in (step.inputs[0], step.outputs[0]))
    return [_each(run, step, step.inputs[0], Term.real if before and not after else lambda term: term)]


@unary_rule(prims.reshape_p, prims.squeeze_p)
def _reshape(term: Term, step: Step) -> Term:
    order = step.params.get("dimensions") if step.primitive is prims.reshape_p else None
    return (term if order is None else term.transpose(order)).reshape(step.outputs[0].shape)


@rule(prims.broadcast_in_dim_p)
def _broadcast(run: Interpreter, step: Step) -> list[Terms]:
    operand, shape = step.inputs[0], step.outputs[0].shape
    lengths = dict(zip(step.params["broadcast_dimensions"], operand.shape, strict=True))
    aligned = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    return [_repeated(_each(run, step, operand, lambda term: term.reshape(aligned)), shape)]


def _are_lookups(terms: Terms) -> bool:
    """A lookup can read any array at its own rows, even one that differs between examples."""
    return bool(terms) and all(term.form.is_lookup and term.is_plain for term in terms)


def _repeated(terms: Terms, shape: Shape) -> Terms:
    """Broadcasts terms of the same rank to `shape`, if they have no factors to lose by that."""
    if not terms or terms[0].layout.shape == shape:
        return terms
    if _are_lookups(terms):
        return tuple(term.broadcast(shape) for term in terms)
    size = math.prod(terms[0].layout.shape)
    if math.prod(shape) < _LEAST_REPEATS * size or sum(term.size for term in terms) < size:
        raise Unfactorable
    return (Term.of(materialise(terms, terms[0].layout.shape, jnp.float32)).broadcast(shape),)


@unary_rule(prims.rev_p)
def _reverse(term: Term, step: Step) -> Term:
    for axis in step.params["dimensions"]:
        length = term.layout.shape[axis]
        term = term.spread(axis, range(length)[::-1], length)
    return term


@unary_rule(prims.slice_p)
def _slice(term: Term, step: Step) -> Term | None:
    p = step.params
    parts = map(range, p["start_indices"], p["limit_indices"], p["strides"] or itertools.repeat(1))
    picked: Term | None = term
    for axis, part in enumerate(parts):
        picked = picked and picked.pick(axis, part)
    return picked


@rule(lax.split_p, lax.unstack_p)
def _split(run: Interpreter, step: Step) -> list[Terms]:
    axis, sizes = step.params["axis"], step.params.get("sizes", [1] * len(step.outputs))

    def part(out: Value, stop: int, size: int) -> Terms:
        def edit(term: Term) -> Term | None:
            picked = term.pick(axis, range(stop - size, stop))
            return picked and picked.reshape(out.shape)

        return _each(run, step, step.inputs[0], edit)

    return list(map(part, step.outputs, itertools.accumulate(map(int, sizes)), map(int, sizes)))


@rule(prims.concatenate_p, lax.stack_p, linear=_all_operands)
def _concatenate(run: Interpreter, step: Step) -> list[Terms]:
    stacks, shape = step.primitive is lax.stack_p, step.outputs[0].shape
    axis = step.params["axis" if stacks else "dimension"]
    sizes = [1 if stacks else v.shape[axis] for v in step.inputs]

    def part(v: Value, stop: int, size: int) -> Terms:
        slab = (*shape[:axis], size, *shape[axis + 1 :])
        return _each(run, step, v, lambda term: term.reshape(slab).spread(axis, range(stop - size, stop), shape[axis]))

    return [sum(map(part, step.inputs, itertools.accumulate(sizes), sizes), ())]


@rule(prims.pad_p, starts=True)
def _pad(run: Interpreter, step: Step) -> list[Terms]:
    operand, filler = step.inputs
    config = [tuple(map(int, axis)) for axis in step.params["padding_config"]]
    if not run.is_zero(filler) or any(min(axis) < 0 for axis in config):
        raise Unfactorable

    def edit(term: Term) -> Term:
        for axis, ((low, high, gap), length) in enumerate(zip(config, step.outputs[0].shape, strict=True)):
            term = term.spread(axis, range(low, length - high, gap + 1), length)
        return term

    return [_each(run, step, operand, edit)]


@rule(prims.reduce_sum_p, starts=True)
def _reduce_sum(run: Interpreter, step: Step) -> list[Any]:
    (operand,), axes = step.inputs, tuple(map(int, step.params["axes"]))
    if run.is_factored(operand):
        return [_each(run, step, operand, lambda term: term.sum(axes))]
    if run.setting.storage.keeps_positions and operand in run.varying and operand in run.cotangents:
        return [(sources.summed_positions(run, step),)]
    if wide_dtype(operand.aval.dtype) == operand.aval.dtype:
        raise Unfactorable
    return [(Term.of(widen(run.array(operand)).sum(axes), Notes(reason=run.why_dense(step.outputs[0]))),)]


@rule(prims.add_jaxvals_p, prims.add_p, prims.sub_p, linear=(0, 1), starts=True)
def _add(run: Interpreter, step: Step) -> list[Terms]:
    a, b = step.inputs
    narrow = wide_dtype(a.aval.dtype) != a.aval.dtype
    if a.shape != b.shape or not (narrow or run.is_factored(a) or run.is_factored(b)):
        raise Unfactorable
    second = run.terms(b)
    return [
        run.terms(a) + (tuple(t.times(-1, shared=True) for t in second) if step.primitive is prims.sub_p else second)
    ]


def _multiplied(run: Interpreter, step: Step, v: Value, x: Array, by: Value) -> list[Terms]:
    shape, shared = step.outputs[0].shape, by not in run.varying
    if not run.is_factored(v) or (v.shape != shape and not (shared or _are_lookups(run.terms(v)))):
        raise Unfactorable
    if v.shape != shape:
        aligned = tuple(term.reshape(v.shape or (1,) * len(shape)) for term in run.terms(v))
        return [tuple(term.multiply(x, shared=shared) for term in _repeated(aligned, shape))]
    return [_each(run, step, v, lambda term: term.multiply(x, shared=shared))]


@rule(prims.mul_p, linear=(0, 1))
def _multiply(run: Interpreter, step: Step) -> list[Terms]:
    v, by = sorted(step.inputs, key=lambda v: (run.is_factored(v), v.nbytes), reverse=True)
    return _multiplied(run, step, v, jnp.asarray(run.array(by)), by)


@rule(prims.div_p)
def _divide(run: Interpreter, step: Step) -> list[Terms]:
    v, by = step.inputs
    return _multiplied(run, step, v, 1 / widen(jnp.asarray(run.array(by))), by)


@rule(prims.select_n_p, linear=(1, 2))
def _select(run: Interpreter, step: Step) -> list[Terms]:
    which, *cases = step.inputs
    factors = any(not t.form.is_array for v in cases if run.is_factored(v) for t in run.terms(v))
    if len(cases) != 2 or not factors or (which in run.varying and not _are_lookups(sum(map(run.terms, cases), ()))):
        raise Unfactorable

    def part(i: int) -> Terms:
        mask = jnp.asarray(run.array(which)).astype(int) == i
        return _each(run, step, cases[i], lambda term: term.selected(mask))

    return [part(0) + part(1)]


def _beside_matrix(run: Interpreter, step: Step) -> list[int]:
    """The operand that a fixed matrix multiplies, as after `W + A @ B`, or in a sparse gradient `(table @ W)[ids]`."""
    (contracted, _), (batch, _) = step.params["dimension_numbers"]
    simple = len(contracted) == 1 and not batch
    moving = run.varying if run.setting.storage.keeps_products else run.cotangents
    return [1 - i for i, v in enumerate(step.inputs) if simple and len(v.shape) == 2 and v not in moving][:1]


@rule(prims.dot_general_p, linear=_beside_matrix, starts=True)
def _dot(run: Interpreter, step: Step) -> list[Terms]:
    side = next((i for i in _beside_matrix(run, step) if run.is_factored(step.inputs[i])), None)
    if side is None:
        return [_worthwhile(run, step, sources.outer_product)]
    if not (run.setting.storage.keeps_products or _are_lookups(run.terms(step.inputs[side]))):
        raise Unfactorable
    contracted, _ = step.params["dimension_numbers"]
    axis, rank = contracted[side][0], len(step.inputs[side].shape)
    matrix = jnp.moveaxis(run.array(step.inputs[1 - side]), contracted[1 - side][0], 0)
    others = [i for i in range(rank) if i != axis]
    order = [axis, *others] if side else [*others, axis]
    return [
        _each(run, step, step.inputs[side], lambda term: term.matmul(axis, matrix, precision_of(step)).transpose(order))
    ]


@rule(prims.conv_general_dilated_p, linear=(), starts=True)
def _conv(run: Interpreter, step: Step) -> list[Terms]:
    return [_worthwhile(run, step, sources.convolution)]


@rule("ragged_dot_general", linear=(), starts=True)
def _ragged_dot(run: Interpreter, step: Step) -> list[Terms]:
    if not run.setting.storage.keeps_products:
        raise Unfactorable
    return [(sources.routed_product(run, step),)]


def _worthwhile(run: Interpreter, step: Step, make: Callable[[Interpreter, Step], Term]) -> Terms:
    """A product with a weight in it is an activation's cotangent, best left as JAX wrote it."""
    if not run.setting.storage.keeps_products or not all(
        jnp.issubdtype(v.aval.dtype, jnp.inexact) for v in step.inputs
    ):
        raise Unfactorable
    out = step.outputs[0]
    fixed = [v for v in step.inputs if v not in run.varying]
    if run.setting.storage.keeps_positions and len(fixed) == 1 and fixed[0] in run.cotangents:
        fixed = []  # a loss that is linear in the output gives all examples one cotangent
    if len(fixed) == 2 or (fixed and sum(v.nbytes for v in step.inputs) > out.nbytes):
        raise Unfactorable
    term = make(run, step)
    # Each sum over a product's axes costs as much as multiplying it out, so what will end up whole goes first.
    if out not in run.summed or not run.setting.storage.compacts or term.size < math.prod(out.shape):
        return (term,)
    whole = compact((term,))
    return whole if current().fits_cache else lax.optimization_barrier(whole)  # or XLA transposes it for each sum


@rule(prims.scatter_add_p, starts=True)
def _scatter_add(run: Interpreter, step: Step) -> list[Terms]:
    return [(*run.terms(step.inputs[0]), sources.scattered_rows(run, step))]


@rule(prims.dynamic_update_slice_p, starts=True)
def _update_slice(run: Interpreter, step: Step) -> list[Terms]:
    if not run.is_zero(step.inputs[0]):
        return list(_zeroed_part(run, step))
    return [(sources.updated_rows(run, step),)]


@rule(prims.scatter_p)
def _zeroed_part(run: Interpreter, step: Step) -> list[Terms]:
    """The gradient through `table.at[0].set(0)`, which is zero in that row."""
    operand, update = step.inputs[0], step.inputs[2 if step.primitive is prims.scatter_p else 1]
    if not (run.is_factored(operand) and run.is_zero(update) and _are_lookups(run.terms(operand))):
        raise Unfactorable
    (kept,) = step.bind([jnp.ones(operand.shape, operand.aval.dtype), *map(run.array, step.inputs[1:])])
    return [tuple(term.selected(kept != 0) for term in run.terms(operand))]
