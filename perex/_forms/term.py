"""A form laid out in a parameter, and the array operations that keep it factored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from perex._forms.base import Form, Notes, Role, Unfactorable, static
from perex._forms.broadcast import Broadcast
from perex._forms.dense import Dense
from perex._forms.layout import ROLES, Layout, Run, Shape, merged, pick, put, spread
from perex._forms.rows import Rows
from perex._forms.shared import Shared
from perex._numerics import abs2, widen
from perex._routines.products import like_factor, product
from perex._tuning import current

SUMMED = "summed over broadcast axes, so no larger than its factors"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Term:
    """One summand of one example's gradient. Operations raise `Unfactorable` rather than densify."""

    form: Form
    layout: Layout = static()
    multiplier: Array | None = None  # scales the block entry by entry, and is shared by all examples

    @staticmethod
    def of(x: Array, notes: Notes = Notes()) -> "Term":  # noqa: B008
        """One example's own array."""
        return Term(Dense(x.reshape(1, 1, x.size), notes), Layout.of(x.shape, [("n", x.size)]))

    @staticmethod
    def of_shared(x: Array, reason: str) -> "Term":
        """An array that is the same for all examples."""
        form = Shared(jnp.ones((1, 1, 1), jnp.float32), x.reshape(1, 1, x.size), reason, is_constant=True)
        return Term(form, Layout.of(x.shape, [("n", x.size)]))

    @property
    def is_plain(self) -> bool:
        """Whether all of its arrays are the example's own."""
        return self.multiplier is None and not self.form.is_shared

    @property
    def is_multiple(self) -> bool:
        """Whether it is one number times an array that all examples share."""
        return self.form.is_shared and self.form.right.shape[-3:] == (1, 1, 1)

    @property
    def size(self) -> int:
        """The numbers that one example's factors take."""
        return self.layout.size("k") * self.form.positions * self.form.width()

    @property
    def multiply_adds(self) -> int:
        """What multiplying out one example's factors takes."""
        return self.layout.size("k") * self.form.multiply_adds(self.layout.size("m") * self.layout.size("n"))

    @property
    def notes(self) -> Notes:
        of_matrix = self.form.notes(self.layout.size("m") * self.layout.size("n"))
        return of_matrix._replace(multiply_adds=self.layout.size("k") * of_matrix.multiply_adds)

    def block(self, *, stored: bool = False) -> Array:
        return self.masked(self.layout.to_block(self.form.stored() if stored else self.form.dense()))

    def masked(self, block: Array) -> Array:
        """`block` times the term's multiplier."""
        if self.multiplier is None:
            return block
        # A zero discards a NaN, as `where` on a weight does. Any other entry keeps its derivative by the multiplier.
        return jnp.where((self.multiplier == 0) & ~jnp.isfinite(block), 0, widen(block)) * widen(self.multiplier)

    def dense(self, *, stored: bool = False) -> Array:
        return self.layout.place(self.block(stored=stored))

    def added_to(self, total: Array, *, stored: bool = False) -> Array:
        """Rows are scattered into `total`, which saves two passes over a table."""
        if self.form.is_lookup and self.multiplier is None and self.layout.is_whole:
            return self.layout.to_block(self.form.scattered_into(self.layout.to_core(total)))
        return widen(total) + widen(self.dense(stored=stored))

    def dot(self, v: Array) -> Array:
        """⟨self, v⟩."""
        v = widen(self.layout.crop(v))
        v = v if self.multiplier is None else v * widen(self.multiplier).conj()
        return self.form.dot(self.layout.to_core(v))

    def squared(self) -> "Term":
        """The term whose entries are |G|², if its form `has_squares`."""
        return self._with(self.form.squared(), self.layout, abs2)

    def conj(self) -> "Term":
        return jax.tree.map(jnp.conj, self)

    def unit(self) -> "Term":
        """A term that `is_multiple`, without this example's multiple."""
        return replace(self, form=replace(self.form, right=jnp.ones(self.form.right.shape[-3:], jnp.float32)))

    def real(self) -> "Term":
        if not self.is_plain:
            raise Unfactorable
        return replace(self, form=self.form.real())

    def times(self, scale: Any, *, shared: bool = False) -> "Term":
        """`shared` says that all examples have this `scale`."""
        return replace(self, form=self.form.times_shared(scale) if shared else self.form.times(scale))

    def fold(self) -> "Term":
        """Sums over an extra leading axis of the form."""
        return replace(self, form=self.form.fold())

    def edited(self, edit: Callable[[Form], Form]) -> "Term":
        """The same layout and multiplier, with another form of the same sizes."""
        return replace(self, form=edit(self.form))

    def broadcast(self, shape: Shape) -> "Term":
        """Repeats the term along the axes on which it has length 1."""
        if self.form.is_lookup and self.is_plain:
            return self._with_repeated_columns(shape)
        roles: list[Role] = ["n" if old == new else "m" for old, new in zip(self.layout.shape, shape, strict=True)]
        layout = Layout.of(shape, zip(roles, shape, strict=True))
        return Term(Broadcast(self.dense().reshape(1, 1, -1), layout.size("m")), layout)

    def _with_repeated_columns(self, shape: Shape) -> "Term":
        term = self
        for axis, (old, new) in enumerate(zip(self.layout.shape, shape, strict=True)):
            if old != new:
                form = term._edited("n", partial(jnp.repeat, repeats=new, axis=axis - len(shape)))
                term = Term(form, term.layout.resized(axis, range(new), new))
        return term

    def stack(self) -> "Term":
        """Takes an extra leading axis of every array as a new first axis of the parameter."""
        n, old = len(self.form.right), self.layout
        layout = Layout((n, *old.shape), (range(n), *old.window), merged([("k", n), *old.runs]))
        return Term(self.form.stack(), layout, self.multiplier)

    def _edited(self, role: Role, edit: Callable[[Array], Array], form: Form | None = None) -> Form:
        """Edits the factor of `role`, shown with one trailing axis for each axis of the block."""
        return (form or self.form).along(role, self._on_flat(role, edit))

    def _on_flat(self, role: Role, edit: Callable[[Array], Array]) -> Callable[[Array], Array]:
        share = self.layout.share(role)
        return lambda x: edit(x.reshape(*x.shape[:-1], *share)).reshape(*x.shape[:-1], -1)

    def _has_ids_along(self, axis: int) -> bool:
        """Whether the form is a lookup whose ids run along exactly this axis."""
        return self.form.is_lookup and self.layout.runs_by_axis()[axis] == [("m", self.layout.size("m"))]

    def _with(self, form: Form, layout: Layout, edit_multiplier: Callable[[Array], Array]) -> "Term":
        return Term(form, layout, None if self.multiplier is None else edit_multiplier(self.multiplier))

    def reshape(self, shape: Shape) -> "Term":
        layout = self.layout.reshaped(shape)
        return self._with(self.form, layout, lambda x: x.reshape(layout.block))

    def transpose(self, permutation: Sequence[int]) -> "Term":
        form, rank = self.form, len(permutation)

        def permute(x: Array) -> Array:
            return jnp.moveaxis(x, [i - rank for i in permutation], range(-rank, 0))

        for role in ROLES:
            share = self.layout.share(role)
            axes = [i for i in permutation if share[i] > 1]
            if axes != sorted(axes):
                form = form.reordered(role, self._on_flat(role, permute))
        return self._with(form, self.layout.transposed(permutation), permute)

    def spread(self, axis: int, part: range, length: int) -> "Term":
        """Moves the entries of one axis to the places `part` of an axis of `length`."""
        old = self.layout.window[axis]
        start, step = part[old[0]], part.step * old.step
        window = put(self.layout.window, axis, range(start, start + step * len(old), step))
        return replace(self, layout=Layout(put(self.layout.shape, axis, length), window, self.layout.runs))

    def pick(self, axis: int, part: range) -> "Term | None":
        """Keeps the entries `part` of one axis. None is zero."""
        old = self.layout.window[axis]
        if part == range(self.layout.shape[axis]):
            return self
        common = [i for i in part if i in old]
        if not common:
            return None
        inside, outside = _places(old, common), _places(part, common)

        def edit(x: Array) -> Array:
            return pick(x, axis - len(self.layout.shape), inside)

        if self._has_ids_along(axis):
            form = self.form.respaced(inside, range(len(inside)), len(inside))
        else:
            form = self._edited(self.layout.role_of([axis]), edit)
        return self._with(form, self.layout.resized(axis, outside, len(part)), edit)

    def multiply(self, x: Array, *, shared: bool) -> "Term":
        """Multiplies entry by entry, broadcasting `x`. `shared` says that all examples have this `x`."""
        if x.size == 1:
            return self.times(x.reshape(()), shared=shared)
        axes = [i for i, n in enumerate(x.shape) if n > 1]
        for axis in axes:
            x = pick(x, axis, self.layout.window[axis])
        x = _in_plain_layout(x) if shared and len(axes) > 1 else x
        try:
            return self._with_scaled_factor(x, axes, shared)
        except Unfactorable:
            if not shared:
                raise
        x = jnp.broadcast_to(x, self.layout.block)
        return replace(self, multiplier=x if self.multiplier is None else widen(x) * widen(self.multiplier))

    def _with_scaled_factor(self, x: Array, axes: Sequence[int], shared: bool) -> "Term":
        """Multiplies one factor by `x`, which varies along `axes` of the block."""
        if self.form.is_lookup and any(self.layout.share("n")[i] < self.layout.block[i] for i in axes):
            scales, right = self._at_entries(x), widen(self.form.right)
            # Positions that hold no row must stay zero, and a zero discards a NaN as it does in `masked`.
            is_dropped = ((scales == 0) & ~jnp.isfinite(right)) | ((right == 0) & ~jnp.isfinite(scales))
            return self.edited(lambda form: replace(form, right=jnp.where(is_dropped, 0, right * widen(scales))))
        if self._spans_matrices_and_columns(axes):  # as the output channels of a grouped convolution do
            first_row = tuple(slice(1) if n > 1 else slice(None) for n in self.layout.share("m"))
            scales = self._layout_without_left().to_core(jnp.broadcast_to(x, self.layout.block)[first_row])  # [K, 1, N]
            return self.edited(lambda form: replace(form, right=like_factor(widen(form.right) * scales, form.right)))
        role = self.layout.role_of(axes)
        if role == "k":
            return self.times(jnp.broadcast_to(x, self.layout.share("k")).reshape(-1, 1, 1), shared=shared)
        if self.form.is_shared and not shared:
            raise Unfactorable
        if self.form.is_uniform and role == "m" and shared:
            raise Unfactorable  # with a multiplier it keeps its form, which pairs with more terms
        return replace(self, form=self._edited(role, lambda factor: like_factor(widen(factor) * widen(x), factor)))

    def _at_entries(self, x: Array) -> Array:
        return self.form.at_entries(self.layout.to_core(jnp.broadcast_to(x, self.layout.block)))

    def _spans_matrices_and_columns(self, axes: Sequence[int]) -> bool:
        matrices, _, columns = map(self.layout.share, ROLES)
        spans_both = any(matrices[i] > 1 for i in axes) and any(columns[i] > 1 for i in axes)
        other_axes = [i for i in range(len(columns)) if i not in axes]
        return spans_both and self.form.is_product and self._covers_left(other_axes)

    def selected(self, mask: Array) -> "Term":
        """Keeps the entries where a shared `mask` is True. Unlike a product, this discards a NaN in the others."""
        mask, term = jnp.broadcast_to(mask, self.layout.shape), self
        if self.form.is_lookup:
            kept = self._at_entries(self.layout.crop(mask))
            return self.edited(lambda form: replace(form, right=jnp.where(kept, form.right, 0)))
        if not self.form.is_shared and self.layout.size("k") == 1:
            core = self.layout.to_core(self.layout.crop(mask))[0]
            term = self.edited(lambda form: form.without(~core.any(1), ~core.any(0)))
        return term.multiply(mask.astype(jnp.float32), shared=True)

    def kept_if(self, flag: Array) -> "Term":
        """For a plain term: zero where an example's own scalar `flag` is False, even if the term holds NaN."""
        return self.edited(lambda form: jax.tree.map(lambda x, zero: jnp.where(flag, x, zero), form, form.zeros()))

    def matmul(self, axis: int, matrix: Array, precision: Precision) -> "Term":
        """Contracts one axis with the first of `matrix`, whose second takes its place."""
        role, at = self.layout.role_of([axis]), axis - len(self.layout.shape)
        if role == "k" or self.multiplier is not None:
            raise Unfactorable
        rows, n = pick(matrix, 0, self.layout.window[axis]), matrix.shape[1]
        if self._has_ids_along(axis) and self.layout.size("k") == 1:  # only the rows that were looked up count
            picked = like_factor(cast(Rows, self.form).read(rows[None]), self.form.right)
            found = product("ktj,ktn->kjn", picked, self.form.right, precision)
            layout = self.layout.resized(axis, range(n), n)
            return Term.of(layout.place(layout.to_block(found)), Notes(reason="multiplied along its rows"))

        def edit(x: Array) -> Array:
            found = product("...i,ij->...j", jnp.moveaxis(x, at, -1), like_factor(rows, x), precision)
            return like_factor(jnp.moveaxis(found, -1, at), x)

        form = self._edited(role, edit)
        return Term(form, self.layout.resized(axis, range(n), n))

    def sum(self, axes: Sequence[int]) -> "Term":
        if self.multiplier is not None:
            return self._unmasked_over(axes).sum(axes)
        layout, form = self.layout, self.form
        kept = [i for i in range(len(layout.shape)) if i not in axes]
        if form.is_product and layout.size("m") > 1 and self._covers_left(axes):
            return self._without_left(form.column_sums(), SUMMED).sum(axes)
        for role in ("m", "n"):
            if any(layout.share(role)[i] > 1 for i in axes):
                form = self._edited(role, lambda x: widen(x).sum([i - len(layout.shape) for i in axes]), form)
        share = layout.share("k")
        if (folded := math.prod(share[i] for i in axes)) > 1:
            if form.is_shared:
                raise Unfactorable

            def lead(x: Array) -> Array:
                split = jnp.moveaxis(x.reshape(*share, *x.shape[1:]), axes, range(len(axes)))
                return split.reshape(folded, -1, *x.shape[1:])

            form = jax.tree.map(lead, form).fold()
        runs = layout.runs_by_axis()
        shape, window = tuple(layout.shape[i] for i in kept), tuple(layout.window[i] for i in kept)
        return Term(form, Layout(shape, window, merged(run for i in kept for run in runs[i])))

    def _unmasked_over(self, axes: Sequence[int]) -> "Term":
        """A dense term with the same sum over `axes`, which must cover a whole factor."""
        for term in (self, self.swapped()):
            if term._covers_left(axes):
                assert term.multiplier is not None
                sums = term.form.contract(term.layout.to_core(widen(term.multiplier)))
                return term._without_left(sums, "summed over the axes of a weight that it scales")
        raise Unfactorable

    def _covers_left(self, axes: Sequence[int]) -> bool:
        """Whether the left factor has axes of its own, and all of them are among `axes`."""
        share = self.layout.share("m")
        return all(i in axes and n == self.layout.block[i] for i, n in enumerate(share) if n > 1)

    def _without_left(self, sums: Array, reason: str) -> "Term":
        """The dense term of `sums`, [K, N], with length 1 on the axes of the left factor."""
        return Term(Dense(sums[:, None], Notes(reason=reason)), self._layout_without_left())

    def _layout_without_left(self) -> Layout:
        layout = self.layout
        for axis in (i for i, n in enumerate(self.layout.share("m")) if n > 1):
            layout = layout.resized(axis, range(1), 1)
        return layout

    def swapped(self) -> "Term":
        """The same term with its factors exchanged, if they can be."""
        form = self.form.transposed()
        return self if form is None else Term(form, self.layout.swapped(), self.multiplier)

    def oriented(self) -> "Term":
        """Puts the factors in the parameter's order, so that multiplying out needs no transpose."""
        roles = [role for role, _ in self.layout.runs if role != "k"]
        return self.swapped() if roles[-1:] == ["m"] else self

    def whole(self) -> "Term":
        """The same term without a window, by padding factors or by naming the rows that it fills."""
        term = self
        for axis, (part, length) in enumerate(zip(self.layout.window, self.layout.shape, strict=True)):
            if part != range(length) and (axis or not self.form.is_array):
                term = term._padded(axis, part, length)
        if term.layout.is_whole:
            return term
        part, shape = term.layout.window[0], term.layout.shape
        ids = jnp.arange(part.start, part.stop, part.step, dtype=jnp.int32)
        runs: list[Run] = [("m", shape[0]), ("n", math.prod(shape[1:]))]
        return Term(Rows(term.block().reshape(1, len(part), -1), ids[None], shape[0]), Layout.of(shape, runs))

    def _padded(self, axis: int, part: range, length: int) -> "Term":
        role = self.layout.role_of([axis])
        if role == "k":
            raise Unfactorable

        def edit(x: Array) -> Array:
            return spread(x, axis - len(self.layout.shape), part, length)

        if self._has_ids_along(axis):
            form = self.form.respaced(range(len(part)), part, length)
        else:
            form = self._edited(role, edit)
        return self._with(form, self.layout.resized(axis, range(length), length), edit)


def _places(within: range, values: Sequence[int]) -> range:
    """The places in `within` of evenly spaced `values`."""
    first = within.index(values[0])
    step = within.index(values[1]) - first if len(values) > 1 else 1
    return range(first, first + step * len(values), step)


def _in_plain_layout(x: Array) -> Array:
    """A library's convolution wants its kernel transposed, and XLA would transpose every example's gradient too."""
    if not current().library_convolutions or current().devices > 1:  # flattening would gather a sharded array
        return x
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
