"""Jacobians of each example's outputs, and the neural tangent kernel."""

from dataclasses import dataclass
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.call import Convention, Options
from perex._calling.combining import CONCATENATE, SUM
from perex._calling.cotangents import EachOutput
from perex._calling.job import Job
from perex._calling.microbatch import Microbatch, flat
from perex._calling.transform import Bound, Engine, named_after
from perex._chunks import scan_chunks
from perex._forms.factored import Factored
from perex._mesh import with_automatic_axes
from perex._numerics import PyTree
from perex._stats.gram import gram
from perex._stats.trees import statistic
from perex._transforms.gradients import Function
from perex._transforms.outputs import Packing, packed


def _jacobians(batch: Microbatch) -> PyTree:
    """Leaves [B, outputs, *leaf.shape]."""
    output = batch.outputs[0].shape[1:]
    if batch.has_output_axes:
        arrays = [jax.lax.collapse(leaf.dense(), 1, 1 + len(output)) for leaf in batch.pull()]
    else:
        arrays = [leaf.dense().reshape(batch.size, batch.seeds, *leaf.leaf_shape) for leaf in flat(batch.each_seed())]
    return batch.fill(arrays)


def _check_holomorphic(packing: Packing, dtypes: PyTree, holomorphic: bool) -> None:
    are_complex = [jnp.issubdtype(dtype, jnp.complexfloating) for dtype in jax.tree.leaves(dtypes)]
    if holomorphic and not all(are_complex):
        raise TypeError("holomorphic=True needs complex parameters. For real ones, leave it out.")
    if any(packing.is_complex) and any(are_complex):
        raise TypeError(
            "A complex output has one derivative by a complex parameter only if the function is holomorphic. If it is, "
            "pass holomorphic=True. Otherwise return its real and imaginary parts, or store the parameters as such."
        )


def jacobian(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, holomorphic: bool = False, **options: Unpack[Options]
) -> Function:
    """Each example's Jacobian, ∂ fun(params, xᵢ) / ∂ params.

    It uses forward mode when an example has more outputs than inputs, and reverse mode otherwise. For the Jacobian by
    the inputs, name them in both `argnums` and `batch_argnums`.

    Args:
        fun: Returns an array `[B, *out]`, real or complex, or a pytree of such arrays.
        holomorphic: True promises that complex outputs are holomorphic in complex parameters.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives, for each output, a tree like params with leaves `[B, *out, *leaf.shape]`.

    Examples:
        >>> perex.jacobian(lambda w, x: x @ w)(jnp.ones((4, 3)), jnp.ones((8, 4))).shape
        (8, 3, 4, 3)
    """
    job = Job(_jacobians, cotangents=EachOutput(may_run_forward=True), returns="arrays")
    engine = Engine(packed(Convention(fun, argnums, has_aux, **options), holomorphic), job)

    def transformed(*args: Any, **kwargs: Any) -> Any:
        found = engine(args, kwargs)
        (packing, aux), (leaves, structure) = found.aux, jax.tree.flatten(found.result)
        _check_holomorphic(packing, found.facts.dtypes, holomorphic)
        by_output = zip(*(packing.unpacked(x, 1) for x in leaves), strict=True)
        result = packing.structure.unflatten(jax.tree.unflatten(structure, arrays) for arrays in by_output)
        return (result, aux) if has_aux else result

    return named_after(fun, transformed, CONCATENATE)


@statistic
def _kernel(a: list[Factored], b: list[Factored] | None) -> Array:
    """[B, B', outputs, outputs]."""
    shape = *a[0].sealed.shape, *(b or a)[0].sealed.shape
    return gram(flat(a), b and flat(b)).reshape(shape).swapaxes(1, 2)


@dataclass(frozen=True)
class _Trace:
    """Takes one output at a time, so that memory does not grow with the square of their number."""

    packing: Packing

    def __call__(self, batch: Microbatch, other: Bound | None) -> Array:
        theirs = other and other.whole_batch()
        real, imaginary = self.packing.places_of_complex()

        def products(mine: Array, their: Array | None = None) -> Array:
            if theirs is None and their is None:
                return gram(batch.pull(mine))
            return gram(batch.pull(mine), (theirs or batch).pull(mine if their is None else their))

        def crossed(real: Array, imaginary: Array) -> Array:
            return products(real, imaginary) - products(imaginary, real)

        total = _sum_over(products, jnp.arange(batch.seeds))
        return total + 1j * _sum_over(crossed, jnp.array(real), jnp.array(imaginary)) if real else total


def _sum_over(fun: Function, *seeds: Array) -> Array:
    return scan_chunks(lambda chunk, _: (fun(*(x[0] for x in chunk)), None), seeds, 1)[0]


@with_automatic_axes
def _trace_of(first: Bound, second: Bound | None, packing: Packing) -> Array:
    kernel = first.with_job(statistic=_Trace(packing), combiner=SUM, needs_whole_batch=True).run(second).result
    return kernel[: first.size, : (second or first).size]  # an empty batch runs as one masked example


def _in_blocks(kernel: Array, packing: Packing) -> PyTree:
    """A tree like the outputs, of trees like the outputs."""
    rows = [packing.unpacked(row, row.ndim - 1) for row in packing.unpacked(kernel, 2, conjugate=True)]
    return packing.structure.unflatten(map(packing.structure.unflatten, rows))


def ntk(
    fun: Function,
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    trace: bool = False,
    holomorphic: bool = False,
    **options: Unpack[Options],
) -> Function:
    """The neural tangent kernel, ⟨∇fᵢₒ, ∇fⱼₚ⟩ for examples i, j and outputs o, p.

    See Jacot et al., "Neural Tangent Kernel: Convergence and Generalization in Neural Networks" (2018).

    Args:
        fun: Returns an array `[B, *out]`, real or complex, or a pytree of such arrays.
        trace: Whether to sum over o = p. The whole batch then runs at once, one output at a time.
        holomorphic: True promises that complex outputs are holomorphic in complex parameters.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function that gives `[B, B, *out, *out]` for each pair of outputs, or with `trace`, one array `[B, B]`. For
        the kernel between two batches, call it with `other=`, which is the second batch or a tuple of its arguments.

    Examples:
        >>> kernel = perex.ntk(lambda w, x: x @ w, trace=True)
        >>> kernel(jnp.ones((4, 3)), jnp.ones((8, 4)), other=jnp.ones((5, 4))).shape
        (8, 5)
    """
    how = packed(Convention(fun, argnums, has_aux, **options), holomorphic)
    job = Job(Microbatch.each_seed, cotangents=EachOutput(), returns="factors")
    engine = Engine(how, job)

    def transformed(*args: Any, other: Any = None, **kwargs: Any) -> Any:
        instead = (lambda bound, _: bound) if trace else None
        found = engine(args, kwargs, instead=instead)
        first, second, (packing, aux) = found.result, None, found.aux
        _check_holomorphic(packing, found.facts.dtypes, holomorphic)
        if other is not None:
            kwargs.pop("example_mask", None)
            found = engine(how.with_batch(args, other), kwargs, instead=instead)
            second, (other_packing, _) = found.result, found.aux
            if other_packing != packing:
                raise ValueError(
                    f"The two batches give outputs of shapes {packing.shapes} and {other_packing.shapes} for each "
                    "example; all but the first axis must agree."
                )
        kernel = _trace_of(first, second, packing) if trace else _in_blocks(_kernel(first, second), packing)
        return (kernel, aux) if has_aux else kernel

    return named_after(fun, transformed)
