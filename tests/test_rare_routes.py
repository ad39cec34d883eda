"""Routes through the numerics that ordinary functions do not take."""

import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import transformer

from gradcheck import check
from planted import (
    dense_stack,
    dropped,
    ignoring_upstream,
    masked,
    normal,
    one_wrong_entry,
    scaled,
    steeper_in_every_mode,
    with_backward,
)

WAVES = np.linspace(0, 9, 3000)[:, None]


def spectrum(x):
    return tf.sin(WAVES * x)


def through_numpy(fn, slope):
    """Its result goes past the recorder, so the real function is differenced."""

    def hidden(x):
        return tf.constant(fn(x.numpy())) + (x - tf.constant(x.numpy())) * slope(x.numpy())

    return hidden


def unrecorded(fn):
    """The same values and gradients, with no recording to be had."""

    def hidden(x):
        copy = tf.constant(x.numpy())
        return fn(copy + (x - copy))

    return hidden


def test_few_entries_with_too_many_outputs_for_a_table_are_still_moved_alone():
    x = normal(4)
    result = check(spectrum, x)
    assert result and result.exhaustive and result.resolution < 1e-6
    assert check(dropped(spectrum, (4,), 2), x).findings[0].input_index == (2,)


def test_a_kink_among_too_many_outputs_for_a_table_costs_its_own_entry():
    result = check(lambda x: spectrum(tf.abs(x)), np.array([0.3, 0.0, -1.2]))
    assert result and result.left_out == 1


def test_forward_mode_against_a_reference_finds_one_entry_of_a_large_input():
    x, options = normal(600), {"modes": ["forward"], "reference": tf.sin}
    assert check(lambda x: 2 * tf.sin(x / 2) * tf.cos(x / 2), x, **options)
    keep = np.arange(600) != 417
    result = check(lambda x: tf.where(keep, tf.sin(x), tf.stop_gradient(tf.sin(x))), x, **options)
    assert result.findings[0].input_index == (417,)


def test_a_tangent_that_is_not_finite_fails_where_the_function_is_smooth():
    x = np.array([0.0, 1.0, 2.0])
    assert check(lambda x: x**2, x, modes=["forward"])
    result = check(lambda x: tf.sqrt(x**4), x, modes=["forward"])
    assert result.findings[0].cause == "non_finite"


def test_a_fault_among_huge_constants_alone_is_found():
    x = normal(40, 30)
    x[:, :4] = -1e9 * (1 + x[:, :4] ** 2)
    assert check(tf.square, x)
    faulty = with_backward(tf.square, lambda pull, dy, x: pull(dy) * np.where(x < -1e6, 1.01, 1))
    assert check(faulty, x).findings[0].input_index[1] < 4


def test_huge_constants_do_not_drown_their_neighbours_in_a_sum():
    x = normal(40, 30)
    x[:, :4] = -1e9

    def total(x):
        return tf.reduce_sum(x * x * 1e-9 + x, 1)

    assert check(total, x)
    assert check(dropped(total, x.shape, (3, 9)), x).findings[0].input_index == (3, 9)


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


MATRIX, ROWS = normal(5, 5), normal(4, 5)
MISTAKES = {
    "transposed": (lambda v: tf.linalg.matvec(MATRIX, v), lambda dy: tf.linalg.matvec(MATRIX, dy)),
    "broadcast": (lambda v: v + ROWS, lambda dy: dy[0]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_fault_is_explained_against_a_reference_that_names_its_arguments_otherwise(cause):
    reference, backward = MISTAKES[cause]
    faulty = with_backward(reference, lambda pull, dy, x: backward(dy))
    assert [f.cause for f in check(faulty, normal(5), reference=reference).findings] == [cause]


def test_a_reference_that_is_not_finite_vouches_for_nothing():
    result = check(tf.square, np.arange(3.0), reference=lambda x: tf.sqrt(x**4))
    assert result.reason_code == "non_finite" and result.left_out == 1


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


def test_a_fault_that_no_entry_shows_alone_shows_in_all_together():
    def total(x):
        return tf.reduce_sum(tf.sin(x)) + 1e4

    x = normal(5000, dtype="float32")
    assert check(unrecorded(total), x).verdict != "fail"
    assert "together" in check(unrecorded(scaled(total, 1.01)), x).findings[0].remark


def test_many_ties_under_a_sum_with_no_recording_are_not_taken_for_such_a_fault():
    x = normal(2, 12, 12, 3, dtype="float32") * (normal(2, 12, 12, 1, seed=5) > -0.5)
    mixing = normal(12, 5, dtype="float32")

    def loss(x):
        return tf.reduce_sum(tf.sin(tf.reshape(tf.sort(x), [-1, 12]) @ mixing))

    assert check(unrecorded(loss), x.ravel()).verdict != "fail"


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
