"""Stores the tables of the smaller benchmarks, for the performance pages."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.markdown import table

STUDIES = Path(__file__).with_name("studies.json")


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--record", action="store_true", help="store the figures in studies.json")
    return found


def stored() -> dict[str, Any]:
    return json.loads(STUDIES.read_text()) if STUDIES.exists() else {}


def report(options: argparse.Namespace, study: str, header: list[str], rows: list[list[Any]]) -> None:
    """Prints rows, and if asked, stores them in place of those with the same first cell."""
    print(table(header, rows), flush=True)
    if options.record:
        studies, fresh = stored(), {row[0] for row in rows}
        kept = [row for row in studies.get(study, {}).get("rows", []) if row[0] not in fresh]
        rounded = [[float(f"{x:.4g}") if isinstance(x, float) else x for x in row] for row in rows]
        studies[study] = {"header": header, "rows": kept + rounded}
        STUDIES.write_text(json.dumps(studies, indent=1, ensure_ascii=False) + "\n")


def tables() -> dict[str, str]:
    return {name: table(**study) for name, study in stored().items()}
