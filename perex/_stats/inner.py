"""Inner products of terms, where their forms allow it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from perex._forms.layout import Layout, Run, merged
from perex._forms.term import Term
from perex._numerics import widen
from perex._tuning import without_rounding


class Cost(NamedTuple):
    """What an inner product of two terms takes."""

    multiply_adds: int
    position_pairs: int  # each of which is written to memory


def pairable(a: Term, b: Term) -> bool:
    """Whether `inner` works, told from layouts alone."""
    if not a.layout.meets(b.layout) or a.is_multiple or b.is_multiple:
        return True
    if _against_broadcast(a, b) or _against_broadcast(b, a):
        return True
    return a.layout == b.layout and _pair_by_positions(a, b)


def _pair_by_positions(*terms: Term) -> bool:
    return all(term.is_plain and not term.form.is_uniform for term in terms)


def cost(a: Term, b: Term) -> Cost:
    """The one model of what `inner` takes, which both `gram` and `explain` ask."""
    if not a.layout.meets(b.layout):
        return Cost(0, 0)
    pairs = a.layout.size("k") * a.form.positions * b.form.positions
    if _pair_by_positions(a, b):
        return Cost(pairs * min(a.form.width(), b.form.width()), pairs)
    # An array that examples share meets every entry of the other term.
    has_multiplier = a.multiplier is not None or b.multiplier is not None
    if has_multiplier or a.form.is_shared != b.form.is_shared:
        return Cost(max(a.multiply_adds, b.multiply_adds), pairs)
    return Cost(max(a.size, b.size), pairs)


def overlapping(terms: Sequence[Term]) -> list[tuple[Term, Term]]:
    """The pairs of terms that share entries, and so have a cross term."""
    return [(a, b) for a, b in itertools.combinations(terms, 2) if a.layout.meets(b.layout)]


def inner(a: Term, b: Term) -> Array:
    """⟨a, b⟩ for one example of each."""
    if not a.layout.meets(b.layout):
        return jnp.zeros((), jnp.float32)
    # A norm may be what little is left of these, so the arrays that examples share are not rounded.
    if b.is_multiple:
        with without_rounding():
            return a.dot(b.unit().dense()) * b.form.right.reshape(())
    if a.is_multiple:
        return inner(b, a).conj()
    if layout := _against_broadcast(a, b):
        with without_rounding():
            return _with_broadcast(a if layout == a.layout else a.swapped(), b)
    if _against_broadcast(b, a):
        return inner(b, a).conj()
    return a.form.inner(b.form)


def cross_term(a: Term, b: Term) -> Array:
    """2 Re ⟨a, b⟩ for two terms of one example. No product here rounds an operand that is not a factor."""
    return 2 * (a.form.inner_within_example(b.form) if _pair_by_positions(a, b) else inner(a, b)).real


def _against_broadcast(a: Term, b: Term) -> Layout | None:
    """If `b` repeats along just the axes of one of `a`'s factors: the layout of `a` with that factor on the left."""
    if not b.form.is_uniform or a.form.is_shared or a.layout.window != b.layout.window:
        return None
    if b.layout.size("k") == b.layout.size("n") == 1:
        return a.layout

    def rows_and_others(layout: Layout) -> tuple[Run, ...]:
        return merged((role if role == "m" else "n", size) for role, size in layout.runs)

    options = a.layout, a.swapped().layout
    return next((layout for layout in options if rows_and_others(layout) == rows_and_others(b.layout)), None)


def _with_broadcast(a: Term, b: Term) -> Array:
    """⟨a, b⟩, from the sums of `a` along the axes on which `b` repeats."""
    multipliers = [x for x in (None if a.multiplier is None else a.multiplier.conj(), b.multiplier) if x is not None]
    if multipliers:
        both = multipliers[0] if len(multipliers) == 1 else widen(multipliers[0]) * widen(multipliers[1])
        sums = a.form.conj().contract(a.layout.to_core(both))
    else:
        sums = a.form.conj().column_sums()
    if b.form.right.size == 1:
        return sums.sum() * b.form.right.reshape(())
    return jnp.sum(_in_order(sums, a.layout) * _in_order(widen(b.form.right), b.layout))


def _in_order(x: Array, layout: Layout) -> Array:
    """[K, N] as a vector, in the order in which those entries lie in the parameter."""
    runs = merged(run for run in layout.runs if run[0] != "m")
    return Layout.of((x.size,), runs).to_block(x)
