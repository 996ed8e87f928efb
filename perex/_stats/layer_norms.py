"""The norms of one layer's gradients, taken inside the scan over layers, so that no factor has to leave it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from perex._forms.examples import split_examples
from perex._forms.factored import Factored
from perex._forms.sums import Terms
from perex._numerics import safe_sqrt
from perex._stats.leaf_norms import value_and_mass
from perex._stats.norms import measure
from perex._tuning import Tuning, current, pinned


def layer_norms(gradients: Sequence[Terms]) -> list[Array]:
    """For one example, the norm of each of these gradients. Under `vmap`, all examples are measured together."""
    return _norms(current(), list(gradients))


def _as_leaves(gradients: list[Terms], examples: int) -> list[Factored]:
    def leaf(terms: Terms) -> Factored:
        arrays = [x for x in jax.tree.leaves(terms) if jnp.issubdtype(x.dtype, jnp.inexact)]
        dtype = jnp.result_type(jnp.float32, *arrays)
        return Factored.build(terms, jnp.ones(examples, bool), terms[0].layout.shape if terms else (), dtype)

    return list(map(leaf, gradients))


def _as_batch_of_one(gradients: list[Terms]) -> list[Factored]:
    split = split_examples(gradients)
    return _as_leaves(split.with_own([x[None] for x in split.own]), 1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _norms(tuning: Tuning, gradients: list[Terms]) -> list[Array]:
    *arrays, blueprint = split_examples(gradients)
    are_mapped = [True] * len(gradients)

    def measured(leaves: list[Factored]) -> list[Array]:
        with pinned(tuning):  # the rules run later, after the call's own context may have ended
            return list(measure([[leaf] for leaf in leaves]).value)

    @jax.custom_batching.custom_vmap
    def of_example(own: list[Array], shared: list[Array]) -> list[Array]:
        return [norm[0] for norm in measured(_as_batch_of_one(blueprint.build(own, shared)))]

    @of_example.def_vmap
    def of_batch(
        examples: int, is_mapped: Any, own: list[Array], shared: list[Array]
    ) -> tuple[list[Array], list[bool]]:
        if any(is_mapped[1]):  # as under a `vmap` over models
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
            return jax.vmap(of_example.fun, axes)(own, shared), are_mapped
        own = [
            x if flag else jnp.broadcast_to(x, (examples, *x.shape)) for x, flag in zip(own, is_mapped[0], strict=True)
        ]
        return measured(_as_leaves(blueprint.build(own, shared), examples)), are_mapped

    return of_example(*arrays)


@_norms.defjvp
def _norms_jvp(tuning: Tuning, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    """The quick and the careful norm are one function, so the quick one gives the derivative."""

    def quick(gradients: list[Terms]) -> list[Array]:
        return [safe_sqrt(value_and_mass(leaf)[0][0]) for leaf in _as_batch_of_one(gradients)]

    norms = _norms(tuning, *primals)
    with pinned(tuning):
        slopes = jax.jvp(quick, primals, tangents)[1]
    return norms, [slope.astype(norm.dtype) for slope, norm in zip(slopes, norms, strict=True)]
