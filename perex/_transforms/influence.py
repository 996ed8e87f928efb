"""Finds the training examples behind a prediction."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from perex._calling.call import Convention, Options
from perex._calling.job import FACTORS, Job, OfTree
from perex._calling.modules import is_module
from perex._calling.transform import Engine
from perex._curvature.queries import preconditioned
from perex._forms.factored import Factored
from perex._mesh import with_automatic_axes
from perex._numerics import PyTree, check_count, check_number, widen
from perex._routines.products import exact_einsum
from perex._stats.gram import gram_of_leaves
from perex._stats.trees import flatten, total
from perex._transforms.accumulate import as_arguments, each_batch
from perex._transforms.gradients import Function
from perex._tuning import current

_CHUNK_ENTRIES = 1 << 24  # of the sketches, or of their scores, that a search holds at a time


def _scores(g: PyTree, queries: list[Factored]) -> Array:
    """[B, Q]."""
    by_products, by_gram = [], []
    for leaf, query in zip(flatten(g)[0], queries, strict=True):
        # With few positions, a matmul for each query is quicker than writing each example's gradient.
        positions = max((term.form.positions for term in leaf.terms if term.form.is_product), default=1)
        if query.is_array and not leaf.is_array and (query.shape[0] - 1) * (positions - 1) < current().memory_cost:
            by_products.append(jax.vmap(leaf.dot, out_axes=1)(query.wide()))
        else:
            by_gram.append((leaf, query))
    grams = [gram_of_leaves(*map(list, zip(*by_gram, strict=True)))] if by_gram else []
    return total([*by_products, *grams]).conj()


def _best(parts: Iterable[np.ndarray], top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest scores in each row of `parts` side by side, descending, and their columns. NaN comes last."""
    scores, indices, seen = None, None, 0
    for part in parts:
        numbers = np.broadcast_to(seen + np.arange(part.shape[1]), part.shape)
        seen += part.shape[1]
        if scores is not None and indices is not None:
            part, numbers = np.hstack([scores, part]), np.hstack([indices, numbers])
        kept = np.argpartition(-part, min(top_k, part.shape[1]) - 1, axis=1)[:, :top_k]
        scores, indices = np.take_along_axis(part, kept, 1), np.take_along_axis(numbers, kept, 1)
    assert scores is not None and indices is not None
    order = np.lexsort((indices, -scores), axis=1)
    return np.take_along_axis(scores, order, 1), np.take_along_axis(indices, order, 1)


def influence(
    fun: Function,
    params: PyTree,
    batches: Iterable[Any],
    queries: Any,
    *,
    curvature: Any = None,
    damping: float | None = None,
    top_k: int | None = None,
    argnums: Any = 0,
    progress: bool = True,
    **kwargs: Any,
) -> Any:
    """How much each training example lowers each query's loss, to first order: ⟨(K + damping · I)⁻¹ g_query, gᵢ⟩.

    Leaving example i out of N raises the query's loss by about its score / N. See Koh and Liang, "Understanding
    Black-box Predictions via Influence Functions" (2017), and Grosse et al., "Studying Large Language Model
    Generalization with Influence Functions" (2023).

    Args:
        fun: The batched loss.
        params: Its first argument.
        batches: The training data, as for `accumulate`.
        queries: One batch.
        curvature: K, such as the result of `ekfac`. Without it, the scores are plain inner products.
        damping: A number above zero, if there is a curvature.
        top_k: Keeps only so many of the largest scores for each query, in memory that does not grow with the data.
        argnums: 0, or an `nnx.DiffState` of it.
        progress: Whether to show a progress bar.
        **kwargs: The options of [`per_example_grad`][perex.per_example_grad], and the keyword arguments of `fun`.

    Returns:
        The scores as a NumPy array `[Q, N]`, or with `top_k`, `(scores, indices)`, both `[Q, top_k]` and descending.

    Examples:
        >>> loss, data = lambda w, x: (x @ w).mean(), [jnp.eye(2), jnp.array([[2.0, 2.0]])]
        >>> perex.influence(loss, jnp.ones(2), data, jnp.array([[1.0, 3.0]]), progress=False).tolist()
        [[1.0, 3.0, 8.0]]
    """
    if (curvature is None) != (damping is None):
        raise ValueError("Pass curvature and damping together, or neither for plain inner products.")
    if top_k is not None:
        check_count("top_k", top_k)
    options = {name: kwargs.pop(name) for name in [*Options.__annotations__, "has_aux"] if name in kwargs}
    how = Convention(fun, argnums, **options)
    gradients = Engine(how, FACTORS)((params, *as_arguments(queries)), kwargs).result
    if damping is None:
        vectors = flatten(gradients)[0]
    else:
        check_number("damping", damping, positive=True)
        vectors = with_automatic_axes(partial(preconditioned, damping=float(damping)))(gradients, curvature)
    engine = Engine(how, Job(OfTree(_scores)))
    # Keywords that are not arrays may decide shapes or branches, so they stay outside `jit`.
    traced = {name: x for name, x in kwargs.items() if _holds_only_arrays(x)}
    fixed = {name: x for name, x in kwargs.items() if name not in traced}

    def scores(vectors: list[Factored], *args: Any, **keywords: Any) -> Array:
        return engine(args, keywords | fixed, vectors).result

    compiled = _jit_for(params)(scores)
    results = each_batch(
        lambda *args, **keywords: compiled(vectors, *args, **keywords), params, batches, progress, traced
    )
    parts = (np.asarray(found)[:real].T for found, real in results)
    return np.hstack(list(parts)) if top_k is None else _best(parts, int(top_k))


def _holds_only_arrays(tree: PyTree) -> bool:
    return all(isinstance(x, (jax.Array, np.ndarray)) for x in jax.tree.leaves(tree))


def _jit_for(params: PyTree) -> Any:
    if is_module(params):  # `jax.jit` would not keep tied parameters tied
        from flax import nnx

        return nnx.jit
    return jax.jit if _holds_only_arrays(params) else lambda fun: fun


def search(queries: ArrayLike, sketches: Any, *, top_k: int) -> tuple[np.ndarray, np.ndarray]:
    """The sketches with the largest inner products ⟨query, sketchᵢ⟩. It reads them in chunks, so they may lie on disk.

    Args:
        queries: The queries' sketches, `[Q, D]`.
        sketches: An array or a memmap, `[N, D]`, as `accumulate(..., out=)` fills it.
        top_k: How many to find for each query.

    Returns:
        `(scores, indices)`, both NumPy arrays `[Q, top_k]`, descending.

    Examples:
        >>> [x.tolist() for x in perex.search(jnp.array([[1.0, 3.0]]), jnp.eye(2), top_k=1)]
        [[[3.0]], [[1]]]
    """
    queries = widen(jnp.asarray(queries))
    check_count("top_k", top_k)
    if queries.ndim != 2 or np.ndim(sketches) != 2 or not len(sketches) or sketches.shape[1] != queries.shape[1]:
        raise ValueError(
            f"Expected queries [Q, D] and sketches [N, D], with N > 0; got {queries.shape} and {np.shape(sketches)}."
        )
    step = max(_CHUNK_ENTRIES // max(queries.shape), 1)
    chunks = (np.asarray(sketches[start : start + step]) for start in range(0, len(sketches), step))
    scores = (exact_einsum("qd,nd->qn", queries, widen(jnp.asarray(chunk))) for chunk in chunks)
    return _best(map(np.asarray, scores), int(top_k))
