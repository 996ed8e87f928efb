"""Adds the pages that live outside docs/ to the site: the README, the changelog and the notebooks."""

import re
from pathlib import Path
from typing import Any

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


@event_priority(100)  # before the plugin that renders notebooks
def on_files(files: Files, config: Any) -> Files:
    for name, source in (("index.md", "README.md"), ("changelog.md", "CHANGELOG.md")):
        text = (ROOT / source).read_text().replace("](docs/", "](")
        files.append(File.generated(config, name, content=re.sub(r"\[([^]]*)\]\(LICENSE\)", r"\1", text)))
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        files.append(File(f"notebooks/{notebook.name}", str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../notebooks/", "](notebooks/")
