"""Verdicts, culprits and causes on random programs."""

from collections import Counter

import tensorflow as tf

import gradcheck
from measuring import on_every_core, table
from random_programs import CAUSES, VARIANTS, random_program

COUNT = 80  # of each variant
EVENTS = [
    "False alarms",
    "Misses",
    "Inconclusive",
    "Not the sole culprit",
    "Unknown causes",
    "Wrong causes",
]


def judge(task):
    tf.get_logger().setLevel("ERROR")  # each program has its own tf.functions, which it warns of
    program = random_program(*task)
    result = gradcheck.blame(lambda x: program(x), program.x, seed=task[1], time_limit=60)
    events = {
        "False alarms": not program.fault and result.verdict == "fail",
        "Misses": bool(program.fault and result),
        "Inconclusive": result.verdict == "inconclusive",
    }
    if program.fault and result.verdict == "fail":
        planted = [culprit for culprit in result.culprits if culprit.name == "planted"]
        cause = planted[0].cause if planted else "unknown"
        events["Not the sole culprit"] = len(result.culprits) > 1 or not planted
        events["Unknown causes"] = cause == "unknown"
        events["Wrong causes"] = cause not in {"unknown", *CAUSES[program.fault]}
    for event in (event for event, happened in events.items() if happened):
        found = [(culprit.name, culprit.cause) for culprit in result.culprits]
        print(task, program.x.shape, program.fault, event, result.reason_code, found, flush=True)
    return Counter(events)


def run(seed):
    tasks = [(seed, number, variant) for variant in VARIANTS for number in range(COUNT)]
    found, rows = on_every_core(judge, tasks), []
    for k, variant in enumerate(VARIANTS):
        counts = sum(found[k * COUNT : (k + 1) * COUNT], Counter())
        rows.append([variant, f"{COUNT // 2} + {COUNT // 2}", *(counts[event] for event in EVENTS)])
    yield table(["Programs", "Right + wrong", *EVENTS], rows)
