"""What the proof knows about one value."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from perex._graphs.graph import Step

NOBODY = -1  # the owner of an entry that depends on no example
Shape = tuple[int, ...]
Cause = Literal[
    "mixes", "statistic", "pairs", "picks", "reorders", "place", "random", "size", "scales", "weights", "opaque",
    "branch", "squeeze", "labels",
]  # fmt: skip


class Fault(NamedTuple):
    """Why a value is unfit. That matters only if it reaches the function's output."""

    cause: Cause
    step: Step | None
    any_of: int | None = None  # for `flags.any()` over the batch, the tag of the flags


class Unit(NamedTuple):
    """How a value differs from the one that a batch of one would give. Only linear steps may follow."""

    growth: float = 1.0  # the factor between the two, such as 1 / B after a mean; NaN if there is none
    divisor: int | None = None  # the identity of a count over the batch that the value was divided by
    count_factors: frozenset[int] = frozenset()  # the `factors` of what was counted
    shifted: bool = False  # whether something was added that is in another unit
    step: Step | None = None  # where it stopped being plain

    @property
    def is_plain(self) -> bool:
        return self.growth == 1 and self.divisor is None and not self.shifted

    def matches(self, other: "Unit") -> bool:
        return (
            math.isclose(self.growth, other.growth, rel_tol=0.02) and self.divisor == other.divisor
        )  # 16-bit constants


class Pool(NamedTuple):
    """A sum over examples, or a function of one."""

    parts: np.ndarray  # [B]: the sum of the tags that each example put in
    step: Step
    identity: int
    stage: Literal["sum", "reciprocal", "comparison", "is NaN", "function"] = "sum"
    ragged: bool = False  # whether its entries are sums over different examples
    is_lopsided: bool = False  # whether a shared term beside it counts for more or less than in a batch of one


class Origin(NamedTuple):
    """Hashes of the steps that made a value, with their axes and other parameters, which tags leave out."""

    entries: int = 0
    total: int = 0  # the same for values whose entries have the same sum


class Order(NamedTuple):
    """The first axis was permuted by a sort over several examples. The rest of the fact is from before that."""

    sort: Step
    root: int  # of the sort's keys
    keys: int  # a hash of their tags
    inverse: bool = False


@dataclass(frozen=True, eq=False)
class Fact:
    """`owner` and `tag` are *tables*: arrays of the value's rank, with length 1 on the axes along which they agree."""

    shape: Shape
    owner: np.ndarray  # the example that each entry depends on
    tag: np.ndarray  # a hash of how the entry was computed; sums add tags, so their order does not matter
    varies: frozenset[int] = frozenset()  # the axes along which entries differ in a way that `tag` does not show
    has_gradient: bool = False
    unit: Unit = Unit()
    origin: Origin = Origin()
    pool: Pool | None = None
    order: Order | None = None
    fault: Fault | None = None
    blame: Fault | None = None  # where examples began to be treated differently; later steps may make up for it
    constant: Any = None  # the value of every entry, if that is known
    known: Callable[[], np.ndarray | None] | None = None  # works out the value, as a table, if it has no inputs
    is_flag: bool = False  # whether every entry is 0 or 1
    may_be_mask: bool = False  # whether it would be so if the batch's arrays that it comes from are
    is_tally: bool = False  # whether it is a mask that was summed within an example, as its number of tokens is
    is_random: bool = False  # whether it comes from a key that perex splits
    # The tags of the weights, one number for each example, that multiply it. A negative one divides it.
    factors: frozenset[int] = frozenset()
    root: int = 0  # the same for the integers that were computed from one array alone, such as ids and their counts
    columns: tuple["Fact", ...] = ()  # for indices that were joined along the last axis, each of them
    offset: tuple["Fact", "Fact"] | None = None  # for an index that is a known start plus an example's own, those two

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_data(self) -> bool:
        """Whether some entry belongs to an example."""
        return self.owner.size > 1 or (self.owner.size == 1 and self.owner.item() != NOBODY)

    @property
    def is_shared(self) -> bool:
        return not (self.is_data or self.pool or self.fault)

    @property
    def owner_axes(self) -> list[int]:
        return [axis for axis, n in enumerate(self.owner.shape) if n > 1]

    @property
    def table_axes(self) -> list[int]:
        return [axis for axis, sizes in enumerate(zip(self.owner.shape, self.tag.shape, strict=True)) if max(sizes) > 1]

    @property
    def weights(self) -> frozenset[int]:
        """`factors`, with the value itself if it is a weight: one number for each example, and no mask or length."""
        is_weight = self.is_data and self.tag.size == 1 and not (self.varies or self.has_gradient)
        return self.factors | {self.tag.item()} if is_weight and not (self.is_flag or self.is_tally) else self.factors

    def values(self) -> np.ndarray | None:
        """The value as a table, if it can be worked out."""
        if self.constant is not None:
            return np.reshape(self.constant, (1,) * len(self.shape))
        return self.known() if self.known else None

    def like(self, shape: Shape, **changes: Any) -> "Fact":
        """The fact of a value of another shape that is made of this one's entries."""
        return replace(self, **{"shape": shape, "known": None, "columns": (), "offset": None, **changes})


def hashed(*things: Any) -> int:
    return hash(things) & 0xFFFFFFFFFFFFFFFF | 1


def mix(tag: np.ndarray) -> np.ndarray:
    """Scrambles tags, with the multiplier of Sebastiano Vigna's xorshift64*."""
    tag = (tag ^ tag >> np.uint64(29)) * np.uint64(0x2545F4914F6CDD1D)
    return np.asarray(tag ^ tag >> np.uint64(32))


def table(value: int, rank: int, dtype: Any = np.uint64) -> np.ndarray:
    return np.full((1,) * rank, value, dtype)


def all_axes(shape: Shape) -> frozenset[int]:
    return frozenset(axis for axis, n in enumerate(shape) if n > 1)


def shared(shape: Shape, tag: int, varies: Iterable[int] | None = None, **more: Any) -> Fact:
    """A value that depends on no example. By default its entries all differ."""
    varies = all_axes(shape) if varies is None else frozenset(varies)
    return Fact(shape, table(NOBODY, len(shape), np.int32), table(tag, len(shape)), varies, **more)


def constant(shape: Shape, value: Any, **more: Any) -> Fact:
    number = np.asarray(value).item()
    return shared(
        shape, 0 if number == 0 else hashed(repr(number)), (), constant=value, is_flag=number in (0, 1), **more
    )


def faulty(shape: Shape, fault: Fault) -> Fact:
    return shared(shape, 1, fault=fault)


def first_fault(facts: Iterable[Fact]) -> Fault | None:
    return next((fact.fault for fact in facts if fact.fault), None)
