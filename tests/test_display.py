"""Summaries, `explain` and plots."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import perex
from tests.reference import integers, normal

NAME = "<img src=x onerror=alert(1)> $\\bad{$ \x1b[2J"
PARAMS, IDS = {NAME: normal(16, 12), "table": normal(50, 16), "unused": normal(3)}, integers(50, 6, 2)


def loss(p, ids):
    return jnp.sin(p["table"][ids] @ p[NAME]).sum()


def test_explain_counts_what_is_stored():
    table, factored = perex.explain(loss)(PARAMS, IDS), perex.factored_grad(loss)(PARAMS, IDS)
    assert [(row.form, row.method) for row in table] == [
        ("outer", "Gram matrix"),
        ("rows", "Gram matrix"),
        ("zero", "none"),
    ]
    assert [row.bytes for row in table] == [leaf.nbytes for leaf in factored.values()]
    assert table[NAME].dense_bytes == 6 * 16 * 12 * 4
    assert table[NAME].flops < table[NAME].dense_flops


def test_names_stay_text():
    table = perex.explain(loss)(PARAMS, IDS)
    assert "<img" not in table._repr_html_()
    assert "&lt;img" in table._repr_html_()
    assert "\x1b" not in repr(table)


@pytest.mark.parametrize(
    ("transform", "shown"),
    [
        (perex.grad_moments, "count=6"),
        (perex.grad_covariance, "shape=(995, 995)"),
        (lambda f: lambda *a: perex.factored_grad(f)(*a)["table"], "form=rows"),
        (lambda f: lambda *a: perex.sparse_grad(f)(*a)["table"], f"rows touched={len(np.unique(IDS))}"),
    ],
)
def test_summaries_are_short(transform, shown):
    result = transform(loss)(PARAMS, IDS)
    assert shown in repr(result)
    assert len(repr(result)) < 120
    assert shown.split("=")[1] in result._repr_html_()


@pytest.mark.filterwarnings("ignore:Glyph")
def test_plots_draw_their_data_on_the_given_axes():
    f, (figure, axes) = perex.factored_grad(loss)(PARAMS, IDS), plt.subplots(5)
    norms, covariance = perex.stats.norm(f), perex.stats.covariance(f)
    drawn = [
        perex.plot.norms(norms, max_norm=float(np.median(norms)), ax=axes[0]),
        perex.plot.layer_norms(f, ax=axes[1]),
        perex.plot.layer_snr(perex.stats.moments(f), ax=axes[2]),
        perex.plot.gram(perex.stats.gram(f), labels=[NAME, "b"] * 3, ax=axes[3]),
        perex.plot.spectrum(covariance, label=NAME, ax=axes[4]),
    ]
    figure.canvas.draw()  # fails if a name is parsed as mathematics
    assert drawn == list(axes)
    assert sum(bar.get_height() for bar in axes[0].patches) == 6
    assert "50% clipped" in axes[0].get_legend().get_texts()[0].get_text()
    assert axes[1].get_yticklabels()[0].get_text() == NAME
    np.testing.assert_allclose(np.diag(axes[3].images[0].get_array()), 1, rtol=1e-5)
    np.testing.assert_allclose(axes[4].lines[0].get_ydata(), covariance.eigh(5)[0], rtol=1e-5)
    plt.close(figure)
