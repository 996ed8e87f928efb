"""Entry-by-entry moments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._display import summary_html, summary_text
from perex._forms.factored import Factored, scan_examples
from perex._forms.rows import Rows
from perex._forms.sums import Terms
from perex._forms.term import Term
from perex._forms.tiles import over_tiles
from perex._numerics import PyTree, abs2, centred, first_where, usual_promotion, wide_dtype, widen
from perex._routines.products import rounding_unit
from perex._routines.reductions import FEW, sum_over
from perex._stats.inner import overlapping
from perex._stats.redo import redo, redo_whole
from perex._stats.squares import kernel_sums, suits_kernel
from perex._stats.trees import flatten, statistic, total
from perex._tuning import current

# Past this ratio of squared mean to variance, E|g|² − |E g|² has too few digits left.
_MOST_CANCELLATION = 200
_MOST_CANCELLATION_IF_ROUNDED = 16  # where the squares are good to only three or four digits
_ERROR_OF_A_MEAN = 16  # in units of the last place

UNLIKE_MERGE = "Moments merge only with their own kind. Give both batches weights, or neither."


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
        if not isinstance(other, Moments):
            raise TypeError(UNLIKE_MERGE)
        return Moments(self.count + other.count, *pooled((self.count, other.count), self, other))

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


def distance(x: Array, mean: Array) -> Array:
    """|x − mean|², or zero within the rounding error of a mean, so that identical gradients have no variance."""
    return _beyond_rounding(abs2(x - mean), x)


def _beyond_rounding(squared: Array, x: Array) -> Array:
    return jnp.where(squared < (_ERROR_OF_A_MEAN * float(jnp.finfo(squared.dtype).eps)) ** 2 * abs2(x), 0, squared)


def pooled(weights: tuple[Array, Array], a: Any, b: Any) -> tuple[PyTree, PyTree]:
    """The mean and the variance of two sets of gradients together, from those of each set and its weight."""
    both = weights[0] + weights[1]

    def share(which: int, like: Array) -> Array:
        dtype = jnp.finfo(like.dtype).dtype
        return jnp.asarray(weights[which], dtype) / jnp.where(both > 0, both, 1).astype(dtype)

    def variance(of_a: Array, of_b: Array, mean_a: Array, mean_b: Array) -> Array:
        p, q = share(0, of_a), share(1, of_a)
        return p * of_a + q * of_b + p * q * distance(mean_b, mean_a)

    mean = jax.tree.map(lambda x, y: x + share(1, x) * (y - x), a.mean, b.mean)
    return mean, jax.tree.map(variance, a.variance, b.variance, a.mean, b.mean)


def squares_are_factored(terms: Terms) -> bool:
    return not overlapping(terms) and all(term.form.has_squares for term in terms)


def _squared(leaf: Factored) -> Factored:
    terms = leaf.with_terms(lambda terms: tuple(term.squared() for term in terms)).terms
    return Factored(leaf.sealed, terms, leaf.leaf_shape, jnp.finfo(wide_dtype(leaf.dtype)).dtype)


def _by_tiles(fun: Callable[[Factored], PyTree], leaf: Factored) -> PyTree:
    if leaf.is_array or not current().fits_cache:
        return fun(leaf)
    return over_tiles(lambda tile: (fun(tile), None), [leaf], min(leaf.shape[0], FEW))[0]


@jax.jit
def mean_of_squares(leaf: Factored, count: Array) -> Array:
    """Σᵢ |gᵢ|² / count."""
    if squares_are_factored(leaf.terms) and not leaf.is_array:
        return _squared(leaf).mean(count)
    if len(leaf.terms) > 1 and any(term.is_multiple for term in leaf.terms):
        return leaf_moments(leaf).second_moment * leaf.count / jnp.maximum(count, 1)
    if suits_kernel(leaf):
        return kernel_sums(leaf)[1] / jnp.maximum(count, 1)

    def of_tile(tile: Factored) -> Array:
        sums, _ = scan_examples(lambda part: (sum_over(abs2, part.stored()), None), tile, tile.chunk_size())
        return sums / jnp.maximum(count, 1)

    return _by_tiles(of_tile, leaf)


def _with_more(so_far: Moments | None, more: tuple[Array, Array], *, one_pass: bool = False) -> Moments:
    """Adds gradients, and which of them count.

    They are measured from the mean so far, or else from the first of them, so that identical gradients
    have no variance at all. `one_pass` reads them once, and loses a digit or two if the first is far from the rest.
    """
    x, valid = more
    is_sharded = current().devices > 1  # then indexing would gather all the gradients
    first = first_where(valid, x) if is_sharded else lax.dynamic_index_in_dim(x, jnp.argmax(valid), keepdims=False)
    before, centre = jnp.int32(0), widen(first)
    if so_far is not None:
        before, centre = so_far.count, jnp.where(so_far.count > 0, so_far.mean, centre)
    n = before + valid.sum(dtype=jnp.int32)
    share = 1 / jnp.maximum(n, 1).astype(jnp.finfo(centre.dtype).dtype)
    shift = sum_over(lambda g, counts: jnp.where(counts, widen(g) - centre, 0), x, valid) * share
    mean = centre + shift
    origin = centre if one_pass else mean
    squares = sum_over(lambda g, counts: jnp.where(counts, abs2(widen(g) - origin), 0), x, valid)
    if one_pass:
        squares = jnp.maximum(squares - (n + before) * abs2(shift), -before * abs2(shift))
    if so_far is not None:
        squares += before * (so_far.variance + abs2(mean - centre))
    return Moments(n, mean, _beyond_rounding(squares * share, mean))


def _from_entries(leaf: Factored, *, careful: bool = False) -> Moments:
    def arrays(part: Factored) -> tuple[tuple[Array, Array], None]:
        return (part.wide() if careful else part.stored(), part.valid), None

    # Where the model rounds its own gradient to three or four digits, a second pass would add nothing.
    merge = partial(_with_more, one_pass=any(rounding_unit(t.form.right.dtype, t.form.precision) for t in leaf.terms))

    def of_tile(tile: Factored) -> tuple[Array, Array]:
        found, _ = scan_examples(arrays, tile, tile.chunk_size(), merge=merge, first=partial(merge, None))
        return found.mean, found.variance

    return Moments(leaf.count, *_by_tiles(of_tile, leaf))


def _of_rows(leaf: Factored) -> Moments:
    """Each example either has a row, or is as far from the mean there as zero is."""
    (term,), n = leaf.terms, leaf.count
    size = jnp.maximum(n, 1)
    rows = jax.vmap(Rows.unique)(cast(Rows, term.form))
    rows = Rows(rows.right, jnp.where(leaf.valid[:, None, None], rows.ids, rows.height), rows.height).fold()
    share = 1 / size.astype(abs2(rows.right).dtype)
    mean, packed = rows.times(share).dense(), rows.packed()
    hits = jnp.maximum(packed.read(replace(packed, right=jnp.ones_like(abs2(rows.right[..., :1]))).dense()), 1)
    centre = packed.read(packed.times(share).dense())
    variance = replace(rows, right=(distance(rows.right, centre) + (n - hits) / hits * abs2(centre)) / size).dense()
    return Moments(n, *(term.layout.place(term.layout.to_block(x)) for x in (mean, variance)))


class _Quick(NamedTuple):
    """One leaf's moments, and whether its variance has lost too many digits. None says that it cannot."""

    moments: Moments
    lost: Array | None = None


def leaf_moments(leaf: Factored) -> Moments:
    return _settled([leaf], [_quick(leaf)])[0]


@jax.jit
def _quick(leaf: Factored) -> _Quick:
    terms, n = leaf.terms, leaf.count
    if not terms or not leaf.shape[0]:
        return _Quick(Moments(n, leaf.sum(), abs2(leaf.sum())))
    if len(terms) == 1 and terms[0].form.is_lookup and terms[0].is_plain:
        return _Quick(_of_rows(leaf))
    if len(terms) > 1 and (common := next((term for term in terms if term.is_multiple), None)):
        return _with_shared(leaf, common)
    if suits_kernel(leaf) and leaf.shape[0] >= FEW:  # with fewer examples, some entry always needs the second pass
        mean, squares = (x / jnp.maximum(n, 1) for x in kernel_sums(leaf))
        return _checked(leaf, mean, squares - abs2(mean), abs2(mean), _MOST_CANCELLATION)
    if not squares_are_factored(terms) or all(term.form.is_array for term in terms):
        return _Quick(_from_entries(leaf))
    return _of_products(leaf)


def _of_products(leaf: Factored) -> _Quick:
    """E|g|² − |E g|² takes two matmuls."""
    mean = leaf.mean()
    return _checked(leaf, mean, _squared(leaf).mean() - abs2(mean), abs2(mean), most_cancellation(leaf))


def most_cancellation(leaf: Factored) -> int:
    return _MOST_CANCELLATION_IF_ROUNDED if leaf.rounding_unit else _MOST_CANCELLATION


def _with_shared(leaf: Factored, common: Term) -> _Quick:
    """Of gᵢ + cᵢ S, as under a weight penalty: the moments of the gᵢ and of the cᵢ, and their covariance."""
    own = replace(leaf, terms=tuple(term for term in leaf.terms if term is not common))
    multiples = widen(common.form.right.reshape(-1))
    whole = common.unit().dense()
    g, c = leaf_moments(own), _with_more(None, (multiples, leaf.valid))
    crossed = own.times(centred(multiples, leaf.valid).conj()).mean() * whole.conj()
    apart = g.variance + c.variance * abs2(whole)
    return _checked(leaf, g.mean + c.mean * whole, apart + 2 * crossed.real, apart, most_cancellation(leaf))


def _checked(leaf: Factored, mean: Array, variance: Array, cancelled: Array, most: int) -> _Quick:
    """The digits are lost where `variance` is less than a `most`th of `cancelled`."""
    variance = jnp.maximum(variance, 0)
    lost = jnp.any(cancelled > most * variance + float(jnp.finfo(variance.dtype).tiny) ** 0.75)
    if not current().fits_cache:
        return _Quick(Moments(leaf.count, mean, variance), lost)
    everyone = jnp.broadcast_to(lost, leaf.shape[:1])
    return _Quick(Moments(leaf.count, mean, redo(everyone, variance, _second_pass, leaf, mean, leaf.count)))


def _second_pass(so_far: Array, part: Factored, number: Array, mean: Array, count: Array) -> Array:
    deviations = sum_over(lambda g, counts: jnp.where(counts, distance(g, mean), 0), part.wide(), part.valid)
    return jnp.where(number == 0, 0, so_far) + deviations / jnp.maximum(count, 1)


def _settled(leaves: list[Factored], quick: list[_Quick]) -> list[Moments]:
    """Multiplies out the leaves whose variance has lost its digits.

    An accelerator waits for the host at every loop that it skips, so one loop holds those of all leaves.
    """
    doubtful = [i for i, (_, lost) in enumerate(quick) if lost is not None]
    found = [moments for moments, _ in quick]
    if doubtful:
        lost, variances = (
            jnp.stack([cast(Array, quick[i].lost) for i in doubtful]),
            [found[i].variance for i in doubtful],
        )
        variances = redo(lost.any()[None], variances, _second_passes, (), [leaves[i] for i in doubtful], lost)
        for i, variance in zip(doubtful, variances, strict=True):
            found[i] = found[i]._replace(variance=variance)
    return found


def _second_passes(
    quick: list[Array], part: tuple[()], number: Array, leaves: list[Factored], lost: Array
) -> list[Array]:
    return [redo_whole(lost[i], quick[i], _careful_variance, leaf) for i, leaf in enumerate(leaves)]


@jax.jit
def _careful_variance(leaf: Factored) -> Array:
    """An accelerator's mean has only the digits of its factors, so this does not measure from it."""
    return _from_entries(leaf, careful=True).variance


@statistic
def moments(g: PyTree) -> Moments:
    """The count, mean and variance of the gradients that are not masked."""
    leaves, structure = flatten(g)
    counts, means, variances = zip(*_settled(leaves, list(map(_quick, leaves))), strict=True)
    return Moments(counts[0], structure.unflatten(means), structure.unflatten(variances))
