"""One parameter's gradients for a whole batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from perex._chunks import chunk_size, scan_chunks, working_bytes
from perex._display import Summary, format_bytes
from perex._forms.base import static
from perex._forms.layout import Shape
from perex._forms.sealed import Seal
from perex._forms.sums import Terms, materialise, notes
from perex._forms.term import Term
from perex._numerics import FEW, PyTree, keep, wide_dtype

_SEAL = Seal("factored gradient: use perex.stats or perex.optim")


def example_axes(tree: PyTree, axis: int = 0) -> PyTree:
    """`vmap` axes for a tree that holds terms: None for what examples share, `axis` for the rest."""
    shared = (jax.tree_util.GetAttrKey("shared"),)

    def axes(x: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: None if path[-1:] == shared else axis, x)

    return jax.tree.map(axes, tree, is_leaf=lambda x: isinstance(x, Term))


def split_examples(tree: PyTree) -> tuple[list[Array], list[Array], Callable[[list[Array], list[Array]], PyTree]]:
    """The arrays of `tree` with a batch axis, those without, and a function that puts them together."""
    leaves, structure = jax.tree.flatten(tree)
    is_shared = [axis is None for axis in structure.flatten_up_to(example_axes(tree))]

    def rebuild(own: list[Array], shared: list[Array]) -> PyTree:
        sources = iter(own), iter(shared)
        return structure.unflatten(next(sources[flag]) for flag in is_shared)

    own, shared = ([x for x, flag in zip(leaves, is_shared, strict=True) if flag == kind] for kind in (False, True))
    return own, shared, rebuild


def map_examples(fun: Callable[[Array], Array], tree: PyTree) -> PyTree:
    own, shared, rebuild = split_examples(tree)
    return rebuild([fun(x) for x in own], shared)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Factored(Summary):
    """A compact stand-in for the array of per-example gradients, `[B, *leaf.shape]`.

    Pass trees of these to `perex.stats` and `perex.optim`. They go through `jax.jit`, but refuse
    arithmetic by `jax.tree.map`, which would act on each factor instead of their product.
    """

    sealed: Array
    terms: Terms
    leaf_shape: Shape = static()
    dtype: Any = static()

    @classmethod
    def build(cls, terms: Terms, valid: Array, leaf_shape: Shape, dtype: Any) -> Self:
        return cls(_SEAL.close(valid), terms, leaf_shape, jnp.dtype(dtype))

    @classmethod
    def of(cls, x: Array) -> Self:
        terms = (jax.vmap(Term.of)(x),) if math.prod(x.shape[1:]) else ()
        return cls.build(terms, jnp.ones(len(x), bool), x.shape[1:], x.dtype)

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
        return notes(self.terms)["origin"] or "zero"

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.terms))

    @property
    def example_bytes(self) -> int:
        """The size of one example's gradient, multiplied out."""
        return math.prod(self.leaf_shape) * wide_dtype(self.dtype).itemsize

    @property
    def is_array(self) -> bool:
        """Whether the gradients are held whole already."""
        return [(t.form.name, t.shared is None, t.layout.is_whole) for t in self.terms] == [("dense", True, True)]

    def dense(self) -> Array:
        """The gradients as an array."""
        return self.wide().astype(self.dtype)

    def wide(self) -> Array:
        return self.each(partial(materialise, shape=self.leaf_shape, dtype=self.dtype))

    def each(self, fun: Callable[..., PyTree], *xs: Array, out_terms: bool = False) -> PyTree:
        """Maps `fun(terms, *xs)` over the examples. With `out_terms`, it returns terms like these."""
        axes = example_axes(self.terms)
        in_axes = (axes, *[0] * len(xs))
        return jax.vmap(fun, in_axes, axes if out_terms else 0, axis_size=self.shape[0])(self.terms, *xs)

    def chunk_size(self) -> int:
        """How many examples to multiply out at a time."""
        if self.is_array:
            return max(self.shape[0], 1)
        # A few of a large leaf stay in the cache, and are summed in one pass.
        budget = max(working_bytes() // 32, min(FEW * self.example_bytes, max(working_bytes() // 2, self.nbytes)))
        return chunk_size(self.shape[0], self.example_bytes, budget)

    def times(self, weights: Array) -> Self:
        """Scales each example."""
        terms = self.each(lambda terms, w: tuple(t.times(w) for t in terms), weights, out_terms=True)
        return replace(self, terms=terms)

    def zeroed(self, mask: Array) -> Self:
        """Makes examples zero where `mask` is False. A zero weight would leave their NaNs."""
        terms = map_examples(lambda x: keep(mask, x) if jnp.issubdtype(x.dtype, jnp.inexact) else x, self.terms)
        return replace(self, terms=terms)

    def masked(self, mask: Array) -> Self:
        """Like `zeroed`, and those examples are no longer counted."""
        return replace(self.zeroed(mask), sealed=_SEAL.close(self.valid & mask))

    def sum(self) -> Array:
        terms = self.terms if self.shape[0] else ()
        return materialise([term.fold() for term in terms], self.leaf_shape, self.dtype)

    def mean(self, count: Array | None = None) -> Array:
        """The sum over `count`, by default the examples here. Dividing the factors saves a pass over the result."""
        share = 1 / jnp.maximum(self.count if count is None else count, 1).astype(
            jnp.finfo(wide_dtype(self.dtype)).dtype
        )
        return self.times(jnp.broadcast_to(share, self.shape[:1])).sum()

    def dot(self, v: Array) -> Array:
        return self.each(lambda terms: sum((term.dot(v) for term in terms), jnp.zeros((), wide_dtype(self.dtype))))

    def _summary(self) -> dict[str, object]:
        dense = math.prod(self.shape) * self.dtype.itemsize
        size = f"{format_bytes(self.nbytes)} for {format_bytes(dense)}"
        return {"shape": self.shape, "dtype": self.dtype, "form": self.form, "size": size}


def scan_examples(
    fun: Callable[[PyTree], tuple[PyTree, PyTree]], tree: PyTree, size: int, **merging: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    """`scan_chunks` over the examples of factored leaves. The repeats that fill the last chunk are masked."""
    own, shared, rebuild = split_examples(tree)

    def chunk(own: list[Array], real: Array | None) -> tuple[PyTree, PyTree]:
        part = rebuild(own, shared)
        return fun(part if real is None else jax.tree.map(lambda x: x.masked(real), part, is_leaf=is_factored))

    return scan_chunks(chunk, own, size, **merging)


def is_factored(x: Any) -> bool:
    return isinstance(x, Factored)
