"""How many runs a verdict takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from costs import cost, guards, within
from gradcheck import check, compute_gradient
from inputs import normal
from planted import layer_norm, masked, scaled, spoiled_layer


def test_one_forward_pass_serves_every_row_of_a_plain_jacobian():
    calls = []

    def fn(x):
        calls.append(x)
        return tf.sin(x)

    x = normal(40)
    (analytic,), _ = compute_gradient(fn, [x])
    np.testing.assert_allclose(analytic, np.diag(np.cos(x)))
    assert len(calls) < 10


@pytest.mark.parametrize("shape, budget", [((3, 4), 25), ((512, 2048), 3)])
@guards("one difference")
def test_the_recorded_run_serves_every_backward_pass(shape, budget):
    result = check(layer_norm, normal(*shape, dtype="float32"))
    assert result and result.evaluations == 3  # to find variables, to record, and to prove
    assert within(result.runs["compare"], budget)


@guards("one direction")
def test_a_probe_that_agrees_to_rounding_needs_no_second_direction():
    x = normal(8, 512, dtype="float32")
    results = [check(layer_norm, x, seed=seed) for seed in range(8)]
    assert all(result and result.resolution < 2.5e-4 for result in results)
    assert within(cost(*results), 8 * 10)


@pytest.mark.parametrize("seed", range(8))
def test_one_direction_passes_no_faint_fault_of_a_scalar(seed):
    def loss(x):
        return tf.reduce_sum(tf.sin(x))

    x, steeper = normal(4096, dtype="float32", seed=seed), np.ones(4096, np.float32)
    steeper[:64] = 1.01
    assert check(masked(loss, steeper), x, seed=seed).verdict == "fail"
    assert check(scaled(loss, 1 + 2.5e-4), x, seed=seed).verdict == "fail"


@guards("one difference")
def test_the_rounding_of_a_costly_model_is_not_traced():
    """As in DenseNet's stem, a second batch norm all but undoes the scale of the first."""
    layers, start = keras.layers, keras.initializers.GlorotUniform(seed=0)
    first, second = (layers.BatchNormalization(epsilon=1e-5) for _ in range(2))
    model = keras.Sequential(
        [
            keras.Input((256,)),
            layers.Dense(256, kernel_initializer=start),
            *(first, layers.ReLU(), second, layers.ReLU()),
            layers.Dense(256, "tanh", kernel_initializer=start),
            layers.Dense(10, kernel_initializer=start),
        ]
    )
    x, training = normal(1024, 256, dtype="float32"), {"training": True}
    result = check(model, x, kwargs=training, seed=3)
    assert result and within(cost(result), 24)
    with spoiled_layer(first):
        assert check(model, x, kwargs=training, seed=3).verdict == "fail"
