"""False alarms, misses and inconclusive results on the whole verdict set."""

import itertools
import multiprocessing
import time
from collections import Counter

import numpy as np

import gradcheck
from peers import CHECKERS, THRESHOLDS
from verdict_set import CAUSES, FUNCTIONS, variants


def judge(task):
    number, dtype, seed, with_peers = task
    x, functions = variants(FUNCTIONS[number], dtype, seed)
    counts = Counter()
    checkers = CHECKERS if with_peers else ["gradcheck"]  # the peers' Jacobians are slow
    for (kind, fn), name in itertools.product(functions.items(), checkers):
        start = time.perf_counter()
        if name == "gradcheck":
            result = gradcheck.check(fn, x, seed=seed)
            verdict, cause = str(result.verdict), result.findings and result.findings[0].cause
            wrong_cause = bool(cause) and cause not in {"unknown", *CAUSES.get(kind, ())}
            counts["wrong causes"] += wrong_cause
            if wrong_cause or verdict != ("pass" if kind == "right" else "fail"):
                print(
                    f"{FUNCTIONS[number].name}, {dtype}, seed {seed}, {kind}: {verdict}, {cause}",
                    flush=True,
                )
        else:
            with np.errstate(all="ignore"):
                verdict = CHECKERS[name](fn, x, seed)
        counts[name, kind == "right", verdict] += 1
        counts[name] += kind == "right"
        counts[name, kind == "right"] += time.perf_counter() - start
    return counts


def run(seeds):
    cells = itertools.product(range(len(FUNCTIONS)), ["float32", "float64"], seeds)
    tasks = [(*cell, cell[-1] == seeds[0]) for cell in cells]
    with multiprocessing.get_context("spawn").Pool() as pool:
        counts = sum(pool.imap_unordered(judge, tasks), Counter())
    right, wrong = len(tasks), len(tasks) * len(CAUSES)
    print(f"\n{len(FUNCTIONS)} functions, seeds {[*seeds]}: {right} right and {wrong} wrong\n")
    print("| Checker | False alarms | Misses | Inconclusive | Time for a right one | Threshold |")
    print("|---|---|---|---|---|---|")
    for name in CHECKERS:
        doubts = counts[name, True, "inconclusive"] + counts[name, False, "inconclusive"]
        cells = [name, f"{counts[name, True, 'fail']} of {counts[name]}"]
        cells += [f"{counts[name, False, 'pass']} of {counts[name] * len(CAUSES)}", doubts]
        cells += [f"{1000 * counts[name, True] / counts[name]:.0f} ms", THRESHOLDS[name]]
        print("|", " | ".join(map(str, cells)), "|")
    print(f"\nWrong causes named by gradcheck: {counts['wrong causes']}")
