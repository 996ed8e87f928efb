"""Random signs for the entries of a parameter, as products of one vector of signs for each axis."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.base import Role, Unfactorable
from perex._forms.factored import Factored
from perex._forms.layout import Layout
from perex._forms.term import Term
from perex._numerics import mix_bits

PROJECTION_KEY = "perex.stats.project"  # names the key, which `accumulate` must leave as it is
WORD = 32  # directions for each random word

Signs = Callable[[int, Array], Array]  # an axis and places along it, [...], to [..., directions]


def salts_for(leaves: Sequence[Factored], key: Array) -> Array:
    """[leaves, axes, 2]."""
    return jax.random.bits(key, (len(leaves), max(len(leaf.shape) for leaf in leaves), 2), jnp.uint32)


def hashed_signs(salts: Array, words: Array, axis: int, places: Array) -> Array:
    """Hashed from the place, so a table's rows cost nothing until they are touched."""
    by_place = mix_bits(places.astype(jnp.uint32) ^ salts[axis, 0])
    by_word = mix_bits(words.astype(jnp.uint32) ^ salts[axis, 1])
    bits = mix_bits(by_place[..., None] + by_word)[..., None] >> jnp.arange(WORD, dtype=jnp.uint32) & 1
    return (1 - 2 * bits.astype(jnp.float32)).reshape(*places.shape, WORD * len(words))


def axes_by_role(layout: Layout) -> dict[Role, list[int]]:
    axes: dict[Role, list[int]] = {"k": [], "m": [], "n": []}
    for axis in range(len(layout.shape)):
        axes[layout.role_of([axis])].append(axis)
    return axes


def sign_table(signs: Signs, window: Sequence[range], axes: Sequence[int], index: Array) -> Array:
    """The product of the signs of `axes`, at a row-major `index` into their part of `window`."""
    found = jnp.ones((*index.shape, 1), jnp.float32)
    for axis in reversed(axes):
        part = window[axis]
        if len(part) >= index.size:
            found *= signs(axis, part.start + part.step * (index % len(part)))
        else:
            found *= signs(axis, jnp.arange(part.start, part.stop, part.step))[index % len(part)]
        index //= len(part)
    return found


def is_separable(term: Term) -> bool:
    try:
        axes_by_role(term.layout)
    except Unfactorable:
        return False
    return term.is_plain and term.form.has_factors
