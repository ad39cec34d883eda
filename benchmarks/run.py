"""Prints the tables of docs/benchmarks.md. PyTorch and JAX take part if they are installed."""

import argparse
import importlib.metadata
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the verdict set
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

PARTS = ["cost", "release", "models", "verdicts", "programs"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--seed", type=int, default=500, help="the first; lower ones were tuned on")
    parser.add_argument("--seeds", type=int, default=3, help="of the verdict set")
    parser.add_argument("--programs", type=int, default=1000)
    options = parser.parse_args()
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = {name: installed.get(name) for name in ("tensorflow", "keras", "torch", "jax")}
    print(f"{os.cpu_count()} cores;", versions)
    arguments = {
        "cost": (),
        "release": (),
        "models": (options.seed,),
        "verdicts": (range(options.seed, options.seed + options.seeds),),
        "programs": (options.seed, options.programs),
    }
    for part in options.only or PARTS:
        importlib.import_module(part).run(*arguments[part])
