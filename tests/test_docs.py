"""The manual's code runs, its generated pages are current, and imports follow the layers."""

import doctest
import re
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import pytest

import perex
from benchmarks import report
from docs import make_reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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
    "_transforms",
    "_optim",
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_code_blocks(page):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})
    plt.close("all")


def test_docstring_examples():
    examples = "\n".join(blocks(ROOT / "docs/reference.md", "pycon"))
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(examples, {"perex": perex, "jnp": jnp}, "", None, 0)
    )
    assert result.attempted
    assert not result.failed


def test_generated_pages_are_current():
    assert (ROOT / "docs/reference.md").read_text() == make_reference.page()
    assert (ROOT / "docs/performance.md").read_text() == report.page()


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
