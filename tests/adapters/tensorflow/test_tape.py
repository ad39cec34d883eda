import keras
import numpy as np
import pytest
import tensorflow as tf

from gradcheck import AbstractGradientTape, UsageError


@pytest.mark.parametrize("use_tape", [True, False])
def test_several_targets_with_upstream_and_unconnected_sources(use_tape):
    @tf.function(autograph=False)
    def gradients(x, unused):
        with AbstractGradientTape(use_tape, persistent=True) as tape:
            tape.watch({"x": x, "unused": unused})
            targets = [x * x, 3 * x]
        return [
            tape.gradient(targets, {"x": x, "unused": unused}, [10.0, 1.0], unconnected)
            for unconnected in ("none", tf.UnconnectedGradients.ZERO)
        ]

    with_none, with_zero = gradients(tf.constant(2.0), tf.constant(1.0))
    assert with_none == {"x": 43, "unused": None} and with_zero == {"x": 43, "unused": 0}


@pytest.mark.parametrize("use_tape", [True, False])
def test_keras_variables(use_tape):
    weight = keras.Variable(np.float32(3), trainable=False)

    @tf.function(autograph=False)
    def gradient():
        with AbstractGradientTape(use_tape) as tape:
            tape.watch(weight)
            y = weight * weight
        return tape.gradient(y, weight)

    assert gradient() == 6


def test_a_tape_that_is_not_persistent_serves_once():
    x = tf.constant(1.0)
    with AbstractGradientTape() as tape:
        tape.watch(x)
        y = 2 * x
    assert tape.gradient(y, x) == 2
    with pytest.raises(RuntimeError):
        tape.gradient(y, x)


def test_graph_gradients_need_a_graph():
    with pytest.raises(UsageError, match="needs a graph"), AbstractGradientTape(use_tape=False):
        pass
