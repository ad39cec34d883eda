"""What `check` takes, and the rules of its verdict."""

import collections
import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from costs import cost, guards, within
from gradcheck import UsageError, check
from inputs import normal
from planted import layer_norm, scaled, steeper, with_backward

BACKENDS = ["eager", "function", "graph", "xla"]


X = normal(3, 4)


def causes(result):
    assert result.verdict == "fail", result
    return {finding.input: finding.cause for finding in result.findings}


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_accepts_and_rejects(backend):
    assert check(layer_norm, X, backend=backend)
    assert causes(check(scaled(tf.sin, 1.01), X, backend=backend)) == {"x": "scale"}


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_compiled_backend_takes_the_gradient_and_traces_once(backend):
    traces = []

    def wrong_when_traced(x):
        traces.extend([] if tf.executing_eagerly() else [x])
        return tf.sin(x) if tf.executing_eagerly() else scaled(tf.sin, 2)(x)

    assert check(wrong_when_traced, X)
    assert check(wrong_when_traced, X, backend=backend).verdict == "fail"
    traces.clear()
    assert check(lambda x: traces.append(tf.executing_eagerly()) or tf.sin(x), X, backend=backend)
    assert traces.count(False) == 1


def test_python_control_flow_is_converted():
    def branch(x):
        if x[0, 0] > 0:
            return x * x
        return -x

    assert check(branch, X, backend="function")


def test_nests_keywords_integers_and_python_values():
    Pair = collections.namedtuple("Pair", "a b")

    def fn(pair, rows, keep, rate, *, extra):
        y = tf.where(keep, tf.gather(pair.a, rows) * pair.b["gain"], 0.0) * rate
        return {"y": y, "rest": [scaled(tf.exp, 2)(extra), tf.argmax(y)]}

    args = Pair(X, {"gain": normal(4)}), np.array([2, 0, 2]), X > -0.5, 0.5
    result = check(fn, args, kwargs={"extra": normal(2)})
    assert causes(result) == {"extra": "scale"} and result.findings[0].output == "output['rest'][0]"
    assert result.right == ["pair.a", "pair.b['gain']"] and result.skipped == ["rate"]
    assert check(fn, args, kwargs={"extra": normal(2)}, wrt=["pair"])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_values(dtype):
    assert check(lambda z: [tf.exp(z) * tf.math.conj(z), tf.abs(z)], normal(4, dtype=dtype))


def test_sparse_and_ragged_tensors():
    sparse = tf.SparseTensor([[0, 1], [2, 0]], normal(2), (3, 3))
    assert check(tf.sparse.sparse_dense_matmul, (sparse, X))
    assert check(tf.sin, tf.RaggedTensor.from_row_lengths(normal(4), [3, 1]))


@pytest.mark.parametrize("factor", [1, 1.001])
def test_numpy_function(factor):
    @tf.custom_gradient
    def sine(x):
        return tf.numpy_function(np.sin, [x], x.dtype), lambda dy: dy * tf.cos(x) * factor

    assert check(sine, X).verdict == ("pass" if factor == 1 else "fail")


def test_weights_of_layers_and_closures_are_checked_by_default():
    captured = tf.Variable(normal(4), name="captured")
    assert causes(check(lambda x: x * scaled(tf.sin, -1)(captured + 0), X)) == {"captured": "sign"}
    layer = keras.layers.Dense(2, "tanh", dtype="float64", name="dense")
    assert check(layer, X).right == ["inputs", "dense/kernel", "dense/bias"] and layer.built
    assert check(layer, X, wrt=[layer.bias]).right == ["dense/bias"]
    assert check(tf.sin, tf.Variable(X))


def test_a_model_that_takes_a_list():
    inputs = [keras.Input((4,)), keras.Input((4,))]
    model = keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Multiply()(inputs)))
    assert check(model, ([X, X + 1],))
    with pytest.raises(UsageError, match=r"check\(model, \(\[a, b\],\)\)"):
        check(model, [X, X + 1])


def test_empty_inputs():
    assert check(keras.layers.Dense(2), np.zeros((0, 3), np.float32))
    assert causes(
        check(lambda x, w: x + w * tf.reduce_mean(x), (np.zeros((0, 2)), np.ones(2)))
    ) == {"w": "non_finite"}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda pull, dy, x: pull(dy)[0], "shape"),
        (lambda pull, dy, x: tf.cast(pull(dy), tf.float32), "dtype"),
        (lambda pull, dy, x: pull(dy) * np.nan, "non_finite"),
        (lambda pull, dy, x: None, "missing"),
    ],
)
def test_unusable_gradients(spoil, cause):
    assert causes(check(with_backward(tf.sin, spoil), X)) == {"x": cause}


def test_no_registered_gradient_fails_only_where_there_is_a_slope():
    assert causes(check(lambda x: tf.image.resize(x, (2, 2), "area"), normal(1, 3, 3, 1))) == {
        "x": "missing"
    }
    assert check(lambda x: tf.cast(tf.cast(x, tf.int32), x.dtype), X).zero == ["x"]


def test_stop_gradient_fails_and_a_reference_excuses_it():
    def straight_through(x):
        return x + tf.stop_gradient(tf.round(x) - x)

    result = check(straight_through, X)
    assert result.verdict == "fail" and "reference=" in str(result)
    against = functools.partial(check, straight_through, X, compare_values=False)
    assert against(reference=tf.identity)
    assert causes(against(reference=lambda x: -x)) == {"x": "sign"}
    assert against(reference=tf.tanh).verdict == "fail"


def test_entries_on_a_kink_are_left_out_and_the_rest_is_judged():
    x = np.array([0.0, 1.0, -2.0, 0.0])
    result = check(tf.abs, x)
    assert result and result.left_out == 2 and "x[0], x[3]" in str(result)
    assert check(scaled(tf.abs, 1.001), x).verdict == "fail"
    assert check(tf.abs, x * 0).reason_code == "kink"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, 5, 9])
@pytest.mark.parametrize(
    "fn",
    [
        tf.reduce_max,
        tf.sort,
        lambda x: tf.sort(x)[1],
        lambda x: tf.reduce_sum(tf.math.top_k(x, 2)[0]),
    ],
    ids=["max", "sort", "second", "top_two"],
)
def test_a_tie_between_all_entries_is_a_kink(fn, size, dtype):
    result = check(fn, np.ones(size, dtype))
    assert (result.verdict, result.reason_code) == ("inconclusive", "kink")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tie_that_the_output_does_not_show_is_no_kink(dtype):
    assert check(lambda x: tf.reduce_sum(tf.math.top_k(x, 2)[0]), np.ones(2, dtype))


def test_many_kinks_in_a_large_input():
    x = np.maximum(normal(64, 64, dtype="float32"), 0)
    result = check(tf.nn.relu, x)
    assert result and result.left_out == (x == 0).sum()
    assert check(scaled(tf.nn.relu, 1.01), x).verdict == "fail"


def test_a_smooth_function_at_zero_is_judged():
    assert check(tf.sin, np.zeros(3)).left_out == 0
    assert check(scaled(tf.sin, 1.001), np.zeros(3)).verdict == "fail"


def test_nan_fails_where_the_slopes_are_finite_and_is_inconclusive_elsewhere():
    assert check(lambda x: tf.sqrt(tf.reduce_sum(x * x)), np.zeros(3)).verdict == "fail"
    assert check(tf.sqrt, np.zeros(3)).reason_code == "kink"
    assert check(tf.math.log, np.array([-1.0, 1.0])).reason_code == "non_finite"


def test_a_slope_lost_in_rounding_is_inconclusive():
    @tf.custom_gradient
    def offset_sine(x):
        return tf.constant(1e7 + np.sin(x)), lambda dy: dy * tf.cos(x)

    assert check(lambda x: 1e7 + tf.sin(x), X.astype(np.float32))  # the replay sees through it
    result = check(offset_sine, X.astype(np.float32))
    assert result.reason_code == "noise" and "float64" in result.reason


@pytest.mark.parametrize("backend", ["eager", "function"])
def test_state_is_replayed_and_left_as_it_was(backend):
    model = keras.Sequential([keras.layers.Dropout(0.3, seed=1), keras.layers.BatchNormalization()])
    x = normal(8, 3, dtype="float32")
    model(x, training=True)
    before, given = [variable.numpy() for variable in model.variables], x.copy()
    assert check(model, x, kwargs={"training": True}, backend=backend)
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    np.testing.assert_equal(x, given)


def test_state_is_restored_after_an_exception():
    counter = tf.Variable(0)

    def failing(x):
        counter.assign_add(1)
        raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        check(failing, X)
    assert counter == 0


def test_an_exception_at_a_probe_point_is_leaving_the_domain():
    def guarded_log(x):
        tf.debugging.assert_greater(x, tf.constant(1, x.dtype))
        return tf.math.log(x)

    assert check(guarded_log, np.array([1.0001, 2.0]))


def test_global_draws_are_held_and_other_randomness_is_inconclusive():
    assert check(lambda x: tf.nn.dropout(x, 0.5), X)
    assert check(lambda x: tf.nn.dropout(steeper(x, 1.01), 0.5), X).verdict == "fail"
    assert check(lambda x: x * keras.random.normal(x.shape, dtype="float64"), X)
    rng = np.random.default_rng(0)
    assert check(lambda x: x * rng.normal(size=x.shape), X).reason_code == "random"


@pytest.mark.parametrize("op_seed", [None, 7])
def test_the_global_stream_goes_on_as_if_nothing_had_run(op_seed):
    def noisy(x):
        return x * tf.random.uniform(x.shape, dtype=x.dtype, seed=op_seed)

    def draws(between):
        tf.random.set_seed(3)
        first = noisy(X)
        between()
        return first, noisy(X)

    np.testing.assert_equal(np.array(draws(lambda: check(noisy, X))), np.array(draws(lambda: None)))
    tf.random.set_seed(None)


def test_overrides_widen_the_bound():
    slightly_off = scaled(tf.sin, 1.001)
    assert not check(slightly_off, X) and not check(slightly_off, X, rtol=1e-4)
    assert check(slightly_off, X, rtol=2e-3).resolution > 2e-3
    assert check(slightly_off, X, atol=2e-3)


@guards("one difference")
def test_a_large_smooth_input_is_cheap():
    result = check(layer_norm, normal(8, 128, 768, dtype="float32"))
    assert result and within(cost(result), 12) and not result.exhaustive


@guards("grouping")
def test_many_weights_are_probed_together_and_one_bad_bias_is_caught():
    def network(depth, bad=None):
        weights = [tf.Variable(normal(24, 24, seed=k) / 25) for k in range(depth)]
        biases = [tf.Variable(normal(24, seed=k) / 5, name=f"bias{k}") for k in range(depth)]

        def forward(x):
            for k, (w, b) in enumerate(zip(weights, biases, strict=True)):
                x += tf.tanh(x @ w + (scaled(tf.identity, 1.01)(b + 0) if k == bad else b))
            return x

        return check(forward, normal(8, 24))

    small, large = network(1), network(50)
    assert small and large and within(cost(large), 4 * cost(small))
    assert list(causes(network(50, bad=31))) == ["bias31"]


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (np.arange(3), {}, "nothing to differentiate"),
        ((1.5,), {}, "Python floats"),
        (X, {"backend": "jit"}, "backend='jit'"),
        (X, {"modes": ["sideways"]}, "modes='sideways'"),
        (X, {"order": 0}, "order=0"),
        (X, {"rtol": -1}, "rtol=-1"),
        (X, {"seed": "a"}, "seed="),
        (X, {"wrt": ["y"]}, "wrt names y"),
        (np.arange(3), {"wrt": [0]}, "integer"),
        (X, {"reference": 3}, "reference"),
        ({X.item(0)}, {}, "args is a set"),
    ],
)
def test_usage_errors_name_the_argument(args, options, message):
    with pytest.raises(UsageError, match=message):
        check(lambda x: x * 2, args, **options)


def test_a_non_callable_is_refused():
    with pytest.raises(UsageError, match="not callable"):
        check(X, X)


def test_the_two_errors_are_distinct_assertions():
    assert (
        gradcheck.GradientError.__bases__
        == gradcheck.InconclusiveError.__bases__
        == (AssertionError,)
    )
    with pytest.raises(gradcheck.GradientError):
        gradcheck.assert_gradients(scaled(tf.sin, 2), X)
    with pytest.raises(gradcheck.InconclusiveError):
        gradcheck.assert_gradients(tf.abs, np.zeros(1))


def test_a_result_is_plain_repeatable_data():
    result = check(scaled(tf.sin, 2), X, seed=5)
    assert (
        pickle.loads(pickle.dumps(result))
        == result
        == check(scaled(tf.sin, 2), result.args, seed=result.seed)
    )
