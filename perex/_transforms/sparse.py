"""Gradients of a whole batch that keep a table's gradient as rows."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from perex._calling.arguments import Arguments
from perex._calling.call import Convention, check_real
from perex._calling.transform import compiled, named_after
from perex._forms.base import Unfactorable
from perex._forms.sparse_rows import SparseRows
from perex._forms.sparsify import as_sparse_rows
from perex._forms.sums import Terms, materialise
from perex._graphs.compat import constants, without_constants
from perex._graphs.explicit import trace
from perex._graphs.fingerprint import fingerprint
from perex._mesh import manual_axes, vary, with_automatic_axes
from perex._tracing.lookups import with_early_lookups
from perex._tracing.program import Cut, marked_grad
from perex._tracing.storage import ROWS_ONLY
from perex._transforms.gradients import Function


@dataclass(frozen=True)
class SparsePlan:
    code: Hashable
    jaxpr: Any = field(compare=False)
    gradients: list[Any] = field(compare=False)  # their types
    others: Any = field(compare=False)  # the types of the value, the aux and the module state

    @classmethod
    def of(cls, how: Convention, arguments: Arguments, arrays: list[Any]) -> tuple["SparsePlan", list[Any]]:
        """The plan, and the arrays that the function closes over."""

        def gradient(xs: list[Array]) -> Any:
            def loss(primals: list[Array]) -> Any:
                values = dict(zip(arguments.slots, arguments.with_primals(xs, primals), strict=True))
                out, aux, state = arguments.call(how.fun, values, how.has_aux)
                check_real(out)
                if out.shape:
                    raise TypeError(f"sparse_grad needs a scalar loss, as jax.grad does, but got shape {out.shape}.")
                return out, (out, aux, state)

            return marked_grad(loss, arguments.primals(xs))

        jaxpr, types = trace(gradient, arrays)
        return cls((fingerprint(jaxpr), len(arguments.wanted)), without_constants(jaxpr), *types), constants(jaxpr)

    def terms(self, arrays: list[Any]) -> tuple[list[Terms], list[Array]]:
        return Cut.of(self.jaxpr, len(self.gradients), [True] * len(arrays), ROWS_ONLY)(*arrays)

    def run(self, arrays: list[Any]) -> tuple[list[Array | SparseRows], list[Array]]:
        terms, others = with_early_lookups(self.terms, arrays)
        return list(map(rows_or_array, terms, self.gradients)), others


def rows_or_array(terms: Terms, like: Any) -> Array | SparseRows:
    try:
        return as_sparse_rows(terms, like.shape, like.dtype)
    except Unfactorable:
        return vary(materialise(terms, like.shape, like.dtype).astype(like.dtype), manual_axes([like]))


def sparse_value_and_grad(fun: Function, argnums: Any = 0, has_aux: bool = False) -> Function:
    """`jax.value_and_grad`, with the gradients of `sparse_grad`.

    Args:
        fun: Any loss that `jax.grad` takes, including one that mixes examples.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether `fun` returns `(loss, aux)`.

    Returns:
        A function that gives `(loss, grads)`, or with `has_aux`, `((loss, aux), grads)`.

    Examples:
        >>> value, g = perex.sparse_value_and_grad(lambda t, ids: t[ids].sum())(jnp.ones((9, 2)), jnp.array([7]))
        >>> float(value), g.ids.tolist()
        (2.0, [7])
    """
    how = Convention(fun, argnums, has_aux)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs, argnums)
        arguments.hold_numpy()

        def run(arrays: list[Any]) -> Any:
            plan, held = SparsePlan.of(how, arguments, arrays)
            gradients, others = compiled(plan, [*held, *arrays])
            return arguments.structure.fill(gradients), jax.tree.structure(plan.others).unflatten(others)

        values = [slot.value for slot in arguments.slots]
        params = arguments.structure.fill(arguments.primals(values))
        gradients, (value, aux, changes) = with_automatic_axes(run, like=params)(values)
        arguments.update(changes)
        return (value, aux) if has_aux else value, gradients

    return named_after(fun, transformed, takes_mask=False)


def sparse_grad(fun: Function, argnums: Any = 0, has_aux: bool = False) -> Function:
    """The gradient of the whole batch, ∇ fun, in which a table keeps only the rows that were looked up.

    Pair it with `perex.optim.lazy`. `explain(fun, sparse=True)` says why a table came back as an array.

    Args:
        fun: Any loss that `jax.grad` takes, including one that mixes examples.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether `fun` returns `(loss, aux)`.

    Returns:
        A function that gives a tree like params, with `SparseRows` for each leaf that is read only through lookups.

    Examples:
        >>> g = perex.sparse_grad(lambda table, ids: table[ids].sum())(jnp.ones((1000, 2)), jnp.array([7, 3, 7]))
        >>> g.ids.tolist(), g.rows[:, 0].tolist()
        ([7, 3, 1000], [2.0, 1.0, 0.0])
    """
    both = sparse_value_and_grad(fun, argnums, has_aux)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return named_after(fun, transformed, takes_mask=False)
