"""Hands users the factors of a leaf, for statistics of their own."""

from dataclasses import dataclass
from typing import cast

import jax
from jax import Array

from perex._forms.base import Form, Side, static
from perex._forms.factored import Factored, is_factored
from perex._forms.layout import Layout
from perex._forms.rows import Rows
from perex._stats.trees import statistic


class MultipliedOut(ValueError):
    """A leaf has no factors to give."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Factors:
    """One term of a leaf: example i's matrix is Σₜ activations[i, t] ⊗ cotangents[i, t].

    For a stack of K matrices, such as scanned layers, both arrays have an axis K before T.

    Attributes:
        activations: `[B, T, m]`. They are patches for a convolution, and ids `[B, T]` for a lookup.
        cotangents: `[B, T, n]`. They are zero for masked examples.
    """

    activations: Array
    cotangents: Array
    layout: Layout = static()  # with the activation's index as m

    def place(self, matrix: Array) -> Array:
        """Lays out one matrix `[m, n]`, or a stack `[K, m, n]`, in the parameter's shape."""
        return self.layout.place(self.layout.to_block(matrix))


def _of_form(form: Form, side: Side, layout: Layout) -> Factors:
    left = cast(Rows, form).ids if form.is_lookup else form.left_factor()
    left, right = (x[0] if len(x) == 1 else x for x in (left, form.right))
    return Factors(left, right, layout) if side == "left" else Factors(right, left, layout.swapped())


@statistic
def factors(leaf: Factored) -> tuple[Factors, ...]:
    """The terms of a factored leaf, each as its activations and cotangents: gᵢ = Σ over terms and t of aᵢₜ ⊗ cᵢₜ.

    Inside `grad_stats`, every weight and bias has them. With `factored_grad`, one that is smaller than its factors
    needs `keep_factors=True`.

    Args:
        leaf: One `Factored`.

    Returns:
        A `Factors` for each term. A tied table has two, and most weights one.

    Examples:
        >>> g = perex.factored_grad(lambda w, x: jnp.tanh(x @ w).sum())(jnp.ones((40, 30)), jnp.ones((8, 5, 40)))
        >>> [(term.activations.shape, term.cotangents.shape) for term in perex.stats.factors(g)]
        [((8, 5, 40), (8, 5, 30))]
    """
    if not is_factored(leaf):
        raise TypeError("factors takes one leaf of the tree from perex.factored_grad, such as g['dense']['kernel'].")
    found: list[Factors] = []
    for term in leaf.settled().terms:
        forms = jax.vmap(lambda form: form.by_activation())(term.form) if term.is_plain else {}
        if not forms:
            raise MultipliedOut(
                f"This leaf ({leaf.form}) is not kept as activations and cotangents. If it is a bias, or is "
                "smaller than its factors, pass keep_factors=True to perex.factored_grad. Otherwise, use stats.dense."
            )
        found += [jax.vmap(lambda f, s=side, t=term: _of_form(f, s, t.layout))(form) for side, form in forms.items()]
    return tuple(found)
