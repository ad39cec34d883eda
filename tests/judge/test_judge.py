"""The judge alone, on NumPy problems: each part must catch its fault and accept its hard case."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcheck.clock import OutOfTime
from gradcheck.explain.causes import diagnose
from gradcheck.explain.evidence import gather_evidence
from gradcheck.explain.extent import localise
from gradcheck.judge.judge import judge
from gradcheck.judge.outcome import Obstacle, Outcomes
from gradcheck.judge.reference import judge_against
from gradcheck.numerics.compare import Ruling, Slack
from numpy_problems import SMOOTH, NumpyProblem, dtypes, elementwise, point, seeded, seeds

both_ways = pytest.mark.parametrize("exhaustive", [True, False], ids=["entries", "probes"])


def explained(outcome):
    (evidence,) = gather_evidence([outcome])
    with np.errstate(all="ignore"):
        extent = localise(evidence)
        return extent, diagnose(evidence, extent)


@seeded
@given(st.sampled_from(list(SMOOTH)), dtypes, seeds, st.booleans())
def test_an_error_as_large_as_the_resolution_is_a_fault(name, dtype, seed, exhaustive):
    (fn, slope), x = SMOOTH[name], point(seed, 12 if exhaustive else 900, dtype)
    right = elementwise(fn, slope, x).outcome(exhaustive)
    assert right.ruling == Ruling.AGREES
    steeper = elementwise(fn, lambda x: slope(x) * (1 + 1.2 * right.agreement.resolution), x)
    assert steeper.outcome(exhaustive).ruling == Ruling.DISAGREES


@seeded
@given(dtypes, seeds, st.integers(0, 1999))
def test_one_dropped_entry_is_located(dtype, seed, entry):
    x, kept = point(seed, 2000, dtype) / 2, np.arange(2000) != entry
    outcome = elementwise(np.exp, lambda x: np.exp(x) * kept, x).outcome(False)
    assert (outcome.fault.entry, outcome.fault.output) == (entry, entry)
    assert explained(outcome)[1].cause == "missing"


@seeded
@given(dtypes, seeds, st.sets(st.integers(0, 7), min_size=1, max_size=4))
def test_a_kink_spoils_only_its_own_entries(dtype, seed, kinks):
    x = point(seed, 8, dtype)
    x[list(kinks)] = 0
    outcome = elementwise(lambda x: np.abs(x) + x / 2, lambda x: np.sign(x) + 0.5, x).outcome(True)
    assert outcome.ruling == Ruling.AGREES and outcome.left_out.obstacle == Obstacle.KINK
    assert set(np.flatnonzero(outcome.left_out.entries)) == kinks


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
        elementwise(total, lambda _, sign=sign: sign * sum(slopes), np.float32([x])).outcome(True)
        for sign in (1, -1)
    )
    assert right.fault is None and right.agreement.resolution < 0.02 and flipped.fault is not None


@both_ways
def test_a_maximum_may_share_a_tie_but_not_count_it_twice(exhaustive):
    def maximum(share):
        def rule(x, cotangent):
            tied = x == x.max()
            return cotangent * tied / (tied.sum() if share else 1) + cotangent * np.cos(x)

        x = np.array([2.5, 2.5, 0.3, -1.0])
        return NumpyProblem(lambda x: (x.max() + np.sin(x).sum())[None], rule, x)

    assert maximum(share=True).outcome(exhaustive).ruling == Ruling.AGREES
    assert maximum(share=False).outcome(exhaustive).fault.diagnosis.cause == "ties"


@both_ways
def test_a_nan_is_a_fault_only_where_the_slopes_are_finite(exhaustive):
    x = np.array([0.0, 1.0, 2.0])
    root = elementwise(np.sqrt, lambda x: 0.5 / np.sqrt(x), x).outcome(exhaustive)
    assert root.ruling == Ruling.UNRESOLVED and root.left_out.non_finite == Obstacle.KINK
    square = elementwise(np.square, lambda x: 2 * x**2 / x, x).outcome(exhaustive)
    assert square.fault.entry == 0 and np.isnan(square.fault.analytic)


@both_ways
def test_a_rule_that_clips_its_cotangent_is_caught(exhaustive):
    clipping = NumpyProblem(np.sin, lambda x, c: np.clip(c, -100, 100) * np.cos(x), point(0, 9))
    diagnosis = explained(clipping.outcome(exhaustive))[1]
    assert diagnosis.cause == "upstream" and "clips" in diagnosis.explanation


@both_ways
def test_a_gradient_of_zero_is_right_only_where_the_slope_is_zero_too(exhaustive):
    def of_two_tensors(gain):
        def rule(x, cotangent):
            return np.concatenate([cotangent * np.cos(x[:4]), np.zeros(4)])

        problem = NumpyProblem(lambda x: np.sin(x[:4]) + gain * x[4:], rule, point(0, 8), tensors=2)
        return problem.outcomes(exhaustive)

    used, unused = of_two_tensors(0.0)
    assert (used.zero, unused.zero) == (False, True) and unused.ruling == Ruling.AGREES
    assert [outcome.ruling for outcome in of_two_tensors(0.1)] == [Ruling.AGREES, Ruling.DISAGREES]


def test_one_wrong_tensor_among_many_is_told_from_the_others():
    x, factors = point(0, 4000), np.repeat(np.where(np.arange(40) == 17, 1.001, 1), 100)
    outcomes = elementwise(np.sin, lambda x: np.cos(x) * factors, x, tensors=40).outcomes(False)
    assert [o.block.name for o in outcomes if o.ruling != Ruling.AGREES] == ["x17"]


def test_the_built_in_rules_show_an_entry_that_is_too_faint_for_a_probe():
    x, factors = point(0, 100_000), np.where(np.arange(100_000) == 777, 1 + 1e-6, 1)

    def outcome(slope, **options):
        return elementwise(np.exp, slope, x, **options).outcome(False)

    def built_in(x, cotangent):
        return cotangent * np.exp(x)

    assert outcome(np.exp, built_in=built_in).ruling == Ruling.AGREES
    assert outcome(lambda x: np.exp(x) * factors).ruling == Ruling.AGREES
    found = outcome(lambda x: np.exp(x) * factors, built_in=built_in)
    assert found.fault.entry == 777 and explained(found)[0].count == 1


def test_built_in_rules_that_are_wrong_themselves_fail_nothing():
    problem = elementwise(np.sin, np.cos, point(0, 900), built_in=lambda x, c: 2 * c * np.cos(x))
    assert problem.outcome(False).ruling == Ruling.AGREES


def test_columns_are_compared_one_by_one_where_the_outputs_are_too_many_for_a_table():
    waves = np.linspace(0, 9, 3000)[:, None]

    def spectrum(kept):
        def rule(x, cotangent):
            return (cotangent.reshape(-1, 4) * waves * np.cos(waves * x)).sum(0) * kept

        return NumpyProblem(lambda x: np.sin(waves * x).ravel(), rule, point(0, 4)).outcome(True)

    assert spectrum(1).agreement.resolution < 1e-6
    assert spectrum(np.arange(4) != 2).fault.entry == 2


@both_ways
def test_forward_mode(exhaustive):
    def outcome(factor):
        problem = elementwise(np.sin, lambda x: factor * np.cos(x), point(0, 9), forward_mode=True)
        return problem.outcome(exhaustive)

    assert outcome(1).ruling == Ruling.AGREES and outcome(1.0001).ruling == Ruling.DISAGREES


@both_ways
def test_the_users_rtol_widens_the_bound_and_the_resolution(exhaustive):
    problem = elementwise(np.sin, lambda x: 1.001 * np.cos(x), point(0, 9))
    assert problem.outcome(exhaustive, Slack(rtol=1e-4)).ruling == Ruling.DISAGREES
    excused = problem.outcome(exhaustive, Slack(rtol=2e-3))
    assert excused.ruling == Ruling.AGREES and excused.agreement.resolution > 2e-3


@pytest.mark.parametrize("wrong", [None, 5])
def test_a_reference_gradient_takes_the_place_of_the_slope(wrong):
    """Rounding has no slope, so only the reference can show that its surrogate is right."""
    x = point(0, 9)
    own = elementwise(np.round, lambda x: np.where(np.arange(9) == wrong, 1.01, 1), x)
    outcomes = Outcomes.blank(own.inputs.blocks)
    judge_against(own.comparator(), elementwise(np.round, np.ones_like, x), outcomes)
    (outcome,) = outcomes.values()
    assert outcome.ruling == (Ruling.DISAGREES if wrong else Ruling.AGREES)
    assert [fault.entry for fault in outcomes.faults] == ([wrong] if wrong else [])


def test_what_was_found_stands_if_time_runs_out():
    x = point(0, 2000)
    gains = np.repeat([1.0, 1e-6], 1000)  # so far apart that each tensor gets a probe of its own

    def fn(moved):
        if (moved[1000:] != x[1000:]).any() and (moved[:1000] == x[:1000]).all():
            raise OutOfTime
        return gains * np.sin(moved)

    problem = elementwise(fn, lambda x: gains * np.cos(x), x, tensors=2)
    outcomes = Outcomes.blank(problem.inputs.blocks)
    with pytest.raises(OutOfTime):
        judge(problem.comparator(), outcomes, exhaustive=False)
    assert [o.ruling for o in outcomes.values()] == [Ruling.AGREES, Ruling.UNRESOLVED]


def test_an_outcome_cannot_be_changed():
    outcome = elementwise(np.sin, np.cos, point(0, 3)).outcome(True)
    for part, field in ((outcome, "zero"), (outcome.agreement, "resolution")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, field, 0)
