"""Inner products of terms, where their forms allow it."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from perex._forms.broadcast import Broadcast
from perex._forms.layout import Layout, Run, merged
from perex._forms.outer import Outer
from perex._forms.rows import Rows
from perex._forms.shared import Shared
from perex._forms.term import Term
from perex._numerics import widen
from perex._tuning import without_rounding


def pairable(a: Term, b: Term) -> bool:
    """Whether `inner` works, told from layouts alone."""
    if not a.layout.meets(b.layout) or is_shared(a) or is_shared(b):
        return True
    if _against_broadcast(a, b) or _against_broadcast(b, a):
        return True
    if a.shared is not None or b.shared is not None or isinstance(a.form, Broadcast) or isinstance(b.form, Broadcast):
        return False
    return a.layout == b.layout and not isinstance(a.form, Shared) and not isinstance(b.form, Shared)


def all_pairable(terms: Sequence[Term]) -> bool:
    return all(pairable(a, b) for a, b in overlapping(terms))


def overlapping(terms: Sequence[Term]) -> list[tuple[Term, Term]]:
    """The pairs of terms that share entries, and so have a cross term."""
    return [(a, b) for a, b in itertools.combinations(terms, 2) if a.layout.meets(b.layout)]


def is_shared(term: Term) -> bool:
    """Whether all examples have a multiple of one array."""
    return isinstance(term.form, Shared) and term.layout.size("k") == 1


def inner(a: Term, b: Term) -> Array:
    """⟨a, b⟩ for one example of each."""
    if not a.layout.meets(b.layout):
        return jnp.zeros((), jnp.float32)
    # A norm may be what little is left of these, so the arrays that examples share are not rounded.
    if is_shared(b):
        with without_rounding():
            return a.dot(b.unit().dense()) * b.form.right.reshape(())
    if is_shared(a):
        return inner(b, a).conj()
    if layout := _against_broadcast(a, b):
        with without_rounding():
            return _with_broadcast(a if layout == a.layout else a.swapped(), b)
    if _against_broadcast(b, a):
        return inner(b, a).conj()
    return a.form.inner(b.form)


def cross_term(a: Term, b: Term) -> Array:
    """2 Re ⟨a, b⟩ for two terms of one example. No product here rounds an operand that is not a factor."""
    rows, product = (a, b) if isinstance(a.form, Rows) else (b, a)
    if isinstance(rows.form, Rows) and isinstance(product.form, Outer) and product.form.rounding_unit:
        return 2 * jnp.sum(widen(rows.form.right).conj() * rows.form.read_product(product.form)).real
    return 2 * inner(a, b).real


def _against_broadcast(a: Term, b: Term) -> Layout | None:
    """If `b` repeats along just the axes of one of `a`'s factors: the layout of `a` with that factor on the left."""
    if not isinstance(b.form, Broadcast) or isinstance(a.form, Shared) or a.layout.window != b.layout.window:
        return None
    if b.layout.size("k") == b.layout.size("n") == 1:
        return a.layout

    def rows_and_others(layout: Layout) -> tuple[Run, ...]:
        return merged((role if role == "m" else "n", size) for role, size in layout.runs)

    options = [a.layout, a.layout.swapped()] if type(a.form) is Outer else [a.layout]
    return next((layout for layout in options if rows_and_others(layout) == rows_and_others(b.layout)), None)


def _with_broadcast(a: Term, b: Term) -> Array:
    """⟨a, b⟩, from the sums of `a` along the axes on which `b` repeats."""
    multipliers = [x for x in (None if a.shared is None else a.shared.conj(), b.shared) if x is not None]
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
