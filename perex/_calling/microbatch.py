"""What a job's statistic gets: some examples after their forward pass, ready for backward passes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._chunks import add, map_chunks, scan_chunks
from perex._forms.examples import Split, map_examples, split_examples
from perex._forms.factored import Factored
from perex._forms.sums import Terms
from perex._graphs.graph import inline
from perex._numerics import PyTree, abs2, keep, safe_sqrt


def _seed_axes(flags: Sequence[bool]) -> list[int | None]:
    return [1 if flag else None for flag in flags]


@dataclass(frozen=True)
class Seeded:
    """One parameter's gradients for several seeds."""

    split: Split  # of a `Factored`
    has_seed_axis: Sequence[bool]  # for each of its own arrays: whether it is [B, seeds, ...] rather than [B, ...]

    @classmethod
    def of_one(cls, leaf: Factored) -> "Seeded":
        split = split_examples(leaf)
        return cls(split, [False] * len(split.own))

    def edited(self, seeded: Callable[[Array], Array], other: Callable[[Array], Array] = lambda x: x) -> Factored:
        """The leaf, once `seeded` has taken the seed axis away."""
        arrays = zip(self.split.own, self.has_seed_axis, strict=True)
        return self.split.with_own([seeded(x) if flag else other(x) for x, flag in arrays])

    def through(self, fun: Callable[[Factored], Factored]) -> "Seeded":
        """`fun` of each seed's gradients. What does not depend on the seed is computed once."""

        def of_seed(own: list[Array]) -> Split:
            return split_examples(fun(self.split.with_own(own)))

        if not any(self.has_seed_axis):
            return Seeded.of_one(fun(self.split.joined()))
        first = [x[:, 0] if flag else x for x, flag in zip(self.split.own, self.has_seed_axis, strict=True)]
        graph = inline(jax.make_jaxpr(lambda own: of_seed(own).own)(first))
        reached = graph.dependents(itertools.compress(graph.inputs, self.has_seed_axis))
        flags = [v in reached for v in graph.outputs]
        axes = [_seed_axes(self.has_seed_axis)], Split(_seed_axes(flags), None, None)
        return Seeded(jax.vmap(of_seed, *axes)(self.split.own), flags)

    def with_equal_squares(self, seeds: int) -> Factored:
        """Gradients whose Σ|g|² is that over examples and seeds."""
        as_stored = self.split.joined()
        if not any(self.has_seed_axis):
            return as_stored
        if len(as_stored.terms) == 1 and as_stored.terms[0].form.positions == 1 and sum(self.has_seed_axis) == 1:
            # Each entry is one product with one seeded factor, whose squares can be summed first.
            return self.edited(lambda x: safe_sqrt(abs2(x).sum(1)))
        return self.each_an_example(seeds)

    def each_an_example(self, seeds: int) -> Factored:
        """A batch of B · seeds examples."""
        return self.edited(lambda x: x.reshape(len(x) * seeds, *x.shape[2:]), lambda x: jnp.repeat(x, seeds, 0))


@dataclass(frozen=True)
class Microbatch:
    """Its gradients come as a list, with a `Factored` for each differentiated array."""

    pull_terms: Callable[[Any], list[Terms]]  # the backward pass for one seed
    depends_on_seed: list[list[bool]]  # for the own arrays of each leaf's terms
    dtypes: list[Any]
    shapes: list[tuple[int, ...]]
    biases: Callable[[], list[bool]]  # which of them the function only adds
    fill: Callable[[list[Any]], PyTree]  # gives such a list the parameters' structure
    outputs: list[Array]  # the function's output, [B, ...], then its aux, then the state that it assigned
    mask: Array | None  # [B]
    keys: Array | None  # [B], for cotangents that are drawn at random
    total: Array  # the examples in the whole batch that are not masked
    seeds: int
    seeds_at_once: int
    has_output_axes: bool  # whether one pull gives whole Jacobians

    @property
    def size(self) -> int:
        return len(self.outputs[0])

    @property
    def valid(self) -> Array:
        return jnp.ones(self.size, bool) if self.mask is None else self.mask

    def masked(self, x: Array) -> Array:
        """Zeroes the entries of masked examples."""
        return x if self.mask is None else keep(self.mask, x)

    def pull_deferred(self, seed: Any = 0) -> list[Factored]:
        """The mask is left for statistics to apply."""
        leaves = []
        for terms, shape, dtype in zip(self.pull_terms(seed), self.shapes, self.dtypes, strict=True):
            # Where only the norms of its layers have left a scan, a leaf has their shape.
            leaf = Factored.build(terms, self.valid, terms[0].layout.shape if terms else shape, dtype)
            leaves.append(leaf if self.mask is None else leaf.with_deferred_mask(self.mask))
        return leaves

    def pull(self, seed: Any = 0) -> list[Factored]:
        return [leaf.settled() for leaf in self.pull_deferred(seed)]

    def tree(self) -> PyTree:
        """The gradients of a loss, like params."""
        return self.fill(self.pull_deferred())

    def pull_many(self, seeds: Array, real: Array | None = None) -> list[Seeded]:
        """Seeds that are not `real` give zeros."""
        flags = [[False, *of_terms] for of_terms in self.depends_on_seed]  # a leaf's first array is its mask
        axes = [Split(_seed_axes(of_leaf), None, None) for of_leaf in flags]
        pull = jax.vmap(lambda seed: list(map(split_examples, self.pull(seed))), out_axes=axes)
        return list(map(Seeded, pull(seeds if real is None else jnp.where(real, seeds, -1)), flags))

    def each_seed(self) -> list[Factored]:
        """The gradient for every seed. Each array has the two leading axes [B, seeds]."""
        own = jax.vmap(lambda seed: split_examples(self.pull(seed)).own)
        stacked = map_chunks(own, jnp.arange(self.seeds), self.seeds_at_once)
        return split_examples(self.pull()).with_own([jnp.swapaxes(x, 0, 1) for x in stacked])

    def sum_over_seeds(
        self, statistic: Callable[[list[Seeded], int], PyTree], merge: Callable[..., Any] = add
    ) -> PyTree:
        """Adds up `statistic(leaves, how many seeds they hold)`, for as many seeds at a time as fit."""

        def of_some(seeds: Array, real: Array | None) -> tuple[PyTree, None]:
            if len(seeds) > 1:
                return statistic(self.pull_many(seeds, real), len(seeds)), None
            return statistic(list(map(Seeded.of_one, self.pull(seeds[0]))), 1), None

        return scan_chunks(of_some, jnp.arange(self.seeds), self.seeds_at_once, merge)[0]


def flat(leaves: list[Factored]) -> list[Factored]:
    """Takes each seed of each example, from `each_seed`, as an example."""
    return map_examples(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), leaves)
