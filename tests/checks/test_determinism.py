"""`check_determinism`."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import check_determinism
from gradcheck.adapters.tensorflow.private import op_determinism_is_on
from inputs import normal
from pairs import GAPS, STRUCTURES
from planted import with_backward

X = normal(6, 8, dtype="float32")


TRAINING = {"training": True}


def stateful_model():
    return keras.Sequential(
        [keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.BatchNormalization()]
    )


@pytest.mark.parametrize("backend", ["eager", "function", "xla"])
def test_a_stateful_model_is_deterministic(backend):
    assert check_determinism(stateful_model(), X, kwargs=TRAINING, backend=backend)


def test_global_dropout_is_not():
    result = check_determinism(lambda x: tf.nn.dropout(x, 0.5), X)
    assert {finding.kind for finding in result.findings} == {"output", "input"}


def test_one_bit_in_one_gradient_entry():
    calls = itertools.count()

    def flicker(pull, dy, x):
        bits = pull(dy).numpy().view(np.uint32)
        bits[2, 3] ^= next(calls) == 3
        return tf.constant(bits.view(np.float32))

    result = check_determinism(with_backward(tf.sin, flicker), X)
    (finding,) = result.findings
    assert (finding.input, finding.input_index, finding.wrong) == ("x", (2, 3), 1)
    assert "differ by up to" in str(result)


def test_state_and_integer_outputs_count():
    total = tf.Variable(0.0, trainable=False, name="total")

    def fn(x):
        total.assign_add(tf.random.uniform(()))
        return x, tf.random.uniform((), 0, 1 << 30, tf.int32)

    assert {finding.output for finding in check_determinism(fn, X).findings} == {
        "total",
        "output[1]",
    }
    assert total == 0


def test_a_fresh_process_has_op_determinism_on_and_this_one_does_not():
    assert check_determinism(stateful_model(), X, kwargs=TRAINING, fresh_process=True)
    refused = check_determinism(lambda x: x * tf.random.normal(()), X, fresh_process=True)
    assert refused.reason_code == "unsupported" and "seed" in refused.reason
    assert not op_determinism_is_on()


@GAPS
def test_determinism_compares_int64_exactly(gap, verdict):
    """Large integers that change between runs fail, and are not described as equal values."""
    gaps = itertools.cycle([0, gap])
    result = gradcheck.check_determinism(
        lambda x: (x * x, tf.constant(2**53 + next(gaps))), normal(3)
    )
    assert result.verdict == verdict
    assert "not the values" not in str(result)


@GAPS
@STRUCTURES
def test_determinism_compares_structure(build, gap, verdict):
    """Indices or row splits that change between runs fail."""
    shifts = itertools.cycle([0, gap])
    result = gradcheck.check_determinism(lambda x: build(tf.sin(x), next(shifts)), normal(3))
    assert result.verdict == verdict


def test_determinism_does_not_pass_on_nan():
    """Outputs that are all NaN show nothing about determinism."""
    assert gradcheck.check_determinism(tf.sqrt, np.array([1.0, 4.0])).verdict == "pass"
    assert gradcheck.check_determinism(tf.sqrt, np.array([-1.0, -4.0])).verdict != "pass"
