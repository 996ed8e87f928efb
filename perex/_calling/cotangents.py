"""Which gradients a job takes of each example: that of a loss, or one for each of several seeds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from perex._analysis.modes import allows_forward_mode, allows_reverse_mode
from perex._numerics import wide_dtype
from perex._tracing.program import marked_grad

Example = Callable[[list[Array]], tuple[Array, Any]]  # from the differentiated arrays to (output, aux)


@dataclass(frozen=True)
class Cotangents:
    """The function is a loss, and each example has one gradient. Subclasses pull other cotangents back."""

    is_loss: ClassVar[bool] = True
    may_be_mapped: ClassVar[bool] = False  # whether a caller may `vmap` over seeds of its own

    @property
    def seed_type(self) -> jax.ShapeDtypeStruct:
        """A seed is a number from 0 up. The number −1 gives a gradient of zero."""
        return jax.ShapeDtypeStruct((), jnp.int32)

    def count(self, output: Any) -> int:
        """How many seeds there are, for an example's output of this type."""
        return 1

    def objective(self, out: Array, seed: Array, key: Array | None) -> Array:
        """The scalar to differentiate, from one example's output."""
        return out.reshape(())

    def differentiate(self, f: Example, primals: list[Array], seed: Array, key: Array | None) -> Any:
        """Returns (derivatives, (output, aux))."""

        def scalar(xs: list[Array]) -> Any:
            out, aux = f(xs)
            return self.objective(out, seed, key), (out, aux)

        return marked_grad(scalar, primals)


@dataclass(frozen=True)
class EachOutput(Cotangents):
    """A seed is the number of one entry of the output."""

    may_run_forward: bool = False  # whether one forward-mode pass may give the whole Jacobian instead

    is_loss = False

    def count(self, output: Any) -> int:
        return output.size

    def objective(self, out: Array, seed: Array, key: Array | None) -> Array:
        return jnp.sum(jnp.where(jnp.arange(out.size) == seed, out.ravel(), 0))

    def differentiate(self, f: Example, primals: list[Array], seed: Array, key: Array | None) -> Any:
        if not (self.may_run_forward and _prefers_forward_mode(f, primals)):
            return super().differentiate(f, primals, seed, key)

        def with_output_as_aux(xs: list[Array]) -> Any:
            out, aux = f(xs)
            return out, (out, aux)

        jacobians, (out, aux) = jax.jacfwd(with_output_as_aux, has_aux=True)(primals)
        return [j.astype(x.dtype) for j, x in zip(jacobians, primals, strict=True)], (out, aux)


def _prefers_forward_mode(f: Example, primals: list[Array]) -> bool:
    jaxpr, (out, _) = jax.make_jaxpr(f, return_shape=True)(primals)
    is_shorter = sum(x.size for x in primals) < out.size and allows_forward_mode(jaxpr)
    return (is_shorter or not allows_reverse_mode(jaxpr)) and not any(map(jnp.iscomplexobj, primals))


@dataclass(frozen=True)
class Given(Cotangents):
    """A seed is the output's cotangent itself, and each example has its own."""

    output: jax.ShapeDtypeStruct

    is_loss = False
    may_be_mapped = True

    @property
    def seed_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.output.shape, wide_dtype(self.output.dtype))

    def objective(self, out: Array, seed: Array, key: Array | None) -> Array:
        return jnp.sum(out.astype(seed.dtype) * seed)


LOSS = Cotangents()
