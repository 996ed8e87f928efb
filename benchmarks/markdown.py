"""Tables for the performance page."""

from collections.abc import Iterable
from typing import Any


def number(x: float) -> str:
    return f"{float(f'{x:.3g}'):g}"


def marked(text: str, missed: bool) -> str:
    return f"**{text}**" if missed else text


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(items: Iterable[Any]) -> str:
        return "| " + " | ".join(number(x) if isinstance(x, float) else str(x) for x in items) + " |"

    header = list(header)
    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])
