"""Shows that a function is the same program for a batch of one, which is how perex runs it.

A function can tell the size of its batch in three ways: by a number taken from a shape, which `Context.growth` follows;
by a Python branch, which runs other lines; and by a bare `.squeeze()`, which drops the batch axis too.
"""

import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from perex._analysis.independence.context import Context, Record, Site
from perex._analysis.independence.facts import Fact, Fault, faulty
from perex._analysis.independence.rules import ENTRYWISE
from perex._analysis.independence.tables import compressed
from perex._analysis.independence.units import PASSING
from perex._graphs.graph import Step

_RESHAPES = PASSING | {"reshape", "squeeze", "broadcast_in_dim", "optimization_barrier"}
_MOVES = _RESHAPES | {
    "transpose", "slice", "dynamic_slice", "split", "unstack", "concatenate", "stack", "pad", "gather", "tile", "rev"
}  # fmt: skip
_ALONG_AN_AXIS = ("reduce_max", "reduce_min", "reduce_prod", "cumsum", "cumprod", "sort", "top_k")
_POOLING = ("add", "reduce_sum", "div")  # for a batch of one, these may be all that is left of a sum over it


def noted(context: Context, step: Step, operands: Sequence[Fact], results: list[Fact]) -> list[Fact]:
    """Records a step. Its results are faulty if an example has more entries in them than when it is alone."""
    record, name = context.record, step.primitive.name
    if all(x.is_shared for x in operands):
        return results
    site = context.site(step)
    record.sites.add(site)
    if name == "squeeze" and step.is_inside("squeeze"):
        record.squeezed[site] = max(len(step.params["dimensions"]), record.squeezed.get(site, (0,))[0]), step
    if name == "reduce_sum" and _sums_other_entries(context, site, operands[0]):
        return [faulty(results[0].shape, Fault("size", step))]
    if not results or not results[0].is_data or not jnp.issubdtype(step.outputs[0].aval.dtype, jnp.inexact):
        return results
    if name not in _MOVES and (context.alone or name not in _POOLING):
        record.arithmetic.setdefault(site, step)
    if name not in _RESHAPES and name not in ("gather", "concatenate", "stack"):
        record.layouts.add(_layout(context, step, operands, results[0]))
    if name in ENTRYWISE and len(results[0].owner_axes) <= 1:
        entries = math.prod(context.own_shape(results[0]))
        record.entries[site] = max(entries, record.entries.get(site, 0))
        alone = context.alone.entries.get(site) if context.alone and context.axis_name is None else None
        if alone and entries >= context.examples * alone and results[0].owner_axes:
            return [faulty(results[0].shape, Fault("pairs", step))]
    if name not in _RESHAPES and _differs_when_alone(context, step, operands, results[0]):
        return [faulty(x.shape, Fault("size", step)) for x in results]
    return results


def _sums_other_entries(context: Context, site: Site, terms: Fact) -> bool:
    """Whether an example has another number of terms in a sum than when it is alone."""
    entries, key = terms.size // context.examples, (site, "terms")
    if context.alone is None:
        context.record.settings[key].add(entries)
        return False
    expected = context.alone.settings[key]
    return context.axis_name is None and context.has_batch_axis(terms) and bool(expected) and entries not in expected


def _differs_when_alone(context: Context, step: Step, operands: Sequence[Fact], result: Fact) -> bool:
    """Whether the size of the batch has a part in what a step does within an example."""
    site, name, record, alone = context.site(step), step.primitive.name, context.record, context.alone
    patterns = [x for x in operands if x.is_shared] if name in ENTRYWISE else []
    if alone is not None and not context.has_batch_axis(result):
        return False
    settings = _settings(context, step, operands, result)
    if alone is None:  # only those of the batch of one are read again
        record.patterns[site] += patterns
        record.settings[site, name] |= settings
    record.repeats[site, name][step] = result.tag.flat[0]
    if alone is None or site not in alone.sites or context.axis_name is not None:
        return False
    # `vmap` adds selects to a branch, and `jnp.vectorize` maps over no batch of one.
    steps = 0 if name == "select_n" else len(alone.repeats[site, name])
    is_repeated = steps > 0 and len(set(record.repeats[site, name].values())) >= context.examples * steps
    has_other_pattern = any(_is_another_pattern(context, x, result, alone.patterns[site]) for x in patterns)
    return is_repeated or has_other_pattern or not settings <= alone.settings[site, name]


def _settings(context: Context, step: Step, operands: Sequence[Fact], result: Fact) -> set[Hashable]:
    name, p = step.primitive.name, step.params
    if name == "slice":
        windows = enumerate(zip(operands[0].shape, p["start_indices"], p["limit_indices"], strict=True))
        across = operands[0].owner_axes if context.alone else []
        return {(n, start, end) for axis, (n, start, end) in windows if axis not in across and end - start < n}
    if name == "integer_pow":
        return {p["y"]}
    return {_layout(context, step, operands, result)} - {None} if name in _ALONG_AN_AXIS else set()


def _is_another_pattern(context: Context, pattern: Fact, result: Fact, alone: list[Fact]) -> bool:
    """For a shared array that differs within an example. One such as `arange(B)` may fit there by chance."""
    own_axes = pattern.varies.union(pattern.table_axes).difference(result.owner_axes)
    if any(pattern.shape[axis] == context.examples for axis in own_axes):
        lengths = {x.shape[axis] for x in alone for axis in (*x.varies, *x.table_axes)}
        if context.examples not in lengths:
            return True
    if not (own_axes and pattern.blame and pattern.blame.cause == "size"):
        return False
    values = _known_values(pattern)
    return values is None or not any(np.array_equal(values, _known_values(x)) for x in alone)  # type: ignore[arg-type]


def _known_values(fact: Fact) -> np.ndarray | None:
    values = fact.values()
    return None if values is None else compressed(values).squeeze()


def _layout(context: Context, step: Step, operands: Sequence[Fact], result: Fact) -> Hashable:
    """Which of an example's own axes a step pairs and works along, with those of length 1 left out."""
    own = context.own_shape(result)
    if step.primitive.name in ENTRYWISE:
        long = [axis for axis, n in enumerate(own) if n > 1]
        pairing = tuple((own[axis], tuple(axis in x.varies for x in operands)) for axis in long)
        return (context.site(step), pairing) if len(operands) > 1 and long else None
    before = context.own_shape(operands[0])
    named = (step.params.get(key) for key in ("axes", "axis", "dimension", "dimensions", "permutation"))
    axes = next((x if isinstance(x, tuple) else (x,) for x in named if x is not None), ())
    if step.primitive.name == "dot_general":
        axes = tuple(step.params["dimension_numbers"][0][0])
    places = tuple(sum(n > 1 for n in before[:axis]) for axis in axes if before[axis] > 1)
    shapes = [tuple(n for n in shape if n > 1) for shape in (before, own)]
    is_trivial = shapes[0] == shapes[1] and (
        not places or (step.primitive.name == "transpose" and list(places) == sorted(places))
    )
    return None if is_trivial else (context.site(step), places, *shapes)


def another_program(batch: Record, alone: Record) -> Fault | None:
    for mine, theirs in ((batch, alone), (alone, batch)):
        if step := next((step for site, step in mine.arithmetic.items() if site not in theirs.sites), None):
            return Fault("branch", step)
    # Dropping the batch axis is harmless if broadcasting then puts every other axis where it was.
    dropped = [step for site, (count, step) in alone.squeezed.items() if count > batch.squeezed.get(site, (0,))[0]]
    return Fault("squeeze", dropped[0]) if dropped and not batch.layouts - {None} <= alone.layouts else None
