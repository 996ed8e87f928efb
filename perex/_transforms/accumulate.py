"""Runs a transform over a data set."""

from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from perex._analysis.keys import only_used_as_keys, uses
from perex._calling.arguments import Arguments
from perex._calling.batch import looks_like_key, mark_batch
from perex._calling.combining import CONCATENATE, MEAN, SUM, Combiner, Parts
from perex._calling.modules import is_module
from perex._chunks import add
from perex._curvature.kronecker import Kronecker
from perex._forms.sparse_rows import is_sparse
from perex._mesh import with_automatic_axes
from perex._numerics import PyTree, is_key
from perex._stats.signs import PROJECTION_KEY

_BY_NAME = {"sum": SUM, "mean": MEAN, "moments": SUM, "concatenate": CONCATENATE}


@partial(jax.jit, static_argnums=0)
def _with_batch(combiner: Combiner, so_far: PyTree, new: PyTree, share: float) -> PyTree:
    """`share` is the new batch's part of all the examples so far."""
    return add(combiner.weighted(so_far, 1 - share), combiner.weighted(new, share))


def as_arguments(batch: Any) -> tuple[Any, ...]:
    """A tuple or a list is several arguments. Anything else is one."""
    return tuple(batch) if isinstance(batch, (tuple, list)) and not hasattr(batch, "_fields") else (batch,)


def _even_batches(batches: Iterable[Any], pads: bool) -> Iterator[tuple[tuple[Any, ...], int, int]]:
    """If it `pads`, gives every batch the size of the first. Yields it, its size, and how many are real."""
    size, first = 0, dict[str, Any]()
    for batch in batches:
        args = as_arguments(batch)
        arguments = Arguments((0.0, *args), {}, 0)
        lengths = {np.shape(slot.value)[:1] for slot in arguments.slots if not looks_like_key(slot.value)}
        for slot in arguments.slots:
            slot.is_key = looks_like_key(slot.value) and (is_key(slot.value) or np.shape(slot.value) not in lengths)
        count = mark_batch(arguments, list(range(1, len(args) + 1)))
        batched = [slot for slot in arguments.slots if slot.batched]
        if not (pads and size):
            size, first = count, {slot.name: _sharding(slot.value) for slot in batched}
        for start in range(0, count, size or 1):
            real = min(size, count - start)
            rows = np.minimum(np.arange(start, start + size), count - 1)
            picked = {slot: _picked(slot.value, rows, first.get(slot.name)) for slot in batched if count != size}
            yield arguments.rebuild(picked)[0][1:], size, real


def _sharding(x: Any) -> jax.sharding.Sharding | None:
    """How `x` is spread over several devices, if it is."""
    is_spread = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and len(x.sharding.device_set) > 1
    return x.sharding if is_spread else None


def _picked(x: Any, rows: np.ndarray, sharding: jax.sharding.Sharding | None) -> Any:
    found = with_automatic_axes(lambda whole: whole[rows])(x)
    return found if sharding is None else jax.device_put(found, sharding)


def _folded(key: Any, number: int) -> Any:
    return (
        jax.vmap(lambda one: _folded(one, number))(key) if is_key(key) and key.ndim else jax.random.fold_in(key, number)
    )


def _keys_to_fold(
    fn: Callable[..., PyTree], args: tuple[Any, ...], kwargs: dict[str, Any], mask: Any, leaves: list[Any]
) -> list[int]:
    """Which of the keywords' `leaves` are keys for fresh random numbers. That of a projection must stay the same."""
    places = [i for i, x in enumerate(leaves) if is_key(x) or looks_like_key(x)]
    if (getattr(fn, "perex_combiner", None) and all(is_key(leaves[i]) for i in places)) or not places:
        return places
    structure = jax.tree.structure(kwargs, is_leaf=is_module)

    def call(_: float, *args: Any, **kwargs: Any) -> Any:
        return 0.0, fn(*args, **mask, **kwargs)

    def with_keys(*keys: Any) -> Any:
        """`Arguments` runs the function on copies of any modules, so that this changes none."""
        given = dict(zip(places, keys, strict=True))
        arguments = Arguments((0.0, *args), structure.unflatten(given.get(i, x) for i, x in enumerate(leaves)), 0)
        return arguments.call(call, {}, has_aux=True)[1]

    jaxpr = jax.make_jaxpr(with_keys)(*(leaves[i] for i in places))
    folded = []
    for position, (i, is_used_as_key) in enumerate(
        zip(places, only_used_as_keys(jaxpr, range(len(places))), strict=True)
    ):
        projects, draws = uses(jaxpr, position, PROJECTION_KEY)
        if projects and draws:
            raise ValueError(
                "The function uses one key both for perex.stats.project, which needs the same one for every batch, and "
                "for other random numbers, which need a fresh one. Pass two keys."
            )
        if not projects and (is_key(leaves[i]) or is_used_as_key):
            folded.append(i)
    return folded


def each_batch(
    fn: Callable[..., PyTree], params: PyTree, batches: Iterable[Any], progress: bool, kwargs: dict[str, Any]
) -> Iterator[tuple[PyTree, int]]:
    """Yields the result of `fn` for each batch, and how many of its examples are real. Those come first."""
    if "example_mask" in kwargs:
        raise ValueError("perex sets example_mask itself here. Leave unwanted examples out of the batches.")
    leaves, structure = jax.tree.flatten(kwargs, is_leaf=is_module)
    shown = tqdm(
        batches, total=len(batches) if isinstance(batches, Sized) else None, disable=not progress, unit="batch"
    )
    folded, takes_mask = None, getattr(fn, "perex_takes_mask", True)
    for number, (args, size, real) in enumerate(_even_batches(shown, takes_mask)):
        mask = {"example_mask": np.arange(size) < real} if takes_mask else {}
        folded = _keys_to_fold(fn, (params, *args), kwargs, mask, leaves) if folded is None else folded
        fresh = [_folded(x, number) if i in folded else x for i, x in enumerate(leaves)]
        # Waiting keeps a fast loader from queueing the whole data set, and the bar honest.
        yield jax.block_until_ready(fn(params, *args, **mask, **structure.unflatten(fresh))), real
    if folded is None:
        raise ValueError("batches holds no examples. If it is an iterator, it may already be used up.")


def _write(out: PyTree, start: int, rows: PyTree) -> None:
    for target, x in zip(jax.tree.leaves(out), jax.tree.leaves(rows), strict=True):
        if target.shape[1:] != x.shape[1:] or len(target) < start + len(x):
            raise ValueError(
                f"out has shape {target.shape}, but there are {start + len(x)} or more results of shape {x.shape[1:]}."
            )
        target[start : start + len(x)] = x


def accumulate(
    fn: Callable[..., PyTree],
    params: PyTree,
    batches: Iterable[Any],
    *,
    combine: Literal["sum", "mean", "moments", "concatenate"] | None = None,
    out: PyTree = None,
    progress: bool = True,
    **kwargs: Any,
) -> PyTree:
    """Runs `fn(params, *batch)` over a data set, and returns what one huge batch would give.

    `fn` is compiled once: a batch of another size is padded and masked. Sums, means and moments take constant memory,
    and per-example results are concatenated.

    Args:
        fn: A function returned by a transform, jitted or not.
        params: Its first argument.
        batches: Any iterable. A tuple or list is several arguments; anything else is one.
        combine: How to combine the results of a function of your own, which must take `example_mask=`. For
            `sparse_grad`, it is `"sum"` if the loss is a sum over the batch and `"mean"` if it is a mean.
        out: A NumPy array or memmap `[N, ...]` to write the per-example results into, or one for each of them.
        progress: Whether to show a progress bar.
        **kwargs: Passed to `fn`. Random keys among them are folded with each batch's number, apart from one for a
            projection.

    Returns:
        The result of `fn` for all the examples.

    Examples:
        >>> batches = [jnp.array([1.0, 2.0]), jnp.array([6.0])]
        >>> m = perex.accumulate(perex.grad_moments(lambda w, x: (w * x).mean()), 0.0, batches, progress=False)
        >>> int(m.count), float(m.mean)
        (3, 3.0)
    """
    combiner = getattr(fn, "perex_combiner", None) or _BY_NAME.get(combine or "")
    if combiner is None:
        raise ValueError(
            "accumulate does not know how to combine this function's results. Pass a function returned by a "
            "transform such as grad_moments or fisher_diag, or say combine='sum', 'mean', 'moments' or "
            "'concatenate'. Gram matrices and covariances need all examples at once: give them one large batch "
            "with microbatch_size, or concatenate perex.stats.project of each batch."
        )
    # A jitted EKFAC would find the eigenvectors of its basis again for every batch.
    kwargs = {
        name: x.diagonalised() if name == "basis" and isinstance(x, Kronecker) else x for name, x in kwargs.items()
    }
    merged, stacked, seen = None, [], 0
    for result, real in each_batch(fn, params, batches, progress, kwargs):
        added, per_example = combiner.split(result)
        merged = _with_batch(combiner, merged, added, real / (seen + real)) if seen else added
        merged = jax.tree.map(lambda x: x.trimmed() if is_sparse(x) else x, merged, is_leaf=is_sparse)
        rows = jax.tree.map(lambda x, n=real: np.asarray(x)[:n], per_example)
        if out is None:
            stacked.append(rows)
        else:
            _write(out, seen, rows)
        seen += real
    if out is None:
        joined = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *stacked)
    else:
        joined = jax.tree.unflatten(jax.tree.structure(rows), [x[:seen] for x in jax.tree.leaves(out)])
    return combiner.join(Parts(merged, joined))
