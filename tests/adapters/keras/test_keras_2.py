"""Keras 2, as `tf_keras`."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import gradcheck
from commands import python
from inputs import normal
from planted import steeper

X, TRAINING = normal(8, 3, dtype="float32"), {"training": True}


class Gate(tf_keras.layers.Layer):
    def __init__(self, factor, **options):
        super().__init__(name="gate", **options)
        self.factor = factor

    def call(self, x):
        self.add_loss(tf.reduce_mean(tf.cast(x, tf.float32) ** 2))
        return tf.tanh(steeper(x, self.factor))


def keras_2_model(factor=1.0, dtype=None):
    layers, start = tf_keras.layers, tf_keras.initializers.GlorotUniform(0)
    stack = [
        layers.Dense(4, "tanh", kernel_initializer=start, kernel_regularizer="l2", dtype=dtype),
        layers.BatchNormalization(dtype=dtype),
        layers.Dropout(0.25, dtype=dtype),
        Gate(factor, dtype=dtype),
        layers.Dense(2, kernel_initializer=start),
    ]
    model = tf_keras.Sequential(stack)
    model(X)
    return model


def test_a_keras_2_model_has_its_weights_found_and_its_state_restored():
    model = keras_2_model()
    before, result = model.get_weights(), gradcheck.check(model, X, kwargs=TRAINING)
    assert result and len(result.right) == 7
    assert gradcheck.check_contexts(model, X) and gradcheck.check_backends(model, X)
    assert gradcheck.check_determinism(model, X) and gradcheck.check_replicas(model.layers[0], X)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_keras_2_layer_is_blamed_by_name():
    result = gradcheck.blame(keras_2_model(1.05), X, kwargs=TRAINING)
    assert [(culprit.kind, culprit.name) for culprit in result.culprits] == [("layer", "gate")]


def test_a_keras_2_model_in_mixed_precision_has_a_twin():
    model = keras_2_model(dtype="mixed_float16")
    assert gradcheck.check_precision(model, X) and model.layers[0].compute_dtype == "float16"


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.2, "fail")])
@pytest.mark.parametrize("scaling", [False, True])
def test_a_keras_2_training_step(scaling, factor, verdict):
    model, optimizer = keras_2_model(factor), tf_keras.optimizers.Adam()
    wrap = tf_keras.mixed_precision.LossScaleOptimizer if scaling else lambda inner: inner
    model.compile(wrap(optimizer), "mse", metrics=["mae"])
    assert gradcheck.check_train_step(model, X, normal(8, 2)).verdict == verdict
    assert int(optimizer.iterations) == 0


def test_a_keras_2_class_is_a_factory():
    inputs = [gradcheck.array((2, 4))]
    assert gradcheck.search(tf_keras.layers.LayerNormalization, inputs, examples=2)


def test_keras_2_is_not_needed():
    program = (
        "import sys, gradcheck, numpy, tensorflow as tf; gradcheck.check(tf.sin, numpy.ones(1))"
    )
    program = "import sys; sys.modules['tf_keras'] = None; " + program
    assert python("-c", program, cwd=".").returncode == 0
