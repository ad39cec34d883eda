"""The numerics alone, on NumPy functions whose slopes are known in closed form."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck.explain.causes import explain
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.judge import judge
from gradcheck.judge.outcome import Outcome
from gradcheck.judge.problem import Precision
from gradcheck.numerics.compare import Ruling, Slack, compare
from gradcheck.numerics.directions import Effort, Scales, signed_weights
from gradcheck.numerics.function import RealFunction
from gradcheck.numerics.layout import Layout, epsilon
from gradcheck.numerics.slopes import Differences

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


SMOOTH = {
    "sin": (np.sin, np.cos),
    "exp": (np.exp, np.exp),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "root": (lambda x: np.sqrt(1 + x * x), lambda x: x / np.sqrt(1 + x * x)),
}


dtypes, seeds = st.sampled_from(["float32", "float64"]), st.integers(0, 2**16)


class Elementwise:
    """A problem whose backward pass multiplies by `slope(x)`."""

    forward_mode = backward_draws_anew = False
    has_custom_rules = takes_cotangents = True
    safe_move = 2.0**-5

    def __init__(self, fn, slope, x):
        self.fn, self.slope, self.x, self.y = fn, slope, x, fn(x)
        self.inputs, self.outputs = (Layout([(name, x.shape, x.dtype)]) for name in "xy")
        self.precision, self.scales = Precision(epsilon(x.dtype), 0.0), Scales(self.inputs, x)
        self.function = RealFunction(fn, x, self.y, self.outputs, epsilon(x.dtype))

    def at(self, x):
        return Elementwise(self.fn, self.slope, x.astype(self.x.dtype))

    def vjp(self, cotangent):
        return (cotangent * self.slope(self.x)).astype(self.x.dtype)

    def built_in_vjp(self, cotangent):
        return None

    def rounding_estimate(self, cotangent, vector, step):
        return self.precision.eps * abs(self.vjp(cotangent) @ vector)

    def oracle(self):
        return Differences(self.function, self.scales, np.random.default_rng(0))

    def outcome(self, exhaustive):
        rng, outcome = np.random.default_rng(1), Outcome(self.inputs.blocks[0])
        cotangent = signed_weights(rng, self.x.size).astype(self.x.dtype)
        with np.errstate(all="ignore"):
            judge(Comparator(self, cotangent, Slack(), rng), [outcome], exhaustive)
            explain([outcome])
        return outcome


def point(seed, size, dtype):
    return np.random.default_rng(seed).normal(size=size).astype(dtype)


@seeded
@given(st.sampled_from(list(SMOOTH)), dtypes, seeds, st.integers(-12, 3), st.sampled_from(Effort))
def test_the_true_error_is_within_the_bound(name, dtype, seed, exponent, effort):
    (fn, slope), x = SMOOTH[name], point(seed, 4, dtype) * 2.0**exponent
    oracle = Elementwise(fn, slope, x).oracle()
    with np.errstate(all="ignore"):
        found = oracle.slopes(oracle.scales.along_entry(1), max(effort, oracle.efforts[0]))
    true = np.eye(4)[1] * slope(x.astype(float))
    assert found.smooth.all()
    # Four steps cannot see a slope that changes no digit: that is left to the longer ladders.
    seen = found.value != 0 if effort <= Effort.QUICK else slice(None)
    assert (np.abs(found.value - true) <= found.tolerance(4 * epsilon(dtype)))[seen].all()


@pytest.mark.parametrize(
    ("x", "offsets", "slopes"),
    [
        (-0.9324141, [93.21555, 1.4930935, 533.7633], [-0.00187083, -0.00887003, -0.01379739]),
        (-0.04566524, [24.192972, 0.22710985, 86.53664], [0.01132014, 0.03681238, 0.0091467]),
        (1.1142087, [493.40359, 4.5431976, 0.38325241], [-0.00076742, 0.0028156, 0.00059038]),
    ],
)
def test_fine_rounding_does_not_hide_a_coarser_staircase(x, offsets, slopes):
    def total(x):
        return (x * np.float32(slopes) + np.float32(offsets) - np.float32(offsets)).sum()[None]

    right, flipped = (
        Elementwise(total, lambda _, sign=sign: sign * sum(slopes), np.float32([x])).outcome(True)
        for sign in (1, -1)
    )
    assert right.fault is None and right.resolution < 0.02 and flipped.fault is not None


@seeded
@given(dtypes, seeds, st.sets(st.integers(0, 7), min_size=1, max_size=4))
def test_a_kink_spoils_only_its_own_entries(dtype, seed, kinks):
    x = point(seed, 8, dtype)
    x[list(kinks)] = 0
    outcome = Elementwise(lambda x: np.abs(x) + x / 2, lambda x: np.sign(x) + 0.5, x).outcome(True)
    assert outcome.ruling == Ruling.AGREES and set(np.flatnonzero(outcome.skipped)) == kinks


@seeded
@given(st.sampled_from(list(SMOOTH)), dtypes, seeds, st.booleans())
def test_an_error_as_large_as_the_resolution_is_a_fault(name, dtype, seed, exhaustive):
    (fn, slope), x = SMOOTH[name], point(seed, 12 if exhaustive else 900, dtype)
    right = Elementwise(fn, slope, x).outcome(exhaustive)
    assert right.ruling == Ruling.AGREES
    steeper = Elementwise(fn, lambda x: slope(x) * (1 + 1.2 * right.resolution), x)
    assert steeper.outcome(exhaustive).ruling == Ruling.DISAGREES


@seeded
@given(dtypes, seeds, st.integers(0, 1999))
def test_one_dropped_entry_is_located(dtype, seed, entry):
    x, kept = point(seed, 2000, dtype) / 2, np.arange(2000) != entry
    fault = Elementwise(np.exp, lambda x: np.exp(x) * kept, x).outcome(False).fault
    assert (fault.entry, fault.output, fault.cause) == (entry, entry, "missing")


@seeded
@given(seeds, st.floats(1e-9, 1e-1), st.floats(1.5, 100))
def test_doubt_costs_resolution(seed, bound, widening):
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
