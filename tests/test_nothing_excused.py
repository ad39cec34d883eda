"""A jump, a mask, noise or an exception must not excuse more than itself."""

import itertools
import textwrap

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from commands import python
from planted import normal, steeper
from random_programs import through_numpy
from twins import (
    EAGER_AND_FUNCTION,
    GAPS,
    outcome,
    right_and_wrong,
    scaled,
    scaled_if_traced,
    scaled_in_16_bits,
    with_backward,
)

# Exceptions in a search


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


# compute_gradient


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_compute_gradient_never_reinterprets_bits(dtype):
    """A gradient of another dtype gives its true numbers, or an error that names the dtype."""

    def fn(x):
        return with_backward(x, lambda dy: tf.cast(dy, dtype))

    try:
        (analytic,), _ = gradcheck.compute_gradient(fn, [np.array([0.5, 2.0])])
    except (ValueError, TypeError) as error:
        assert dtype != "float64" and dtype in str(error)
    else:
        np.testing.assert_allclose(analytic, np.eye(2))


# Large integers


@GAPS
def test_values_compares_int64_exactly(gap, verdict):
    """2**53 and 2**53 + 1 are different integers."""
    assert gradcheck.check_values(np.array([2**53 + gap]), np.array([2**53])).verdict == verdict


@GAPS
def test_backends_compares_int64_exactly(gap, verdict):
    """An integer output that is off by one in a traced function fails, however large it is."""

    def fn(x):
        return tf.sin(x), tf.constant(2**53 + (0 if tf.executing_eagerly() else gap), tf.int64)

    assert gradcheck.check_backends(fn, normal(3), backends=EAGER_AND_FUNCTION).verdict == verdict


@GAPS
def test_determinism_compares_int64_exactly(gap, verdict):
    """Large integers that change between runs fail, and are not described as equal values."""
    gaps = itertools.cycle([0, gap])
    result = gradcheck.check_determinism(
        lambda x: (x * x, tf.constant(2**53 + next(gaps))), normal(3)
    )
    assert result.verdict == verdict
    assert "not the values" not in str(result)


# Jumps


@right_and_wrong(3)
@pytest.mark.parametrize(
    "x", [[1.0, 2.0, 0.4, 0.7], [1.0, 2.0, 3.0]], ids=["some_integers", "all_integers"]
)
def test_a_jump_in_one_output_does_not_excuse_another(x, factor, verdict):
    """A smooth output is judged at entries where another output jumps."""
    x = np.array(x)
    factors = np.where(x == np.round(x), factor, 1.0)
    assert (
        gradcheck.check(lambda x: (tf.sin(scaled(x, factors)), tf.floor(x)), x).verdict == verdict
    )


@right_and_wrong(3)
def test_a_jump_does_not_excuse_a_whole_tensor_between_backends(factor, verdict):
    """Entries that are far from any jump are compared, though their neighbours sit on one."""
    x = np.array([1.0, 2.0, 0.3, 0.6, 2.4, -0.7])
    factors = np.where(x == np.round(x), 1.0, factor)

    def fn(x):
        return tf.sin(scaled_if_traced(x, factors)) + 10 * tf.floor(x) * x

    assert gradcheck.check_backends(fn, x, backends=EAGER_AND_FUNCTION).verdict == verdict


# Gradients that are lost in noise


@pytest.mark.parametrize("factor, forbidden", [(1, "fail"), (0, "pass")], ids=["right", "wrong"])
def test_a_slope_under_a_huge_offset_is_not_zero(factor, forbidden):
    """Where rounding hides a slope of 1, a dropped gradient does not pass as "zero within
    noise"."""
    result = gradcheck.check(lambda x: tf.sin(scaled(x, factor)) + 1e9, normal(6, dtype="float32"))
    assert result.verdict != forbidden


def test_a_cancelled_16_bit_gradient_is_not_zero():
    """A float16 gradient with the wrong sign does not pass because cancellation drowns it."""

    def fn(x):
        return (3000 * x + tf.sin(scaled_in_16_bits(x, -1))) - 3000 * x

    x = normal(6, dtype="float32")
    assert gradcheck.check_precision(tf.sin, x).verdict == "pass"
    assert gradcheck.check_precision(fn, x).verdict != "pass"


@pytest.mark.parametrize("factor, forbidden", [(1, "fail"), (-1, "pass")], ids=["right", "wrong"])
def test_an_ill_conditioned_gradient_is_not_zero_between_backends(factor, forbidden):
    """A traced gradient with the wrong sign does not pass because the input has a large offset."""

    def fn(x):
        return tf.reduce_sum((scaled_if_traced(x, factor) - 1e6) ** 2)

    x = normal(6, dtype="float32") + np.float32(1e6)
    assert gradcheck.check_backends(fn, x, backends=EAGER_AND_FUNCTION).verdict != forbidden


@pytest.mark.parametrize("check", ["check", "check_precision", "check_backends"])
def test_a_gradient_that_is_truly_zero_passes(check):
    """An input that the function does not use has a zero gradient, and that is right."""
    args = normal(4, dtype="float32"), normal(4, seed=1, dtype="float32")
    assert getattr(gradcheck, check)(lambda x, unused: tf.tanh(x), args).verdict == "pass"


# A 16-bit value that loses every digit


def test_float16_log_of_one_plus_a_tiny_number_does_not_pass():
    """An output that is all zeros in float16, and nowhere zero in float32, does not pass."""
    x = np.float32([1e-4, 2e-4, 3e-4])
    assert gradcheck.check_precision(lambda x: tf.math.log(1 + x), x).verdict != "pass"


def test_float16_logs_that_keep_their_digits_pass():
    """log1p of tiny numbers passes, and so does log(1 + x) of ordinary ones."""
    assert (
        gradcheck.check_precision(tf.math.log1p, np.float32([1e-4, 2e-4, 3e-4])).verdict == "pass"
    )
    assert (
        gradcheck.check_precision(lambda x: tf.math.log(1 + x), np.float32([0.7, 2, 5])).verdict
        == "pass"
    )


# Kinks in large inputs


@right_and_wrong(0)
@pytest.mark.parametrize("distance", [0, 1e-9])
def test_one_entry_near_a_kink_does_not_hide_its_row(distance, factor, verdict):
    """A row whose gradient is dropped fails, though one of its entries is at or near a kink."""
    x, factors = normal(64, 64), np.ones((64, 1))
    x[-1, 2], factors[-1] = 1 + distance, factor
    assert (
        gradcheck.check(lambda x: tf.reduce_sum(tf.abs(scaled(x, factors) - 1), -1), x).verdict
        == verdict
    )


@right_and_wrong(0)
def test_a_dropped_row_of_a_mean_absolute_value_shows_with_every_seed(factor, verdict):
    """The verdict on mean(abs(x)) with its last row's gradient dropped does not depend on the
    seed."""
    x, factors = normal(256, 128, dtype="float32"), np.ones((256, 1), "float32")
    factors[-1] = factor

    def fn(x):
        return tf.reduce_mean(tf.abs(scaled(x, factors)))

    assert [gradcheck.check(fn, x, seed=seed).verdict for seed in range(8)] == [verdict] * 8


# Attention masks

MASK = np.float32([0, 0, 0, -1e9])


@right_and_wrong(2)
def test_masked_logits_do_not_hide_a_wrong_gradient(factor, verdict):
    """In float64, a logit of -1e9 does not excuse the gradients of the others in its row."""
    factors = np.array([factor, 1.0, 1.0, 1.0])
    result = gradcheck.check(
        lambda logits: tf.reduce_sum(scaled(logits, factors), -1), normal(2, 4) + MASK
    )
    assert result.verdict == verdict


@right_and_wrong(2)
def test_a_mask_does_not_hide_wrong_values(factor, verdict):
    """Unmasked scores that are twice too large fail, beside entries of -1e9."""
    scores = normal(3, 4, dtype="float32")
    assert gradcheck.check_values(factor * scores + MASK, scores + MASK).verdict == verdict


@GAPS
def test_a_mask_does_not_hide_a_difference_between_backends(gap, verdict):
    """Unmasked scores that are off by 1 in a traced function fail, beside entries of -1e9."""

    def fn(x):
        return x + MASK + (0.0 if tf.executing_eagerly() else float(gap))

    result = gradcheck.check_backends(
        fn, normal(3, 4, dtype="float32"), backends=EAGER_AND_FUNCTION
    )
    assert result.verdict == verdict


@GAPS
def test_a_mask_does_not_hide_a_16_bit_error(gap, verdict):
    """Unmasked scores that are off by 1 in bfloat16 fail, beside entries of -1e9."""

    def fn(x):
        return x + tf.cast(MASK, x.dtype) + (gap if x.dtype == tf.bfloat16 else 0)

    assert (
        gradcheck.check_precision(fn, normal(3, 4, dtype="float32"), dtype="bfloat16").verdict
        == verdict
    )


# A backward pass that clips

LIMITS = [(np.inf, "pass"), (1.0, "fail"), (1000.0, "fail")]


@pytest.mark.parametrize("limit, verdict", LIMITS, ids=["right", "clipped_at_1", "clipped_at_1000"])
def test_a_clipped_upstream_gradient_shows_on_a_large_input(limit, verdict):
    """A backward pass that clips dy fails, also where a mean over many entries makes dy small."""

    def fn(x):
        return tf.reduce_mean(
            with_backward(tf.tanh(x), lambda dy: tf.clip_by_value(dy, -limit, limit))
        )

    assert gradcheck.check(fn, normal(64, 64)).verdict == verdict


# Unusual calls


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "tf_function"])
@pytest.mark.parametrize("op, verdict", [("FloorMod", "pass"), ("TruncateMod", "fail")])
def test_an_op_without_a_gradient_fails_beside_a_variable(op, verdict, traced):
    """An op with a slope and no registered gradient is a "fail", inside a tf.function as
    outside."""
    gain = tf.Variable(np.array([1.5, 0.5, 2.0]))

    def fn(x):
        return getattr(tf.raw_ops, op)(x=x * gain, y=tf.constant(7.0, tf.float64))

    assert (
        gradcheck.check(tf.function(fn) if traced else fn, np.array([0.3, 1.1, 2.4])).verdict
        == verdict
    )


def outcome_or_exception(*args):
    """`outcome` of `check`, or the name of what it raised, without a traceback of a thousand
    frames.
    """
    try:
        return outcome(gradcheck.check, *args)
    except Exception as error:
        return type(error).__name__


def test_a_cyclic_argument_is_refused():
    """A list that holds itself is a UsageError."""
    items = [normal(3)]
    items.append(items)
    assert outcome_or_exception(lambda items: tf.sin(items[0]), (items,)) == "refused"


@pytest.mark.parametrize(
    "depth, allowed", [(10, ["pass"]), (5000, ["pass", "refused"])], ids=["10", "5000"]
)
def test_a_deep_nest_is_checked_or_refused(depth, allowed):
    """A nest that is too deep to walk is a UsageError, not a RecursionError."""
    nest = []
    for _ in range(depth):
        nest = [nest]
    assert outcome_or_exception(lambda x, nest: tf.sin(x), (normal(3), nest)) in allowed


def test_longdouble_is_refused():
    """An array of a type that TensorFlow lacks is a UsageError."""
    assert outcome_or_exception(tf.sin, normal(3, dtype=np.longdouble)) == "refused"


def test_an_exhaustive_check_of_a_million_entries_is_refused(tmp_path):
    """exhaustive=True on 1,000,000 entries is a UsageError at once; the default check of them
    passes.
    """
    source = """
        import signal

        import numpy as np
        import tensorflow as tf

        import gradcheck

        x = np.random.default_rng(0).normal(size=(1000, 1000))
        print(gradcheck.check(tf.sin, x).verdict, flush=True)
        signal.alarm(10)
        try:
            gradcheck.check(tf.sin, x, exhaustive=True)
        except gradcheck.UsageError:
            signal.alarm(0)
            print("refused")
    """
    assert python("-c", textwrap.dedent(source), cwd=tmp_path).stdout.split() == ["pass", "refused"]


def test_a_mutable_hash_table_is_restored():
    """A table that fn writes to is left as it was found."""
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float64, default_value=0.0)
    keys = tf.constant([7], tf.int64)

    def fn(x):
        table.insert(keys, tf.reduce_sum(x, keepdims=True))
        return x * x

    assert gradcheck.check(fn, normal(3)).verdict == "pass"
    assert int(table.size()) == 0


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "fail"), (2, "fail")])
@pytest.mark.parametrize("where", ["beside", "through"])
def test_a_faint_input_is_not_taken_for_zero_where_float32_cannot_see_it(where, factor, verdict):
    sine = through_numpy(np.sin, tf.cos)

    def fn(x, w):
        faint = 1e-6 * tf.sin(steeper(w, factor))
        return tf.reduce_sum(tf.tanh(sine(x) + faint if where == "beside" else sine(x + faint)), 1)

    result = gradcheck.check(fn, [normal(3, 3000, dtype="float32", seed=k) for k in range(2)])
    assert result.verdict == verdict and not result.zero
