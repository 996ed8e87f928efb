"""Jacobians of each example's outputs, and the neural tangent kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from perex._calling.call import Convention, Options
from perex._calling.job import Gradients, Job, Keeps
from perex._calling.transform import Engine, named_after, transform
from perex._chunks import map_chunks, scan_chunks
from perex._forms.factored import Factored, map_examples, split_examples
from perex._numerics import PyTree
from perex._stats.gram import gram
from perex._stats.trees import statistic
from perex._tracing.modes import allows_forward_mode, allows_reverse_mode
from perex._transforms.gradients import Function


@dataclass(frozen=True)
class _EachOutput(Job):
    """The gradient of every output entry, factored, with the two leading axes [B, outputs]."""

    keeps: Keeps = "factors"

    is_loss = False

    def seeds(self, output: Any) -> int:
        return output.size

    def objective(self, out: Array, seed: Array, key: Array | None) -> Array:
        return jnp.sum(jnp.where(jnp.arange(out.size) == seed, out.ravel(), 0))

    def reduce(self, gradients: Gradients, *operands: PyTree) -> PyTree:
        _, shared, rebuild = split_examples(gradients.pull(0))
        own = jax.vmap(lambda seed: split_examples(gradients.pull(seed))[0])
        stacked = map_chunks(own, jnp.arange(gradients.output.size), gradients.seeds_at_once)
        return rebuild([jnp.swapaxes(x, 0, 1) for x in stacked], shared)


def _flat(leaves: list[Factored]) -> list[Factored]:
    """Takes each output of each example as an example."""
    return map_examples(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), leaves)


@dataclass(frozen=True)
class _Jacobian(_EachOutput):
    keeps: Keeps = "arrays"

    def differentiate(self, f: Callable[..., Any], primals: list[Array], seed: Array, key: Array | None) -> Any:
        jaxpr, (out, _) = jax.make_jaxpr(f, return_shape=True)(primals)
        shorter = sum(x.size for x in primals) < out.size and allows_forward_mode(jaxpr)
        if (shorter or not allows_reverse_mode(jaxpr)) and not any(map(jnp.iscomplexobj, primals)):
            jacobians, (out, aux) = jax.jacfwd(lambda xs: (lambda y: (y[0], y))(f(xs)), has_aux=True)(primals)
            return [j.astype(x.dtype) for j, x in zip(jacobians, primals, strict=True)], (out, aux)
        return super().differentiate(f, primals, seed, key)

    def reduce(self, gradients: Gradients, *operands: PyTree) -> PyTree:
        if gradients.has_output_axes:
            return gradients.fill([leaf.dense() for leaf in gradients.pull(0)])
        shape = gradients.size, *gradients.output.shape
        return gradients.fill([x.dense().reshape(*shape, *x.leaf_shape) for x in _flat(super().reduce(gradients))])


def jacobian(fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Unpack[Options]) -> Function:
    """For `fun` returning `[B, *out]`: each example's Jacobian, with leaves `[B, *out, *leaf.shape]`.

    Forward mode is used when an example has more outputs than inputs, and reverse mode otherwise.
    For the Jacobian by the inputs, name them in both `argnums` and `batch_argnums`.

    Example:
        >>> perex.jacobian(lambda w, x: x @ w)(jnp.ones((4, 3)), jnp.ones((8, 4))).shape
        (8, 3, 4, 3)
    """
    return transform(Convention(fun, argnums, has_aux, **options), _Jacobian(), combine="concatenate")


def _kernel(a: list[Factored], b: list[Factored] | None, out: tuple[int, ...], trace: bool) -> Array:
    if trace:

        def one_output(number: Array, _: object) -> tuple[Array, None]:
            return gram(*map_examples(lambda x: x[:, number[0]], (a, b))), None

        return scan_chunks(one_output, jnp.arange(math.prod(out)), 1)[0]
    sizes = a[0].shape[0], (b or a)[0].shape[0]
    kernel = gram(_flat(a), b and _flat(b)).reshape(sizes[0], math.prod(out), sizes[1], math.prod(out))
    return kernel.swapaxes(1, 2).reshape(*sizes, *out, *out)


_compiled_kernel = statistic(_kernel, "out", "trace")


def ntk(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, trace: bool = False, **options: Unpack[Options]
) -> Function:
    """For `fun` returning `[B, *out]`: the kernel ⟨∇fᵢₒ, ∇fⱼₚ⟩, as `[B, B, *out, *out]`.

    `trace=True` sums over o = p, and gives `[B, B]`. For the kernel between two batches, call the
    result with `other=`: the second batch, or a tuple of its arguments if there are several.

    Example:
        >>> kernel = perex.ntk(lambda w, x: x @ w, trace=True)
        >>> kernel(jnp.ones((4, 3)), jnp.ones((8, 4)), other=jnp.ones((5, 4))).shape
        (8, 5)
    """
    how = Convention(fun, argnums, has_aux, **options)
    engine = Engine(how, _EachOutput())

    def transformed(*args: Any, other: Any = None, **kwargs: Any) -> Any:
        first, values, aux = engine(args, kwargs)
        second = None
        if other is not None:
            kwargs.pop("example_mask", None)
            second, other_values, _ = engine(how.with_batch(args, other), kwargs)
            if other_values.shape[1:] != values.shape[1:]:
                raise ValueError(
                    f"The two batches give outputs of shapes {values.shape} and {other_values.shape}; "
                    "all but the first axis must agree."
                )
        kernel = _compiled_kernel(first, second, out=values.shape[1:], trace=trace)
        return (kernel, aux) if has_aux else kernel

    return named_after(fun, transformed)
