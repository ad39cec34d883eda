"""What a check costs, as ratios within one run."""

import functools
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import keras
import tensorflow as tf

import gradcheck
from gradcheck.report.files import read_report, write_report
from peers import CHECKERS
from planted import dense_stack, dropped, layer_norm, normal, scaled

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


def residual_model(depth, dtype, wrong=None):
    layers = [
        keras.layers.Dense(32, kernel_initializer=keras.initializers.GlorotUniform(k), dtype=dtype)
        for k in range(depth)
    ]

    def model(x):
        for k, layer in enumerate(layers):
            y = layer(x)
            if k == wrong:
                y += scaled(tf.identity, 1.05)(layer.bias + 0) - layer.bias
            x += tf.tanh(y) / 4
        return x

    return gradcheck.check(model, normal(32, 32, dtype=dtype))


def plain_model(depth, dtype, wrong=None):
    spoil = {} if wrong is None else {2 * wrong + 1: scaled(tf.identity, 1.05)}
    model, weights = dense_stack(depth, 32, dtype=dtype, spoil=spoil)
    return gradcheck.check(model, normal(32, 32, dtype=dtype), variables=weights)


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
    rows = [
        (
            f"Speed-up over tf.test.compute_gradient at {SMALL}",
            times["tf.test.compute_gradient"][0] / ours[0],
            "at least 400",
        ),
        (
            f"Check over one pass at {LARGE}",
            ratio(passing, lambda t=tensor: one_pass(t)),
            "at most 25",
        ),
        ("Time at ten times that size, over that check", huge / ours[1], "at most 15"),
        ("Extra memory at that size, GB", memory * 2**30 / 1e9, "at most 1.5"),
        (
            "Evaluations of a large smooth input",
            gradcheck.check(layer_norm, large).evaluations,
            "at most 24",
        ),
        (
            "Finding one wrong element, over the passing check",
            ratio(lambda: gradcheck.check(faulty, large).findings[0], passing, 3),
            "at most 10",
        ),
    ]
    models = {"residual network": residual_model, "plain tanh stack": plain_model}
    for (kind, model), dtype in itertools.product(models.items(), ("float32", "float64")):
        few, many = model(1, dtype), model(50, dtype)
        assert few and many and model(50, dtype, wrong=5).verdict == "fail"
        rows.append(
            (
                f"Evaluations with 100 weights over 2, {kind}, {dtype}",
                many.evaluations / few.evaluations,
                "at most 4",
            )
        )
    rows.append(("Seconds to write a report of 20,000 results", report_seconds(), "under 10"))
    print("\n| Measure | Measured | Target |\n|---|---|---|")
    for what, measured, target in rows:
        print(f"| {what} | {measured:.3g} | {target} |")
