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


def timed(action, clock=time.perf_counter):
    start = clock()
    return action(), clock() - start


def seconds(action, repeats=7, clock=time.perf_counter):
    """The median, after one run to warm up unless there is only one."""
    return statistics.median(
        [timed(action, clock)[1] for _ in range(repeats + (repeats > 1))][-repeats:]
    )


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


def costs(one_pass, check, blame, spoiled, culprit, weights):
    """A right model's verdict and cost, and those of its blame once `spoiled`, as table cells.

    Time is CPU time. Memory is how far this process's peak lies above that of the plain passes.
    """
    base, tape = seconds(one_pass, 3, time.process_time), peak_memory()
    result, checking = timed(check, time.process_time)
    after_check = peak_memory()
    with spoiled:
        blamed, blaming = timed(blame, time.process_time)
    is_named = [culprit(c) for c in blamed.culprits] == [True]
    extra = [peak - tape for peak in (after_check, peak_memory())]
    return [
        f"{weights / 1e6:,.1f}",
        f"{result.verdict}, {result.resolution:.0e}",
        "none" if result.rounding is None else f"{result.rounding:.0e}",
        f"{checking / base:.0f} ({checking:.1f} s)",
        "named" if is_named else f"not named: {blamed.verdict}",
        f"{blaming / base:.0f} ({blaming:.1f} s)",
        ", ".join(f"{gigabytes:.1f}" for gigabytes in extra),
        ", ".join(f"{gigabytes * 1e9 / weights:.3g}" for gigabytes in extra)
        if weights > 2e7
        else "",
    ]


COSTS = [
    "Million weights",
    "Verdict, resolution",
    "Rounding",
    "Passes",
    "Spoiled layer",
    "Passes with blame",
    "Extra GB: check, blame",
    "Bytes a weight",
]
