"""What a transform asks of the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.factored import split_examples
from perex._numerics import PyTree

Keeps = Literal["factors", "arrays"] | None  # how a result holds every gradient, if it does


@dataclass(frozen=True)
class Gradients:
    """The gradients of one microbatch, as a list with a `Factored` for each differentiated array."""

    pull_deferred: Callable[[Any], list[Any]]  # from a seed, with the mask left for statistics to apply
    by_seed: list[Any]  # the same list, with True for the arrays that depend on the seed
    fill: Callable[[list[Any]], PyTree]  # gives such a list the parameters' structure
    output: Any  # the type of one example's output
    seeds_at_once: int
    size: int  # of the microbatch
    total: Array  # the examples in the whole batch that are not masked
    has_output_axes: bool  # whether one pull gives whole Jacobians

    def pull(self, seed: Any) -> list[Any]:
        return [leaf.settled() for leaf in self.pull_deferred(seed)]

    def pull_many(self, seeds: Array, real: Array | None = None) -> list[Any]:
        """The arrays that depend on the seed get the seeds as a second axis. Seeds that are not `real` give zeros."""
        axes = jax.tree.map(lambda mark: 1 if mark else None, self.by_seed)

        # A seed of -1 selects no output.
        return jax.vmap(self.pull, out_axes=axes)(seeds if real is None else jnp.where(real, seeds, -1))


def each_seed_an_example(leaf: Any, by_seed: Any) -> Any:
    """Turns a leaf from `pull_many` into a batch of B · seeds examples."""
    own, shared, rebuild = split_examples(leaf)
    marks, _, _ = split_examples(by_seed)
    count = next(x.shape[1] for x, mark in zip(own, marks, strict=True) if mark)
    return rebuild(
        [
            x.reshape(len(x) * count, *x.shape[2:]) if mark else jnp.repeat(x, count, 0)
            for x, mark in zip(own, marks, strict=True)
        ],
        shared,
    )


@dataclass(frozen=True)
class Job:
    """By default, `statistic(gradients, *operands)` of the loss. Equal jobs share compiled code."""

    statistic: Callable[..., PyTree] = lambda g: g
    merge: Callable[[PyTree, PyTree], PyTree] | None = None  # joins microbatches; None concatenates
    keeps: Keeps = None

    is_loss: ClassVar[bool] = True

    def seeds(self, output: Any) -> int:
        """How many backward passes each example takes."""
        return 1

    def objective(self, out: Array, seed: Array, key: Array | None) -> Array:
        """The scalar to differentiate, from one example's output."""
        return out.reshape(())

    def differentiate(self, f: Callable[..., Any], primals: list[Array], seed: Array, key: Array | None) -> Any:
        """`f` returns (output, aux); this returns (derivatives, (output, aux))."""

        def scalar(xs: list[Array]) -> Any:
            out, aux = f(xs)
            return self.objective(out, seed, key), (out, aux)

        return jax.grad(scalar, has_aux=True)(primals)

    def reduce(self, gradients: Gradients, *operands: PyTree) -> PyTree:
        return self.statistic(gradients.fill(gradients.pull_deferred(0)), *operands)
