"""What a transform asks of the engine: cotangents, a statistic and a combiner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from perex._calling.combining import CONCATENATE, Combiner
from perex._calling.cotangents import LOSS, Cotangents
from perex._calling.microbatch import Microbatch
from perex._numerics import PyTree
from perex._tracing.storage import SMALLEST, Storage


@dataclass(frozen=True)
class Job:
    """Equal jobs share compiled code."""

    statistic: Callable[..., PyTree]  # of a `Microbatch`, and of the call's operands
    combiner: Combiner = CONCATENATE
    cotangents: Cotangents = LOSS
    storage: Storage = SMALLEST
    returns: Literal["factors", "arrays"] | None = None  # how the result holds every gradient, if it does
    needs_whole_batch: bool = False
    runs_users_code: bool = False  # in its statistic


@dataclass(frozen=True)
class OfTree:
    """Makes a job's statistic of one that takes the tree of factored gradients, as those of `perex.stats` do."""

    statistic: Callable[..., PyTree]

    def __call__(self, batch: Microbatch, *operands: PyTree) -> PyTree:
        return self.statistic(batch.tree(), *operands)


FACTORS = Job(Microbatch.tree, returns="factors")
