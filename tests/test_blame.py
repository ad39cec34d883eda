import keras
import numpy as np
import pytest
import tensorflow as tf

from gradcheck import blame
from planted import normal

X = normal(3, 4)


@tf.custom_gradient
def bad_tanh(x):
    return tf.tanh(x), lambda dy: dy * (1 - tf.tanh(x))


@tf.custom_gradient
def good_square(x):
    return x * x, lambda dy: 2 * x * dy


class Bad(keras.layers.Layer):
    def call(self, x):
        return bad_tanh(x)


class Detaching(keras.layers.Layer):
    def call(self, x):
        return x * tf.stop_gradient(x)


def dense(k):
    start = keras.initializers.Orthogonal(seed=k)
    return keras.layers.Dense(4, "tanh", kernel_initializer=start, dtype="float64")


def names(result):
    return sorted(culprit.name for culprit in result.culprits)


@pytest.mark.parametrize(("depth", "bad"), [(50, [23]), (8, [2, 6])])
def test_bad_layers_among_many(depth, bad):
    model = keras.Sequential(
        [Bad(name=f"bad{k}", dtype="float64") if k in bad else dense(k) for k in range(depth)]
    )
    result = blame(model, X)
    assert result.verdict == "fail" and names(result) == sorted(f"bad{k}" for k in bad)
    assert result.culprits[0].source.startswith(f"{__file__}:") and "bad_tanh" in str(result)


def test_nested_functional_and_subclassed_models_with_skips():
    class Outer(keras.Model):
        def __init__(self, inner):
            super().__init__(dtype="float64")
            self.inner, self.last = inner, dense(9)

        def call(self, x):
            return self.last(self.inner(x) + x)

    start = keras.Input((4,), dtype="float64")
    branch = keras.Sequential([dense(1), Detaching(name="detaching", dtype="float64"), dense(2)])
    model = Outer(keras.Model(start, keras.layers.Add(dtype="float64")([branch(start), start])))
    assert names(blame(model, X)) == ["detaching"]


def test_a_custom_gradient_in_a_plain_function():
    (culprit,) = blame(lambda x: tf.sin(bad_tanh(good_square(x) + 1)), X).culprits
    line = bad_tanh.__wrapped__.__code__.co_firstlineno
    assert (culprit.name, culprit.source) == ("bad_tanh", f"{__file__}:{line}")


def test_inside_a_tf_function_and_on_a_weight():
    weight = tf.Variable(normal(4))
    assert names(blame(tf.function(lambda x: x * bad_tanh(weight + 1), autograph=False), X)) == [
        "bad_tanh"
    ]


def test_an_op():
    result = blame(
        lambda u: tf.sin(tf.tensor_scatter_nd_update(np.zeros(2), [[0], [0]], u * u)), normal(2)
    )
    assert names(result) == ["TensorScatterUpdate"]


def test_what_is_wrong_alone_but_right_in_place_is_not_named():
    def fn(x):
        variance = tf.nn.moments(x, [0])[1]  # stops the gradient of the mean
        factor = tf.linalg.cholesky(x @ tf.transpose(x) + np.eye(3))
        return tf.reduce_logsumexp(factor) + bad_tanh(variance)

    assert names(blame(fn, X)) == ["bad_tanh"]


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x: tf.sin(tf.where(x < 1, x, tf.math.log(2 * x))), "Log"),
        (lambda x: tf.sin(tf.sqrt(tf.reduce_sum(x * x))), "Sqrt"),
    ],
)
def test_where_nan_first_appears(fn, op):
    assert names(blame(fn, np.zeros(2))) == [op]


def test_a_right_model_has_no_culprits():
    norm = keras.layers.BatchNormalization(dtype="float64")
    result = blame(keras.Sequential([dense(0), norm, dense(1)]), X, kwargs={"training": True})
    assert result and result.culprits == [] and not norm.moving_mean.numpy().any()


@pytest.mark.parametrize("seed", [13, 46])  # at which two weights of three bits are opposite
def test_a_fault_behind_two_equal_outputs(seed):
    result = blame(lambda x: tf.tile(bad_tanh(x), [2]), normal(1), seed=seed)
    assert names(result) == ["bad_tanh"]
