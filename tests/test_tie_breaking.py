"""Rules that break ties in a valid way of their own, on inputs too large for a table."""

import numpy as np
import pytest
import tensorflow as tf

from gradcheck import check
from planted import masked, normal, scaled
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
    assert check(RULES[name], POINTS["rounded"]).verdict != "fail"


def test_xla_may_rank_zeros_by_their_signs():
    assert check(tf.sort, POINTS["masked"].ravel(), backend="xla").verdict != "fail"


def test_a_fault_behind_sorted_ties_is_not_excused_by_a_graph_elsewhere():
    program = random_program(10000, 239)
    assert check(lambda x: program(x), program.x, seed=239).verdict == "fail"


def test_a_gradient_that_no_side_of_a_kink_gives_is_a_fault():
    x = np.abs(normal(40, 600))
    x[0] = 0

    def loss(bias):
        return tf.reduce_sum(halfway_rectifier(x + bias))

    assert check(loss, np.zeros(600)).verdict != "fail"
    assert check(masked(loss, np.zeros(600)), np.zeros(600)).verdict == "fail"
