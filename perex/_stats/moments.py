"""Entry-by-entry moments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._display import summary_html, summary_text
from perex._forms.factored import Factored, scan_examples
from perex._forms.rows import Rows
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._forms.tiles import over_tiles
from perex._numerics import FEW, PyTree, abs2, centred, sum_over, usual_promotion, wide_dtype, widen
from perex._stats.inner import is_shared, overlapping
from perex._stats.redo import redo
from perex._stats.trees import flatten, statistic, total

# Past this ratio of squared mean to variance, E|g|² − |E g|² has too few digits left.
_MOST_CANCELLATION = 200


class Moments(NamedTuple):
    """The moments of `count` gradients. `mean` and `variance` (ddof 0) are like params."""

    count: Array  # type: ignore[assignment]
    mean: PyTree
    variance: PyTree

    @property
    def second_moment(self) -> PyTree:
        """The mean of |gᵢ|², like params."""
        return jax.tree.map(lambda mean, variance: variance + abs2(mean), self.mean, self.variance)

    @property
    def noise_scale(self) -> Array:
        """tr Σ / ‖G‖², from unbiased estimates of the covariance Σ and of the true gradient G.

        It is NaN for fewer than two examples, and huge or negative for too few to tell G from zero.
        """
        noise, signal = self.noise_and_signal()
        return noise / signal

    @usual_promotion
    def noise_and_signal(self) -> tuple[Array, Array]:
        """Unbiased estimates of tr Σ and ‖G‖²."""
        spread = total(x.sum() for x in jax.tree.leaves(self.variance)) / (self.count - 1)
        return spread * self.count, total(abs2(x).sum() for x in jax.tree.leaves(self.mean)) - spread

    @usual_promotion
    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of examples together."""
        n = self.count + other.count

        def shares(like: Array) -> tuple[Array, Array]:
            dtype = jnp.finfo(like.dtype).dtype
            whole = jnp.maximum(n, 1).astype(dtype)
            return jnp.asarray(self.count, dtype) / whole, jnp.asarray(other.count, dtype) / whole

        def variance(a: Array, b: Array, mean_a: Array, mean_b: Array) -> Array:
            p, q = shares(a)
            return p * a + q * b + p * q * _distance(mean_b, mean_a)

        mean = jax.tree.map(lambda a, b: a + shares(a)[1] * (b - a), self.mean, other.mean)
        return Moments(n, mean, jax.tree.map(variance, self.variance, other.variance, self.mean, other.mean))

    def _summary(self) -> dict[str, object]:
        leaves = jax.tree.leaves(self)
        if any(
            not hasattr(x, "dtype") or isinstance(x, (jax.core.Tracer, jax.ShapeDtypeStruct)) for x in leaves
        ) or jnp.ndim(self.count):
            return self._asdict()
        return {
            "count": int(self.count),
            "parameters": sum(x.size for x in jax.tree.leaves(self.mean)),
            "|mean|": f"{total(abs2(x).sum() for x in jax.tree.leaves(self.mean)) ** 0.5:.3g}",
            "total variance": f"{total(x.sum() for x in jax.tree.leaves(self.variance)):.3g}",
            "noise scale": f"{self.noise_scale:.3g}",
        }

    def __repr__(self) -> str:
        return summary_text("Moments", self._summary())

    def _repr_html_(self) -> str:
        return summary_html("Moments", self._summary())


def _distance(x: Array, mean: Array) -> Array:
    """|x − mean|², or zero within the rounding error of a mean, so that identical gradients have no variance."""
    squared = abs2(x - mean)
    return jnp.where(squared < (16 * float(jnp.finfo(squared.dtype).eps)) ** 2 * abs2(x), 0, squared)


def squares_are_factored(terms: Terms) -> bool:
    return not overlapping(terms) and all(term.form.positions == 1 or isinstance(term.form, Rows) for term in terms)


def _squared(leaf: Factored) -> Factored:
    terms = leaf.each(lambda terms: tuple(term.squared() for term in terms), out_terms=True)
    return Factored(leaf.sealed, terms, leaf.leaf_shape, jnp.finfo(wide_dtype(leaf.dtype)).dtype)


def _by_tiles(fun: Callable[[Factored], PyTree], leaf: Factored) -> PyTree:
    if leaf.is_array:
        return fun(leaf)
    return over_tiles(lambda tile: (fun(tile), None), [leaf], min(leaf.shape[0], FEW))[0]


@jax.jit
def mean_of_squares(leaf: Factored, count: Array) -> Array:
    """Σᵢ |gᵢ|² / count."""
    if squares_are_factored(leaf.terms) and not leaf.is_array:
        return _squared(leaf).mean(count)
    if len(leaf.terms) > 1 and any(map(is_shared, leaf.terms)):
        return leaf_moments(leaf).second_moment * leaf.count / jnp.maximum(count, 1)

    def of_tile(tile: Factored) -> Array:
        sums, _ = scan_examples(lambda part: (sum_over(abs2, part.wide()), None), tile, tile.chunk_size())
        return sums / jnp.maximum(count, 1)

    return _by_tiles(of_tile, leaf)


def _with_more(so_far: Moments | None, more: tuple[Array, Array]) -> Moments:
    """Adds gradients, and which of them count.

    They are measured from the mean so far, or else from the first of them, so that identical gradients
    have no variance at all.
    """
    x, valid = more
    before, centre = jnp.int32(0), lax.dynamic_index_in_dim(x, jnp.argmax(valid), keepdims=False)
    if so_far is not None:
        before, centre = so_far.count, jnp.where(so_far.count > 0, so_far.mean, centre)
    n = before + valid.sum(dtype=jnp.int32)
    share = 1 / jnp.maximum(n, 1).astype(jnp.finfo(x.dtype).dtype)
    mean = centre + sum_over(lambda g, counts: jnp.where(counts, g - centre, 0), x, valid) * share
    squares = sum_over(lambda g, counts: jnp.where(counts, abs2(g - mean), 0), x, valid)
    if so_far is not None:
        squares += before * (so_far.variance + abs2(mean - centre))
    return Moments(n, mean, squares * share)


def _multiplied_out(leaf: Factored) -> Moments:
    def arrays(part: Factored) -> tuple[tuple[Array, Array], None]:
        return (part.wide(), part.valid), None

    def of_tile(tile: Factored) -> tuple[Array, Array]:
        found, _ = scan_examples(arrays, tile, tile.chunk_size(), merge=_with_more, first=partial(_with_more, None))
        return found.mean, found.variance

    return Moments(leaf.count, *_by_tiles(of_tile, leaf))


def _of_rows(leaf: Factored) -> Moments:
    """Each example either has a row, or is as far from the mean there as zero is."""
    (term,), n = leaf.terms, leaf.count
    size = jnp.maximum(n, 1)
    assert isinstance(term.form, Rows)
    rows = jax.vmap(Rows.unique)(term.form)
    rows = Rows(rows.right, jnp.where(leaf.valid[:, None, None], rows.ids, rows.height), rows.height).fold()
    share = 1 / size.astype(abs2(rows.right).dtype)
    mean, packed = rows.times(share).dense(), rows.packed()
    hits = jnp.maximum(packed.read(replace(packed, right=jnp.ones_like(abs2(rows.right[..., :1]))).dense()), 1)
    centre = packed.read(packed.times(share).dense())
    variance = replace(rows, right=(_distance(rows.right, centre) + (n - hits) / hits * abs2(centre)) / size).dense()
    return Moments(n, *(term.layout.place(term.layout.to_block(x)) for x in (mean, variance)))


@jax.jit
def leaf_moments(leaf: Factored) -> Moments:
    terms, n = leaf.terms, leaf.count
    if not terms or not leaf.shape[0]:
        return Moments(n, leaf.sum(), abs2(leaf.sum()))
    if len(terms) == 1 and isinstance(terms[0].form, Rows) and terms[0].shared is None:
        return _of_rows(leaf)
    if len(terms) > 1 and (common := next(filter(is_shared, terms), None)):
        return _with_shared(leaf, common)
    if not squares_are_factored(terms) or all(term.form.name == "dense" for term in terms):
        return _multiplied_out(leaf)
    return _of_products(leaf)


def _of_products(leaf: Factored) -> Moments:
    """E|g|² − |E g|² takes two matmuls."""
    mean = leaf.mean()
    return _checked(leaf, mean, _squared(leaf).mean() - abs2(mean), abs2(mean))


def _with_shared(leaf: Factored, common: Term) -> Moments:
    """Of gᵢ + cᵢ S, as under a weight penalty: the moments of the gᵢ and of the cᵢ, and their covariance."""
    own = replace(leaf, terms=tuple(term for term in leaf.terms if term is not common))
    multiples = widen(common.form.right.reshape(-1))
    whole = common.unit().dense()
    g, c = leaf_moments(own), _with_more(None, (multiples, leaf.valid))
    crossed = own.times(centred(multiples, leaf.valid).conj()).mean() * whole.conj()
    apart = g.variance + c.variance * abs2(whole)
    return _checked(leaf, g.mean + c.mean * whole, apart + 2 * crossed.real, apart)


def _checked(leaf: Factored, mean: Array, variance: Array, cancelled: Array) -> Moments:
    """Where `variance` is what little is left of `cancelled`, a second pass sums |g − mean|² instead."""
    variance = jnp.maximum(variance, 0)
    lost = jnp.any(cancelled > _MOST_CANCELLATION * variance + float(jnp.finfo(variance.dtype).tiny) ** 0.75)
    everyone = jnp.broadcast_to(lost, leaf.shape[:1])
    return Moments(leaf.count, mean, redo(everyone, variance, _second_pass, leaf, mean, leaf.count))


def _second_pass(so_far: Array, part: Factored, number: Array, mean: Array, count: Array) -> Array:
    deviations = sum_over(lambda g, counts: jnp.where(counts, _distance(g, mean), 0), part.wide(), part.valid)
    return jnp.where(number == 0, 0, so_far) + deviations / jnp.maximum(count, 1)


@statistic
def moments(g: PyTree) -> Moments:
    """The count, mean and variance of the gradients that are not masked."""
    leaves, structure = flatten(g)
    counts, means, variances = zip(*map(leaf_moments, leaves), strict=True)
    return Moments(counts[0], structure.unflatten(means), structure.unflatten(variances))
