"""The diagonal of the true Fisher information.

With outputs z and a likelihood whose Fisher in z is Σₛ cₛcₛᵀ, the diagonal is Σₛ (Jᵀcₛ)²: one
backward pass for each cₛ. Drawing c from the model instead gives the same in expectation.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.call import Convention, Options
from perex._calling.job import Gradients, Job, each_seed_an_example
from perex._calling.transform import Engine, named_after
from perex._chunks import add, scan_chunks
from perex._forms.factored import Factored
from perex._numerics import PyTree, abs2, check_count, safe_sqrt, usual_promotion, widen
from perex._stats.moments import mean_of_squares
from perex._transforms.gradients import Function

Likelihood = Literal["categorical", "bernoulli", "gaussian"]

MOST_EXACT_OUTPUTS = 2**14


def _exact(likelihood: Likelihood, z: Array, seed: Array) -> Array:
    if likelihood == "categorical":
        return _cholesky_column(jax.nn.softmax(z), seed)
    chosen = (jnp.arange(z.size) == seed).reshape(z.shape).astype(z.dtype)
    return chosen * jnp.sqrt(jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)) if likelihood == "bernoulli" else chosen


def _cholesky_column(p: Array, seed: Array) -> Array:
    """diag(p) − ppᵀ has rank C − 1. Column j sets class j against the classes after it."""
    classes, positions = jnp.arange(p.shape[-1]), jnp.arange(p.size // p.shape[-1]).reshape(*p.shape[:-1], 1)
    position, j = jnp.divmod(seed, len(classes) - 1)
    own, later = jnp.where(classes == j, p, 0).sum(-1, keepdims=True), jnp.where(classes > j, p, 0)
    rest = later.sum(-1, keepdims=True)
    size = jnp.sqrt(own * (rest / jnp.where(rest == 0, 1, own + rest)))
    return jnp.where(
        positions == position, size * jnp.where(classes == j, 1, -later / jnp.where(rest == 0, 1, rest)), 0
    )


def _sampled(likelihood: Likelihood, z: Array, key: Array) -> Array:
    if likelihood == "categorical":
        return jax.nn.one_hot(_by_inversion(key, z), z.shape[-1], dtype=z.dtype) - jax.nn.softmax(z)
    if likelihood == "bernoulli":
        return jax.random.bernoulli(key, jax.nn.sigmoid(z)) - jax.nn.sigmoid(z)
    return jax.random.normal(key, z.shape, z.dtype)


def _by_inversion(key: Array, z: Array) -> Array:
    """Draws a class with one random number, where `jax.random.categorical` takes one for each class."""
    cumulative = jnp.cumsum(jax.nn.softmax(z), axis=-1)
    level = (1 - jax.random.uniform(key, (*z.shape[:-1], 1), z.dtype)) * cumulative[..., -1:]
    return jnp.sum(cumulative < level, axis=-1)


@dataclass(frozen=True)
class _Fisher(Job):
    likelihood: Likelihood = "categorical"
    samples: int | None = None

    is_loss = False

    def seeds(self, output: Any) -> int:
        redundant = math.prod(output.shape[:-1]) if self.likelihood == "categorical" else 0
        return self.samples or output.size - redundant

    @usual_promotion
    def objective(self, out: Array, seed: Array, key: Array | None) -> Array:
        z = widen(jax.lax.stop_gradient(out))
        if self.likelihood == "categorical" and (not z.ndim or z.shape[-1] < 2):
            raise ValueError(
                f"A categorical likelihood needs two or more classes on the last axis, but an example's output "
                f"has shape {z.shape}. For one logit, use likelihood='bernoulli'."
            )
        if key is None and z.size > MOST_EXACT_OUTPUTS:
            raise ValueError(
                f"The exact Fisher takes one backward pass for each of an example's {z.size:,} outputs {z.shape}, "
                f"past the limit of {MOST_EXACT_OUTPUTS:,}. Pass samples=1, and call the result with sample_key=."
            )
        if key is None:
            return jnp.sum(widen(out) * _exact(self.likelihood, z, seed))
        return jnp.sum(widen(out) * jnp.where(seed < 0, 0, _sampled(self.likelihood, z, jax.random.fold_in(key, seed))))

    def reduce(self, gradients: Gradients, *operands: PyTree) -> PyTree:
        count = gradients.total.astype(float) * (self.samples or 1)

        def some_seeds(seeds: Array, real: Array | None) -> tuple[list[Array], None]:
            if len(seeds) == 1:
                leaves = gradients.pull(seeds[0])
            else:
                leaves = list(map(_with_equal_squares, gradients.pull_many(seeds, real), gradients.by_seed))
            return [mean_of_squares(leaf, count) for leaf in leaves], None

        seeds = jnp.arange(self.seeds(gradients.output))
        return gradients.fill(scan_chunks(some_seeds, seeds, gradients.seeds_at_once)[0])


def _with_equal_squares(leaf: Factored, by_seed: Factored) -> Factored:
    """Gradients whose Σ|g|² is that over examples and seeds, for a leaf from `pull_many`."""
    marks = jax.tree.leaves(by_seed)
    if len(leaf.terms) == 1 and leaf.terms[0].form.positions == 1 and sum(marks) == 1:
        # Each entry is one product with one seeded factor, whose squares can be summed first.
        return jax.tree.map(lambda x, mark: safe_sqrt(abs2(x).sum(1)) if mark else x, leaf, by_seed)
    return each_seed_an_example(leaf, by_seed) if any(marks) else leaf


def fisher_diag(
    apply: Function,
    likelihood: Likelihood,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    samples: int | None = None,
    **options: Unpack[Options],
) -> Function:
    """The diagonal of the Fisher information: the mean over examples of E_y |∇ log p(y | x)|², like params.

    Args:
        apply: `apply(params, x)` returns logits or means, `[B, ...]`.
        likelihood: `"categorical"` (classes on the last axis; other axes are independent positions),
            `"bernoulli"`, or `"gaussian"` with unit variance.
        samples: None is exact, with a backward pass for each of an example's outputs, up to 16,384.
            Otherwise this many labels are drawn for each example; pass `sample_key=` to the result.

    Example:
        >>> fisher = perex.fisher_diag(lambda w, x: x @ w, "gaussian")
        >>> fisher(jnp.ones(2), jnp.array([[1.0, 2.0], [3.0, 0.0]])).tolist()
        [5.0, 2.0]
    """
    if likelihood not in ("categorical", "bernoulli", "gaussian"):
        raise ValueError(f"likelihood must be 'categorical', 'bernoulli' or 'gaussian'; got {likelihood!r}.")
    if samples is not None:
        check_count("samples", samples, "None gives the exact diagonal.")
    job = _Fisher(merge=add, likelihood=likelihood, samples=samples)
    engine = Engine(Convention(apply, argnums, has_aux, **options), job)

    def transformed(*args: Any, sample_key: Array | None = None, **kwargs: Any) -> Any:
        if samples and sample_key is None:
            raise TypeError("A sampled Fisher needs a key: call it with sample_key=jax.random.key(0).")
        result, _, aux = engine(args, kwargs, key=sample_key if samples else None)
        return (result, aux) if has_aux else result

    return named_after(apply, transformed, perex_combine="mean", perex_has_aux=has_aux)
