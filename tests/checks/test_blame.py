import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import blame
from inputs import normal
from planted import steeper, with_backward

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


@tf.custom_gradient
def bad_square(x):
    return x * x, lambda dy: dy * x


@tf.custom_gradient
def roughly_times_pi(x):
    return np.pi * x, lambda dy: 3.14 * dy


@tf.custom_gradient
def straight_through(x):
    return tf.round(x), lambda dy: dy


@pytest.mark.parametrize("slack", [{"rtol": 0.01}, {"atol": 0.05}], ids=["rtol", "atol"])
def test_blame_applies_tolerances_to_the_parts(slack):
    """A part that is right within the given tolerance is no culprit."""
    assert gradcheck.blame(roughly_times_pi, normal(4), **slack).verdict == "pass"
    result = gradcheck.blame(lambda x: bad_square(roughly_times_pi(x)), normal(4), **slack)
    assert names(result) == ["bad_square"]


def test_blame_respects_the_reference():
    """A surrogate gradient that the reference shares is no culprit."""
    x = np.array([1.3, -2.2, 0.8])
    result = gradcheck.blame(
        lambda x: bad_square(straight_through(x)), x, reference=lambda x: straight_through(x) ** 2
    )
    assert result.verdict == "fail" and result.culprits
    assert "straight_through" not in names(result)


class Doubled(keras.layers.Layer):
    def call(self, x):
        return tf.sin(steeper(x, 2))


def test_blame_tells_two_layers_from_one_line_apart():
    """Two wrong layers are two culprits, though they share a name and a source line."""
    first, second = (Doubled(name="gate", dtype="float64") for _ in range(2))
    assert len(gradcheck.blame(lambda x: second(first(x)), normal(3)).culprits) == 2


def depthwise(x, kernel):
    return tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], "SAME")


@pytest.mark.parametrize(
    "op, shapes",
    [(tf.nn.bias_add, [(3, 4), (4,)]), (depthwise, [(1, 3, 3, 2), (2, 2, 2, 1)])],
    ids=["bias_add", "depthwise"],
)
def test_blame_spares_right_ops_with_default_attributes(op, shapes):
    """A right op that was called without a data_format is no culprit."""
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert names(gradcheck.blame(lambda x, w: bad_square(op(x, w)), args)) == ["bad_square"]


def test_blame_does_not_vouch_for_parts_that_it_could_not_see():
    """A fault inside a concrete function is not reported as one that no part has alone."""
    spec = tf.TensorSpec([3], tf.float64)
    concrete = tf.function(lambda x: tf.sin(bad_square(x)), autograph=False).get_concrete_function(
        spec
    )
    result = gradcheck.blame(lambda x: concrete(x) + 1, normal(3))
    assert result.verdict == "fail" and result.culprits
    assert "no part" not in str(result)


def test_a_rule_that_is_differentiated_in_a_physics_informed_loss():
    @tf.custom_gradient
    def activation(z):
        return tf.tanh(z), lambda dy: dy * tf.stop_gradient(1 - tf.tanh(z) ** 2)

    def residual(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            u = activation(3 * x)
        return tape.gradient(u, x) - u

    assert names(gradcheck.blame(residual, np.linspace(-1, 1, 4))) == ["activation"]


def shifted_log_sum(x):
    total = tf.reduce_sum(tf.exp(x - tf.stop_gradient(tf.reduce_max(x))), 1)
    return tf.math.log(total) + tf.stop_gradient(tf.reduce_max(x))


def running_log_sum(x):
    top, total = tf.stop_gradient(x[:, 0]), 0.0
    for column in tf.unstack(x, axis=1):
        higher = tf.stop_gradient(tf.maximum(top, column))
        total = total * tf.exp(top - tf.stop_gradient(higher)) + tf.exp(column - higher)
        top = higher
    return tf.math.log(total) + tf.stop_gradient(top)


@pytest.mark.parametrize("log_sum", [shifted_log_sum, running_log_sum])
def test_stops_that_undo_each_other_are_not_blamed_for_another_fault(log_sum):
    assert names(blame(lambda x: log_sum(bad_tanh(x)), X)) == ["bad_tanh"]


def test_a_harmful_stop_is_named_alone_beside_two_that_undo_each_other():
    layer = Detaching(dtype=X.dtype.name, name="detaching")
    assert names(blame(lambda x: shifted_log_sum(layer(x)), X)) == ["detaching"]


def test_stops_in_a_row_do_not_undo_each_other():
    def twice(x):
        inner = tf.stop_gradient(x)
        return tf.stop_gradient(2 * x - inner)

    assert names(blame(twice, X)) == ["StopGradient"] * 2


def test_an_input_or_a_weight_that_is_not_finite_already():
    layer, x = keras.layers.Dense(2), np.ones((1, 3), np.float32)
    assert names(gradcheck.blame(layer, x * np.nan)) == ["inputs"]
    layer.bias.assign([0, np.nan])
    assert names(gradcheck.blame(layer, x)) == [layer.bias.path]


def test_a_rule_that_scales_every_row_by_the_first_upstream_entry():
    rows = with_backward(lambda x: tf.reduce_sum(x * x, 1), lambda _, dy, x: 2 * x * dy[0])
    assert gradcheck.blame(rows, normal(4, 3)).culprits[0].cause == "upstream"
