"""What a check costs, as ratios within one run."""

import functools
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import gradcheck
from gradcheck.report.files import read_report, write_report
from peers import CHECKERS
from planted import dropped, layer_norm, masked, normal, scaled
from verdict_set import FUNCTIONS, variants

SMALL, LARGE, HUGE = (8, 512), (8, 128, 768), (80, 128, 768)


def seconds(action, repeats=7):
    """The median, after one run to warm up unless there is only one."""
    times = []
    for _ in range(repeats + (repeats > 1)):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-repeats:])


def one_pass(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer_norm(x)
    return tape.gradient(y, x, x)


def ratio(action, base, repeats=15):
    """Measured in turns, so that a change in the machine's speed affects both alike."""
    return statistics.median(seconds(action, 1) / seconds(base, 3) for _ in range(repeats))


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # GiB, on Linux


def huge_check():
    """In a process of its own, so that its peak memory can be read."""
    gradcheck.assert_gradients(layer_norm, normal(*SMALL, dtype="float32"))
    x = tf.random.stateless_normal(HUGE, (1, 2)).numpy()
    before = peak_memory()
    return seconds(lambda: gradcheck.assert_gradients(layer_norm, x), 3), peak_memory() - before


def on_small_functions():
    """Medians over the verdict set: `check` and `compute_gradient` over TensorFlow's, and a
    failing check over the passing one."""
    rows = []
    for function, dtype in itertools.product(FUNCTIONS, ("float32", "float64")):
        x, functions = variants(function, dtype, 0)
        actions = [
            functools.partial(tf.test.compute_gradient, function.fn, [x]),
            functools.partial(gradcheck.check, function.fn, x),
            functools.partial(gradcheck.compute_gradient, function.fn, [x]),
            functools.partial(gradcheck.check, scaled(function.fn, 1), x),
            functools.partial(gradcheck.check, functions["scale"], x),
        ]
        actions[1]()
        theirs, ours, jacobians, passing, failing = (seconds(action, 1) for action in actions)
        rows.append((ours / theirs, jacobians / theirs, failing / passing))
    return map(statistics.median, zip(*rows, strict=True))


def report_seconds(count=20_000):
    report = read_report(Path(__file__).parents[1] / "tests/data/report-format-1.json")
    entries = report["results"]
    report["results"] = [
        {**entries[k % len(entries)], "id": f"case{k}", "op": f"op{k // 8}"} for k in range(count)
    ]
    with tempfile.TemporaryDirectory() as folder:
        return seconds(lambda: write_report(report, Path(folder)), 1)


def run():
    small, large = (normal(*shape, dtype="float32") for shape in (SMALL, LARGE))
    print(f"\n| Float32 layer norm | {SMALL} | {LARGE} |\n|---|---|---|")
    times = {
        "one forward and backward pass": [
            seconds(lambda t=t: one_pass(t), 31) for t in map(tf.constant, (small, large))
        ]
    }
    verdicts = {}
    for name, checker in CHECKERS.items():
        # The others build a whole Jacobian, at once or as soon as they see a mismatch.
        linear = name in ("gradcheck", "jax check_vjp")

        def judge(x, name=name, checker=checker):
            verdicts.setdefault(name, set()).add(checker(layer_norm, x, 0))

        inputs = (small, large) if linear else (small,)
        times[name] = [seconds(lambda x=x: judge(x), 15 if linear else 1) for x in inputs]
    for name, row in times.items():
        alarm = " (false alarm)" * ("fail" in verdicts.get(name, ()))
        cells = [f"{1000 * t:,.1f} ms" for t in row] + ["not run"] * (2 - len(row))
        print(f"| {name}{alarm} | {' | '.join(cells)} |")
    ours = times["gradcheck"]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        huge, memory = pool.apply(huge_check)
    faulty = dropped(layer_norm, LARGE, (5, 77, 301))
    passing, tensor = (
        functools.partial(gradcheck.assert_gradients, layer_norm, large),
        tf.constant(large),
    )
    small_check, small_jacobians, small_failure = on_small_functions()
    theirs = functools.partial(tf.test.compute_gradient, layer_norm, [small])
    speed_up = ratio(theirs, lambda: gradcheck.assert_gradients(layer_norm, small), 3)
    kept = np.ones(LARGE, np.float32)
    twin = functools.partial(gradcheck.assert_gradients, masked(layer_norm, kept), large)
    failing = ratio(lambda: gradcheck.check(faulty, large).findings[0], twin, 3)
    rows = [
        ("`check` on small functions, over TensorFlow's checker", small_check, "at most 1"),
        ("`compute_gradient` on them, over TensorFlow's", small_jacobians, "at most 1.5"),
        ("A failing check of them, over the passing one", small_failure, "at most 3"),
        (f"Speed-up over TensorFlow's checker at {SMALL}", speed_up, "at least 1,000"),
        (f"Check over one pass at {LARGE}", ratio(passing, lambda: one_pass(tensor)), "at most 10"),
        ("Finding one wrong element there, over the passing check", failing, "at most 3"),
        ("Time at ten times that size, over that check", huge / ours[1], "about 10"),
        ("Extra memory at that size, GB", memory * 2**30 / 1e9, "at most 1.5"),
    ]
    rows.append(("Seconds to write a report of 20,000 results", report_seconds(), "under 10"))
    print("\n| Measure | Measured | Target |\n|---|---|---|")
    for what, measured, target in rows:
        print(f"| {what} | {measured:.3g} | {target} |")
