"""One body of Keras code, which test_keras_backends.py runs under each KERAS_BACKEND."""

import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import gradcheck

RNG = np.random.default_rng(0)
X, Y = (RNG.normal(size=shape).astype("float32") for shape in ((4, 3, 5), (4, 2)))
TRAINING = {"kwargs": {"training": True}}


def sine(factor):
    @ops.custom_gradient
    def sine(x):
        def rule(*args, upstream=None):
            return (args[0] if upstream is None else upstream) * ops.cos(x) * factor

        return ops.sin(x), rule

    return sine


class Sine(layers.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return sine(self.factor)(x)

    def compute_output_shape(self, shape):
        return shape


class Rounding(layers.Layer):
    def call(self, x):
        return x + ops.stop_gradient(ops.round(4 * x) / 4 - x)


def network(middle, policy="float32", recurrent=False):
    keras.utils.set_random_seed(0)
    own = {"dtype": policy}
    first = layers.Dense(6, activity_regularizer="l2")  # Keras cannot add a loss in 16 bits
    stem = [first, layers.BatchNormalization(**own)]
    head = [
        layers.Dropout(0.25, **own),
        layers.GRU(3, **own) if recurrent else layers.Flatten(**own),
        layers.Dense(2, kernel_regularizer="l2", **own),
    ]
    model = keras.Sequential([keras.Input((3, 5)), *stem, middle, *head])
    model.compile("adam", "mse", metrics=["mae"])
    return model


gradcheck.register(Sine, inputs=[gradcheck.array("n")], dtypes="float32", examples=4, contexts=[])
gradcheck.register(
    layers.LayerNormalization,
    inputs=[gradcheck.array((2, 4))],
    dtypes="float32",
    examples=0,
    contexts=[],
)


def test_a_function_of_keras_ops():
    assert gradcheck.check(ops.tanh, X).framework == keras.backend.backend()
    assert gradcheck.check(sine(1.0), X)
    assert gradcheck.check(sine(1.01), X).findings[0].cause == "scale"


@pytest.mark.parametrize(
    "policy, recurrent",
    [
        ("mixed_bfloat16", False),
        pytest.param("mixed_bfloat16", True, marks=pytest.mark.gradcheck_slow),
        pytest.param("float32", True, marks=pytest.mark.gradcheck_slow),
    ],
)
def test_a_model(policy, recurrent):
    model = network(Sine(dtype=policy), policy, recurrent)
    before = [ops.convert_to_numpy(v).copy() for v in model.variables]
    assert gradcheck.check(model, X, **TRAINING).dtype == policy.removeprefix("mixed_")
    assert gradcheck.check_train_step(model, X, Y)
    assert gradcheck.check_determinism(model, X, **TRAINING)
    np.testing.assert_equal([ops.convert_to_numpy(v) for v in model.variables], before)
    wrong = network(Sine(1.03, name="odd", dtype=policy), policy, recurrent)
    for result in (gradcheck.blame(wrong, X, **TRAINING), gradcheck.check_train_step(wrong, X, Y)):
        assert [culprit.name for culprit in result.culprits] == ["odd"]
    assert np.isfinite(model.train_on_batch(X, Y)).all()


def test_a_layer_that_the_check_builds():
    layer = layers.BatchNormalization()
    assert len(gradcheck.check(layer, X, **TRAINING).right) == 3
    assert not ops.convert_to_numpy(layer.moving_mean).any()
    assert gradcheck.check_precision(layers.Dense(3, dtype="mixed_float16"), X)


def test_intended():
    model = network(rounding := Rounding())
    assert gradcheck.check(model, X).verdict == "fail"
    for item in ("stop_gradient", rounding):
        assert gradcheck.check(model, X, intended=[item])
    surrogate = sine(-1.0)
    assert gradcheck.check(lambda x: ops.exp(surrogate(x)), X, intended=[surrogate])


def test_a_weight_that_is_assigned_before_it_is_read():
    layer = layers.SpectralNormalization(layers.Dense(2))
    result = gradcheck.blame(layer, X, **TRAINING)
    if keras.backend.backend() == "jax":  # the gradient goes on through the assignment, to a stop
        assert "spectral_normalization.py" in result.culprits[0].source
        result = gradcheck.check(layer, X, intended=["stop_gradient"], **TRAINING)
    assert result


def test_a_script(tmp_path):
    model = keras.Sequential([keras.Input((3, 5)), layers.Dense(2), Sine(2.0)])
    result = gradcheck.check(model, X, wrt=[model.layers[0]])
    ran = subprocess.run(
        [sys.executable, result.write_script(tmp_path / "a.py")], capture_output=True, text=True
    )
    true, found = (float(line.split()[-1]) for line in ran.stdout.splitlines()[-2:])
    assert found == pytest.approx(2 * true, rel=0.02), ran.stderr
