"""Works out the values that depend on no input, such as `arange(B)` and what is computed from it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from perex._analysis.independence.facts import Fact
from perex._analysis.independence.tables import MOST_ENTRIES
from perex._graphs.graph import Step


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _same(x: np.ndarray) -> np.ndarray:
    return x


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "neg": np.negative,
    "max": np.maximum, "min": np.minimum, "abs": np.abs, "sign": np.sign, "floor": np.floor, "ceil": np.ceil,
    "pow": np.power, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "sin": np.sin, "cos": np.cos, "square": np.square,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": _same, "copy": _same, "stop_gradient": _same, "pvary": _same, "device_put": _same,
}  # fmt: skip


def evaluate(step: Step, operands: Sequence[Any]) -> np.ndarray | None:
    """The result of an entrywise step, or None if it is not one that indices and masks are made with."""
    name, operands = step.primitive.name, list(map(np.asarray, operands))
    if name == "integer_pow":
        return np.asarray(operands[0].astype(float) ** step.params["y"]).astype(step.outputs[0].aval.dtype)
    if name not in _FUNCTIONS or np.broadcast(*operands).size > MOST_ENTRIES:
        return None
    return np.asarray(_FUNCTIONS[name](*operands)).astype(step.outputs[0].aval.dtype)


def lazily(fun: Callable[..., np.ndarray | None], operands: Sequence[Fact]) -> Callable[[], np.ndarray | None] | None:
    """`fun` of the operands' values, for when it is asked for. None if they cannot be known."""
    if not all(fact.constant is not None or fact.known for fact in operands):
        return None

    @functools.cache
    def known() -> np.ndarray | None:
        values = [fact.values() for fact in operands]
        return None if any(x is None for x in values) else fun(*values)

    return known
