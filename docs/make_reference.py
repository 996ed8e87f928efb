"""Writes reference.md from the docstrings."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = ("perex", "perex.stats", "perex.optim", "perex.plot", "perex.testing", "perex.linen", "perex.nnx")
INTERNAL = {"build", "of", "wide", "each", "chunk_size", "times", "zeroed", "masked", "example_bytes", "with_rows"}
INTERNAL |= {"edited", "guarded", "unguarded", "precision", "rounding_unit", "raw", "settled", "stored", "with_terms"}
INTERNAL |= {"with_deferred_mask"}


def signature(fun: Any) -> str:
    found = inspect.signature(fun)
    bare = [p.replace(annotation=p.empty) for name, p in found.parameters.items() if name != "self"]
    return str(inspect.Signature(bare))


def markdown(thing: Any) -> str:
    text, _, example = (inspect.getdoc(thing) or "").partition("\n\nExample:\n")
    text, _, args = text.partition("\n\nArgs:\n")
    args = re.sub(r"^    (\S+):", r"- `\1`:", args, flags=re.MULTILINE).replace("\n        ", "\n  ")
    return "\n\n".join(filter(None, [text, args, example and f"```pycon\n{textwrap.dedent(example)}\n```"]))


def members(cls: type) -> Iterator[str]:
    for name, member in inspect.getmembers(cls, lambda x: isinstance(x, property) or inspect.isroutine(x)):
        own = getattr(getattr(member, "fget", member), "__module__", None) or ""
        if own.startswith("perex") and member.__doc__ and name[0] != "_" and name not in INTERNAL:
            call = "" if isinstance(member, property) else signature(member)
            yield f"- `{name}{call}`: {' '.join(inspect.getdoc(member).split())}"


def sections() -> Iterator[str]:
    yield "# API reference\n\nWritten from the docstrings by `make docs`. `**options` are those of `per_example_grad`."
    for module in map(importlib.import_module, MODULES):
        yield f"## `{module.__name__}`\n\n{markdown(module)}"
        for name in module.__all__:
            thing = getattr(module, name)
            if not inspect.isclass(thing):
                yield "" if inspect.ismodule(thing) else f"### `{name}{signature(thing)}`\n\n{markdown(thing)}"
            else:
                yield f"### `{name}`\n\n{markdown(thing)}"
                yield "\n".join(members(thing))


def page() -> str:
    return "\n\n".join(filter(None, sections())) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page())
