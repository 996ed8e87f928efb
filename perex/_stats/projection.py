"""Random projections, taken from the factors.

Direction d is, for each leaf, an outer product of one vector of random signs for each axis. That
depends on the leaf's shape alone, so any two forms of one gradient get the same projection.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from perex._analysis.keys import named
from perex._chunks import map_chunks
from perex._forms.factored import Factored, scan_examples
from perex._forms.layout import Shape
from perex._forms.mixture import mix, unmixed
from perex._forms.term import Term
from perex._numerics import PyTree, check_count, wide_dtype
from perex._routines.products import like_factor, product
from perex._stats.signs import (
    PROJECTION_KEY,
    WORD,
    Signs,
    axes_by_role,
    hashed_signs,
    is_separable,
    salts_for,
    sign_table,
)
from perex._stats.trees import flatten, statistic, total
from perex._tuning import current

_LIVE_ARRAYS = 3  # both projected factors, and their product


def _of_term(term: Term, signs: Signs) -> Array:
    layout = term.layout
    k, m, n = (partial(sign_table, signs, layout.window, axes) for axes in axes_by_role(layout).values())
    right = term.form.right
    right = product("ktn,nd->ktd", right, like_factor(n(jnp.arange(layout.size("n"))), right), term.form.precision)
    return jnp.sum(term.form.left_times(m) * right * k(jnp.arange(layout.size("k")))[:, None], axis=(0, 1))


def _halves(shape: Shape) -> list[range]:
    """Cuts the axes in two runs of about equal size, the larger first."""
    cut = min(range(len(shape) + 1), key=lambda i: max(math.prod(shape[:i]), math.prod(shape[i:])))
    return sorted([range(cut), range(cut, len(shape))], key=lambda axes: -_entries(shape, axes))


def _entries(shape: Shape, axes: range) -> int:
    return math.prod(shape[axis] for axis in axes)


def _of_array(term: Term, signs: Signs) -> Array:
    """Contracts the larger half of the axes by a matmul, which leaves the least to do entry by entry."""
    x = term.dense(stored=True).reshape(term.layout.shape or 1)
    window, halves = tuple(map(range, x.shape)), _halves(x.shape)
    large, small = (sign_table(signs, window, axes, jnp.arange(_entries(x.shape, axes))) for axes in halves)
    x = x.transpose(*halves[0], *halves[1]).reshape(len(large), len(small))
    return jnp.sum(product("ij,id->jd", x, like_factor(large, x), term.form.precision) * small, axis=0)


def _scratch(term: Term) -> tuple[int, int]:
    """For one direction: the entries in the tables of signs, and the numbers that each example takes."""
    layout = term.layout
    if not is_separable(term):
        longest = _entries(layout.shape, _halves(layout.shape)[0])
        return longest, math.prod(layout.shape) // longest
    rows = 0 if term.form.is_lookup else layout.size("m")  # a lookup hashes its own ids
    return rows + layout.size("n"), layout.size("k") * term.form.positions


@partial(jax.jit, static_argnums=2)
def _of_leaf(leaf: Factored, salts: Array, words: int) -> Array:
    if not leaf.terms or not leaf.shape[0]:
        return jnp.zeros((leaf.shape[0], words * WORD), wide_dtype(leaf.dtype))

    if mixture := unmixed(leaf):
        return mix(mixture[1], _of_leaf(mixture[0], salts, words))

    def project(term: Term, signs: Signs) -> Array:
        if is_separable(term):
            return _of_term(term, signs)
        if term.is_multiple:
            return _of_array(term.unit(), signs) * term.form.right.reshape(())
        return _of_array(term, signs)

    table, each = np.max([_scratch(term) for term in leaf.terms], axis=0).tolist()
    word_bytes = WORD * np.float32().itemsize
    at_once = int(np.clip(current().working_bytes // (word_bytes * max(table, each)), 1, words))
    examples = max(1, current().working_bytes // (_LIVE_ARRAYS * word_bytes * at_once * each)) * current().devices

    def directions(numbers: Array) -> Array:
        signs = partial(hashed_signs, salts, numbers)

        def chunk(part: Factored) -> tuple[None, Array]:
            return None, part.each(lambda terms: total(project(term, signs) for term in terms))

        return scan_examples(chunk, leaf, examples)[1].reshape(leaf.shape[0], -1, WORD).swapaxes(0, 1)

    return map_chunks(directions, jnp.arange(words), at_once).swapaxes(0, 1).reshape(leaf.shape[0], -1)


def _project(g: PyTree, key: Array, dim: int) -> Array:
    words = -(-dim // WORD)
    leaves, _ = flatten(g)
    salts = salts_for(leaves, key)
    parts = (_of_leaf(leaf, salt, words) for leaf, salt in zip(leaves, salts, strict=True))
    return total(parts)[:, :dim] / math.sqrt(dim)


_compiled = statistic(_project, "dim")


def project(g: PyTree, key: Array, dim: int) -> Array:
    """A random projection P gᵢ / √dim, whose inner products are unbiased estimates of ⟨gᵢ, gⱼ⟩.

    Each row of P is a product of one vector of signs for each axis of a leaf. See Sun et al., "Tensor Random Projection
    for Low Memory Dimension Reduction" (2021).

    Args:
        g: Per-example gradients, from `factored_grad` or `per_example_grad`, or any subtree of them.
        key: The same key gives the same projection for any batch of the same parameters.
        dim: The length of the result.

    Returns:
        The projections, `[B, dim]`.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> perex.stats.project(g, jax.random.key(0), 16).shape
        (2, 16)
    """
    check_count("dim", dim, "Under jit, mark it static.")
    return _compiled(g, named(key, PROJECTION_KEY), dim=int(dim))
