"""`BlameOnNaN`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import seeded

import gradcheck
from inputs import normal

X, Y = np.abs(normal(40, 3, dtype="float32")) + 0.1, normal(40, 1, dtype="float32", seed=1)


class Length(keras.layers.Layer):
    def call(self, x):
        return tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True))


class Log(keras.layers.Layer):
    def call(self, x):
        return tf.math.log(x)


def fitted(x, stack, callbacks=(), dataset=False, policy="float32", **options):
    with seeded(0):
        model = keras.Sequential([keras.Input((3,)), *stack(), keras.layers.Dense(1, dtype=policy)])
        model.compile(options.pop("optimizer", "adam"), "mse", **options)
    data = (
        [tf.data.Dataset.from_tensor_slices((x, Y[: len(x)])).batch(4)]
        if dataset
        else [x, Y[: len(x)], 4]
    )
    model.fit(*data, shuffle=False, verbose=0, callbacks=list(callbacks))
    return [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]


def logarithm():
    return [Log(name="log"), keras.layers.Dropout(0.2), keras.layers.BatchNormalization()]


@pytest.mark.parametrize(
    "options",
    [{"jit_compile": False}, {"jit_compile": True, "steps_per_execution": 4, "dataset": True}],
    ids=str,
)
def test_it_stops_undoes_the_step_and_names_the_line(options, capsys):
    x, watcher = X.copy(), gradcheck.BlameOnNaN()
    x[21] = -1
    np.testing.assert_equal(
        fitted(x, logarithm, [watcher], **options), fitted(x[:20], logarithm, **options)
    )
    (culprit,) = watcher.result.culprits
    assert (culprit.name, culprit.source) == (
        "log",
        f"{__file__}:{Log.call.__code__.co_firstlineno + 1}",
    )
    np.testing.assert_equal(watcher.batch[0], x[20:24])
    assert watcher.step == 5 and "culprit" in capsys.readouterr().out


def test_a_gradient_that_is_not_finite_under_a_finite_loss():
    x, watcher = X.copy(), gradcheck.BlameOnNaN()
    x[9] = 0
    weights = fitted(
        x, lambda: [keras.layers.Dense(2, use_bias=False), Length(name="length")], [watcher]
    )
    assert [culprit.name for culprit in watcher.result.culprits] == ["length"]
    assert all(np.isfinite(weight).all() for weight in weights)


def test_a_healthy_run_is_the_same_bit_for_bit():
    watcher = gradcheck.BlameOnNaN()
    np.testing.assert_equal(fitted(X, logarithm, [watcher]), fitted(X, logarithm))
    assert watcher.result is None


def test_a_step_that_a_loss_scale_skips_does_not_count():
    watcher = gradcheck.BlameOnNaN()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**20)
    fitted(X, list, [watcher], policy="mixed_float16", optimizer=optimizer)
    assert watcher.result is None and optimizer.dynamic_scale.numpy() < 2.0**20
