"""Verdicts, culprits and causes on random programs."""

import multiprocessing
import os
import time
from collections import Counter

import tensorflow as tf

import gradcheck
from random_programs import CAUSES, random_program


def judge(task):
    tf.get_logger().setLevel("ERROR")  # each program has its own tf.functions, which it warns of
    program = random_program(*task)
    start = time.perf_counter()
    result = gradcheck.blame(lambda x: program(x), program.x, seed=task[1])
    seconds = time.perf_counter() - start
    events = {
        "False alarms": not program.fault and result.verdict == "fail",
        "Misses": bool(program.fault and result),
        "Inconclusive": result.verdict == "inconclusive",
    }
    if program.fault and result.verdict == "fail":
        planted = [culprit for culprit in result.culprits if culprit.name == "planted"]
        cause = planted[0].cause if planted else "unknown"
        events["The planted op is not the sole culprit"] = len(result.culprits) > 1 or not planted
        events["Unknown causes"] = cause == "unknown"
        events["Wrong causes"] = cause not in {"unknown", *CAUSES[program.fault]}
    for event in (event for event, happened in events.items() if happened):
        found = [(culprit.name, culprit.cause) for culprit in result.culprits]
        print(task, program.x.shape, program.fault, event, result.reason_code, found, flush=True)
    return Counter({**events, "Seconds": seconds})


def run(seed, count):
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"  # each core has a process
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=100) as pool:
        counts = Counter()
        for each in pool.imap_unordered(judge, [(seed, number) for number in range(count)]):
            counts.update(each)
    print(
        f"\n| Of {count} random programs from seed {seed}, {count // 2} with a fault | |\n|---|---|"
    )
    for event, number in counts.items():
        print(f"| {event} | {number:.0f} |")
