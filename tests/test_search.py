import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gradcheck import UsageError, array, indices, mask, search
from planted import layer_norm, with_backward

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
    assert first.args[0].size == 1 and first.args[0] * 2 % 1 == 0
    assert first == second and first.args[0] == second.args[0]


def test_the_domain_is_kept():
    assert search(wrong_where(lambda x: (x < 1) | (x > 2)), [array("n", low=1, high=2)])


def test_a_hypothesis_strategy():
    examples = st.tuples(arrays(np.float64, 2, elements=st.integers(-3, 3)))
    assert search(tf.sin, examples, dtype="float32").dtype == "float32"
    assert search(wrong_where(lambda x: x == 3), examples).verdict == "fail"


def test_nan_on_a_kink_is_a_notice():
    result = search(lambda x: tf.sqrt(tf.reduce_sum(x * x)), [array(2)])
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
