"""A weighted sum of other examples' gradients, such as that of one user's examples."""

import contextlib
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from perex._forms.base import Form, Role, Unfactorable, static
from perex._forms.examples import map_examples
from perex._forms.factored import Factored
from perex._forms.layout import Layout
from perex._forms.term import Term
from perex._numerics import abs2, keep, wide_dtype, widen
from perex._routines.products import exact_einsum
from perex._tuning import Tuning, current, pinned, without_rounding

# A sum takes its members padded to the least of these sizes that holds them, in units of a typical number.
_CAPACITIES = (0.5, 1, 1.5, 2.5, 6, 24)
_SHARED_CAPACITIES = (1.25, 2, 3)


class Members(NamedTuple):
    """The gradients that are mixed. They are stored once, for all mixtures."""

    leaf: Factored
    masses: Array  # [B], as from `Form.mass`
    # [2, B]: the sums of a member's inner products with those of its group, and of their sizes. They give the norm of a
    # mixture that has one weight for all of a group. It is None where multiplying out is cheaper.
    within_group: Array | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mixture(Form):
    """K = M = T = 1. `right`, [1, 1, B], holds the weights. A member whose weight is zero may hold NaN."""

    array: Members
    typical: int = static()  # about how many weights are not zero
    is_exact: bool = static(default=False)  # whether its products may round nothing

    name = "mixture"
    is_shared = True

    @property
    def weights(self) -> Array:
        return self.right[0, 0]

    @property
    def kind(self) -> Hashable:
        return self

    @property
    def cancels(self) -> bool:
        return True

    @property
    def has_squares(self) -> bool:
        return False

    @property
    def knows_norm(self) -> bool:
        return self.array.within_group is not None

    @property
    def summands(self) -> int:
        return self.typical * sum(term.form.summands for term in self.array.leaf.terms)

    @property
    def gram_error(self) -> float:
        return max((term.form.gram_error for term in self.array.leaf.terms), default=0.0)

    def width(self) -> int:
        return self.right.shape[-1]

    def multiply_adds(self, entries: int) -> int:
        return current().step_cost + self.typical * sum(term.multiply_adds for term in self.array.leaf.terms)

    def dense(self) -> Array:
        with without_rounding() if self.is_exact else contextlib.nullcontext():
            return _combination(current(), self.typical, self.array.leaf, self.weights).reshape(1, 1, -1)

    def contract(self, v: Array) -> Array:
        return (self.dense() * v)[:, 0]

    def dot(self, v: Array) -> Array:
        members = self.array.leaf
        return self._sum_over_members(self.weights.conj() * members.dot(v.reshape(members.leaf_shape)))

    def _sum_over_members(self, x: Array) -> Array:
        return keep(self.weights != 0, x).sum()

    def mass(self) -> Array:
        return self._sum_over_members(abs2(self.weights) * self.array.masses)

    def largest(self) -> Array:
        return jnp.sqrt(self.mass())

    def squared_norm(self) -> tuple[Array, Array]:
        assert self.array.within_group is not None
        value, summed = (self._sum_over_members(abs2(self.weights) * x) for x in self.array.within_group)
        mass = self.mass()
        return jnp.where(jnp.isfinite(mass), value, mass), jnp.maximum(summed, mass)

    def _of_any_weights(self, right: Array) -> Self:
        return replace(self, right=right, array=self.array._replace(within_group=None))

    def minus(self, other: Self) -> Self:
        return self._of_any_weights(self.right - other.right)

    def along(self, role: Role, edit: Callable[[Array], Array]) -> Form:
        raise Unfactorable

    def consolidated(self) -> Self:
        return replace(self, is_exact=True)

    def conj(self) -> Self:
        return jax.tree.map(lambda x: x.conj() if jnp.iscomplexobj(x) else x, self)

    def fold(self) -> Self:
        return replace(self._of_any_weights(self.right.sum(0)), typical=self.width())


def mixed(members: Members, weights: Array) -> Factored:
    """One gradient for each row of `weights`, [G, B]."""
    leaf, (count, size) = members.leaf, weights.shape
    form = Mixture(weights[:, None, None], members, math.ceil(size / max(count, 1)), precision=leaf.precision)
    term = Term(form, Layout.of(leaf.leaf_shape, [("n", math.prod(leaf.leaf_shape))]))
    terms = (term,) if leaf.terms and size else ()
    return replace(Factored.build(terms, jnp.ones(count, bool), leaf.leaf_shape, leaf.dtype), source=leaf.source)


def unmixed(leaf: Factored) -> tuple[Factored, Array] | None:
    """If the leaf is from `mixed`: its members and its weights. A linear statistic can take the one, then the other."""
    form = leaf.terms[0].form if len(leaf.terms) == 1 and leaf.terms[0].multiplier is None else None
    return (form.array.leaf, form.right[:, 0, 0]) if isinstance(form, Mixture) else None


def mix(weights: Array, x: Array) -> Array:
    """[G, B] times [B, D]. An entry that is not finite spoils only the sums in which it has a weight."""
    is_finite = jnp.isfinite(x)
    is_spoiled = (weights != 0).astype(jnp.float32) @ (~is_finite).astype(jnp.float32) > 0
    return jnp.where(is_spoiled, jnp.nan, exact_einsum("gb,bd->gd", weights, jnp.where(is_finite, widen(x), 0)))


def _over_all(members: Factored, weights: Array) -> Array:
    return members.zeroed(weights != 0).sum(weights).astype(jnp.result_type(wide_dtype(members.dtype), weights))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _combination(tuning: Tuning, typical: int, members: Factored, weights: Array) -> Array:
    """Σᵢ wᵢ gᵢ, in time that follows the number of weights that are not zero."""
    size = len(weights)
    capacities = sorted({size, *(min(math.ceil(typical * factor), size) for factor in _CAPACITIES)})

    def within(capacity: int, members: Factored, weights: Array) -> Array:
        (chosen,) = jnp.nonzero(weights, size=capacity)
        is_real = jnp.arange(capacity) < jnp.count_nonzero(weights)
        return _over_all(map_examples(lambda x: x[chosen], members), jnp.where(is_real, weights[chosen], 0))

    @jax.custom_batching.sequential_vmap  # `vmap` would run every branch
    def of_few(members: Factored, weights: Array) -> Array:
        smallest = jnp.sum(jnp.count_nonzero(weights) > jnp.array(capacities))
        return lax.switch(smallest, [partial(within, capacity) for capacity in capacities], members, weights)

    @jax.custom_batching.sequential_vmap
    def of_all_mixtures(members: Factored, weights: Array) -> Array:
        """If none is much larger than the others, all are padded alike, and one product writes their results."""
        smallest = jnp.sum(jnp.count_nonzero(weights, axis=1).max() > jnp.array(shared))
        branches = [partial(within, capacity) for capacity in shared]
        return lax.switch(smallest, [jax.vmap(f, (None, 0)) for f in (*branches, of_few)], members, weights)

    shared, of_any = (
        _shared_capacities(tuning, typical, members),
        jax.custom_batching.custom_vmap(lambda *xs: of_few(*xs)),
    )

    @of_any.def_vmap
    def _(count: int, is_mapped: Any, members: Factored, weights: Array) -> tuple[Array, bool]:
        if shared and not any(jax.tree.leaves(is_mapped[0])):
            return of_all_mixtures(members, weights), True
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
        return jax.vmap(of_few, axes)(members, weights), True

    with pinned(tuning):
        # Picking members would move them between devices.
        return _over_all(members, weights) if typical == size or tuning.devices > 1 else of_any(members, weights)


def _shared_capacities(tuning: Tuning, typical: int, members: Factored) -> list[int]:
    """Those at which padding costs less than a loop over the mixtures, which clears and copies each result."""
    of_loop = tuning.step_cost + 3 * tuning.memory_cost * math.prod(members.leaf_shape)
    of_member = sum(term.multiply_adds + tuning.memory_cost * term.size for term in members.terms)
    capacities = sorted({min(math.ceil(typical * factor), members.shape[0]) for factor in _SHARED_CAPACITIES})
    return [capacity for capacity in capacities if (capacity - typical) * of_member <= of_loop]


@_combination.defjvp
def _combination_jvp(tuning: Tuning, typical: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    def plain(members: Factored, weights: Array) -> Array:
        """A weight of zero has a derivative too, unless its member is not finite."""
        is_finite = jnp.isfinite(members.each(lambda terms: sum(term.form.mass() for term in terms)))
        return members.zeroed(is_finite | (weights != 0)).sum(weights)

    total = _combination(tuning, typical, *primals)
    with pinned(tuning):
        return total, jax.jvp(plain, primals, tangents)[1].astype(total.dtype)
