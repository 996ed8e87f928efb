"""The manual's code runs, its generated pages are current, and imports follow the layers."""

import doctest
import inspect
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
import pytest

import perex
from benchmarks import report
from perex._tracing.rules import RULES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
LAYERS = [
    "_numerics",
    "_tuning",
    "_display",
    "_mesh",
    "_chunks",
    "_routines",
    "_forms",
    "_graphs",
    "_analysis",
    "_tracing",
    "_calling",
    "_stats",
    "_curvature",
    "_transforms",
    "_optim",
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_code_blocks(page):
    with mock.patch.dict(RULES):  # the architecture page adds one
        exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    plt.close("all")


MODULES = [perex, perex.stats, perex.optim, perex.privacy, perex.plot, perex.testing, perex.linen, perex.nnx]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if not inspect.isclass(thing)])
def test_a_function_is_documented_and_its_example_runs(name):
    text = inspect.getdoc(PUBLIC[name])
    for parameter in inspect.signature(PUBLIC[name]).parameters:
        assert re.search(rf"^    \**{parameter}:", text.partition("Args:")[2], re.MULTILINE), parameter
    assert "Returns:" in text or name == "perex.testing.check_grads"
    names = {"perex": perex, "jax": jax, "jnp": jnp, "optax": optax}
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    plt.close("all")
    assert result.attempted
    assert not result.failed


def test_the_reference_has_every_public_name():
    listed = [name for page in PAGES for name in re.findall(r"^::: (.*)", page.read_text(), re.MULTILINE)]
    assert sorted(listed) == sorted(PUBLIC)


def test_generated_pages_are_current():
    for name, text in report.pages().items():
        assert (ROOT / "docs" / name).read_text() == text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_imports_follow_the_layers():
    for file in ROOT.glob("perex/**/*.py"):
        text, layer = file.read_text(), file.relative_to(ROOT / "perex").parts[0].removesuffix(".py")
        assert "jax._src" not in text
        if layer in LAYERS:
            assert set(re.findall(r"^from perex\.(\w+)", text, re.MULTILINE)) <= set(
                LAYERS[: LAYERS.index(layer) + 1]
            ), file
        assert layer in ("_graphs", "_analysis", "_tracing") or "jax.extend.core" not in text, file
