"""Runs a transform over a data set."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from perex._calling.arguments import Arguments
from perex._calling.batch import looks_like_key, mark_batch
from perex._calling.modules import is_module
from perex._chunks import add
from perex._numerics import PyTree, is_key

Combine = Literal["sum", "mean", "moments", "concatenate"]


@jax.jit
def _blend(old: PyTree, new: PyTree, share: float) -> PyTree:
    return jax.tree.map(lambda a, b: a + share * (b - a), old, new)


_MERGE: dict[str, Callable[[PyTree, PyTree, float], PyTree]] = {
    "sum": jax.jit(lambda old, new, _: add(old, new)),
    "mean": _blend,
    "moments": jax.jit(lambda old, new, _: old.merge(new)),
}


def _even_batches(batches: Iterable[Any]) -> Iterator[tuple[tuple[Any, ...], int, int]]:
    """Cuts and pads every batch to the size of the first. Yields it, that size, and how many are real."""
    size = 0
    for batch in batches:
        args = tuple(batch) if isinstance(batch, (tuple, list)) and not hasattr(batch, "_fields") else (batch,)
        arguments = Arguments((0.0, *args), {}, 0)
        lengths = {np.shape(slot.value)[:1] for slot in arguments.slots if not looks_like_key(slot.value)}
        for slot in arguments.slots:
            slot.is_key = looks_like_key(slot.value) and (is_key(slot.value) or (2,) not in lengths)
        count = mark_batch(arguments, list(range(1, len(args) + 1)))
        size = size or count
        for start in range(0, count, size or 1):
            real = min(size, count - start)
            rows = np.minimum(np.arange(start, start + size), count - 1)
            picked = {slot: slot.value[rows] for slot in arguments.slots if slot.batched and count != size}
            yield arguments.rebuild(picked)[0][1:], size, real


def accumulate(
    fn: Callable[..., PyTree],
    params: PyTree,
    batches: Iterable[Any],
    *,
    combine: Combine | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> PyTree:
    """Runs `fn(params, *batch)` over `batches`, and returns what one huge batch would give.

    `fn` is compiled once: a batch of another size is padded and masked. Sums, means and moments take
    constant memory, and per-example results are concatenated.

    Args:
        fn: A function returned by a transform, jitted or not.
        batches: Any iterable. A tuple or list is several arguments; anything else is one.
        combine: How to combine the results of a function of your own, which must take
            `example_mask=`: `"sum"`, `"mean"`, `"moments"` or `"concatenate"`.
        progress: Whether to show a progress bar.
        **kwargs: Passed to `fn`. Random keys among them are folded with each batch's number.

    Example:
        >>> batches = [jnp.array([1.0, 2.0]), jnp.array([6.0])]
        >>> m = perex.accumulate(perex.grad_moments(lambda w, x: (w * x).mean()), 0.0, batches, progress=False)
        >>> int(m.count), float(m.mean)
        (3, 3.0)
    """
    kind = combine or getattr(fn, "perex_combine", None)
    if kind not in (*_MERGE, "concatenate"):
        raise ValueError(
            "accumulate does not know how to combine this function's results. Pass a function returned by a "
            "transform such as grad_moments or fisher_diag, or say combine='sum', 'mean', 'moments' or "
            "'concatenate'. Gram matrices and covariances need all examples at once: give them one large batch "
            "with microbatch_size, or concatenate perex.stats.project of each batch."
        )
    if "example_mask" in kwargs:
        raise ValueError("accumulate sets example_mask itself. Leave unwanted examples out of the batches.")
    has_aux = getattr(fn, "perex_has_aux", False) and kind != "concatenate"
    merged, stacked, seen = None, [], 0
    shown = tqdm(
        batches, total=len(batches) if isinstance(batches, Sized) else None, disable=not progress, unit="batch"
    )
    for number, (args, size, real) in enumerate(_even_batches(shown)):
        fresh = jax.tree.map(
            lambda x, n=number: jax.random.fold_in(x, n) if looks_like_key(x) else x,
            kwargs,
            is_leaf=is_module,
        )
        out = fn(params, *args, example_mask=np.arange(size) < real, **fresh)
        result, per_example = (None, out) if kind == "concatenate" else out if has_aux else (out, None)
        stacked.append(jax.tree.map(lambda x, n=real: np.asarray(x)[:n], per_example))
        seen += real
        # Waiting keeps a fast loader from queueing the whole data set, and the bar honest.
        merged = jax.block_until_ready(result if merged is None else _MERGE[kind](merged, result, real / seen))
    if not seen:
        raise ValueError("batches holds no examples. If it is an iterator, it may already be used up.")
    joined = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *stacked)
    return joined if kind == "concatenate" else (merged, joined) if has_aux else merged
