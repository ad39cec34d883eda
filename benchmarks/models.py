"""Verdicts and cost on Keras models, in eager float32 forward-and-backward passes of each."""

import functools

import keras
import numpy as np
import tensorflow as tf
from gradcheck.suites.models import MODELS, relu_stack

import gradcheck
from measuring import COSTS, alone, costs, peak_memory, seconds, table, timed
from planted import spoiled_layer

SETTINGS = [
    ("ResNet50", "float32", "eager"),
    ("MobileNetV2", "mixed_bfloat16", "eager"),
    ("transformer", "float32", "eager"),
    ("transformer", "mixed_float16", "function"),
    ("relu_stack", "bfloat16", "xla"),
    ("masked_lstm", "mixed_bfloat16", "eager"),
    ("unet", "float32", "eager"),
]


def one_pass(model, x):
    with tf.GradientTape() as tape:
        y = model(x, training=True)
    return tape.gradient(y, model.trainable_variables, y)


def measure(build, policy, backend, seed):
    """`build` gives a model and a batch under Keras's global policy."""
    plain, x = build()
    keras.config.set_dtype_policy(policy)
    model = plain if policy == "float32" else build()[0]
    gradcheck.check(tf.sin, np.ones(2))
    weighted = [layer for layer in model.layers if layer.trainable_weights]
    layer = weighted[np.random.default_rng(seed).integers(len(weighted))]
    options = {"kwargs": {"training": True}, "backend": backend, "seed": seed}
    return costs(
        functools.partial(one_pass, plain, tf.constant(x)),
        lambda: gradcheck.check(model, x, **options),
        lambda: gradcheck.blame(model, x, **options),
        spoiled_layer(layer, 1.02),
        lambda culprit: culprit.name == layer.name,
        model.count_params(),
    )


def named(name, seed):
    return MODELS[name](seed=seed)


def growth(depth, width):
    model, x = relu_stack(depth, width)
    gradcheck.check(tf.sin, np.ones(2))
    base, before = seconds(functools.partial(one_pass, model, tf.constant(x)), 3), peak_memory()
    result, taken = timed(lambda: gradcheck.check(model, x))
    extra = f"{1000 * (peak_memory() - before):.0f}"
    return [depth, width, result.verdict, f"{taken:.1f}", f"{taken / base:.0f}", extra]


def run(seed):
    rows = (
        [name, *setting, *alone(measure, functools.partial(named, name, seed), *setting, seed)]
        for name, *setting in SETTINGS
    )
    yield table(["Model", "Policy", "Backend", *COSTS], rows)
    rows = (alone(growth, *size) for size in [(20, 256), (200, 256), (20, 810)])
    yield table(["Depth", "Width", "Verdict", "Seconds", "Passes", "Extra MB"], rows)
