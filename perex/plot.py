"""Pictures of per-example statistics. Each function takes `ax=` and returns it.

They need matplotlib, which the `plot` extra installs.
"""

from collections.abc import Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from perex import stats
from perex._display import path_name
from perex._forms.factored import is_factored
from perex._numerics import PyTree
from perex._stats.covariance import Covariance
from perex._stats.moments import Moments
from perex._stats.trees import flatten

__all__ = ["gram", "layer_norms", "layer_snr", "norms", "spectrum"]


def _axes(ax: Axes | None, height: float = 3.5) -> Axes:
    return plt.subplots(figsize=(6, height), layout="constrained")[1] if ax is None else ax


def _logarithmic(ax: Axes) -> None:
    """A log x axis whose labels stay readable over a narrow range."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    if high < 200 * low:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if high > 5 * low else ticker.MaxNLocator(6))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_locator(ticker.NullLocator())


def _layers(ax: Axes | None, tree: PyTree) -> Axes:
    """Axes with a row for each leaf. Names are drawn as they are, dollar signs included."""
    names = [path_name(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_factored)]
    ax = _axes(ax, max(2.5, 1 + 0.25 * len(names)))
    ax.set_yticks(range(len(names)), names, parse_math=False, usetex=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    return ax


def norms(values: Any, *, max_norm: float | None = None, bins: int = 40, ax: Axes | None = None) -> Axes:
    """A histogram of gradient norms, `[B]`, with the clipping threshold and the share above it.

    Args:
        values: The norms, `[B]`.
        max_norm: The threshold to draw.
        bins: The number of bars.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> ax = perex.plot.norms(perex.stats.norm(g), max_norm=2.0)
    """
    values = np.asarray(values, float)
    if values.ndim != 1 or not values.size:
        raise ValueError(
            f"Expected one norm for each example, as from per_example_grad_norm; got shape {values.shape}."
        )
    ax, shown = _axes(ax), values[np.isfinite(values) & (values > 0)]
    if shown.size:
        ax.hist(shown, list(np.geomspace(shown.min() / 1.05, shown.max() * 1.05, bins + 1)))
    if max_norm is not None:
        ax.axvline(max_norm, color="C3", label=f"max_norm = {max_norm:.3g}: {np.mean(values > max_norm):.0%} clipped")
        ax.legend()
    if shown.size:
        _logarithmic(ax)
    hidden = values.size - shown.size
    ax.set(xlabel="gradient norm" + (f" ({hidden} zero or not finite)" if hidden else ""), ylabel="examples")
    return ax


def layer_norms(g: PyTree, *, ax: Axes | None = None) -> Axes:
    """For each leaf of per-example gradients: the median norm, and the 5th to 95th percentile.

    Args:
        g: Per-example gradients.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> ax = perex.plot.layer_norms({"w": g})
    """
    columns = [np.asarray(stats.norm(leaf))[np.asarray(leaf.valid)] for leaf in flatten(g)[0]]
    low, middle, high = np.nanpercentile(columns, [5, 50, 95], axis=1)
    ax = _layers(ax, g)
    ax.errorbar(middle, range(len(middle)), xerr=[middle - low, high - middle], fmt="o")
    _logarithmic(ax)
    ax.set(xlabel="gradient norm (median, 5% to 95%)")
    return ax


def layer_snr(moments: Moments | PyTree, *, ax: Axes | None = None) -> Axes:
    """‖mean‖² / total variance for each leaf, from `Moments`, a `with_moments` state or the gradients.

    Args:
        moments: Anything with a `mean` and a `variance`, or per-example gradients.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> ax = perex.plot.layer_snr({"w": g})
    """
    m: Any = moments if hasattr(moments, "variance") else stats.moments(moments)
    signal = np.array([np.sum(np.abs(x) ** 2) for x in jax.tree.leaves(m.mean)])
    noise = np.array([np.sum(x) for x in jax.tree.leaves(m.variance)])
    ax = _layers(ax, m.mean)
    ax.plot(signal / np.where(noise > 0, noise, np.nan), range(len(signal)), "o")
    _logarithmic(ax)
    ax.set(xlabel="signal-to-noise ratio, ‖mean‖² / variance")
    return ax


def gram(matrix: Any, *, labels: Sequence[Any] | None = None, ax: Axes | None = None) -> Axes:
    """A Gram matrix as cosines. With `labels`, one for each example, it is sorted by label.

    Args:
        matrix: The inner products, `[B, B]`.
        labels: One for each example.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> ax = perex.plot.gram(perex.stats.gram(g))
    """
    matrix = np.asarray(matrix).real
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or (labels is not None and len(labels) != len(matrix)):
        raise ValueError(f"Expected a square matrix, as from grad_gram, and a label for each row; got {matrix.shape}.")
    sizes = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), np.inf))
    order = np.arange(len(matrix)) if labels is None else np.argsort(np.asarray(labels), kind="stable")
    ax = _axes(ax, 5)
    image = ax.imshow((matrix / sizes / sizes[:, None])[np.ix_(order, order)], cmap="RdBu_r", vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="cosine between gradients")
    if labels is not None:
        names, counts = np.unique(np.asarray(labels), return_counts=True)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(np.cumsum(counts) - (counts + 1) / 2, map(str, names), parse_math=False, usetex=False)
    ax.set(xlabel="example" if labels is None else "examples, by label")
    return ax


def spectrum(covariance: Covariance | Any, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The nonzero eigenvalues of a `Covariance`, or an array of them, largest first.

    Args:
        covariance: An operator, or its eigenvalues.
        label: For the legend.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> g = jnp.array([[3.0, 4.0], [1.0, 0.0]])
        >>> ax = perex.plot.spectrum(perex.stats.covariance(g))
    """
    values = np.sort(np.asarray(covariance.eigenvalues() if hasattr(covariance, "eigenvalues") else covariance))[::-1]
    values, ax = values[values > 0], _axes(ax)
    ax.semilogy(np.arange(1, len(values) + 1), values, ".-", label=label)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.set(xlabel="rank", ylabel="eigenvalue")
    if label is not None:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
    return ax
