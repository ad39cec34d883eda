"""Prints the tables of docs/benchmarks.md. PyTorch and JAX take part if they are installed."""

import argparse
import importlib.metadata
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the verdict set
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cost", "verdicts"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    print(
        f"{os.cpu_count()} cores;",
        {name: installed.get(name) for name in ("tensorflow", "torch", "jax")},
    )

    import cost
    import verdicts

    if options.only != "verdicts":
        cost.run()
    if options.only != "cost":
        verdicts.run(options.seeds)
