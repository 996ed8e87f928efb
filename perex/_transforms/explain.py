"""A report of how each parameter's gradient is handled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import jax

from perex._calling.arguments import Arguments, Structure
from perex._calling.call import Call, Convention, Options
from perex._calling.job import FACTORS, Job
from perex._calling.plan import Plan
from perex._calling.transform import Engine
from perex._curvature.kfac import outline_of
from perex._display import format_bytes, format_count, html_table, path_name, text_table
from perex._forms.examples import split_examples
from perex._forms.sparse_rows import is_sparse
from perex._forms.sums import Terms, notes
from perex._forms.term import SUMMED
from perex._mesh import with_automatic_axes
from perex._numerics import Static, usual_promotion
from perex._stats.leaf_norms import multiply_adds, uses_factors
from perex._tracing.storage import ALL_FACTORS
from perex._transforms.gradients import Function
from perex._transforms.sparse import SparsePlan, rows_or_array
from perex._tuning import pinned, requested, site_of, tuning_for

_ADDING_UP = ("flops", "dense_flops", "bytes", "dense_bytes")


class Row(NamedTuple):
    """One parameter. FLOPs are for the batch's norms, and bytes for storing its gradients."""

    name: str
    shape: tuple[int, ...]
    form: str
    method: str
    flops: int
    dense_flops: int
    bytes: int
    dense_bytes: int
    reason: str
    block: str = ""  # its block under KFAC


@dataclass(frozen=True, repr=False)
class Explanation:
    """A table with a `Row` for each parameter. Iterate over it, or look a row up by name."""

    rows: tuple[Row, ...]
    caption: str

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def _cells(self) -> list[list[object]]:
        def cells(row: Row) -> list[object]:
            flops = f"{format_count(row.flops)} / {format_count(row.dense_flops)}"
            size = f"{format_bytes(row.bytes)} / {format_bytes(row.dense_bytes)}"
            return [row.name, "×".join(map(str, row.shape)), row.form, row.method, flops, size, row.block, row.reason]

        totals = [sum(getattr(row, name) for row in self.rows) for name in _ADDING_UP]
        total = Row._make(["total", (), "", "", *totals, "", ""])
        header: list[object] = [
            "parameter",
            "shape",
            "form",
            "method",
            "FLOPs / full",
            "bytes / full",
            "KFAC block",
            "note",
        ]
        return [header, *map(cells, self.rows), cells(total)]

    def __repr__(self) -> str:
        return f"{self.caption}\n{text_table(self._cells())}"

    def _repr_html_(self) -> str:
        return html_table(self._cells(), self.caption)


def _names(structure: Structure, count: int) -> list[str]:
    paths = {i: path for path, i in reversed(jax.tree.leaves_with_path(structure.fill(range(count))))}
    return [path_name(paths[i]) for i in range(count)]


def _row(name: str, terms: Terms, like: Any, batch: int) -> Row:
    size, found = math.prod(like.shape), notes(terms)
    dense_flops = flops = 2 * batch * (found.multiply_adds + size)
    form, reason = found.origin or "zero", found.reason
    if all(term.form.is_array for term in terms):
        method = "stored whole" if terms else "none"
        is_vector = size == max(like.shape, default=1) and form == "dense" and reason == SUMMED
        reason = "a vector has no smaller factors" if is_vector else reason
        reason = reason or ("no larger than its factors" if terms else "the loss does not use it")
    elif uses_factors(terms):
        method = "Gram matrix" if any(term.form.positions > 1 for term in terms) else "factor norms"
        flops = 2 * batch * multiply_adds(terms)
    else:
        method, reason = "multiplied out in chunks", "its terms are masked, or laid out differently"
    split = split_examples(terms)
    stored = batch * sum(v.nbytes for v in split.own) + sum(v.nbytes for v in split.shared)
    return Row(name, like.shape, form, method, flops, dense_flops, stored, batch * size * like.dtype.itemsize, reason)


@usual_promotion
def _blocks(plan: Plan, arrays: list[Any]) -> dict[int, str]:
    """Each gradient's block under KFAC, which takes only real parameters."""
    gradients = plan.trace.types.gradients
    if any(g.dtype.kind == "c" for g in gradients):
        return {}
    everything = plan.with_job(storage=ALL_FACTORS)
    found = jax.eval_shape(lambda: Static(outline_of(everything.whole_batch(arrays, None)))).value
    return dict(zip(jax.tree.leaves(plan.structure.fill(range(len(gradients)))), found.descriptions(), strict=True))


def _per_example(how: Convention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    call = Call(how, args, kwargs)
    arrays = [slot.value for slot in call.slots]
    choices, job = tuning_for(site_of(arrays), requested()), Job(FACTORS.statistic)

    @with_automatic_axes
    def trace(arrays: list[Any]) -> Static:
        plan, closed_over, _ = Engine(how, job).plan(call, None, job)
        with pinned(choices):
            program = usual_promotion(plan.program)()
            size, blocks = plan.sizes(program).examples, _blocks(plan, [*closed_over, *arrays])
        leaves = zip(_names(plan.structure, len(program.terms)), program.terms, plan.trace.types.gradients, strict=True)
        caption = f"Per-example gradients for a batch of {call.size}, in microbatches of {size}"
        return Static(
            Explanation(
                tuple(_row(*leaf, call.size)._replace(block=blocks.get(i, "")) for i, leaf in enumerate(leaves)),
                caption,
            )
        )

    return trace(arrays).value


def _sparse_row(name: str, terms: Terms, like: Any) -> Row:
    result = jax.eval_shape(lambda terms: rows_or_array(terms, like), terms)
    if is_sparse(result):
        form, method, entries, reason = "rows", "SparseRows", result.rows.size, ""
    else:
        form, method, entries = notes(terms).origin or "zero", "array", like.size
        reasons = (term.notes.reason for term in terms)
        otherwise = "looked up along several different axes" if terms else "the loss does not use it"
        reason = next(filter(None, reasons), otherwise)
    width = like.dtype.itemsize
    return Row(name, like.shape, form, method, entries, like.size, entries * width, like.size * width, reason)


def _sparse(how: Convention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    arguments = Arguments(args, kwargs, how.argnums)
    arguments.hold_numpy()
    arrays = [slot.value for slot in arguments.slots]
    plan, held = SparsePlan.of(how, arguments, arrays)
    all_terms = jax.eval_shape(lambda xs: plan.terms(xs)[0], [*held, *arrays])
    names = _names(arguments.structure, len(all_terms))
    return Explanation(tuple(map(_sparse_row, names, all_terms, plan.gradients)), "The gradient of the whole batch")


def explain(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, sparse: bool = False, **options: Unpack[Options]
) -> Function:
    """Reports each parameter's form, method and cost, and the reason for any dense one. It computes nothing.

    Args:
        fun: The batched loss.
        sparse: True explains `sparse_grad` rather than the per-example transforms.
        argnums: The argument to differentiate, a tuple of them, or an `nnx.DiffState`.
        has_aux: Whether the function returns `(output, aux)`. The result is then `(result, aux)`.
        **options: Those of [`per_example_grad`][perex.per_example_grad].

    Returns:
        A function with the arguments of `fun`, which gives the `Explanation`.

    Examples:
        >>> loss = lambda p, ids: jnp.tanh(p["table"][ids] @ p["w"]).sum()
        >>> params = {"table": jnp.ones((1000, 64)), "w": jnp.ones((64, 64))}
        >>> [(row.name, row.form) for row in perex.explain(loss)(params, jnp.zeros((8, 5), int))]
        [('table', 'rows'), ('w', 'outer')]
    """
    how = Convention(fun, argnums, has_aux, **options)
    return lambda *args, **kwargs: (_sparse if sparse else _per_example)(how, args, kwargs)
