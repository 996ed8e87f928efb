"""One parameter's part of a sum of clipped gradients, which remembers its bound."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from perex._display import Summary
from perex._forms.base import static
from perex._forms.provenance import Source
from perex._forms.sealed import Seal
from perex._mesh import StandIn
from perex._numerics import refuse_unless

_SEAL = Seal("clipped sum: use perex.optim.private, perex.stats.sum or perex.stats.add")
_TOLERANCE = 1e-6  # one schedule, compiled twice, may round in two ways


class Group(NamedTuple):
    """The leaves that were clipped together."""

    number: int
    leaves: int
    max_norm: float | None  # None if it is traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class ClippedSum(Summary, StandIn):
    """A leaf of the total from `clipped_sum`.

    Give the tree to `perex.optim.private`. `perex.stats.add` adds two such trees, and `perex.stats.sum` gives plain
    arrays. It passes through `jax.jit`, but refuses arithmetic by `jax.tree.map`, which could void the bound.
    """

    total: Array
    sealed: Array  # the bits of the bound
    group: Group = static()
    dtype: Any = static()  # the parameter's
    source: Source = static(default=Source())

    @classmethod
    def of(cls, total: Array, max_norm: Array, group: Group, dtype: Any) -> Self:
        bits = jax.lax.bitcast_convert_type(jnp.asarray(jax.lax.stop_gradient(max_norm), jnp.float32), jnp.uint32)
        return cls(total, _SEAL.close(bits), group, jnp.dtype(dtype))

    @property
    def leaf_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.total.shape[self.sealed.ndim :]

    @property
    def spec(self) -> jax.P:  # type: ignore[override]
        return jax.P(*jax.typeof(self.total).sharding.spec[self.sealed.ndim :])

    @property
    def max_norm(self) -> Array:
        """The bound on each example's norm, over the leaves that were clipped together with this one."""
        return jax.lax.bitcast_convert_type(_SEAL.open(self.sealed, jnp.uint32), jnp.float32)

    def total_if_clipped_to(self, max_norm: Any, message: str) -> Array:
        """Refuses another bound: at once if both are known, and otherwise when the program runs."""
        own = self.max_norm if self.group.max_norm is None else self.group.max_norm
        return refuse_unless((own == max_norm) | (abs(own - max_norm) < _TOLERANCE * own), self.total, message)

    def merge(self, other: "ClippedSum") -> Self:
        message = "Clipped sums add only to clipped sums with the same max_norm. For plain arrays, use perex.stats.sum."
        if not is_clipped_sum(other) or other.group[:2] != self.group[:2]:
            raise ValueError(message)
        max_norm = self.max_norm if self.group.max_norm is None else self.group.max_norm
        source = self.source if self.source.interacts else other.source
        return replace(self, total=self.total + other.total_if_clipped_to(max_norm, message), source=source)

    def placed(self, spec: jax.P, place: Callable[[Array, jax.P | None], Array]) -> Self:
        return replace(self, total=place(self.total, spec), sealed=place(self.sealed, None))

    def _summary(self) -> dict[str, object]:
        max_norm = "traced" if self.group.max_norm is None else self.group.max_norm
        return {"shape": self.total.shape, "dtype": self.total.dtype, "max_norm": max_norm}


def is_clipped_sum(x: Any) -> bool:
    return isinstance(x, ClippedSum)
