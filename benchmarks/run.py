"""Measures gradcheck, and writes the tables of docs/benchmarks.md."""

import argparse
import importlib
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/corpus"))
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

PARTS = [
    "models", "pretrained", "language_models", "programs", "verdicts", "cost", "watching",
    "training", "torch_ops", "jax_functions", "drop_ins", "keras_backends",
]  # fmt: skip


def write(part, tables):
    """Between the page's two marks for that part."""
    page = ROOT / "docs/benchmarks.md"
    marks = f"<!-- {part} -->\n", "<!-- end -->"
    pattern = re.compile(".*?".join(marks), re.DOTALL)
    page.write_text(pattern.sub(lambda _: "\n".join(tables).join(marks), page.read_text()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    for part in options.only or PARTS:
        tables = list(importlib.import_module(part).run(options.seed))
        print(*tables, sep="\n", flush=True)
        write(part, tables)
