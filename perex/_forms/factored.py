"""One parameter's gradients for a whole batch."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from perex._chunks import chunk_size, scan_chunks
from perex._display import Summary, format_bytes
from perex._forms.base import Form, higher, static
from perex._forms.canary import canary, is_intact
from perex._forms.examples import Split, example_axes, map_examples, split_examples
from perex._forms.layout import Shape
from perex._forms.provenance import Source
from perex._forms.sealed import Seal
from perex._forms.sums import Terms, materialise, notes
from perex._forms.term import Term
from perex._mesh import StandIn
from perex._numerics import PyTree, keep, leading, toward_zero, wide_dtype, widen
from perex._routines.reductions import FEW
from perex._tuning import current, without_rounding

_SEAL = Seal("factored gradient: use perex.stats or perex.optim")
_INNER_CACHE_RATIO = 32  # so many times a core's own cache make up the working memory


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Deferred:
    """A mask or a clipping scale that is not in the factors yet. Norms and sums apply it without copying them."""

    kept: Array  # [B]; the other examples are zero, even if their factors hold NaN
    scale: Array | None = None  # [B]
    allowed: Array | None = None  # [B]: this leaf's part of the scaled squared norm, which a sum must not pass
    group: int = static(default=0)  # leaves that were clipped together have the same


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Factored(Summary, StandIn):
    """A compact stand-in for the array of per-example gradients, `[B, *leaf.shape]`.

    Pass trees of these to `perex.stats` and `perex.optim`. They go through `jax.jit`, but refuse
    arithmetic by `jax.tree.map`, which would act on each factor instead of their product.
    """

    sealed: Array
    terms: Terms
    leaf_shape: Shape = static()
    dtype: Any = static()
    deferred: Deferred | None = None
    canary: Array | None = None  # while users hold it; see canary.py
    source: Source = static(default=Source())
    spec: jax.P | None = static(default=None)  # the parameter's sharding, on explicit mesh axes

    @classmethod
    def build(cls, terms: Terms, valid: Array, leaf_shape: Shape, dtype: Any) -> Self:
        return cls(_SEAL.close(valid), terms, leaf_shape, jnp.dtype(dtype))

    @classmethod
    def of(cls, x: Array, valid: Array | None = None) -> Self:
        terms = (jax.vmap(Term.of)(x),) if math.prod(x.shape[1:]) else ()
        return cls.build(terms, jnp.ones(len(x), bool) if valid is None else valid, x.shape[1:], x.dtype)

    @property
    def shape(self) -> Shape:
        """`(B, *leaf.shape)`."""
        return (*self.sealed.shape, *self.leaf_shape)

    @property
    def valid(self) -> Array:
        """`[B]`: False for the examples that were masked out."""
        return _SEAL.open(self.sealed, bool)

    @property
    def count(self) -> Array:
        """The number of examples that are not masked."""
        return self.valid.sum(dtype=jnp.int32)

    @property
    def form(self) -> str:
        """What the gradient was recognised as, such as `"outer"` or `"outer + rows"`."""
        return notes(self.terms).origin or "zero"

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.terms))

    @property
    def example_bytes(self) -> int:
        """The size of one example's gradient, multiplied out."""
        return math.prod(self.leaf_shape) * wide_dtype(self.dtype).itemsize

    @property
    def precision(self) -> Precision:
        """That of the model's own products."""
        return higher(*(term.form.precision for term in self.terms))

    @property
    def rounding_unit(self) -> float:
        """The relative error in each entry of a scaled factor."""
        return max((term.form.rounding_unit for term in self.terms), default=0.0)

    @property
    def is_array(self) -> bool:
        """Whether the gradients are held whole already."""
        return len(self.terms) == 1 and all(t.form.is_array and t.is_plain and t.layout.is_whole for t in self.terms)

    @property
    def is_clipped(self) -> bool:
        return self.deferred is not None and self.deferred.scale is not None

    @property
    def has_shared_arrays(self) -> bool:
        return not all(term.is_plain for term in self.terms)

    def dense(self) -> Array:
        """The gradients as an array."""
        leaf, intact = self.unguarded()
        found = leaf.stored() if self.dtype == jnp.bfloat16 else leaf.wide()
        found = toward_zero(found, self.dtype) if self.is_clipped else found.astype(self.dtype)
        return found if intact is True else jnp.where(intact, found, jnp.nan)

    def placed(self, spec: jax.P, place: Callable[[Array, jax.P | None], Array]) -> Self:
        return replace(jax.tree.map(lambda x: place(x, None), self), spec=spec)

    def guarded(self) -> Self:
        """Ready to hand to a user."""
        return replace(self, canary=canary(self.shape[0], self.has_shared_arrays))

    def unguarded(self) -> tuple[Self, Array | bool]:
        """The leaf as statistics take it, and whether its arrays are still those that `guarded` handed out."""
        if self.canary is None or self.sealed.ndim != 1:
            return self, True
        return replace(self, canary=None), is_intact(self.canary, self.shape[0], self.has_shared_arrays)

    def wide(self) -> Array:
        """The gradients as an array, in float32 or wider."""
        return self._entries(stored=False)

    def stored(self) -> Array:
        """`wide`, but in the type of the model's own gradient where that is quicker."""
        return self._entries(stored=not self.is_clipped)

    def _entries(self, stored: bool) -> Array:
        leaf, scale = self.raw(), self.deferred.scale if self.deferred else None
        leaf = leaf.zeroed(self.deferred.kept) if self.deferred else leaf
        found = leaf.each(partial(materialise, shape=self.leaf_shape, dtype=self.dtype, stored=stored))
        return found if scale is None else found * leading(scale, found)

    def raw(self) -> Self:
        """The gradients that the deferred mask and scale apply to. Clipping has measured the rounded factors."""
        leaf = replace(self, deferred=None)
        return leaf.rounded() if self.is_clipped else leaf

    def rounded(self) -> Self:
        return self.edited(lambda form: form.rounded()) if self.rounding_unit else self

    def settled(self) -> Self:
        """The same gradients, with nothing deferred."""
        if self.deferred is None:
            return self
        leaf = self.raw().zeroed(self.deferred.kept)
        return leaf if self.deferred.scale is None else leaf.times(self.deferred.scale)

    def each(self, fun: Callable[..., PyTree], *xs: Array, out_axes: PyTree = 0) -> PyTree:
        """Maps `fun(terms, *xs)` over the examples."""
        assert self.deferred is None, "The terms alone are not the gradients: call settled() or raw()."
        in_axes = (example_axes(self.terms), *[0] * len(xs))
        return jax.vmap(fun, in_axes, out_axes, axis_size=self.shape[0])(self.terms, *xs)

    def with_terms(self, fun: Callable[..., Terms], *xs: Array) -> Self:
        """Replaces each example's terms by `fun(terms, *xs)`. What examples share must stay shared."""
        split = self.each(lambda *args: split_examples(fun(*args)), *xs, out_axes=Split(0, None, None))
        return replace(self, terms=split.joined())

    def chunk_size(self) -> int:
        """How many examples to multiply out at a time."""
        if self.is_array:
            return max(self.shape[0], 1)
        budget = current().working_bytes
        if current().fits_cache:  # a few of a large leaf stay in the cache, and are summed in one pass
            budget = max(budget // _INNER_CACHE_RATIO, min(FEW * self.example_bytes, max(budget // 2, self.nbytes)))
        return chunk_size(self.shape[0], self.example_bytes, budget)

    def edited(self, edit: Callable[..., Form], *xs: Array) -> Self:
        """Replaces each form by `edit(form, *xs)`, where `xs` have an entry for each example."""

        def of_example(terms: Terms, *own: Array) -> Terms:
            return tuple(replace(term, form=edit(term.form, *own)) for term in terms)

        return self.with_terms(of_example, *xs)

    def times(self, weights: Array) -> Self:
        """Scales each example."""
        return self.settled().edited(lambda form, weight: form.times(weight), weights)

    def zeroed(self, mask: Array) -> Self:
        """Makes examples zero where `mask` is False. A zero weight would leave their NaNs."""
        terms = map_examples(lambda x: keep(mask, x) if jnp.issubdtype(x.dtype, jnp.inexact) else x, self.terms)
        return replace(self, terms=terms)

    def masked(self, mask: Array) -> Self:
        """Like `zeroed`, and those examples are no longer counted."""
        return replace(self.zeroed(mask), sealed=_SEAL.close(self.valid & mask))

    def with_deferred_mask(self, mask: Array) -> Self:
        """Like `zeroed`, but copies no factor."""
        deferred = replace(self.deferred, kept=self.deferred.kept & mask) if self.deferred else Deferred(mask)
        return replace(self, deferred=deferred)

    def sum(self, weights: Array | None = None) -> Array:
        if self.deferred is not None:
            with without_rounding() if self.is_clipped else contextlib.nullcontext():
                return self.settled().sum(weights)
        if weights is not None:
            return self._weighted_sum(weights)
        terms = self.terms if self.shape[0] else ()
        return materialise([term.edited(lambda form: form.over_batch()) for term in terms], self.leaf_shape, self.dtype)

    def _weighted_sum(self, weights: Array) -> Array:
        if not (self.rounding_unit and any(x.dtype == jnp.float16 for x in jax.tree.leaves(self.terms))):
            return self.times(weights).sum()
        # float16 has little range, so the factors take the weights relative to the largest.
        largest = jax.lax.stop_gradient(jnp.abs(widen(weights)).max(initial=0))
        gain = jnp.where(largest > 0, largest, 1)
        return self.edited(lambda form, weight: form.times_rounded(weight), weights / gain).sum() * gain

    def mean(self, count: Array | None = None) -> Array:
        """The sum over `count`, by default the examples here."""
        real = jnp.finfo(wide_dtype(self.dtype)).dtype
        share = 1 / jnp.maximum(self.count if count is None else count, 1).astype(real)
        if current().fits_cache:  # dividing the factors saves a pass over the result
            return self.sum(jnp.broadcast_to(share, self.shape[:1]))
        return self.sum() * share

    def dot(self, v: Array) -> Array:
        zero = jnp.zeros((), wide_dtype(self.dtype))
        return self.settled().each(lambda terms: sum((term.dot(v) for term in terms), zero))

    def _summary(self) -> dict[str, object]:
        dense = math.prod(self.shape) * self.dtype.itemsize
        size = f"{format_bytes(self.nbytes)} for {format_bytes(dense)}"
        return {"shape": self.shape, "dtype": self.dtype, "form": self.form, "size": size}


def scan_examples(
    fun: Callable[[PyTree], tuple[PyTree, PyTree]], tree: PyTree, size: int, **merging: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    """`scan_chunks` over the examples of factored leaves. The repeats that fill the last chunk are masked."""
    split = split_examples(tree)

    def chunk(own: list[Array], real: Array | None) -> tuple[PyTree, PyTree]:
        part = split.with_own(own)
        return fun(part if real is None else jax.tree.map(lambda x: x.masked(real), part, is_leaf=is_factored))

    return scan_chunks(chunk, split.own, size, **merging)


def guarded(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.guarded() if is_factored(x) else x, tree, is_leaf=is_factored)


def is_factored(x: Any) -> bool:
    return isinstance(x, Factored)
