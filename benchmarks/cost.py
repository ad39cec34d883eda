"""What a check of one function costs, as ratios within one run."""

import functools
import itertools
import statistics
import time

import numpy as np
import tensorflow as tf

import gradcheck
from inputs import normal
from measuring import alone, peak_memory, seconds, table
from planted import dropped, layer_norm
from verdict_set import functions_in, variants


def one_pass(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer_norm(x)
    return tape.gradient(y, x, x)


def at_size(shape):
    gradcheck.assert_gradients(layer_norm, normal(8, 512, dtype="float32"))
    x, before = normal(*shape, dtype="float32"), peak_memory()
    base = seconds(functools.partial(one_pass, tf.constant(x)), 5, time.process_time)
    passing = seconds(lambda: gradcheck.assert_gradients(layer_norm, x), 3, time.process_time)
    extra = peak_memory() - before
    faulty = dropped(layer_norm, shape, tuple(n // 2 for n in shape))
    failing = seconds(lambda: gradcheck.check(faulty, x).findings[0], 1, time.process_time)
    return [
        shape,
        f"{passing:.2f} s",
        f"{passing / base:.0f}",
        f"{extra:.1f} GB",
        f"{failing:.2f} s",
    ]


def on_small_functions(seed):
    """Medians over the verdict set."""
    rows = []
    for function, dtype in itertools.product(functions_in("tensorflow"), ("float32", "float64")):
        x, functions = variants(function, dtype, seed)
        actions = [
            functools.partial(tf.test.compute_gradient, function.fn, [x]),
            functools.partial(gradcheck.check, function.fn, x),
            functools.partial(gradcheck.compute_gradient, function.fn, [x]),
            functools.partial(gradcheck.check, functions["scale"], x),
        ]
        actions[1]()
        theirs, *ours = (seconds(action, 1) for action in actions)
        rows.append([taken / theirs for taken in ours])
    return [f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True)]


def leak_through_numpy(seed):
    """The evaluations that it takes to fail, at twenty points."""

    def evaluations(seed):
        x = np.random.default_rng(seed).normal(size=(12, 20)).astype("float32")
        result = gradcheck.check(lambda x: tf.sin(x / x.numpy().std()), x, seed=seed)
        assert result.verdict == "fail"
        return result.evaluations

    counts = list(map(evaluations, range(seed, seed + 20)))
    return ["`sin(x / x.numpy().std())`", f"{statistics.median(counts):.0f}", max(counts)]


def run(seed):
    names = ["`check`", "`compute_gradient`", "`check` of a wrong one"]
    yield table(
        ["Small functions", *names],
        [["Time over `tf.test.compute_gradient`", *alone(on_small_functions, seed)]],
    )
    rows = (alone(at_size, shape) for shape in [(8, 512), (8, 128, 768), (80, 128, 768)])
    yield table(
        ["Float32 layer norm", "Check", "Passes", "Extra memory", "Finding one dropped entry"], rows
    )
    header = ["A leak through NumPy, 240 entries", "Median evaluations", "Most"]
    yield table(header, [alone(leak_through_numpy, seed)])
