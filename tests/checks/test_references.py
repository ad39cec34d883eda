"""`reference=`."""

import numpy as np
import pytest
import tensorflow as tf

from gradcheck import check
from inputs import normal
from planted import (
    with_backward,
)


def test_forward_mode_against_a_reference_finds_one_entry_of_a_large_input():
    x, options = normal(600), {"modes": ["forward"], "reference": tf.sin}
    assert check(lambda x: 2 * tf.sin(x / 2) * tf.cos(x / 2), x, **options)
    keep = np.arange(600) != 417
    result = check(lambda x: tf.where(keep, tf.sin(x), tf.stop_gradient(tf.sin(x))), x, **options)
    assert result.findings[0].input_index == (417,)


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
