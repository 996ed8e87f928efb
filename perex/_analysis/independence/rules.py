"""Which axes each primitive keeps apart. Control flow and calls are in `control.py`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from perex._analysis.arithmetic import ARITHMETIC
from perex._analysis.independence import indexing, moves, sorting
from perex._analysis.independence.context import Context
from perex._analysis.independence.entrywise import combined, entrywise, joined, summed, with_growth
from perex._analysis.independence.facts import (
    Fact,
    Fault,
    Unit,
    all_axes,
    constant,
    faulty,
    first_fault,
    hashed,
    shared,
)
from perex._analysis.independence.tables import AxisMap, aligned
from perex._analysis.independence.units import PASSING, SUMS
from perex._graphs.graph import Step

Rule = Callable[[Context, Step, Sequence[Fact]], list[Fact]]
RULES: dict[str, Rule] = {}

ENTRYWISE = PASSING | SUMS | ARITHMETIC

POOLED_BY_EQUINOX = hashed("unvmap")


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(apply: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, apply))
        return apply

    return register


def by_axes(context: Context, step: Step, operands: Sequence[Fact], maps: Sequence[AxisMap], output: int = 0) -> Fact:
    """One result of a step that keeps the mapped axes apart, and may do anything along the others."""
    shape = step.outputs[output].shape
    reads_several_sums = any(x.pool and _reads_along(x, to) for x, to in zip(operands, maps, strict=True))
    if reads_several_sums and step.primitive.name not in ("cumsum", "reduce_window_sum") and not first_fault(operands):
        return faulty(shape, Fault("statistic", step))
    facts = [replace(aligned(x, to, shape, step), constant=None) for x, to in zip(operands, maps, strict=True)]
    kept = {
        to
        for x, axes in zip(operands, maps, strict=True)
        for to, n in zip(axes, x.shape, strict=True)
        if to is not None and n == shape[to]
    }
    result = joined(context, step, facts, shape, all_axes(shape) - kept)
    return replace(result, tag=np.asarray(result.tag + np.uint64(output)))


def _reads_along(fact: Fact, axis_map: AxisMap) -> bool:
    """Whether a step uses up an axis along which the entries differ."""
    return any(axis_map[axis] is None for axis in fact.varies)


def _except(rank: int, used: Sequence[int]) -> list[int | None]:
    """Every axis stays where it is, but for those that are used up."""
    return [None if axis in used else axis for axis in range(rank)]


def _each_output(context: Context, step: Step, operands: Sequence[Fact], maps: Sequence[AxisMap]) -> list[Fact]:
    return [by_axes(context, step, operands, maps, i) for i in range(len(step.outputs))]


@rule(*ENTRYWISE)
def _entrywise(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    if step.primitive.multiple_results:  # those that hand on several operands
        return list(operands)
    return [entrywise(context, step, operands)]


@rule("optimization_barrier")
def _unchanged(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return list(operands)


@rule("select_if_vmap")
def _select_if_vmap(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """Equinox's select, which outside `vmap` is its first case."""
    return [operands[1]]


@rule("unvmap_any", "unvmap_all", "unvmap_max")
def _unvmap(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """Equinox pools a predicate with these to skip work or to raise an error, and then selects for each example."""
    return [shared((), POOLED_BY_EQUINOX)]


@rule("vprim")
def _mapped_primitive(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """Equinox's record of a primitive under `vmap`, such as Lineax's solve."""
    axes = step.params["__batch_axes"]
    maps = [
        [0 if axis == mapped else None for axis in range(len(x.shape))]
        for x, mapped in zip(operands, axes, strict=True)
    ]
    return _each_output(context, step, operands, maps)


# Sources


@rule("iota")
def _iota(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    shape, axis = step.outputs[0].shape, step.params["dimension"]
    values = (
        np.arange(shape[axis]).astype(step.params["dtype"]).reshape([-1 if i == axis else 1 for i in range(len(shape))])
    )
    return [shared(shape, hashed("iota"), {axis} & all_axes(shape), known=lambda: values)]


@rule("empty", "empty2")
def _empty(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return [constant(step.outputs[0].shape, 0)]


@rule("random_seed", "random_wrap", "random_unwrap", "random_split", "random_fold_in", "random_bits", "random_gamma")
@rule("threefry2x32", "rng_bit_generator", "rng_uniform", "random_poisson")
def _random(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """What is drawn from a key that perex splits is alike for all examples. From any other key, it is not."""
    if any(x.is_random for x in operands) and all(x.is_shared for x in operands):
        return [shared(v.shape, hashed("random"), (), is_random=True) for v in step.outputs]
    rank = min(len(v.shape) for v in step.outputs)
    keeps = step.primitive.name != "rng_bit_generator"
    maps = [[axis if axis < rank and keeps else None for axis in range(len(x.shape))] for x in operands]
    if step.primitive.name == "random_unwrap":
        maps = [list(range(len(operands[0].shape)))]
    results = _each_output(context, step, operands, maps)
    return [replace(x, blame=Fault("random", step)) if x.is_shared else x for x in results]


# Moves


@rule("broadcast_in_dim")
def _broadcast(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    def move(x: Fact) -> Fact:
        return aligned(x, step.params["broadcast_dimensions"], step.outputs[0].shape, step)

    offset = operands[0].offset
    return [replace(move(operands[0]), offset=offset and (move(offset[0]), move(offset[1])))]


def _transposed(fact: Fact, permutation: Sequence[int], step: Step) -> Fact:
    return aligned(fact, np.argsort(permutation).tolist(), tuple(fact.shape[i] for i in permutation), step)


@rule("transpose")
def _transpose(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return [_transposed(operands[0], step.params["permutation"], step)]


@rule("reshape", "squeeze")
def _reshape(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    order = step.params["dimensions"] if step.primitive.name == "reshape" else None
    return [
        moves.reshaped(
            operands[0] if order is None else _transposed(operands[0], order, step), step.outputs[0].shape, step
        )
    ]


@rule("tile")
def _tile(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    (fact,), reps = operands, step.params["reps"]
    repeated = aligned(
        fact, range(1, 2 * len(reps), 2), tuple(itertools.chain(*zip(reps, fact.shape, strict=True))), step
    )
    repeated = replace(repeated, varies=repeated.varies | {2 * i for i in fact.owner_axes if reps[i] > 1})
    return [moves.reshaped(repeated, step.outputs[0].shape, step)]


@rule("slice")
def _slice(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    p = step.params
    parts = map(slice, p["start_indices"], p["limit_indices"], p["strides"] or itertools.repeat(1))
    return [moves.sliced(context, step, operands[0], list(parts))]


@rule("rev")
def _reverse(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    parts = [
        slice(None, None, -1 if axis in step.params["dimensions"] else 1) for axis in range(len(operands[0].shape))
    ]
    return [moves.sliced(context, step, operands[0], parts)]


@rule("split")
def _split(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    (fact,), axis, ends = operands, step.params["axis"], itertools.accumulate(map(int, step.params["sizes"]), initial=0)
    return [
        moves.sliced(context, step, fact, [slice(*part) if i == axis else slice(None) for i in range(len(fact.shape))])
        for part in itertools.pairwise(ends)
    ]


@rule("unstack")
def _unstack(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return [moves.entry(context, step, operands[0], step.params["axis"], i) for i in range(len(step.outputs))]


@rule("concatenate")
def _concatenate(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return [moves.concatenated(context, step, operands, step.params["dimension"])]


def stacked(context: Context, step: Step, operands: Sequence[Fact], axis: int) -> Fact:
    shape = (*operands[0].shape[:axis], 1, *operands[0].shape[axis:])
    return moves.concatenated(context, step, [moves.reshaped(x, shape, step) for x in operands], axis)


@rule("stack")
def _stack(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return [stacked(context, step, operands, step.params["axis"])]


@rule("pad")
def _pad(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return [moves.padded(context, step, *operands)]


@rule("gather")
def _gather(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    array, indices = operands
    return [
        indexing.gathered(context, step, array, indexing.access(context, step, array, indices, step.outputs[0].shape))
    ]


@rule("dynamic_slice")
def _dynamic_slice(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    array, *starts = operands
    return [
        indexing.gathered(
            context, step, array, indexing.window_access(step, starts, array.shape, step.outputs[0].shape)
        )
    ]


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    array, indices, updates = operands
    where = indexing.access(context, step, array, indices, updates.shape)
    adds = step.primitive.name in ("scatter-add", "scatter-sub")
    result = indexing.scattered(context, step, array, updates, where, adds=adds)
    return [result if adds or step.primitive.name == "scatter" else combined(context, step, "scatter", [result])]


@rule("dynamic_update_slice")
def _dynamic_update_slice(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    array, updates, *starts = operands
    where = indexing.window_access(step, starts, array.shape, updates.shape)
    return [indexing.scattered(context, step, array, updates, where, adds=False)]


# Sums and products


@rule("reduce_sum")
def _sum(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return [summed(context, step, operands[0], step.params["axes"])]


@rule("dot_general")
def _dot(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """A product on the axes (batch, left's own, right's own, contracted), and a sum over the last."""
    (contracted, batch), shape = step.params["dimension_numbers"], step.outputs[0].shape
    whole = (*shape, *(operands[0].shape[axis] for axis in contracted[0]))
    free = itertools.count(len(batch[0]))
    facts: list[Fact] = []
    for x, used, paired in zip(operands, contracted, batch, strict=True):
        to = {axis: i for i, axis in enumerate(paired)} | {axis: len(shape) + i for i, axis in enumerate(used)}
        fact = aligned(x, [to[axis] if axis in to else next(free) for axis in range(len(x.shape))], whole, step)
        facts.append(with_growth(context, step, len(facts), fact))
    return [summed(context, step, combined(context, step, "mul", facts), range(len(shape), len(whole)))]


@rule("ragged_dot_general")
def _ragged_dot(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """A row's group depends on its place. `sorting.py` passes the weights for the sizes where that place is proven."""
    rows, weights, sizes = operands
    is_sorted = sizes is weights and len(rows.shape) == len(step.outputs[0].shape) == 2
    maps = [[0, None] if is_sorted else [None] * len(rows.shape), *([None] * len(x.shape) for x in (weights, sizes))]
    return _each_output(context, step, operands, maps)


@rule("conv_general_dilated")
def _convolution(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    (images, kernel), p = operands, step.params
    (batch, channel, *_), (feature, *_), (out_batch, out_feature, *_) = p["dimension_numbers"]
    groups, shape = p["feature_group_count"], step.outputs[0].shape
    if p["batch_group_count"] == 1 and (channel in images.owner_axes or feature in kernel.owner_axes):
        # Under `vmap`, a kernel for each example makes one group of channels for each.
        whole = (*shape[:out_feature], groups, shape[out_feature] // groups, *shape[out_feature + 1 :])
        split = [_split_axis(x, axis, groups, step) for x, axis in ((images, channel), (kernel, feature))]
        to = {channel: out_feature, batch + (batch > channel): out_batch + (out_batch > out_feature)}
        maps = [[to.get(axis) for axis in range(len(images.shape) + 1)], [None] * (len(kernel.shape) + 1)]
        maps[1][feature : feature + 2] = out_feature, out_feature + 1
        facts = [aligned(x, axes, whole, step) for x, axes in zip(split, maps, strict=True)]
        return [moves.reshaped(joined(context, step, facts, whole, all_axes(whole) - {out_feature}), shape, step)]
    keeps = {batch: out_batch} if p["batch_group_count"] == 1 else {}
    return _each_output(
        context, step, operands, [[keeps.get(axis) for axis in range(len(images.shape))], [None] * len(kernel.shape)]
    )


def _split_axis(fact: Fact, axis: int, parts: int, step: Step) -> Fact:
    return moves.reshaped(fact, (*fact.shape[:axis], parts, fact.shape[axis] // parts, *fact.shape[axis + 1 :]), step)


# Steps that work along some axes


@rule("reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "reduce_xor", "argmax", "argmin", "reduce")
def _reduce(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    used, kept = step.params["axes" if "axes" in step.params else "dimensions"], itertools.count()
    axis_map = [None if axis in used else next(kept) for axis in range(len(operands[0].shape))]
    results = _each_output(context, step, operands, [axis_map if x.shape else [] for x in operands])
    flags = operands[0]
    if step.primitive.name == "reduce_or" and results[0].fault and not flags.fault and flags.tag.size == 1:
        return [faulty(results[0].shape, Fault("mixes", step, any_of=flags.tag.item()))]
    return [replace(x, is_flag=flags.is_flag and "arg" not in step.primitive.name) for x in results]


def _along(used: Callable[[Step], Sequence[int]]) -> Rule:
    """The rule for a step whose results have the axes of its operands, and that works along some of them."""

    def apply(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
        results = _each_output(context, step, operands, [_except(len(x.shape), used(step)) for x in operands])
        moved = not first_fault(operands) and results[0].fault and results[0].fault.cause == "mixes"
        return [faulty(x.shape, Fault("reorders", step)) for x in results] if moved else results

    return apply


def _windowed(step: Step) -> list[int]:
    p = step.params
    sizes = zip(
        p["window_dimensions"],
        p["window_strides"],
        p["padding"],
        step.inputs[0].shape,
        step.outputs[0].shape,
        strict=True,
    )
    return [
        axis
        for axis, (window, stride, padding, before, after) in enumerate(sizes)
        if (window, stride, before) != (1, 1, after) or any(padding)
    ]


def _last(count: int, step: Step) -> range:
    return range(len(step.inputs[0].shape) - count, len(step.inputs[0].shape))


rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")(_along(lambda step: [step.params["axis"]]))
rule("top_k")(_along(lambda step: [step.params.get("axis", -1) % len(step.inputs[0].shape)]))
rule("approx_top_k")(_along(lambda step: [step.params["reduction_dimension"] % len(step.inputs[0].shape)]))
rule("fft")(_along(lambda step: _last(len(step.params["fft_lengths"]), step)))
rule("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")(_along(_windowed))
rule("select_and_gather_add", "select_and_scatter_add")(_along(_windowed))
_sort_along_axis = _along(lambda step: [step.params["dimension"]])


@rule("sort")
def _sort(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return sorting.across_examples(step, operands) or _sort_along_axis(context, step, operands)


@rule("bitcast_convert_type")
def _bitcast(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    rank = len(step.outputs[0].shape)
    return _each_output(
        context, step, operands, [[axis if axis < rank else None for axis in range(len(operands[0].shape))]]
    )


@rule("svd", "qr", "geqrf", "lu", "cholesky", "eigh", "eig", "schur", "hessenberg", "tridiagonal")
def _factorisation(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    return _each_output(context, step, operands, [_except(len(operands[0].shape), _last(2, step))])


@rule("triangular_solve")
def _triangular_solve(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    rank = len(operands[1].shape)
    solved = rank - 2 if step.params["left_side"] else rank - 1
    return _each_output(context, step, operands, [_except(rank, _last(2, step)), _except(rank, [solved])])


@rule("dot_product_attention_fwd_wrapper", "dot_product_attention_fwd", "scaled_matmul_wrapper")
def _along_first_axis(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """cuDNN's kernels take a batch along the first axis of every operand that has one."""
    rows = step.outputs[0].shape[:1]
    maps = [[0 if axis == 0 and x.shape[:1] == rows else None for axis in range(len(x.shape))] for x in operands]
    return _each_output(context, step, operands, maps)


# Everything else


def without_rule(context: Context, step: Step, operands: Sequence[Fact]) -> list[Fact]:
    """A step that perex cannot see into is harmless if it meets only one example, or if it is its own `vmap`."""
    several = next((x for x in operands if x.owner_axes), None)
    if several is None or first_fault(operands) or not step.outputs:
        if not operands:
            return [shared(v.shape, hashed(step.primitive.name)) for v in step.outputs]
        return _each_output(context, step, operands, [[None] * len(x.shape) for x in operands])
    if leading := _mapped_axes(step, several.owner_axes[-1] + 1):
        maps = [[axis if axis < leading else None for axis in range(len(x.shape))] for x in operands]
        return _each_output(context, step, operands, maps)
    if not context.assume_independent:
        return [faulty(v.shape, Fault("opaque", step)) for v in step.outputs]
    return [_assumed(context, step, operands, several, i) for i in range(len(step.outputs))]


def _mapped_axes(step: Step, count: int) -> int:
    """`count` if the step is valid without so many leading axes, and mapping it over them gives this very step.

    That holds for a batch of matrices in linear algebra. It does not if the examples are the rows of one matrix.
    """
    lead = step.outputs[0].shape[:count]
    if step.eqn.effects or any(v.shape[:count] != lead for v in [*step.inputs, *step.outputs] if v.shape):
        return 0
    fun: Any = lambda *args: step.bind(args)  # noqa: E731
    for _ in range(count):
        fun = jax.vmap(fun, [0 if v.shape else None for v in step.inputs])
    try:
        of_one = jax.eval_shape(step.bind, [jax.ShapeDtypeStruct(v.shape[count:], v.aval.dtype) for v in step.inputs])
        eqns = jax.make_jaxpr(fun)(*(v.aval for v in step.inputs)).eqns
    except Exception:  # any failure shows that the step is not of this kind
        return 0
    is_same = [(eqn.primitive, eqn.params) for eqn in eqns] == [(step.primitive, step.params)]
    return count if is_same and [x.shape for x in of_one] == [v.shape[count:] for v in step.outputs] else 0


def _assumed(context: Context, step: Step, operands: Sequence[Fact], several: Fact, output: int) -> Fact:
    """The user vouches for the step, so it only remains to find the examples in its result."""
    shape, axis = step.outputs[output].shape, several.owner_axes[0]
    length = several.shape[axis]
    found = sorted((i for i, n in enumerate(shape) if n == length), key=lambda i: i != axis)
    own = [x for x in operands if not x.is_shared]
    like = replace(several, has_gradient=any(x.has_gradient for x in operands), is_flag=False, factors=frozenset())
    if any(x.pool for x in own):
        return faulty(shape, Fault("mixes", next(x.pool.step for x in own if x.pool)))
    if found and len(several.owner_axes) == 1:
        result = aligned(like, [found[0] if i == axis else None for i in range(len(several.shape))], shape, step)
        return replace(result, varies=result.varies | (all_axes(shape) - {found[0]}))
    spread = next((i for i, n in enumerate(shape) if n % context.examples == 0), None)
    if spread is not None:
        owner = np.repeat(np.arange(context.examples, dtype=np.int32), shape[spread] // context.examples)
        result = shared(shape, hashed(step.primitive.name), has_gradient=like.has_gradient)
        return replace(result, owner=owner.reshape([-1 if i == spread else 1 for i in range(len(shape))]))
    return aligned(summed(context, step, replace(like, unit=Unit()), range(len(like.shape))), [], shape, step)
