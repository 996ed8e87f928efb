"""Executes the notebooks: `python notebooks/run.py [--save] [notebook ...]`."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(Path(__file__).parent.glob("*.ipynb")))
    parser.add_argument("--save", action="store_true", help="store the new outputs")
    options = parser.parse_args()
    for path in options.paths:
        notebook, start = nbformat.read(path, 4), time.perf_counter()
        NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True).execute()
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        if options.save:
            nbformat.write(notebook, path)
