"""How the results for parts of a batch make that for the whole. Microbatches and `accumulate` both follow it."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import jax

from perex._chunks import merges_itself
from perex._numerics import PyTree


class Combine(enum.Enum):
    SUM = enum.auto()  # results add, or merge themselves as `Moments` do
    MEAN = enum.auto()  # results add once each is weighted by its share of the examples
    CONCATENATE = enum.auto()  # results have an entry for each example


class Parts(NamedTuple):
    """A result in two trees, each with None in place of what the other holds."""

    added: PyTree
    concatenated: PyTree


@dataclass(frozen=True)
class Combiner:
    rules: PyTree  # a `Combine`, or nested tuples of them for a result that is such a tuple

    def split(self, result: PyTree) -> Parts:
        def only(is_concatenated: bool) -> PyTree:
            def pick(rule: Combine, part: PyTree) -> PyTree:
                return part if (rule is Combine.CONCATENATE) == is_concatenated else None

            return jax.tree.map(pick, self.rules, result)

        return Parts(only(False), only(True))

    def join(self, parts: Parts) -> PyTree:
        return jax.tree.map(lambda rule, a, b: b if rule is Combine.CONCATENATE else a, self.rules, *parts)

    def weighted(self, added: PyTree, share: float) -> PyTree:
        """Weights the means in a result for a `share` of the examples, after which results add."""

        def of_part(rule: Combine, part: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x * share, part, is_leaf=merges_itself) if rule is Combine.MEAN else part

        return jax.tree.map(of_part, self.rules, added)

    def with_aux(self) -> "Combiner":
        return Combiner((self.rules, Combine.CONCATENATE))


SUM, MEAN, CONCATENATE = map(Combiner, Combine)
