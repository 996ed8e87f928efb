"""Makes other gradients of per-example gradients: scaled, picked, joined or summed by group. Factors stay factors."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from perex._forms.examples import map_examples, split_examples
from perex._forms.factored import Factored, is_factored
from perex._forms.mixture import Members, mix, mixed
from perex._forms.provenance import Source, remember, source_of, with_mask
from perex._forms.sparse_rows import row_ids
from perex._forms.term import Term
from perex._numerics import PyTree, check_count, keep, wide_dtype
from perex._stats.gram import cost_of_entries, gram_of_leaves, is_cheaper_than
from perex._stats.leaf_norms import value_and_mass
from perex._stats.trees import flatten_deferred, like_params, statistic
from perex._tuning import without_rounding


def _like(g: PyTree, leaves: Sequence[Factored]) -> PyTree:
    """A tree of `leaves`, with arrays wherever `g` has them."""
    given, structure = jax.tree.flatten(g, is_leaf=is_factored)
    pairs = zip(given, leaves, strict=True)
    return jax.tree.unflatten(structure, [x if is_factored(old) else with_mask(x.dense(), x.valid) for old, x in pairs])


def _with_source_of(given: PyTree, result: PyTree) -> PyTree:
    """What the optimizers must know of the losses goes along."""
    sources = [source_of(x) for x in jax.tree.leaves(given, is_leaf=is_factored)]
    source = Source(min(x.pooling for x in sources), any(x.interacts for x in sources))  # "sum" sorts last
    return jax.tree.map(lambda x: remember(x, source), result, is_leaf=is_factored)


def _settled(g: PyTree) -> list[Factored]:
    """Rounding a clipped factor could take its example past the limit, so that is not done here."""

    def settled(leaf: Factored) -> Factored:
        with without_rounding() if leaf.is_clipped else contextlib.nullcontext():
            return leaf.settled()

    return list(map(settled, flatten_deferred(g)[0]))


@statistic
def _scale(g: PyTree, by: PyTree) -> PyTree:
    leaves, structure = _settled(g), flatten_deferred(g)[1]
    is_scalar = jax.tree_util.all_leaves([by]) and not jnp.ndim(by)
    scales = [jnp.asarray(by)] * len(leaves) if is_scalar else like_params(by, leaves, structure, "by")

    def scaled(leaf: Factored, x: Array) -> Factored:
        if jnp.iscomplexobj(x) and not jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise TypeError(
                "Real gradients cannot take a complex scale. Scale them by its real and its imaginary part."
            )
        return leaf.with_terms(lambda terms: tuple(term.multiply(x, shared=True) for term in terms))

    return _like(g, list(map(scaled, leaves, scales)))


def scale(g: PyTree, by: PyTree) -> PyTree:
    """Multiplies every gradient by a scalar, or entry by entry by a tree like params: gᵢ ⊙ by.

    With `by = 1 / (√v + ε)`, clipping the result is clipping after preconditioning, as in Li et al., "Private Adaptive
    Optimization with Side Information" (2022).

    Args:
        g: Per-example gradients.
        by: A scalar, or a tree like params.

    Returns:
        Per-example gradients. Factored leaves stay factored.

    Examples:
        >>> perex.stats.scale(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([10.0, 0.5])).tolist()
        [[10.0, 1.0], [30.0, 2.0]]
    """
    return _with_source_of(g, _scale(g, by))


def _checked_integers(name: str, values: ArrayLike, allowed: range, remedy: str) -> Any:
    """Values that are known when tracing must be in range."""
    values = values if isinstance(values, jax.core.Tracer) else np.asarray(values)
    if values.ndim != 1 or (values.size and not jnp.issubdtype(values.dtype, jnp.integer)):
        raise ValueError(f"{name} must be a vector of integers, but it is {values.dtype}{list(values.shape)}. {remedy}")
    if isinstance(values, jax.core.Tracer):
        return values
    if values.size and not (int(values.min()) in allowed and int(values.max()) in allowed):
        raise ValueError(
            f"{name} must lie from {allowed.start} to {allowed.stop - 1}, but it runs from {values.min()} to "
            f"{values.max()}. {remedy}"
        )
    return values.astype(np.int32)


@statistic
def _take(g: PyTree, indices: Array) -> PyTree:
    leaves, _ = flatten_deferred(g)
    size = leaves[0].shape[0]
    places = row_ids(jnp.where(indices < 0, indices.astype(jnp.int32) + size, indices), size)
    picked = map_examples(lambda x: x[jnp.minimum(places, size - 1)], leaves)
    return _like(g, [leaf.with_deferred_mask(places < size).masked(places < size) for leaf in picked])


def take(g: PyTree, indices: ArrayLike) -> PyTree:
    """Picks some of the examples: result j is g[indices[j]].

    Args:
        g: Per-example gradients.
        indices: A vector of integers. Negative ones count from the end. One that is out of range is an error, or if it
            is traced, gives a masked example.

    Returns:
        Per-example gradients, one for each index.

    Examples:
        >>> perex.stats.take(jnp.array([[1.0], [2.0], [3.0]]), [2, 0]).tolist()
        [[3.0], [1.0]]
    """
    size = flatten_deferred(g)[0][0].shape[0]
    indices = _checked_integers("indices", indices, range(-size, size), "For a mask, pass np.flatnonzero(mask).")
    return _with_source_of(g, _take(g, indices))


def _slots(leaf: Factored, batch: int) -> dict[Hashable, Term]:
    """Names the terms, so that those of several batches that can share their arrays have the same name."""
    seen: Counter[Hashable] = Counter()
    found: dict[Hashable, Term] = {}
    for term in leaf.terms:
        kind = (term.form.kind, term.layout) if term.is_plain else batch
        found[kind, seen[kind]] = term
        seen[kind] += 1
    return found


def _joined_term(terms: list[Term | None], sizes: list[int]) -> Term:
    """One term for all batches. It is zero for those that have none, and past the positions of a shorter one."""
    present = [term for term in terms if term]
    longest = max(present, key=lambda term: term.form.positions)
    if len({term.form.positions for term in present}) > 1 or len({jax.tree.structure(t) for t in present}) > 1:
        longest = longest.edited(lambda form: form.without_history())
    blank = split_examples(longest.edited(lambda form: form.zeros()))

    def arrays(term: Term | None, size: int) -> list[Array]:
        zeros = [jnp.broadcast_to(x[:1], (size, *x.shape[1:])) for x in blank.own]  # [B, K, T, ...]
        if term is None:
            return zeros
        pairs = zip(split_examples(term).own, zeros, strict=True)
        return [jnp.concatenate([x, zero[:, :, x.shape[2] :]], axis=2) for x, zero in pairs]

    return blank.with_own([jnp.concatenate(parts) for parts in zip(*map(arrays, terms, sizes), strict=True)])


def joined(batches: Sequence[Factored]) -> Factored:
    """Several batches of one parameter's gradients, as one."""
    filled = [leaf for leaf in batches if leaf.shape[0]]
    slots, sizes = [_slots(leaf, i) for i, leaf in enumerate(filled)], [leaf.shape[0] for leaf in filled]
    names = dict.fromkeys(name for of_batch in slots for name in of_batch)
    terms = tuple(_joined_term([of_batch.get(name) for of_batch in slots], sizes) for name in names)
    valid, dtype = jnp.concatenate([leaf.valid for leaf in batches]), jnp.result_type(*(x.dtype for x in batches))
    return Factored.build(terms, valid, batches[0].leaf_shape, dtype)


@statistic
def _concatenate(trees: list[PyTree]) -> PyTree:
    batches = list(map(_settled, trees))
    outlines = {(flatten_deferred(g)[1], *(x.leaf_shape for x in xs)) for g, xs in zip(trees, batches, strict=True)}
    if len(outlines) > 1:
        raise ValueError("The trees must be gradients of the same parameters, with equal structure and shapes.")
    return _like(trees[0], list(map(joined, zip(*batches, strict=True))))


def concatenate(trees: Sequence[PyTree]) -> PyTree:
    """Takes several batches as one. They may differ in length, and be gradients of different losses.

    Args:
        trees: Per-example gradients of the same parameters.

    Returns:
        Per-example gradients, with the examples in order.

    Examples:
        >>> perex.stats.concatenate([jnp.array([[1.0]]), jnp.array([[2.0], [3.0]])]).tolist()
        [[1.0], [2.0], [3.0]]
    """
    if not isinstance(trees, (list, tuple)) or not trees:
        raise ValueError("concatenate takes a list of one or more trees of per-example gradients.")
    return _with_source_of(trees, _concatenate(list(trees)))


@partial(jax.jit, static_argnums=2)
def _grouped(leaf: Factored, ids: Array, count: int) -> Factored:
    weights = (ids == jnp.arange(count)[:, None]).astype(jnp.finfo(wide_dtype(leaf.dtype)).dtype)
    members = Members(leaf, value_and_mass(leaf)[1], None)
    if leaf.terms and is_cheaper_than(leaf, cost_of_entries(mixed(members, weights))):
        with without_rounding():
            gram = jnp.where(ids[:, None] == ids, gram_of_leaves([leaf], [leaf]), 0)
        members = members._replace(within_group=jnp.stack([gram.real.sum(1), jnp.abs(gram).sum(1)]))
    return mixed(members, weights)


def weighted_sums(g: PyTree, weights: Array) -> list[Array]:
    """Σᵢ weights[k, i] gᵢ for each leaf, as [G, *leaf.shape]."""

    def of_leaf(leaf: Factored, is_clipped: bool) -> Array:
        usable = keep(leaf.valid, weights.T).T.astype(wide_dtype(weights.dtype))
        if leaf.is_array:
            return mix(usable, jax.lax.collapse(leaf.wide(), 1)).reshape(len(weights), *leaf.leaf_shape)
        with without_rounding() if is_clipped else contextlib.nullcontext():
            return mixed(Members(leaf, jnp.zeros(leaf.shape[0]), None), usable).wide()

    return list(map(of_leaf, _settled(g), (leaf.is_clipped for leaf in flatten_deferred(g)[0])))


def _group(g: PyTree, ids: Array, count: int) -> PyTree:
    leaves, ids = _settled(g), row_ids(ids, count)

    def of_leaf(leaf: Factored) -> Factored:
        if leaf.is_array:
            return replace(Factored.of(jax.ops.segment_sum(leaf.wide(), ids, count)), dtype=leaf.dtype)
        return _grouped(leaf, ids, count)

    return _like(g, list(map(of_leaf, leaves)))


_compiled_group = statistic(_group, "count")


def group(g: PyTree, ids: ArrayLike, count: int) -> PyTree:
    """Sums the examples of each user, task or document: result k is Σ gᵢ over the examples with ids[i] = k.

    The groups may have any sizes. The factors are kept as they are, so nothing is padded or multiplied out yet.

    Args:
        g: Per-example gradients.
        ids: Each example's group, from 0 to `count` − 1. Any other id is an error, or if it is traced, is in no group.
        count: The number of groups. One with no examples has a gradient of zero.

    Returns:
        Per-example gradients, with a group in the place of each example. Every statistic and optimizer takes them.

    Examples:
        >>> perex.stats.group(jnp.array([[1.0], [2.0], [4.0]]), [1, 0, 1], 2).tolist()
        [[2.0], [5.0]]
    """
    check_count("count", count, "Under jit, mark it static.")
    ids = _checked_integers("ids", ids, range(count), "Number the groups with np.unique(..., return_inverse=True).")
    if ids.shape != (size := flatten_deferred(g)[0][0].shape[:1]):
        raise ValueError(f"ids must have shape {size}, one for each example; got {ids.shape}.")
    return _with_source_of(g, _compiled_group(g, ids, count=int(count)))
