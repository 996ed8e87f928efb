"""What one run of the proof holds, and what it learns from the function's trace for a batch of one."""

import collections
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from perex._analysis.independence.facts import Fact, Fault
from perex._graphs.graph import Graph, Step

Site = Hashable  # a place in the user's code


@dataclass
class Record:
    """What a trace did, by place in the user's code. Two batch sizes give one program if their records agree."""

    numbers: dict[Hashable, list[set[Any]]] = field(default_factory=lambda: collections.defaultdict(list))
    sites: set[Site] = field(default_factory=set)
    arithmetic: dict[Site, Step] = field(default_factory=dict)  # where examples' own values are computed
    entries: dict[Site, int] = field(default_factory=dict)  # the most that one example has in a result
    squeezed: dict[Site, tuple[int, Step]] = field(default_factory=dict)  # how many axes `squeeze` drops
    # The shared operands that meet examples entry by entry.
    patterns: dict[Site, list[Fact]] = field(default_factory=lambda: collections.defaultdict(list))
    # By place and primitive: the static numbers with which steps treat an example, and the tag that each step gives.
    settings: dict[Hashable, set[Hashable]] = field(default_factory=lambda: collections.defaultdict(set))
    repeats: dict[Hashable, dict[Step, int]] = field(default_factory=lambda: collections.defaultdict(dict))
    layouts: set[Hashable] = field(default_factory=set)  # how steps pair and reduce an example's own axes


@dataclass
class Context:
    examples: int
    axis_name: Any
    assume_independent: bool
    alone: Record | None  # of the batch of one, which is followed first
    step_budget: float = math.inf  # for the steps of unrolled loops
    record: Record = field(default_factory=Record)
    graphs: dict[Hashable, tuple[Any, Graph]] = field(default_factory=dict)
    expansions: dict[Step, Any] = field(default_factory=dict)  # the jaxprs of high-level steps
    fault: Fault | None = None  # one that holds whatever the function returns
    outer_site: Any = None  # inside a function that JAX has cached, the line that called it this time
    _occurrences: dict[tuple[Hashable, Step], int] = field(default_factory=dict)
    _sites: dict[int, tuple[Any, Site]] = field(default_factory=dict)

    def for_rules(self) -> "Context":
        """For custom derivative rules. Of the batch of one, only their numbers are compared."""
        alone = self.alone and Record(numbers=self.alone.numbers)
        return replace(self, assume_independent=True, alone=alone, record=Record(numbers=self.record.numbers))

    def site(self, step: Step) -> Site:
        source = self.outer_site or step.site
        if id(source) not in self._sites:
            self._sites[id(source)] = source, step.place(source)
        return self._sites[id(source)][1]

    def growth(self, step: Step, role: Hashable, value: Any) -> float:
        """How many times a number in `step` is what it is for a batch of one."""
        key, value = (self.site(step), step.primitive.name, role), np.asarray(value).item()
        seen = self.record.numbers[key]
        occurrence = self._occurrences.setdefault((key, step), len(seen))
        if occurrence == len(seen):
            seen.append(set())
        seen[occurrence].add(value)
        alone = self.alone.numbers.get(key) if self.alone else None
        if not alone or value != value:
            return 1.0
        # A loop over the examples repeats the steps of a batch of one.
        expected = alone[occurrence % len(alone)]
        if value in expected:
            return 1.0
        other = next(iter(expected))
        ratio = abs(value / other) if other and len(expected) == 1 else math.nan
        is_of_batch = any(math.isclose(ratio, power, rel_tol=0.02) for power in (self.examples, 1 / self.examples))
        if not is_of_batch and any(value in numbers for numbers in alone):
            return 1.0
        return ratio if ratio != 1 else math.nan

    def note_branches(self, step: Step) -> None:
        """`vmap` compares a `cond`'s index with each branch's number, but `jnp.vectorize` maps over no batch of one."""
        key = self.site(step), "eq", 1
        if (key, step) not in self._occurrences:
            self._occurrences[key, step] = len(self.record.numbers[key])
            self.record.numbers[key] += [{number} for number in range(len(step.params["branches"]))]

    def has_batch_axis(self, fact: Fact) -> bool:
        """Whether one axis has one entry for each example, so that all the others lie within an example."""
        return len(fact.owner_axes) == 1 and np.array_equal(fact.owner.ravel(), np.arange(self.examples))

    def own_shape(self, fact: Fact) -> list[int]:
        """The lengths of the axes of one example's part."""
        several = fact.owner_axes[:1]
        return [max(n // self.examples, 1) if axis in several else n for axis, n in enumerate(fact.shape)]
