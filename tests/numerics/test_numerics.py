"""The numerics alone, on NumPy functions whose slopes are known in closed form."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcheck.numerics.compare import Ruling, compare
from gradcheck.numerics.directions import Effort
from gradcheck.numerics.layout import Layout, epsilon
from numpy_problems import SMOOTH, dtypes, elementwise, point, seeded, seeds


@seeded
@given(st.sampled_from(list(SMOOTH)), dtypes, seeds, st.integers(-12, 3), st.sampled_from(Effort))
def test_the_true_error_is_within_the_bound(name, dtype, seed, exponent, effort):
    (fn, slope), x = SMOOTH[name], point(seed, 4, dtype) * 2.0**exponent
    numeric = elementwise(fn, slope, x).comparator().numeric
    with np.errstate(all="ignore"):
        found = numeric.slopes(numeric.scales.along_entry(1), max(effort, numeric.efforts[0]))
    true = np.eye(4)[1] * slope(x.astype(float))
    assert found.smooth.all()
    # Four step sizes cannot see a slope that changes no digit: that is left to the longer sweeps.
    seen = found.value != 0 if effort <= Effort.QUICK else slice(None)
    assert (np.abs(found.value - true) <= found.tolerance(4 * epsilon(dtype)))[seen].all()


@seeded
@given(seeds, st.floats(1e-9, 1e-1), st.floats(1.5, 100))
def test_a_wider_bound_costs_resolution(seed, bound, widening):
    values = point(seed, 5, "float64")
    narrow, wide = (compare(values, values, b) for b in (bound, bound * widening))
    assert wide.resolution == pytest.approx(narrow.resolution * widening)
    assert compare(values * (1 + 1.01 * wide.resolution), values, bound * widening).disagrees


@pytest.mark.parametrize(
    ("actual", "expected", "bound", "ruling"),
    [
        (1.0005, 1.0, 1e-3, Ruling.AGREES),
        (1.002, 1.0, 1e-3, Ruling.DISAGREES),
        (1.0, 1.0, 0.5, Ruling.UNRESOLVED),
        (np.nan, np.nan, 1e-3, Ruling.UNRESOLVED),
        (np.nan, 1.0, 1e-3, Ruling.DISAGREES),
        (2**53 + 1, 2**53, 0, Ruling.DISAGREES),
    ],
)
def test_the_one_rule(actual, expected, bound, ruling):
    assert compare(actual, expected, bound).ruling(1e-2) == ruling


def test_tensors_survive_the_flat_form():
    arrays = [np.float32([[1, 2]]), np.complex128([3 + 4j]), np.zeros((0, 2))]
    layout = Layout(("", a.shape, a.dtype) for a in arrays)
    np.testing.assert_equal(layout.unpack(layout.pack(arrays)), arrays)
    assert layout.magnitudes(layout.pack(arrays)).tolist() == [1, 2, 5, 5]
