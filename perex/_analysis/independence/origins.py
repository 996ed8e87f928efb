"""Tells sums over examples apart. A function of two of them is refused, so two may pass for one only if they are."""

from collections.abc import Sequence
from dataclasses import replace

from perex._analysis.independence.facts import Fact, Origin, hashed
from perex._analysis.independence.rules import ENTRYWISE
from perex._analysis.independence.units import PASSING
from perex._graphs.graph import Step

_KEEPING_ORDER = PASSING | {"reshape", "squeeze", "broadcast_in_dim"}  # if they keep the size


def with_origin(step: Step, output: int, operands: Sequence[Fact], result: Fact) -> Fact:
    """`result` with its origin. A new sum, or a reading of several sums, takes its identity from that too."""
    if result.fault or not operands:
        return result
    if step.primitive.name in _KEEPING_ORDER and operands[0].size == result.size:
        origin = operands[output if step.primitive.multiple_results else 0].origin
        return result if result.origin == origin else replace(result, origin=origin)
    origin, pool = _origin(step, output, operands), result.pool
    if pool and any(x.pool and x.varies for x in operands):
        pool = pool._replace(identity=hashed(pool.identity, origin.entries, *(x.tag.tobytes() for x in operands)))
    elif pool and all(not x.pool or x.pool.identity != pool.identity for x in operands):
        pool = pool._replace(identity=hashed(pool.identity, origin.entries if result.varies else origin.total))
    return replace(result, origin=origin, pool=pool)


def _origin(step: Step, output: int, operands: Sequence[Fact]) -> Origin:
    name, shapes = step.primitive.name, [x.shape for x in operands if x.shape]
    is_any_shape = name in ENTRYWISE and len(set(shapes)) < 2
    sources = [x.origin.entries for x in operands]
    entries = hashed(name, output, *step.params.values(), *sources, *([] if is_any_shape else shapes))
    return Origin(entries, operands[0].origin.total if name in ("reduce_sum", "transpose") else entries)
