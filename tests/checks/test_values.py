"""`check_values`."""

import numpy as np
import pytest

import gradcheck
from gradcheck import UsageError, check_values
from inputs import normal
from pairs import GAPS, STRUCTURES, right_and_wrong

X = normal(6, 8, dtype="float32")


def test_values():
    assert check_values(
        {"a": X, "k": np.arange(3)}, {"a": X.astype(float) + 1e-7, "k": np.arange(3)}
    )
    assert check_values(X, X + 1e-3).verdict == "fail" and check_values(X, X + 1e-3, atol=2e-3)
    assert check_values(X, X[0]).findings[0].cause == "shape"
    assert check_values(X * np.nan, X).findings[0].cause == "non_finite"
    with pytest.raises(UsageError, match="same non-empty structure"):
        check_values([X], [X, X])


@GAPS
def test_values_compares_int64_exactly(gap, verdict):
    """2**53 and 2**53 + 1 are different integers."""
    assert gradcheck.check_values(np.array([2**53 + gap]), np.array([2**53])).verdict == verdict


MASK = np.float32([0, 0, 0, -1e9])


@right_and_wrong(2)
def test_a_mask_does_not_hide_wrong_values(factor, verdict):
    """Unmasked scores that are twice too large fail, beside entries of -1e9."""
    scores = normal(3, 4, dtype="float32")
    assert gradcheck.check_values(factor * scores + MASK, scores + MASK).verdict == verdict


@GAPS
@STRUCTURES
def test_values_compares_structure(build, gap, verdict):
    """The same numbers at other indices, or in other rows, are another tensor."""
    assert gradcheck.check_values(build(normal(3), gap), build(normal(3), 0)).verdict == verdict
