"""Where a fault is, and what kind it is."""

import numpy as np
import pytest
import tensorflow as tf

from costs import cost, guards, within
from gradcheck import check
from inputs import normal
from planted import (
    dropped,
    ignoring_upstream,
    layer_norm,
    masked,
    scaled,
    unsigned_upstream,
    with_backward,
)


def finding(fn, x):
    (found,) = check(fn, x).findings
    return found


@pytest.mark.parametrize(
    ("shape", "dtype", "index", "budget"),
    [((8, 128, 768), "float64", (5, 77, 301), 60), ((64, 1024), "float32", (63, 2), 160)],
)
@guards("built-in rules")
def test_one_dropped_element_among_many(shape, dtype, index, budget):
    result = check(dropped(layer_norm, shape, index), normal(*shape, dtype=dtype))
    (found,) = result.findings
    assert (found.input_index, found.wrong, found.cause) == (index, 1, "missing")
    assert within(cost(result), budget)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("factor", "told"), [(100 / 99, True), (99 / 100, True), (1.01, False)])
def test_a_factor_near_one_is_tied_to_an_axis_only_if_it_fits(factor, told, dtype):
    found = finding(scaled(layer_norm, factor), normal(8, 100, dtype=dtype))
    assert found.cause == "scale" and ("n - 1" in found.explanation) == told


def test_the_message_gives_the_entry_both_values_and_the_right_inputs():
    def shifted(x, bias):
        return x + scaled(lambda b: tf.broadcast_to(b, (4, 6)), 0.25)(bias)

    result = check(shifted, (normal(4, 6), normal(6)))
    (found,) = result.findings
    assert found.output_index[1:] == found.input_index and found.analytic == 0.25
    assert found.numeric == pytest.approx(1, abs=found.uncertainty) and found.uncertainty < 1e-9
    for part in (
        "'bias' (6,): 6 of 6",
        "1/4 of the true value, and axis 0 has size 4",
        "right: x",
        "seed=0",
    ):
        assert part in str(result)


@pytest.mark.parametrize(
    ("shape", "wrong", "words"),
    [
        ((5, 6), np.s_[2], "one row [2, :]"),
        ((5, 6), np.s_[:, 1], "one column [:, 1]"),
        ((30,), np.s_[24:], "the last block"),
        ((40, 50), np.s_[7], "one row [7, :]"),
        ((3000,), np.s_[2944:], "the last block"),
    ],
)
def test_patterns(shape, wrong, words):
    found = finding(dropped(tf.exp, shape, wrong), normal(*shape))
    assert words in found.pattern
    assert found.explanation.startswith(f"autodiff gives zero in {words}")


@pytest.mark.parametrize("side", [6, 40])
def test_the_border(side):
    keep = np.pad(np.ones((side - 2, side - 2)), 1)
    assert "the border" in finding(masked(tf.exp, keep), normal(side, side)).pattern


MIX = normal(4, 4, seed=3)


ROWS = [0, 2, 2, 1, 0]


SMOOTH = [tf.sin, layer_norm, lambda x: tf.tanh(x @ MIX)]


def spoiled(spoil, functions=SMOOTH):
    return [with_backward(fn, spoil) for fn in functions]


def overwriting(weight):
    def spoil(pull, dy, x):
        return tf.tensor_scatter_nd_update(0 * x, np.array(ROWS)[:, None], dy) * weight(x)

    return spoil


def first_slice(pull, dy, x):
    return pull(dy * tf.one_hot(0, 3, dtype=dy.dtype)[:, None, None])


STACK = normal(3, 4, 4, seed=2)


BROADCASTING = [lambda x: x + STACK, lambda x: x * STACK, lambda x: tf.sin(STACK - x)]


MISTAKES = {
    "sign": [scaled(fn, -1) for fn in SMOOTH],
    "scale": [scaled(fn, factor) for fn, factor in zip(SMOOTH, (2, 0.25, 1.001), strict=True)],
    "missing": [scaled(fn, 0) for fn in SMOOTH],
    "non_finite": [scaled(fn, np.inf) for fn in SMOOTH],
    "shape": spoiled(lambda pull, dy, x: tf.reshape(pull(dy), [-1])),
    "upstream": [
        ignoring_upstream(tf.sin),
        unsigned_upstream(layer_norm),
        *spoiled(lambda pull, dy, x: pull(tf.clip_by_value(dy, -1, 1)), SMOOTH[2:]),
    ],
    "transposed": [
        with_backward(lambda x: x @ MIX, lambda pull, dy, x: dy @ MIX),
        with_backward(tf.transpose, lambda pull, dy, x: dy),
        with_backward(tf.cumsum, lambda pull, dy, x: tf.cumsum(dy)),
        with_backward(layer_norm, lambda pull, dy, x: tf.transpose(pull(dy))),
    ],
    "broadcast": [
        *spoiled(first_slice, BROADCASTING),
        with_backward(BROADCASTING[1], lambda pull, dy, x: dy * STACK),
    ],
    "repeated_indices": [
        with_backward(lambda x: tf.gather(x, ROWS), overwriting(tf.ones_like)),
        with_backward(lambda x: tf.gather(tf.exp(x), ROWS), overwriting(tf.exp)),
        with_backward(lambda x: tf.sin(tf.gather(x, ROWS)), overwriting(tf.cos)),
    ],
    "conjugate": spoiled(
        lambda pull, dy, x: tf.math.conj(pull(tf.math.conj(dy))), [tf.exp, tf.square, tf.linalg.inv]
    ),
}


@pytest.mark.parametrize(
    ("cause", "number"), [(cause, k) for cause in MISTAKES for k in range(len(MISTAKES[cause]))]
)
def test_causes(cause, number):
    x = normal(4, 4, dtype="complex128" if cause == "conjugate" else "float64")
    assert finding(MISTAKES[cause][number], x).cause == cause


@pytest.mark.parametrize("size", [1, 5])
def test_a_wrong_formula_has_no_named_cause(size):
    wrong = with_backward(tf.sin, lambda pull, dy, x: dy * tf.sin(x))
    assert finding(wrong, normal(size)).cause == "unknown"
