"""Jacobians that are too large for a table, and models with many faint weights."""

import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import transformer

from costs import cost, guards, within
from gradcheck import check
from inputs import normal
from planted import (
    dense_stack,
    dropped,
    ignoring_upstream,
    masked,
    one_wrong_entry,
    scaled,
    steeper_in_every_mode,
    unrecorded,
    with_backward,
)

X = normal(32, 32, dtype="float32")


def check_stack(depth, x=X, modes="reverse", **options):
    model, weights = dense_stack(depth, x.shape[1], dtype=x.dtype, **options)
    return check(model, x, variables=weights, modes=modes)


@pytest.fixture(scope="module")
def right():
    return check_stack(50)


@guards("grouping")
def test_100_weights_cost_little_more_than_2():
    few, right = check_stack(1), check_stack(50)
    assert few and right and len(right.right) == 101
    assert within(cost(right), 2 * cost(few))


@pytest.mark.parametrize("position", [1, 40])
def test_a_fault_as_small_as_the_resolution_is_caught(right, position):
    result = check_stack(50, spoil={position: scaled(tf.identity, 1 + right.resolution)})
    assert [finding.input for finding in result.findings] == [f"w{position}"]


def test_one_dropped_entry_of_a_faint_bias_is_found():
    (finding,) = check_stack(50, spoil={1: dropped(tf.identity, 32, 7)}).findings
    assert (finding.input, finding.input_index) == ("w1", (7,))


def test_faint_weights_are_resolved_in_forward_mode():
    assert check_stack(12, gain=0.7, modes="forward")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_deep_relu_stack_passes(dtype):
    assert check_stack(50, X.astype(dtype), activation=tf.nn.relu, gain=2**0.5).resolution <= 1e-3


def test_a_fault_is_caught_though_other_weights_are_out_of_reach():
    result = check_stack(30, gain=0.3, spoil={57: scaled(tf.identity, 1.05)})
    assert [finding.input for finding in result.findings] == ["w57"]


WAVES = np.linspace(0, 9, 3000)[:, None]


def spectrum(x):
    return tf.sin(WAVES * x)


def test_few_entries_with_too_many_outputs_for_a_table_are_still_moved_alone():
    x = normal(4)
    result = check(spectrum, x)
    assert result and result.exhaustive and result.resolution < 1e-6
    assert check(dropped(spectrum, (4,), 2), x).findings[0].input_index == (2,)


def test_a_tangent_that_is_not_finite_fails_where_the_function_is_smooth():
    x = np.array([0.0, 1.0, 2.0])
    assert check(lambda x: x**2, x, modes=["forward"])
    result = check(lambda x: tf.sqrt(x**4), x, modes=["forward"])
    assert result.findings[0].cause == "non_finite"


def test_a_wrong_border_is_found_by_probes_with_no_recording():
    inside = np.pad(np.ones((38, 38)), 1)
    (finding,) = check(unrecorded(masked(tf.sin, inside)), normal(40, 40)).findings
    assert finding.pattern.startswith("within the border")


def test_a_noisy_jacobian_is_compared_row_by_row():
    fn, x = unrecorded(lambda x: tf.nn.softmax(x) + 3), normal(12, dtype="float32")
    assert check(fn, x)
    faulty = unrecorded(one_wrong_entry(lambda x: tf.nn.softmax(x) + 3, 3, 7, 1e-4))
    assert [(f.output_index, f.input_index) for f in check(faulty, x).findings] == [((3,), (7,))]


def test_gradients_that_are_not_finite_in_many_tensors_are_all_named():
    breaking = with_backward(tf.identity, lambda pull, dy, x: dy * np.nan)
    model, weights = dense_stack(6, 12)
    result = check(lambda: breaking(model(normal(4, 12, dtype="float32"))), (), wrt=weights)
    assert {finding.cause for finding in result.findings} == {"non_finite"}
    named = " ".join([*(finding.input for finding in result.findings), *result.notes])
    assert all(weight.name.removesuffix(":0") in named for weight in weights)


def test_the_short_tensors_of_a_small_16_bit_transformer_are_resolved():
    assert check(*transformer(depth=1, width=32, dtype="mixed_float16"))


def test_a_fault_that_no_entry_shows_alone_shows_in_all_together():
    def total(x):
        return tf.reduce_sum(tf.sin(x)) + 1e4

    x = normal(5000, dtype="float32")
    assert check(unrecorded(total), x).verdict == "pass"
    assert "together" in check(unrecorded(scaled(total, 1.01)), x).findings[0].remark


def test_a_fault_is_traced_where_its_worst_entry_bends_every_output():
    x, gains = np.round(2 * normal(700)) / 2, normal(700, seed=1)
    x[:2] = 4

    def shifted(x):
        return (x + tf.reduce_max(x)) * gains

    assert check(shifted, x, seed=8)
    assert check(lambda x: shifted(steeper_in_every_mode(x, 1.05)), x, seed=8).verdict == "fail"


def test_an_ignored_upstream_gradient_shows_on_the_edge_of_the_domain():
    x = np.abs(normal(700))
    x[::7] = 0
    careless = ignoring_upstream(lambda x: tf.reduce_sum(x**2.5))
    assert [f.cause for f in check(careless, x).findings] == ["upstream"]
