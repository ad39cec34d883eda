"""What `BlameOnNaN` adds to a healthy run."""

import statistics
import time

import keras
import numpy as np
from gradcheck.suites.models import transformer, unet

import gradcheck
from measuring import alone, table

STEPS = 30


class Epochs(keras.callbacks.Callback):
    """The first one traces the step, and is not counted."""

    def on_train_begin(self, logs=None):
        self.ends = []

    def on_epoch_end(self, epoch, logs=None):
        self.ends.append(time.perf_counter())


def overhead(build, jit, seed):
    model, x = build(seed=seed)
    x = np.concatenate([x] * STEPS)
    y = np.random.default_rng(seed).normal(size=(len(x), *model.output_shape[1:])).astype("float32")
    model.compile("adam", "mse", jit_compile=jit)

    def epoch(*callbacks):
        model.fit(x, y, len(x) // STEPS, 3, verbose=0, callbacks=[clock := Epochs(), *callbacks])
        return min(np.diff(clock.ends))

    pairs = [(epoch(), epoch(gradcheck.BlameOnNaN())) for _ in range(3)]
    plain, watched = map(statistics.median, zip(*pairs, strict=True))
    return [
        build.__name__,
        "XLA" if jit else "graph",
        f"{1000 * plain / STEPS:.0f} ms",
        f"{watched / plain - 1:+.0%}",
    ]


def run(seed):
    rows = [alone(overhead, transformer, False, seed), alone(overhead, unet, True, seed)]
    yield table(["Model", "Backend", "A step", "With `BlameOnNaN`"], rows)
