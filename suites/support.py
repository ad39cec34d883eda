"""Helpers that the suites share."""

import numpy as np
import pytest
import tensorflow as tf

import gradcheck

BACKENDS = ("eager", "function", "graph", "xla")
FLOATS = ("float16", "bfloat16", "float32", "float64")
SEEN = "TensorFlow 2.20 and 2.22"


def known_fault(reason, versions=SEEN):
    return pytest.mark.gradcheck_known_fault(reason, versions=versions)


def uniform(*shape, dtype="float32", seed=1, low=0.0, high=1.0):
    values = np.random.default_rng(seed).uniform(low, high, shape)
    return values.astype(tf.as_dtype(dtype).as_numpy_dtype)


def expect_pass(result):
    """Skips what TensorFlow has no kernel or rule for. Otherwise only a pass will do."""
    __tracebackhide__ = True
    if result.reason_code == "unsupported":
        pytest.skip(result.reason)
    return result.raise_for_verdict()


def expect_values(op, actual, expected, **options):
    """`op` names the row of the report."""
    __tracebackhide__ = True
    return gradcheck.check_values(actual, expected, name=op, **options).raise_for_verdict()


def run(backend, fn, *args):
    """`fn` on tensors, eagerly or compiled."""
    compiled = tf.function(fn, autograph=False, jit_compile=backend == "xla")
    return (fn if backend == "eager" else compiled)(*map(tf.constant, args))


def gradients(backend, fn, args, upstream=None):
    """The gradients of `fn` to each of its arguments; "graph" takes them with `tf.gradients`."""

    def differentiate(*tensors):
        with gradcheck.AbstractGradientTape(use_tape=backend != "graph") as tape:
            tape.watch(tensors)
            outputs = fn(*tensors)
        return tape.gradient(outputs, list(tensors), upstream)

    return run(backend, differentiate, *args)
