"""Follows the factor by which a value differs from that of a batch of one, through the steps that are linear."""

import math
from collections.abc import Sequence

from perex._analysis.independence.context import Context
from perex._analysis.independence.facts import Fact, Fault, Unit
from perex._graphs.graph import Step

# Steps that hand their operand on.
PASSING = frozenset({
    "convert_element_type", "copy", "stop_gradient", "device_put", "name", "pvary", "pbroadcast", "reshard",
    "sharding_constraint", "layout_constraint", "reduce_precision", "real", "random_clone",
    "nondifferentiable_backward", "nonbatchable", "nontraceable", "announce_jaxpr", "stage",
})  # fmt: skip
SUMS = frozenset({"add", "sub", "add_any"})
# Steps whose result has entries of each operand, apart from the first of `select_n`.
CHOICES = frozenset({"select_n", "concatenate"})


def unit_of(context: Context, step: Step, name: str, operands: Sequence[Fact]) -> Unit | Fault:
    """The unit of a step's result. An example's value must be plain when it meets a step that is not linear."""
    odd = next((x.unit for x in operands if not x.unit.is_plain), None)
    if odd is None:
        return Unit()
    unit = _through_linear(name, operands)
    if all(x.is_shared for x in operands):
        return unit if isinstance(unit, Unit) and not unit.shifted else Unit(math.nan, step=odd.step)
    if isinstance(unit, Unit) and not math.isnan(unit.growth):
        return unit._replace(step=unit.step or odd.step)
    if context.axis_name is not None and odd.divisor is None:  # each example is a device of its own, with no batch
        return Unit()
    return Fault("scales", step) if unit == "scales" else Fault("size" if odd.divisor is None else "mixes", odd.step)


def _through_linear(name: str, operands: Sequence[Fact]) -> Unit | str:
    if name in PASSING or name == "neg":
        return operands[0].unit
    if name in ("mul", "div"):
        return _of_product(name, *operands)
    if name == "select_n" and not operands[0].unit.is_plain:
        return "not linear"
    if name not in SUMS and name not in CHOICES:
        return "not linear"
    terms = [x for x in operands[name == "select_n" :] if x.constant is None or x.constant != 0]
    # What has no gradient changes only the value of a loss, and what is shared is a term of its own.
    leading = [x for x in terms if not x.is_shared and x.has_gradient] or [x for x in terms if not x.is_shared] or terms
    unit = leading[0].unit if leading else Unit()
    if not all(x.unit.matches(unit) for x in leading):
        return "scales"
    if any(math.isnan(x.unit.growth) and x.has_gradient for x in terms):
        return "not linear"
    return unit._replace(shifted=any(x.unit.shifted or not x.unit.matches(unit) for x in terms))


def _of_product(name: str, a: Fact, b: Fact) -> Unit | str:
    for x, other in ((a, b), (b, a)):
        if x.unit.shifted and (not other.is_shared or (name == "div" and x is b)):
            return "not linear"
    if b.unit.divisor is not None and (name == "div" or a.unit.divisor is not None):
        return "not linear"
    growth = a.unit.growth * b.unit.growth if name == "mul" else a.unit.growth / (b.unit.growth or math.nan)
    counted = a.unit if a.unit.divisor is not None else b.unit
    growth = 1.0 if math.isclose(growth, 1, rel_tol=1e-6) else growth
    return counted._replace(growth=growth, shifted=a.unit.shifted or b.unit.shifted, step=a.unit.step or b.unit.step)
