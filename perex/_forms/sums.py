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

from perex._forms.base import Unfactorable
from perex._forms.broadcast import Broadcast
from perex._forms.dense import Dense
from perex._forms.layout import Layout, Shape
from perex._forms.outer import Outer
from perex._forms.rows import Rows
from perex._forms.shared import Shared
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
    first, *rest = sorted(terms, key=lambda term: (isinstance(term.form, Rows), isinstance(term.form, Broadcast)))
    # The model adds any other term in the parameter's own type, and it may be far the larger.
    stored &= all(isinstance(term.form, (Outer, Rows, Broadcast)) for term in rest)
    start = first.dense(stored=stored)
    total = reduce(lambda total, term: term.added_to(total, stored=stored), rest, start)
    if start.dtype == jnp.bfloat16 and not jnp.iscomplexobj(total) and wide_dtype(dtype) == jnp.float32:
        return total.astype(jnp.bfloat16)
    return widen(total).astype(jnp.promote_types(total.dtype, wide_dtype(dtype)))


def tidy(terms: Sequence[Term]) -> Terms:
    """Aligns the terms that overlap, and joins those of one kind."""
    groups: dict[Hashable, list[Term]] = defaultdict(list)
    windows = {term.layout.window: term.layout for term in terms if not isinstance(term.form, Shared)}
    for term in terms:
        if any(window != term.layout.window and other.meets(term.layout) for window, other in windows.items()):
            with contextlib.suppress(Unfactorable):
                term = term.whole()
        term = term.oriented()
        groups[term.form.kind, term.layout, id(term.shared)].append(term)
    return tuple(
        replace(first, form=first.form.join([t.form for t in rest])) if rest else first
        for first, *rest in groups.values()
    )


def compact(terms: Terms) -> Terms:
    """Multiplies out whatever is no smaller as factors: T(m + n) ≥ mn.

    That is also where a T×T Gram matrix stops being the cheaper way to a norm.
    """
    if not terms or (len(terms) == 1 and isinstance(terms[0].form, Dense) and terms[0].shared is None):
        return terms
    shape = terms[0].layout.shape
    if sum(term.cost for term in terms) >= math.prod(shape):
        return (Term.of(materialise(terms, shape, jnp.float32, stored=True), **notes(terms)),)
    terms = tuple(_multiplied_out(term) if term.cost >= math.prod(term.layout.block) else term for term in terms)
    product = next((term.form for term in terms if isinstance(term.form, Outer)), None)
    return terms if product is None else tuple(_beside(product, term) for term in terms)


def _beside(product: Outer, term: Term) -> Term:
    """Stores a broadcast's multiplier in the type of the factors, so that their cross term takes one exact matmul."""
    if not isinstance(term.form, Broadcast) or term.shared is None:
        return term
    return replace(term, shared=like_factor(term.shared, product.right))


def notes(terms: Sequence[Term]) -> dict[str, Any]:
    """What forms a sum came from, why any of them is dense, and what multiplying it out takes."""
    names = {name for t in terms for name in getattr(t.form, "origin", t.form.name).split(" + ")}
    reasons = (t.form.reason for t in terms if isinstance(t.form, Dense))
    products = sum(term.products for term in terms)
    return {"origin": " + ".join(sorted(names)), "reason": next(filter(None, reasons), ""), "products": products}


def _multiplied_out(term: Term) -> Term:
    block = Term.of(term.block(stored=True), **notes([term]))
    return replace(block, layout=Layout(term.layout.shape, term.layout.window, block.layout.runs))
