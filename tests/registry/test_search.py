import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gradcheck
from gradcheck import UsageError, array, indices, mask, search
from planted import layer_norm, steeper, with_backward

UNARY = """
    abs sqrt log exp square sin cos tan tanh sigmoid softplus erf reciprocal rsqrt log1p expm1
    asinh atan sign floor round cumsum cumprod reduce_max reduce_min reduce_sum reduce_mean
    reduce_prod reduce_logsumexp softmax log_softmax l2_normalize
"""


RIGHT = {
    **{name: (getattr(tf.math, name), [array("n")]) for name in UNARY.split()},
    **{
        name: (getattr(tf.nn, name), [array("n")])
        for name in ["relu", "relu6", "elu", "leaky_relu", "gelu"]
    },
    **{
        name: (getattr(tf, name), [array("n")] * 2)
        for name in ["maximum", "minimum", "divide", "atan2"]
    },
    "sort": (tf.sort, [array("n")]),
    "median": (lambda x: tf.sort(x)[2], [array(5)]),
    "norm": (tf.norm, [array("n")]),
    "layer_norm": (layer_norm, [array((1, 3))]),
    "matmul": (tf.matmul, [array("m n"), array("n 1")]),
    "gather": (tf.gather, [array("n"), indices("k", below="n")]),
    "where": (tf.where, [mask("n"), array("n"), array("n|1")]),
    "cholesky": (tf.linalg.cholesky, [array((2, 2), structure="positive_definite")]),
    "complex_exp": (tf.exp, [array(2, complex=True)]),
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.one_in(3)
def test_no_false_alarm(name):
    assert search(*RIGHT[name])


def wrong_where(condition):
    """The identity, with a gradient that is doubled wherever `condition(x)` holds."""
    return with_backward(tf.identity, lambda pull, dy, x: dy * (1 + tf.cast(condition(x), x.dtype)))


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x == 0,
        lambda x: tf.reduce_sum(tf.cast(x == 0, tf.int32)) == 2,
        lambda x: x == -0.5,
        lambda x: tf.size(tf.unique(x).y) < tf.size(x),
        lambda x: tf.size(x) == 1,
        lambda x: tf.abs(x) > 1e4,
        lambda x: (x != 0) & (tf.abs(x) < 1e-5),
    ],
    ids=["zero", "two_zeros", "half", "tie", "size_one", "large", "small"],
)
def test_special_points_are_visited(condition):
    assert search(wrong_where(condition), [array("n")]).verdict == "fail"


def test_an_empty_axis_is_visited():
    result = search(lambda x, w: x + w * tf.reduce_mean(x), [array("b 2"), array(2)])
    assert result.verdict == "fail" and result.args[0].shape == (0, 2)


def test_repeated_indices_are_drawn():
    specs = [array("n"), indices("k 1", below="n"), array("k")]
    assert search(tf.tensor_scatter_nd_update, specs).verdict == "fail"
    specs[1] = indices("k 1", below="n", repeats=False)
    assert search(tf.tensor_scatter_nd_update, specs)


def test_a_failure_is_shrunk_and_repeatable():
    first, second = (search(wrong_where(lambda x: x > 0), [array("b n")], seed=3) for _ in range(2))
    assert first.args[0].size == 1
    if hypothesis.__version_info__ >= (6, 179):  # how round it gets is up to Hypothesis's draws
        assert first.args[0] * 2 % 1 == 0
    assert first == second and first.args[0] == second.args[0]


def test_the_domain_is_kept():
    assert search(wrong_where(lambda x: (x < 1) | (x > 2)), [array("n", low=1, high=2)])


def test_a_hypothesis_strategy():
    examples = st.tuples(arrays(np.float64, 2, elements=st.integers(-3, 3)))
    assert search(tf.sin, examples, dtype="float32").dtype == "float32"
    assert search(wrong_where(lambda x: x == 3), examples).verdict == "fail"


def test_nan_on_a_kink_fails_and_an_infinite_slope_is_a_notice():
    assert search(lambda x: tf.sqrt(tf.reduce_sum(x * x)), [array(2)]).verdict == "fail"
    result = search(tf.sqrt, [array(2, low=0)])
    assert result and "notice: autodiff is not finite" in str(result)


def test_a_search_that_judged_nearly_nothing_is_inconclusive():
    assert search(lambda x: tf.math.log(-1 - x * x), [array(2)]).reason_code == "non_finite"


def test_a_function_that_always_raises_raises():
    with pytest.raises(ZeroDivisionError):
        search(lambda x: 1 / 0, [array(2)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: array("b -1"), "size '-1'"),
        (lambda: array(2, low=1, high=0), "not below"),
        (lambda: array("m n", structure="symmetric"), "not square"),
        (lambda: search(tf.gather, [array("n"), indices(2, below="m")]), "names no size"),
        (lambda: search(tf.sin, "n"), "inputs is a str"),
    ],
)
def test_bad_specs(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_search_does_not_swallow_a_programming_error():
    """A NameError on one branch of fn propagates, or at least keeps the search from passing."""

    def fn(x):
        if x.shape[0] == 1:
            return x * misspelled_name  # noqa: F821
        return x * x

    try:
        result = gradcheck.search(fn, [gradcheck.array("n")], examples=20)
    except NameError:
        return
    assert result.verdict != "pass"


def test_search_accepts_a_guard_on_the_domain():
    """An input that TensorFlow's own assertion rejects is outside the domain, and no failure."""

    def fn(x):
        tf.debugging.assert_less(x, tf.constant(100, x.dtype))
        return x * x

    assert gradcheck.search(fn, [gradcheck.array("n")], examples=24).verdict == "pass"


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (-1.0, "fail")])
def test_a_unit_vector_meets_each_axis_from_both_sides(factor, verdict):
    def fn(q):
        return tf.sin(steeper(q, factor) if q[1] == -1 else q)

    assert search(fn, [array((3,), structure="unit")]).verdict == verdict


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.5, "fail")])
def test_a_long_axis_meets_values_at_the_end_of_their_domain(factor, verdict):
    def fn(decay):
        remembers = len(decay) > 128 and tf.reduce_min(decay) > 0.9
        return tf.square(steeper(decay, factor) if remembers else decay)

    assert search(fn, [array("n", low=0, high=1)]).verdict == verdict


@hypothesis.settings(max_examples=1, deadline=None, database=None)
@hypothesis.given(st.floats(0.5, 1))
def test_a_search_runs_inside_a_test_of_hypothesis(scale):
    assert search(lambda x: tf.sin(scale * x), st.tuples(st.floats(0, 1).map(np.array)), examples=2)
