"""False alarms, misses and inconclusive results on the whole verdict set."""

import functools
import importlib
import itertools
from collections import Counter

import numpy as np

import gradcheck
from measuring import on_every_core, table, timed
from verdict_set import CAUSES, functions_in, variants

HEADER = [
    "Checker",
    "False alarms",
    "Misses",
    "Inconclusive",
    "Wrong causes",
    "Mean time for a right one: first, again",
]


def judge(task):
    """`peers` names a module whose CHECKERS are each `verdict(fn, x, seed)`."""
    framework, peers, number, dtype, seed = task
    function, counts = functions_in(framework)[number], Counter()
    x, functions = variants(function, dtype, seed, framework)

    def ours(fn, x, seed):
        result = gradcheck.check(fn, x, seed=seed, framework=framework)
        cause = result.findings[0].cause if result.findings else "unknown"
        counts["gradcheck", "causes"] += (wrong := cause not in {"unknown", *CAUSES.get(kind, ())})
        if wrong or result.verdict != ("pass" if kind == "right" else "fail"):
            print(function.name, dtype, kind, result.verdict, cause, flush=True)
        return str(result.verdict)

    checkers = {"gradcheck": ours, **importlib.import_module(peers).CHECKERS}
    for (kind, fn), name in itertools.product(functions.items(), checkers):
        with np.errstate(all="ignore"):
            verdict, taken = timed(action := functools.partial(checkers[name], fn, x, seed))
            if kind == "right":
                counts[name, "first"], counts[name, "again"] = taken, timed(action)[1]
        counts[name, kind == "right", verdict] += 1
    return counts


def compared(framework, peers, seed):
    cells = itertools.product(range(len(functions_in(framework))), ["float32", "float64"])
    tasks = [(framework, peers, *cell, seed) for cell in cells]
    counts, right = sum(on_every_core(judge, tasks), Counter()), len(tasks)
    rows = [
        [
            name,
            f"{counts[name, True, 'fail']} of {right}",
            f"{counts[name, False, 'pass']} of {right * len(CAUSES)}",
            counts[name, True, "inconclusive"] + counts[name, False, "inconclusive"],
            counts[name, "causes"] if name == "gradcheck" else "names none",
            ", ".join(f"{1000 * counts[name, run] / right:.0f} ms" for run in ("first", "again")),
        ]
        for name in ("gradcheck", *importlib.import_module(peers).CHECKERS)
    ]
    return table(HEADER, rows)


def run(seed):
    yield compared("tensorflow", "peers", seed)
