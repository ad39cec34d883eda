"""Verdicts and cost on real float32 models, in eager forward-and-backward passes of each."""

import functools
import multiprocessing
import resource
import statistics
import time

import keras
import numpy as np
import tensorflow as tf
from gradcheck.suites.models import MODELS, fit_statistics, relu_stack

import gradcheck
from planted import dropped_weight, spoiled_layer


def one_pass(model, x, training=True):
    with tf.GradientTape() as tape:
        y = model(x, training=training)
    return tape.gradient(y, model.trainable_variables, y)


def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def in_passes(action, model, x, training=True):
    """Passes are timed before and after, so that a change in the machine's speed affects both."""
    base = functools.partial(one_pass, model, tf.constant(x), training)
    state = [variable.numpy() for variable in model.non_trainable_variables]
    before = [timed(base)[1] for _ in range(3)][1:]
    for variable, value in zip(model.non_trainable_variables, state, strict=True):
        variable.assign(value)
    result, seconds = timed(action)
    return result, seconds, seconds / statistics.median([*before, timed(base)[1]])


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(name, seed):
    """One row of the table. It runs in a process of its own, so that peak memory can be read."""
    model, x = MODELS[name](seed=seed)
    gradcheck.check(tf.sin, np.ones(2))
    idle = peak_memory()
    for _ in range(3):
        one_pass(model, x)
    tape = peak_memory()
    cells = [name, len(model.trainable_variables)]
    for training in (True, False):
        if not training:
            fit_statistics(model, x)
        check = functools.partial(gradcheck.check, model, x, kwargs={"training": training})
        result, seconds, passes = in_passes(check, model, x, training)
        cells += [f"{result.verdict}, {result.resolution:.0e}", f"{passes:.0f} ({seconds:.1f} s)"]
        if training:
            cells.append(
                f"{peak_memory() / tape:.1f} ({(peak_memory() - idle) / max(tape - idle, 1):.1f})"
            )
    rng, options = np.random.default_rng(seed), {"kwargs": {"training": True}}
    weighted = [layer for layer in model.layers if layer.trainable_weights]
    layer = weighted[rng.integers(len(weighted))]
    with spoiled_layer(layer):
        result, _, passes = in_passes(lambda: gradcheck.check(model, x, **options), model, x)
        cells.append(f"{result.verdict}, {passes:.0f}")
        result, _, passes = in_passes(lambda: gradcheck.blame(model, x, **options), model, x)
        named = [culprit.name for culprit in result.culprits]
        cells.append(f"{'right' if named == [layer.name] else named}, {passes:.0f}")
    with dropped_weight(layer.trainable_weights[0]):
        result, _, passes = in_passes(lambda: gradcheck.check(model, x, **options), model, x)
        cells.append(f"{result.verdict}, {passes:.0f}")
    return cells


def growth(depth, width):
    model, x = relu_stack(depth, width)
    gradcheck.check(tf.sin, np.ones(2))
    before = peak_memory()
    result, seconds, passes = in_passes(lambda: gradcheck.check(model, x), model, x)
    memory = (peak_memory() - before) / 1024
    return [depth, width, result.verdict, f"{seconds:.2f}", f"{passes:.0f}", f"{memory:.0f}"]


def train_step(name):
    model, x = MODELS[name]()
    y = np.random.default_rng(0).integers(10, size=model(x).shape[:-1])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=name == "transformer")
    model.compile(keras.optimizers.Adam(), loss)
    result, seconds, passes = in_passes(lambda: gradcheck.check_train_step(model, x, y), model, x)
    return [name, result.verdict, f"{passes:.0f} ({seconds:.1f} s)"]


def table(header, row, tasks):
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for task in tasks:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print("|", " | ".join(map(str, pool.apply(row, task))), "|", flush=True)


def run(seed):
    header = "Model, Weights, Training, Passes, Memory, Inference, Passes, 1% fault, Blame, Dropped"
    table(header.split(", "), measure, [(name, seed) for name in MODELS])
    sizes = [(25, 256), (50, 256), (100, 256), (50, 512), (50, 1024)]
    table(["Depth", "Width", "Verdict", "Seconds", "Passes", "Extra MB"], growth, sizes)
    table(["Training step", "Verdict", "Passes"], train_step, [("transformer",), ("MobileNetV2",)])
