"""Inner products of terms, where their forms allow it."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from perex._forms.shared import Shared
from perex._forms.term import Term


def pairable(a: Term, b: Term) -> bool:
    """Whether `inner` works, told from layouts alone."""
    if not a.layout.meets(b.layout) or is_shared(a) or is_shared(b):
        return True
    if a.shared is not None or b.shared is not None:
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
    if is_shared(b):
        return a.dot(b.unit().dense()) * b.form.right.reshape(())
    if is_shared(a):
        return inner(b, a).conj()
    return a.form.inner(b.form)
