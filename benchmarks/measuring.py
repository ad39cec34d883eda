"""What the parts of the benchmark share."""

import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

_SPAWN = multiprocessing.get_context("spawn")
_ONE_THREAD = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
MEMORY_CAP = 16 << 30


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def seconds(action, repeats=7):
    """The median, after one run to warm up unless there is only one."""
    return statistics.median([timed(action)[1] for _ in range(repeats + (repeats > 1))][-repeats:])


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # GB, on Linux


def _cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def alone(function, *args):
    """In a process of its own, so that its peak memory can be read."""
    with ProcessPoolExecutor(1, _SPAWN, _cap_memory) as pool:
        print(found := pool.submit(function, *args).result(), flush=True)
    return found


def on_every_core(function, tasks):
    with mock.patch.dict(os.environ, dict.fromkeys(_ONE_THREAD, "1")), _SPAWN.Pool() as pool:
        return pool.map(function, tasks, 1)


def costs(one_pass, check, blame, spoiled, culprit):
    """A right model's verdict and cost, and those of its blame once `spoiled`, as table cells.

    Memory is this process's peak over its peak after the plain passes.
    """
    base, tape = seconds(one_pass, 3), peak_memory()
    result, checking = timed(check)
    after_check = peak_memory()
    with spoiled:
        blamed, blaming = timed(blame)
    rounding = "none" if result.rounding is None else f"{result.rounding:.0e}"
    return [
        f"{result.verdict}, {result.resolution:.0e}",
        rounding,
        f"{checking / base:.0f} ({checking:.1f} s)",
        "named"
        if [culprit(c) for c in blamed.culprits] == [True]
        else f"not named: {blamed.verdict}",
        f"{blaming / base:.0f} ({blaming:.1f} s)",
        f"{after_check / tape:.1f}, {peak_memory() / tape:.1f}",
    ]


COSTS = [
    "Verdict, resolution",
    "Rounding",
    "Passes",
    "Spoiled layer",
    "Passes with blame",
    "Memory: check, blame",
]
