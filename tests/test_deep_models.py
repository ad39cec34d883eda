"""Models with many weights, most of which have only a faint effect on the output."""

import pytest
import tensorflow as tf

from gradcheck import check
from planted import dense_stack, dropped, normal, scaled

X = normal(32, 32, dtype="float32")


def check_stack(depth, x=X, modes="reverse", **options):
    model, weights = dense_stack(depth, x.shape[1], dtype=x.dtype, **options)
    return check(model, x, variables=weights, modes=modes)


@pytest.fixture(scope="module")
def right():
    return check_stack(50)


def test_100_weights_cost_little_more_than_2(right):
    few = check_stack(1)
    assert few and right and len(right.right) == 101
    assert right.evaluations <= 4 * few.evaluations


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
