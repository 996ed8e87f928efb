"""Where a form's entries lie in a parameter."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from perex._forms.base import Role, Unfactorable

ROLES: tuple[Role, ...] = ("k", "m", "n")
Run = tuple[Role, int]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A form fills the *block* that `window` picks from an array of `shape`.

    `runs` writes the block's row-major index as digits, each belonging to one of the form's indices
    k, m and n. A [4, 6] matmul kernel is (("m", 4), ("n", 6)); reshaping it changes no run.
    """

    shape: Shape
    window: tuple[range, ...]
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, shape: Sequence[int], runs: Iterable[Run]) -> Self:
        return cls(tuple(shape), tuple(map(range, shape)), merged(runs))

    @property
    def block(self) -> Shape:
        return tuple(map(len, self.window))

    @property
    def is_whole(self) -> bool:
        return self.window == tuple(map(range, self.shape))

    def size(self, role: Role) -> int:
        return math.prod(size for r, size in self.runs if r == role)

    def meets(self, other: Self) -> bool:
        return all(a == b or not set(a).isdisjoint(b) for a, b in zip(self.window, other.window, strict=True))

    def runs_by_axis(self) -> list[list[Run]]:
        """The runs, cut at the block's axes."""
        pending, axes = list(self.runs), []
        for length in self.block:
            axis: list[Run] = []
            while length > 1:
                role, size = pending.pop(0)
                if size > length and size % length == 0:
                    pending.insert(0, (role, size // length))
                    size = length
                if length % size:
                    raise Unfactorable
                axis.append((role, size))
                length //= size
            axes.append(axis)
        return axes

    def share(self, role: Role) -> Shape:
        """How much of each axis of the block belongs to `role`."""
        return tuple(math.prod(size for r, size in axis if r == role) for axis in self.runs_by_axis())

    def role_of(self, axes: Iterable[int]) -> Role:
        """The one role that all of `axes` belong to."""
        runs = self.runs_by_axis()
        roles = {role for axis in axes for role, _ in runs[axis]} or {"n"}
        if len(roles) > 1:
            raise Unfactorable
        return roles.pop()

    def resized(self, axis: int, window: range, length: int) -> Self:
        """Gives an axis of one role another window and length."""
        runs = self.runs_by_axis()
        runs[axis] = [(self.role_of([axis]), len(window))]
        return type(self)(put(self.shape, axis, length), put(self.window, axis, window), merged(itertools.chain(*runs)))

    def swapped(self) -> Self:
        """For the transposed matrices."""
        other: dict[Role, Role] = {"k": "k", "m": "n", "n": "m"}
        return replace(self, runs=tuple((other[role], size) for role, size in self.runs))

    def transposed(self, permutation: Sequence[int]) -> Self:
        runs = self.runs_by_axis()
        shape, window = (tuple(x[i] for i in permutation) for x in (self.shape, self.window))
        return type(self)(shape, window, merged(run for i in permutation for run in runs[i]))  # type: ignore[arg-type]

    def reshaped(self, shape: Shape) -> Self:
        """An axis that the window cuts must start where an axis of `shape` does."""
        by_span = {math.prod(shape[i:]): i for i, n in enumerate(shape) if n > 1}
        window = list(map(range, shape))
        for axis, (n, part) in enumerate(zip(self.shape, self.window, strict=True)):
            if part == range(n):
                continue
            target = by_span.get(math.prod(self.shape[axis:]))
            if target is None:
                raise Unfactorable
            if shape[target] != n:
                start, stop = part[0] * shape[target], (part[-1] + 1) * shape[target]
                if (part.step != 1 and len(part) > 1) or start % n or stop % n:
                    raise Unfactorable
                part = range(start // n, stop // n)
            window[target] = part
        return replace(self, shape=shape, window=tuple(window))

    def _order(self) -> list[int]:
        return sorted(range(len(self.runs)), key=lambda i: self.runs[i][0])

    def to_block(self, core: Array) -> Array:
        """[K, M, N] to the block."""
        order = self._order()
        digits = core.reshape([self.runs[i][1] for i in order])
        return digits.transpose([order.index(i) for i in range(len(order))]).reshape(self.block)

    def to_core(self, block: Array) -> Array:
        """The block to [K, M, N]."""
        digits = block.reshape([size for _, size in self.runs]).transpose(self._order())
        return digits.reshape([self.size(role) for role in ROLES])

    def place(self, block: Array) -> Array:
        """Surrounds the block with zeros."""
        for axis, (part, length) in enumerate(zip(self.window, self.shape, strict=True)):
            block = spread(block, axis, part, length)
        return block

    def crop(self, x: Array) -> Array:
        for axis, part in enumerate(self.window):
            x = pick(x, axis, part)
        return x


def merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    groups = itertools.groupby((run for run in runs if run[1] != 1), key=lambda run: run[0])
    return tuple((role, math.prod(size for _, size in group)) for role, group in groups)


def put(items: tuple, index: int, value: object) -> tuple:
    return (*items[:index], value, *items[index + 1 :])


def pick(x: Array, axis: int, part: range) -> Array:
    """The entries `part` of one axis."""
    if part == range(x.shape[axis]):
        return x
    if part.step < 0:
        return jnp.flip(pick(x, axis, part[::-1]), axis)
    return lax.slice_in_dim(x, part[0], part[-1] + 1, part.step, axis % x.ndim)


def spread(x: Array, axis: int, part: range, length: int) -> Array:
    """The transpose of `pick`."""
    if part == range(length):
        return x
    if part.step < 0:
        x, part = jnp.flip(x, axis), part[::-1]
    config = put(((0, 0, 0),) * x.ndim, axis % x.ndim, (part[0], length - part[-1] - 1, part.step - 1))
    return lax.pad(x, jnp.zeros((), x.dtype), config)
