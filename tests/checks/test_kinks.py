"""A kink, a tie or a jump excuses itself, and nothing else."""

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import check
from inputs import normal
from pairs import right_and_wrong
from planted import (
    dropped,
    masked,
    scaled,
    steeper,
    unrecorded,
    with_backward,
)
from random_programs import random_program

IMAGES = normal(2, 12, 12, 3, dtype="float32")


POINTS = {
    "rounded": np.round(2 * IMAGES) / 2,
    "masked": IMAGES * (normal(2, 12, 12, 1, seed=1) > -0.5),  # with zeros of both signs
}


MIXING = normal(12, 5, dtype="float32")


@tf.custom_gradient
def first_maximum(x):
    return tf.reduce_max(x, -1), lambda dy: dy[..., None] * tf.one_hot(tf.argmax(x, -1), 3)


@tf.custom_gradient
def halfway_rectifier(x):
    return tf.nn.relu(x), lambda dy: dy * (1 + tf.sign(x)) / 2


@tf.custom_gradient
def sharing_pool(x):
    def enlarged(y):
        return tf.repeat(tf.repeat(y, 2, 1), 2, 2)

    y = tf.nn.max_pool2d(x, 2, 2, "VALID")
    winners = tf.cast(x == enlarged(y), x.dtype)
    return y, lambda dy: enlarged(dy / (4 * tf.nn.avg_pool2d(winners, 2, 2, "VALID"))) * winners


@tf.custom_gradient
def unstable_sort(x):
    ranks = np.argsort(np.lexsort([-np.arange(np.size(x)), np.ravel(x)]))
    return tf.sort(tf.reshape(x, [-1])), lambda dy: tf.gather(dy, ranks.reshape(x.shape))


RULES = {
    "first_maximum": first_maximum,
    "halfway_rectifier": halfway_rectifier,
    "sharing_pool": sharing_pool,
    "unstable_sort": unstable_sort,
}


def mixed(rule):
    return lambda x: tf.reshape(rule(x), [-1, 12]) @ MIXING


@pytest.mark.parametrize("name", RULES)
def test_the_entries_beside_masked_ones_are_judged(name):
    result = check(mixed(RULES[name]), POINTS["masked"])
    assert result and result.left_out
    assert check(mixed(scaled(RULES[name], 1.01)), POINTS["masked"]).verdict == "fail"


@pytest.mark.parametrize("name", ["first_maximum", "sharing_pool"])
def test_ties_everywhere_are_no_false_alarm(name):
    assert check(RULES[name], POINTS["rounded"]).verdict == "pass"


def test_xla_may_rank_zeros_by_their_signs():
    assert check(tf.sort, POINTS["masked"].ravel(), backend="xla").verdict == "pass"


def test_a_fault_behind_sorted_ties_is_not_excused_by_a_graph_elsewhere():
    program = random_program(10000, 239)
    assert check(lambda x: program(x), program.x, seed=239).verdict == "fail"


def test_a_gradient_that_no_side_of_a_kink_gives_is_a_fault():
    x = np.abs(normal(40, 600))
    x[0] = 0

    def loss(bias):
        return tf.reduce_sum(halfway_rectifier(x + bias))

    assert check(loss, np.zeros(600)).reason_code == "kink"
    assert check(masked(loss, np.zeros(600)), np.zeros(600)).verdict == "fail"


EVEN_IN_THEIR_ORDER = {
    "median": lambda x: tf.sort(x)[:, 7],
    "midrange": lambda x: tf.reduce_max(x, 1) + tf.reduce_min(x, 1),
}


@pytest.mark.parametrize("name", EVEN_IN_THEIR_ORDER)
def test_ties_that_look_smooth_along_every_line_in_a_large_input(name):
    fn, x = EVEN_IN_THEIR_ORDER[name], np.random.default_rng(0).normal(size=(64, 15))
    x[:8] = 1
    result = check(fn, x)
    assert result and result.left_out
    assert check(scaled(fn, 1.01), x).verdict == "fail"


@right_and_wrong(3)
@pytest.mark.parametrize(
    "x", [[1.0, 2.0, 0.4, 0.7], [1.0, 2.0, 3.0]], ids=["some_integers", "all_integers"]
)
def test_a_jump_in_one_output_does_not_excuse_another(x, factor, verdict):
    """A smooth output is judged at entries where another output jumps."""
    x = np.array(x)
    factors = np.where(x == np.round(x), factor, 1.0)
    assert (
        gradcheck.check(lambda x: (tf.sin(steeper(x, factors)), tf.floor(x)), x).verdict == verdict
    )


@right_and_wrong(0)
@pytest.mark.parametrize("distance", [0, 1e-9])
def test_one_entry_near_a_kink_does_not_hide_its_row(distance, factor, verdict):
    """A row whose gradient is dropped fails, though one of its entries is at or near a kink."""
    x, factors = normal(64, 64), np.ones((64, 1))
    x[-1, 2], factors[-1] = 1 + distance, factor
    assert (
        gradcheck.check(lambda x: tf.reduce_sum(tf.abs(steeper(x, factors) - 1), -1), x).verdict
        == verdict
    )


@right_and_wrong(0)
def test_a_dropped_row_of_a_mean_absolute_value_shows_with_every_seed(factor, verdict):
    """The verdict on mean(abs(x)) with its last row's gradient dropped does not depend on the
    seed."""
    x, factors = normal(256, 128, dtype="float32"), np.ones((256, 1), "float32")
    factors[-1] = factor

    def fn(x):
        return tf.reduce_mean(tf.abs(steeper(x, factors)))

    assert [gradcheck.check(fn, x, seed=seed).verdict for seed in range(8)] == [verdict] * 8


WAVES = np.linspace(0, 9, 3000)[:, None]


def spectrum(x):
    return tf.sin(WAVES * x)


def through_numpy(fn, slope):
    """Its result goes past the recorder, so the real function is differenced."""

    def hidden(x):
        return tf.constant(fn(x.numpy())) + (x - tf.constant(x.numpy())) * slope(x.numpy())

    return hidden


def test_a_kink_among_too_many_outputs_for_a_table_costs_its_own_entry():
    result = check(lambda x: spectrum(tf.abs(x)), np.array([0.3, 0.0, -1.2]))
    assert result and result.left_out == 1


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_a_sum_over_kinks_with_no_recording_is_judged_by_its_other_entries(factor, verdict):
    x = normal(700)
    x[::7] = 0
    magnitude = through_numpy(np.abs, lambda x: factor * np.sign(x))
    result = check(lambda x: tf.reduce_sum(magnitude(x)), x)
    assert result.verdict == verdict
    assert result.left_out == 100 or verdict == "fail"


def test_a_sum_over_kinks_with_no_recording_shows_a_small_upstream_gradient_being_lost():
    def total(x):
        return tf.reduce_sum(tf.abs(x) + tf.sin(x) + 2 * x)

    x = normal(700)
    x[::7] = 0
    flushing = with_backward(total, lambda pull, dy, x: pull(tf.where(abs(dy) < 1e-3, 0 * dy, dy)))
    assert [f.cause for f in check(unrecorded(flushing), x).findings] == ["upstream"]


def with_row_maxima(x):
    return tf.reduce_sum(tf.sin(x) + 2 * x + tf.reduce_max(x, 1, keepdims=True) / 2, 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_tie_in_every_output_with_no_recording_hides_no_fault(seed):
    """A direction moves a few of the tied pairs alike, and those outputs alone are sharp."""
    x = normal(40, 30, seed=seed)
    x[:, :2] = 5
    right = check(unrecorded(with_row_maxima), x, seed=seed)
    assert right and right.left_out
    result = check(unrecorded(dropped(with_row_maxima, x.shape, (1, 4))), x, seed=seed)
    assert [finding.input_index for finding in result.findings] == [(1, 4)]


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_a_float32_sum_over_ties_with_no_recording_is_judged_by_its_other_entries(factor, verdict):
    x = normal(40, 30, dtype="float32")
    x[:20, :2] = 5
    result = check(unrecorded(scaled(lambda x: tf.reduce_sum(with_row_maxima(x)), factor)), x)
    assert result.verdict == verdict
    assert result.left_out == 40 or verdict == "fail"


RECTIFIERS = {
    "relu": (tf.nn.relu, tf.greater_equal),
    "maximum": (lambda x: tf.maximum(x, 0), tf.greater),
    "mask": (lambda x: x * tf.cast(x > 0, x.dtype), tf.greater_equal),
}


@pytest.mark.parametrize("body, passes", RECTIFIERS.values(), ids=RECTIFIERS)
def test_a_custom_rule_may_take_the_other_side_of_its_kink(body, passes):
    @tf.custom_gradient
    def rectifier(x):
        return body(x), lambda dy: dy * tf.cast(passes(x, 0), dy.dtype)

    x, mixing = normal(30, 30), normal(30, 30, seed=1)
    x[:, ::3] = 0
    result = check(lambda x: rectifier(x) @ mixing, x)
    assert result and result.left_out == 300
    assert check(lambda x: scaled(rectifier, 1.01)(x) @ mixing, x).verdict == "fail"


@pytest.mark.parametrize("seed", [1, 32])
def test_many_ties_under_a_sum_with_no_recording_are_not_taken_for_such_a_fault(seed):
    x = normal(2, 12, 12, 3, dtype="float32") * (normal(2, 12, 12, 1, seed=5) > -0.5)
    mixing = normal(12, 5, dtype="float32")

    def loss(x):
        return tf.reduce_sum(tf.sin(tf.reshape(tf.sort(x), [-1, 12]) @ mixing))

    assert check(unrecorded(loss), x.ravel(), seed=seed).verdict == "pass"
