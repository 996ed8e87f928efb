"""What a job's statistic gets: some examples after their forward pass, ready for backward passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._chunks import add, scan_chunks
from perex._forms.examples import Split, split_examples
from perex._forms.factored import Factored
from perex._forms.sums import Terms
from perex._numerics import PyTree, keep


@dataclass(frozen=True)
class Seeded:
    """One parameter's gradients for several seeds."""

    split: Split  # of a `Factored`
    has_seed_axis: Sequence[bool]  # for each of its own arrays: whether it is [B, seeds, ...] rather than [B, ...]

    def edited(self, seeded: Callable[[Array], Array], other: Callable[[Array], Array] = lambda x: x) -> Factored:
        """The leaf, once `seeded` has taken the seed axis away."""
        arrays = zip(self.split.own, self.has_seed_axis, strict=True)
        return self.split.with_own([seeded(x) if flag else other(x) for x, flag in arrays])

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
        axes = [Split([1 if flag else None for flag in of_leaf], None, None) for of_leaf in flags]
        pull = jax.vmap(lambda seed: list(map(split_examples, self.pull(seed))), out_axes=axes)
        return list(map(Seeded, pull(seeds if real is None else jnp.where(real, seeds, -1)), flags))

    def sum_over_seeds(
        self, statistic: Callable[[list[Seeded], int], PyTree], merge: Callable[..., Any] = add
    ) -> PyTree:
        """Adds up `statistic(leaves, how many seeds they hold)`, for as many seeds at a time as fit."""

        def of_some(seeds: Array, real: Array | None) -> tuple[PyTree, None]:
            if len(seeds) > 1:
                return statistic(self.pull_many(seeds, real), len(seeds)), None
            splits = map(split_examples, self.pull(seeds[0]))
            return statistic([Seeded(split, [False] * len(split.own)) for split in splits], 1), None

        return scan_chunks(of_some, jnp.arange(self.seeds), self.seeds_at_once, merge)[0]
