"""Follows tokens that are sorted across examples and put back, as a mixture of experts routes them.

A sorted value keeps the fact that it had before, with an `Order`. Steps that treat each row by itself keep that order,
and indexing by the same order or its inverse removes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from perex._analysis.independence.facts import Fact, Fault, Order, faulty, hashed
from perex._graphs.graph import Step

Rule = Callable[[Sequence[Fact]], list[Fact]]


def across_examples(step: Step, operands: Sequence[Fact]) -> list[Fact] | None:
    """The results of a sort along a flattened axis of several examples, or None if it is another sort."""
    keys = operands[0]
    if len(keys.shape) != 1 or not keys.owner_axes or any(x.fault or x.pool for x in operands):
        return None
    order = Order(step, keys.root, hashed(keys.tag.tobytes(), step.params["is_stable"] or id(step)))
    return [replace(x, order=order, constant=None) for x in operands]


def _is_identity(fact: Fact) -> bool:
    values = fact.values()
    return values is not None and values.size == fact.size and bool((values.ravel() == np.arange(fact.size)).all())


def _same(a: Order, b: Order) -> bool:
    """Stable sorts by the same keys agree."""
    return (a.sort is b.sort or (a.root, a.keys) == (b.root, b.keys)) and a.inverse == b.inverse


def with_order(step: Step, operands: Sequence[Fact], rule: Rule, keeps_rows: bool) -> list[Fact]:
    """Applies `rule` to operands of which some are sorted. `keeps_rows` says that it treats each row by itself."""
    name, plain = step.primitive.name, [replace(x, order=None) for x in operands]
    orders = [x.order for x in operands]
    first = next(order for order in orders if order)
    agree = all(order is None or _same(order, first) for order in orders)

    def in_order(order: Order | None) -> list[Fact]:
        return [x if x.fault else replace(x, order=order) for x in rule(plain)]

    def is_alike(i: int) -> bool:
        """Whether an operand's rows are sorted like the others', or are all the same."""
        x = operands[i]
        return x.order is not None or not x.shape or (0 not in x.varies and 0 not in x.table_axes)

    if name == "sort" and orders[0] and not first.inverse and _is_identity(operands[0]) and agree:
        # Sorting the permutation itself undoes it.
        return [
            replace(x, order=None if order else first._replace(inverse=True))
            for x, order in zip(plain, orders, strict=True)
        ]
    if name == "gather" and orders[1] and _indexes_rows(step):
        if orders[0] is None:
            return in_order(orders[1])
        if _same(orders[0], orders[1]._replace(inverse=not orders[1].inverse)) and _is_identity(operands[1]):
            return in_order(None)
    if name.startswith("scatter") and orders[1] and not orders[0] and agree and _indexes_rows(step):
        if is_alike(2):
            return in_order(None)
        if _is_identity(operands[1]) and _is_identity(operands[2]):
            return [replace(plain[2], order=first._replace(inverse=not first.inverse))]
    if name == "ragged_dot_general" and orders[0] and not first.inverse:
        sizes = operands[2]
        if sizes.pool and sizes.pool.stage == "sum" and sizes.root == first.root and operands[1].is_shared:
            plain[2] = plain[1]  # the counts of the keys only say where each row's group is
            return in_order(first)
    if agree and name == "reduce_sum" and 0 in step.params["axes"]:
        return in_order(None)
    lined_up = [0] if name == "dot_general" and not step.params["dimension_numbers"][1][0] else range(len(operands))
    if agree and keeps_rows and all(map(is_alike, lined_up)) and (len(lined_up) == len(operands) or not orders[1]):
        return in_order(first)
    return [faulty(v.shape, Fault("reorders", first.sort)) for v in step.outputs]


def _indexes_rows(step: Step) -> bool:
    """Whether the first axis of the indices is the first of the result, or of the updates."""
    window_axes, _, _, array_batch, _ = step.params["dimension_numbers"]
    return 0 not in window_axes and not array_batch


def keeps_rows(step: Step, is_entrywise: bool) -> bool:
    """Whether each row of the results, along the first axis, comes from that row of the operands alone."""
    name, p = step.primitive.name, step.params
    rows = {v.shape[:1] for v in step.outputs}
    if len(rows) > 1 or () in rows or (step.inputs[0].shape[:1] not in (*rows, (), (1,)) and not is_entrywise):
        return False
    if name == "dot_general":
        (contracted, _), (batch, other_batch) = p["dimension_numbers"]
        return 0 not in contracted and (not batch or (batch[0], other_batch[0]) == (0, 0))
    if name == "broadcast_in_dim":
        return p["broadcast_dimensions"][:1] == (0,)
    if name == "transpose":
        return p["permutation"][0] == 0
    if name == "reshape":
        return p["dimensions"] is None
    if name.startswith(("reduce_", "arg")) and "axes" in p:
        return 0 not in p["axes"]
    return is_entrywise or (
        name in ("squeeze", "slice", "split", "concatenate", "pad")
        and (name != "pad" or not any(p["padding_config"][0]))
    )
