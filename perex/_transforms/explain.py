"""A report of how each parameter's gradient is handled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import jax

from perex._calling.arguments import Arguments, Structure
from perex._calling.call import Call, Convention, Options
from perex._calling.job import Job
from perex._calling.transform import Engine
from perex._display import format_bytes, format_count, html_table, path_name, text_table
from perex._forms.factored import split_examples
from perex._forms.shared import Shared
from perex._forms.sparse_rows import is_sparse
from perex._forms.sums import Terms, notes
from perex._forms.term import SUMMED
from perex._mesh import with_automatic_axes
from perex._numerics import usual_promotion
from perex._stats.norms import multiply_adds, uses_factors
from perex._transforms.gradients import Function
from perex._transforms.sparse import SparsePlan, rows_or_array
from perex._tuning import pinned, requested, site_of, tuning_for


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
            return [row.name, "×".join(map(str, row.shape)), row.form, row.method, flops, size, row.reason]

        flops, dense_flops, size, dense_size = (sum(column) for column in list(zip(*self.rows, strict=True))[4:8])
        total = Row("total", (), "", "", flops, dense_flops, size, dense_size, "")
        header: list[object] = ["parameter", "shape", "form", "method", "FLOPs / full", "bytes / full", "note"]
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
    dense_flops = flops = 2 * batch * (found["products"] + size)
    form, reason = found["origin"] or "zero", found["reason"]
    if all(term.form.name == "dense" for term in terms):
        method = "stored whole" if terms else "none"
        is_vector = size == max(like.shape, default=1) and form == "dense" and reason == SUMMED
        reason = "a vector has no smaller factors" if is_vector else reason
        reason = reason or ("no larger than its factors" if terms else "the loss does not use it")
    elif uses_factors(terms):
        method = "Gram matrix" if any(term.form.positions > 1 for term in terms) else "factor norms"
        flops = 2 * batch * multiply_adds(terms)
    else:
        method, reason = "multiplied out in chunks", "its terms are masked, or laid out differently"
    own, shared = (sum(v.nbytes for v in part) for part in split_examples(terms)[:2])
    return Row(
        name,
        like.shape,
        form,
        method,
        flops,
        dense_flops,
        batch * own + shared,
        batch * size * like.dtype.itemsize,
        reason,
    )


def _per_example(how: Convention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    call = Call(how, args, kwargs)
    found: list[Explanation] = []

    @with_automatic_axes
    def trace(arrays: list[Any]) -> None:
        plan, *_ = Engine(how, Job()).plan(call)
        with pinned(choices):
            program = usual_promotion(plan.program)()
            size, _ = plan.sizes(program)
        names = _names(plan.structure, len(program.terms))
        rows = tuple(_row(*row, call.size) for row in zip(names, program.terms, plan.types[0], strict=True))
        found.append(Explanation(rows, f"Per-example gradients for a batch of {call.size}, in microbatches of {size}"))

    arrays = [slot.value for slot in call.slots]
    choices = tuning_for(site_of(arrays), requested())
    trace(arrays)
    return found[0]


def _sparse(how: Convention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    arguments = Arguments(args, kwargs, how.argnums)
    arguments.hold_numpy()
    arrays = [slot.value for slot in arguments.slots]
    plan, held = SparsePlan.of(how, arguments, arrays)
    all_terms = jax.eval_shape(lambda xs: plan.terms(xs)[0], [*held, *arrays])

    def row(name: str, terms: Terms, like: Any) -> Row:
        result, found = jax.eval_shape(lambda t: rows_or_array(t, like), terms), notes(terms)
        size, width = like.size, like.dtype.itemsize
        if is_sparse(result):
            return Row(
                name,
                like.shape,
                "rows",
                "SparseRows",
                result.rows.size,
                size,
                result.rows.size * width,
                size * width,
                "",
            )
        shared = (term.form.reason for term in terms if isinstance(term.form, Shared))
        reason = found["reason"] or next(
            shared, "looked up along another axis, or masked" if terms else "the loss does not use it"
        )
        return Row(name, like.shape, found["origin"] or "zero", "array", size, size, size * width, size * width, reason)

    names = _names(arguments.structure, len(all_terms))
    return Explanation(tuple(map(row, names, all_terms, plan.types[0])), "The gradient of the whole batch")


def explain(
    fun: Function, argnums: Any = 0, has_aux: bool = False, *, sparse: bool = False, **options: Unpack[Options]
) -> Function:
    """An `Explanation`: each parameter's form, method and cost, and the reason for any dense one.

    It only traces `fun`, and computes nothing. `sparse=True` explains `sparse_grad` instead.

    Example:
        >>> loss = lambda p, ids: jnp.tanh(p["table"][ids] @ p["w"]).sum()
        >>> params = {"table": jnp.ones((1000, 64)), "w": jnp.ones((64, 64))}
        >>> [(row.name, row.form) for row in perex.explain(loss)(params, jnp.zeros((8, 5), int))]
        [('table', 'rows'), ('w', 'outer')]
    """
    how = Convention(fun, argnums, has_aux, **options)
    return lambda *args, **kwargs: (_sparse if sparse else _per_example)(how, args, kwargs)
