"""Computes the Kronecker factors of a microbatch, and the eigenvalues that EKFAC puts in their place."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.microbatch import Microbatch, Seeded
from perex._chunks import chunk_size, scan_chunks
from perex._curvature.kronecker import Block, Kronecker, Mean, Outline, core_shape, on_both_sides
from perex._forms.base import OTHER_SIDE, Form, Side
from perex._forms.factored import Factored
from perex._forms.layout import ROLES, Layout
from perex._forms.outer import Outer
from perex._forms.rows import Rows
from perex._forms.sums import Terms, compact
from perex._forms.term import Term
from perex._numerics import abs2, widen
from perex._routines.products import like_factor, product
from perex._routines.symmetric import second_moment
from perex._stats.inner import overlapping
from perex._stats.moments import mean_of_squares
from perex._stats.trees import total
from perex._tuning import current

Approximation = Literal["expand", "reduce"]

MOST_SIDE = 8192  # past which a factor is diagonal


class _Source(NamedTuple):
    """Where a factor comes from: the positions of one term that have their activation on one side."""

    leaf: int
    term: int
    activation: Side
    side: Side
    is_diagonal: bool

    def form(self, leaves: list[Factored]) -> Form:
        """For a batch, so that each array starts with [B, K]."""
        form = leaves[self.leaf].terms[self.term].form
        if form.is_array:  # a bias with one position
            return Outer(form.right, jnp.ones_like(form.right[..., :1]), precision=form.precision)
        return jax.vmap(lambda of_example: of_example.by_activation()[self.activation])(form)


class _Design(NamedTuple):
    """The blocks, and how each of their means is computed: from a source, or as the diagonal of a leaf."""

    blocks: list[Block]
    recipes: list[_Source | int]
    partners: dict[int, list[int]]  # for each activation's mean, those of the cotangents that it is multiplied with


def _sides(term: Term, is_bias: bool) -> list[Side]:
    """The sides that the term has activations on. There are none if it is no Kronecker product."""
    if not term.is_plain or (term.form.is_sum and not is_bias):
        return []
    if term.form.is_array:
        return ["left"]
    return list(jax.eval_shape(jax.vmap(lambda form: form.by_activation()), term.form))


def _identity(term: Term, source: _Source) -> Hashable:
    """Equal for sources with the same factor."""
    form = term.form
    arrays = [x for x in jax.tree.leaves(form) if (x is form.right) == (source.side == "right")]
    positions = tuple((use.activation == source.activation, use.positions) for use in getattr(form, "uses", ()))
    # Ones are the same array for many biases, but they stand beside other padding.
    is_own = form.is_sum and source.side == source.activation
    kind = form.kind if source.side == "left" else (Outer, form.precision)  # patches depend on more than their images
    return (*map(id, arrays), kind, positions, source.side == source.activation, source.is_diagonal, is_own and source)


def _design(leaves: list[Factored], biases: list[bool], most_side: int) -> _Design:
    design, numbers = _Design([], [], {}), dict[Hashable, int]()

    def number_of(source: _Source) -> int:
        identity = _identity(leaves[source.leaf].terms[source.term], source)
        if identity not in numbers:
            numbers[identity] = len(design.recipes)
            design.recipes.append(source)
        return numbers[identity]

    for i, (leaf, is_bias) in enumerate(zip(leaves, biases, strict=True)):
        sides = [_sides(term, is_bias) for term in leaf.terms]
        if not all(sides) or any(a.layout != b.layout for a, b in overlapping(leaf.terms)):
            flat = Layout.of(leaf.leaf_shape, [("n", math.prod(leaf.leaf_shape))])
            design.blocks.append(Block(i, flat, "exact diagonal", eigenvalues=len(design.recipes)))
            design.recipes.append(i)
            continue
        for layout in dict.fromkeys(term.layout for term in leaf.terms):
            terms = [j for j, term in enumerate(leaf.terms) if term.layout == layout]
            _, rows, columns = core_shape(layout)
            has_ids = any(leaf.terms[j].form.is_lookup for j in terms)
            are_diagonal = has_ids or not 1 < rows <= most_side, not 1 < columns <= most_side
            products = []
            for j, activation in [(term, side) for term in terms for side in sides[term]]:
                left, right = (
                    number_of(_Source(i, j, activation, *pair)) for pair in zip(OTHER_SIDE, are_diagonal, strict=True)
                )
                products.append((left, right))
                own, partner = (left, right) if activation == "left" else (right, left)
                design.partners.setdefault(own, []).append(partner)
            design.blocks.append(Block(i, layout, _description(layout, are_diagonal), tuple(products)))
    return design


def _description(layout: Layout, are_diagonal: tuple[bool, bool]) -> str:
    matrices, *sides = core_shape(layout)
    parts = [f"diag({n})" if flag else f"{n}²" for n, flag in zip(sides, are_diagonal, strict=True) if n > 1]
    return (f"{matrices} × " if matrices > 1 else "") + (" ⊗ ".join(parts) or "1²")


def _factor(form: Form, side: Side) -> Array:
    """[B, K, T, n]."""
    return form.right if side == "right" else jax.vmap(lambda of_example: of_example.left_factor())(form)


def _squares(x: Array, source: _Source, form: Form) -> Array:
    return abs2(x).sum((0, 2)) if source.is_diagonal else second_moment(x, form.precision)


class _CotangentSums(NamedTuple):
    squares: Array  # over examples, positions and seeds
    nonzero: Array | None  # [B, K, T]: the seeds for which a position's cotangent is not zero


def _of_cotangents(source: _Source, leaves: list[Factored], seeds: int, approximation: Approximation) -> _CotangentSums:
    """`leaves` have B · seeds examples."""
    form = source.form(leaves)
    x = _factor(form, source.side)
    nonzero = (x != 0).any(-1).reshape(-1, seeds, *x.shape[1:3]).sum(1) if form.may_have_padding else None
    return _CotangentSums(
        _squares(widen(x).sum(2, keepdims=True) if approximation == "reduce" else x, source, form), nonzero
    )


def _of_activations(source: _Source, form: Form, live: Array, approximation: Approximation) -> Mean:
    """The mean over the `live` positions, [B, K, T], or over the examples' own means."""
    reduces = approximation == "reduce"
    if form.is_lookup:
        live &= cast(Rows, form).ids < cast(Rows, form).height

    def of_some(chunk: tuple[Form, Array], real: Array | None) -> tuple[Array, None]:
        part, counted = chunk[0], chunk[1] if real is None else chunk[1] & real[:, None, None]
        share = counted / jnp.maximum(counted.sum(2, keepdims=True), 1)
        if part.is_lookup:  # its activations are one-hot
            ones = replace(part, right=(share if reduces else counted).astype(widen(part.right).dtype)[..., None])
            return (jax.vmap(lambda rows: rows.squared())(ones) if reduces else ones).fold().dense()[..., 0], None
        x = jnp.where(counted[..., None], _factor(part, source.side), 0)
        return _squares((widen(x) * share[..., None]).sum(2, keepdims=True) if reduces else x, source, part), None

    # Patches are several times the size of their images, so a CPU makes them for a few examples at a time.
    width = form.width() - form.right.shape[-1] if source.side == "left" else form.right.shape[-1]
    budget = max(current().working_bytes, 4 * sum(x.nbytes for x in jax.tree.leaves(form)) // 3)
    squares, _ = scan_chunks(of_some, (form, live), chunk_size(len(live), 4 * live[0].size * width, budget))
    return _mean(squares, (live.any(2) if reduces else live.sum(2)).sum(0))


def _mean(sums: Array, count: Array, repeats: int = 1) -> Mean:
    weight = jnp.broadcast_to(count, sums.shape[:1]).astype(sums.dtype)
    return Mean(sums * (1 / jnp.maximum(weight * repeats, 1)).reshape(-1, *[1] * (sums.ndim - 1)), weight)


def _compacted(leaf: Factored) -> Factored:
    return leaf if current().shards_weights else leaf.with_terms(compact)


def _sum_of_squares(leaf: Seeded, seeds: int, layout: Layout) -> Array:
    return layout.to_core(mean_of_squares(leaf.with_equal_squares(seeds), jnp.int32(1)))


def _in_order(batch: Microbatch, leaves: list[Any]) -> tuple[list[Any], Any]:
    """The leaves in the order of the parameters' tree, and its structure."""
    places, structure = jax.tree.flatten(batch.fill(list(range(len(leaves)))))
    return [leaves[i] for i in places], structure


def outline_of(batch: Microbatch) -> Outline:
    """The blocks that KFAC would have by default."""
    return _planned(batch, MOST_SIDE)[2]


def _planned(batch: Microbatch, most_side: int) -> tuple[list[Factored], _Design, Outline]:
    """With the gradients for the first seed, which hold the activations."""
    first, structure = _in_order(batch, batch.pull_deferred())
    design = _design(first, _in_order(batch, batch.biases())[0], most_side)
    return first, design, Outline(structure, tuple(leaf.leaf_shape for leaf in first), tuple(design.blocks))


def check_real(dtypes: Any) -> None:
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in jax.tree.leaves(dtypes)):
        raise TypeError("This curvature needs real parameters. Store complex ones as their real and imaginary parts.")


@dataclass(frozen=True)
class Factors:
    """The statistic of KFAC."""

    approximation: Approximation = "expand"
    most_side: int = MOST_SIDE
    samples: int = 1

    def __call__(self, batch: Microbatch) -> Kronecker:
        check_real(batch.dtypes)
        first, design, outline = _planned(batch, self.most_side)
        of_seeds = functools.partial(self._over_seeds, design)
        if batch.seeds == 1:
            sums = of_seeds([Seeded.of_one(leaf.settled()) for leaf in first], 1)
        else:
            sums = batch.sum_over_seeds(lambda leaves, seeds: of_seeds(_in_order(batch, leaves)[0], seeds))
        count, means = batch.valid.sum(dtype=jnp.int32), []
        for number, recipe in enumerate(design.recipes):
            if isinstance(recipe, int) or number not in design.partners:
                means.append(_mean(sums[number].squares, count, self.samples))
                continue
            form = recipe.form(first)
            live = jnp.broadcast_to(batch.valid[:, None, None], form.right.shape[:3])
            nonzero = [sums[partner].nonzero for partner in design.partners[number]]
            if all(x is not None for x in nonzero):
                live &= total(cast(list[Array], nonzero)) > 0
            means.append(_of_activations(recipe, form, live, self.approximation))
        return Kronecker(count, means, [], outline)

    def _over_seeds(self, design: _Design, leaves: list[Seeded], seeds: int) -> dict[int, _CotangentSums]:
        examples, layouts = [leaf.each_an_example(seeds) for leaf in leaves], {x.leaf: x.layout for x in design.blocks}
        sums = {}
        for number, recipe in enumerate(design.recipes):
            if isinstance(recipe, int):
                squares = _sum_of_squares(leaves[recipe].through(_compacted), seeds, layouts[recipe])
                sums[number] = _CotangentSums(squares, None)
            elif number not in design.partners:
                sums[number] = _of_cotangents(recipe, examples, seeds, self.approximation)
        return sums


def rotated(term: Term, bases: list[Array | None]) -> Term:
    """One example's term in a block's eigenbasis, laid out as [K, M, N]."""
    shape = core_shape(term.layout)
    layout = Layout.of(shape, zip(ROLES, shape, strict=True))
    if not term.form.is_lookup and term.size >= math.prod(shape):
        return Term.of(on_both_sides(term.form.dense(), *bases, transposed=True))
    form = term.form

    def times(basis: Array, x: Array) -> Array:
        return like_factor(product("kti,kij->ktj", x, like_factor(basis, x), form.precision), x)

    for role, basis in zip(ROLES[1:], bases, strict=True):
        form = form if basis is None else form.along(role, functools.partial(times, basis))
    return Term(form, layout)


def terms_in(block: Block, terms: Terms) -> Terms | None:
    """The terms that lie in a block, or None if some do not have its layout."""
    inside = tuple(term for term in terms if term.layout.meets(block.layout))
    return inside if all(term.is_plain and term.layout == block.layout for term in inside) else None


@dataclass(frozen=True)
class Eigenvalues:
    """The statistic of EKFAC: the mean square of the gradients in each block's eigenbasis."""

    samples: int = 1

    def __call__(self, batch: Microbatch, basis: Kronecker) -> Kronecker:
        _, structure = _in_order(batch, batch.shapes)
        if (structure, tuple(_in_order(batch, batch.shapes)[0])) != basis.outline[:2]:
            raise ValueError("basis must be the Kronecker of these very parameters, with equal structure and shapes.")

        def of_block(block: Block, leaf: Factored) -> Factored:
            bases = basis.eigenpairs(block)[1]

            def of_example(terms: Terms) -> Terms:
                inside = terms_in(block, terms)
                if inside is None:
                    whole = block.layout.to_core(block.layout.crop(total(term.dense() for term in terms)))
                    return (Term.of(on_both_sides(whole, *bases, transposed=True)),)
                return tuple(rotated(term, bases) for term in inside)

            return replace(leaf.with_terms(of_example), leaf_shape=core_shape(block.layout))

        def of_seeds(leaves: list[Seeded], seeds: int) -> list[Array]:
            leaves, sums = _in_order(batch, leaves)[0], []
            for block in basis.outline.blocks:
                if block.bases == (None, None):  # the standard basis takes any form
                    squares = mean_of_squares(
                        leaves[block.leaf].through(_compacted).with_equal_squares(seeds), jnp.int32(1)
                    )
                    sums.append(block.layout.to_core(block.layout.crop(squares)))
                else:
                    leaf = leaves[block.leaf].through(functools.partial(of_block, block))
                    sums.append(mean_of_squares(leaf.with_equal_squares(seeds), jnp.int32(1)))
            return sums

        count = batch.valid.sum(dtype=jnp.int32)
        return Kronecker(
            count, [_mean(x, count, self.samples) for x in batch.sum_over_seeds(of_seeds)], [], basis.outline
        )
