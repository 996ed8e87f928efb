"""Short summaries for terminals and notebooks. Every value is shown as text, never as markup."""

import html
from collections.abc import Sequence
from typing import Any

import jax


def format_bytes(n: float) -> str:
    return _scaled(n, ("B", "kB", "MB", "GB", "TB"), " ")


def format_count(n: float) -> str:
    return _scaled(n, ("", "k", "M", "G", "T"), "")


def _scaled(n: float, units: Sequence[str], gap: str) -> str:
    power = sum(n >= 999.5 * 1000**i for i in range(len(units) - 1))
    return f"{n / 1000**power:.3g}{gap}{units[power]}"


def path_keys(path: Sequence[Any]) -> tuple[str, ...]:
    """A pytree path as plain strings, without the step into an NNX variable's value."""
    inside = jax.tree_util.GetAttrKey("value")
    keys = path[:-1] if len(path) > 1 and path[-1] == inside else path
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def path_name(path: Sequence[Any]) -> str:
    return "/".join(path_keys(path)) or "params"


def text_table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header."""
    cells = [["".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(x)) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def html_table(rows: Sequence[Sequence[object]], caption: str) -> str:
    """The first row is the header."""

    def line(row: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(str(x))}</{tag}>' for x in row) + "</tr>"

    body = line(rows[0], "th") + "".join(line(row, "td") for row in rows[1:])
    # The classes keep MathJax from reading dollar signs in a name.
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>{body}</table>'


def summary_text(title: str, fields: dict[str, object]) -> str:
    return f"{title}({', '.join(f'{name}={value}' for name, value in fields.items())})"


def summary_html(title: str, fields: dict[str, object]) -> str:
    return html_table([list(fields), list(fields.values())], title)


class Summary:
    """Prints the fields of `_summary`."""

    def _summary(self) -> dict[str, object]:
        raise NotImplementedError

    def __repr__(self) -> str:
        # A tree map may have put anything in place of the arrays, such as their shapes.
        intact = all(hasattr(x, "dtype") for x in jax.tree.leaves(self))
        return summary_text(type(self).__name__, self._summary() if intact else vars(self))

    def _repr_html_(self) -> str:
        return summary_html(type(self).__name__, self._summary())
