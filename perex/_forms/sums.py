"""A parameter's gradient as a sum of terms: tidying it, and multiplying it out."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array

from perex._forms.base import Notes, Unfactorable
from perex._forms.layout import Layout, Shape
from perex._forms.term import Term
from perex._numerics import wide_dtype, widen
from perex._routines.products import like_factor

Terms = tuple[Term, ...]


def materialise(terms: Sequence[Term], shape: Shape, dtype: Any, *, stored: bool = False) -> Array:
    """The sum as an array, in float32 or wider.

    If it is to be `stored` and comes from a bfloat16 product, an accelerator keeps that type, as the model would.
    """
    if not terms:
        return jnp.zeros(shape, wide_dtype(dtype))
    # Rows come last, to be scattered into the rest.
    first, *rest = sorted(terms, key=lambda term: (term.form.is_lookup, term.form.is_uniform))
    # The model adds a term without factors in the parameter's own type, and it may be far the larger.
    stored &= all(term.form.has_factors for term in rest)
    start = first.dense(stored=stored)
    total = reduce(lambda total, term: term.added_to(total, stored=stored), rest, start)
    if start.dtype == jnp.bfloat16 and not jnp.iscomplexobj(total) and wide_dtype(dtype) == jnp.float32:
        return total.astype(jnp.bfloat16)
    return widen(total).astype(jnp.promote_types(total.dtype, wide_dtype(dtype)))


def tidy(terms: Sequence[Term], *, aligns: bool = True) -> Terms:
    """Aligns the terms that overlap, and joins those of one kind."""
    groups: dict[Hashable, list[Term]] = defaultdict(list)
    windows = {term.layout.window: term.layout for term in terms if aligns and not term.form.is_shared}
    for term in terms:
        if any(window != term.layout.window and other.meets(term.layout) for window, other in windows.items()):
            with contextlib.suppress(Unfactorable):
                term = term.whole()
        term = term.oriented()
        groups[term.form.kind, term.layout, id(term.multiplier)].append(term)
    return tuple(
        replace(first, form=first.form.join([t.form for t in rest])) if rest else first
        for first, *rest in groups.values()
    )


def compact(terms: Terms) -> Terms:
    """Multiplies out whatever is no smaller as factors: T(m + n) ≥ mn.

    That is also where a T×T Gram matrix stops being the cheaper way to a norm.
    """
    if not terms or (len(terms) == 1 and terms[0].form.is_array and terms[0].is_plain):
        return terms
    shape = terms[0].layout.shape
    if sum(term.size for term in terms) >= math.prod(shape):
        return (Term.of(materialise(terms, shape, jnp.float32, stored=True), notes(terms)),)
    terms = tuple(_as_block(term) if term.size >= math.prod(term.layout.block) else term for term in terms)
    factor = next((term.form.right for term in terms if term.form.is_product), None)
    return terms if factor is None else tuple(_in_type_of(factor, term) for term in terms)


def _in_type_of(factor: Array, term: Term) -> Term:
    """Stores a broadcast's multiplier like a product's factor, so that their cross term takes one exact matmul."""
    if not term.form.is_uniform or term.multiplier is None:
        return term
    return replace(term, multiplier=like_factor(term.multiplier, factor))


def _as_block(term: Term) -> Term:
    """Multiplies a term out within its window."""
    block = Term.of(term.block(stored=True), notes([term]))
    return replace(block, layout=Layout(term.layout.shape, term.layout.window, block.layout.runs))


def notes(terms: Sequence[Term]) -> Notes:
    names = {name for term in terms for name in term.notes.origin.split(" + ")}
    reasons = [term.notes.reason for term in terms if term.form.is_array]
    multiply_adds = sum(term.notes.multiply_adds for term in terms)
    return Notes(" + ".join(sorted(names)), next(filter(None, reasons), ""), multiply_adds)
