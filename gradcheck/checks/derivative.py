"""Judges one derivative of one function, by its twin if it has one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gradcheck import clock
from gradcheck.checks.verdicts import RANDOM_REMEDY, conclude, inconclusive
from gradcheck.errors import UsageError
from gradcheck.explain.causes import explain
from gradcheck.frameworks.protocol import Engine, Keep, UnsupportedError
from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.judge import is_small, judge
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.judge.problem import Problem
from gradcheck.judge.reference import judge_against
from gradcheck.judge.zero import is_zero
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling, Slack, compare, local_scale
from gradcheck.numerics.directions import signed_weights
from gradcheck.result import Result, amended
from gradcheck.text import round_up, short
from gradcheck.twin.mixed import MixedProblem
from gradcheck.twin.real import RealProblem
from gradcheck.twin.traced import TracedFunction


@dataclass(frozen=True)
class Options:
    order: int = 1
    modes: tuple[str, ...] = ("reverse",)
    backend: str = "eager"
    exhaustive: bool | None = None
    slack: Slack = field(default_factory=Slack)
    seed: int = 0
    keep: Keep = Keep.VALUES


@dataclass(frozen=True)
class Reference:
    engine: Engine
    by_slope: bool = False  # it has no gradient that can be trusted, so its values are differenced


@dataclass
class Judgement:
    result: Result
    outcomes: list[Outcome] = field(default_factory=list)
    subject: TracedFunction | None = None


def judge_derivative(
    engine: Engine, reference: Reference | None, label: str, options: Options
) -> Judgement:
    size = sum(leaf.value.size for leaf in engine.leaves)
    if options.exhaustive and size > limits.LARGEST_EXHAUSTIVE:
        raise UsageError(
            f"exhaustive=True would move {size:,} entries one by one, above the "
            f"limit of {limits.LARGEST_EXHAUSTIVE:,}: leave it out, or narrow the check with `wrt`"
        )
    try:
        subject = TracedFunction(engine, np.random.default_rng(options.seed), options.keep)
    except UnsupportedError as error:
        where = f"{label} mode, backend '{engine.backend}'"
        return Judgement(inconclusive("unsupported", f"this cannot run in {where}: {error}"))
    if (obstacle := _obstacle(subject)) is not None:
        return Judgement(obstacle, [], subject)
    truth = None if reference is None else _Truth(reference, options.seed)
    judgement = _judged(subject, truth, label, options)
    result, small = judgement.result, size <= limits.SMALL_INPUT
    # A sharp ladder has shown that the function repeats.
    sharp = any(f.steps and f.uncertainty < limits.SHARP * abs(f.numeric) for f in result.findings)
    unproved = not (result or sharp or subject.has_twin) and result.reason_code != "time"
    if unproved and small and _varies(subject.real, limits.REPEATS_BEFORE_FAILING):
        return Judgement(inconclusive("random", RANDOM_REMEDY), [], subject)
    if rtol := result.details.pop("suggested_rtol", None):
        judgement.result = _with_tested_rtol(result, rtol, subject, truth, options)
    return judgement


def _obstacle(subject: TracedFunction) -> Result | None:
    real = subject.real
    spoiled = ~np.isfinite(real.y)
    if real.masked.size and (real.masked.size == real.y.size or subject.is_broken):
        spoiled[real.masked] = True
    if spoiled.any():
        name = real.outputs.find(int(spoiled.argmax())).name
        why = f"'{name}' is not finite at this point. Choose inputs inside the domain"
        return inconclusive("non_finite", why, details={"value_not_finite": True})
    if not subject.has_twin and _varies(
        real, limits.REPEATS if real.x.size <= limits.SMALL_INPUT else 1
    ):
        return inconclusive("random", RANDOM_REMEDY)
    return None


class _Truth:
    """A reference, ready to be compared with."""

    def __init__(self, reference: Reference, seed: int) -> None:
        self.by_slope = reference.by_slope
        if self.by_slope:
            self.problem: Problem = RealProblem(reference.engine)
            return
        try:
            subject = TracedFunction(reference.engine, np.random.default_rng(seed))
        except UnsupportedError as error:
            raise UsageError(
                f"reference has no usable gradient ({error}): pass one that has"
            ) from None
        if subject.real.defects:
            why = next(iter(subject.real.defects.values())).explanation
            raise UsageError(f"reference has no usable gradient ({why}): pass one that has")
        self.by_slope = subject.proof.leak is not None  # its tape misses what went through NumPy
        self.problem = subject.twin if subject.twin and subject.has_twin else subject.real


def _problems(
    subject: TracedFunction, truth: _Truth | None, exhaustive: bool
) -> Iterator[tuple[Problem, bool]]:
    if truth is None:
        return subject.problems(exhaustive)
    own = next(subject.problems(False))[0]
    return iter([(MixedProblem(own, truth.problem) if truth.by_slope else own, exhaustive)])


def _judged(
    subject: TracedFunction, truth: _Truth | None, label: str, options: Options
) -> Judgement:
    real, rng = subject.real, np.random.default_rng([options.seed, 1])
    exhaustive = options.exhaustive
    exhaustive = is_small(real.inputs, real.outputs) if exhaustive is None else exhaustive
    outcomes = pending = [Outcome(block) for block in real.inputs.blocks if block.size]
    opening = signed_weights(rng, real.outputs.size, 7) if real.forward_mode else subject.vector
    fresh: list[Outcome] = []
    try:
        for problem, one_by_one in _problems(subject, truth, exhaustive):
            comparator = Comparator(
                problem, opening.astype(problem.outputs.dtype), options.slack, rng
            )
            subject.lend_first_gradient(comparator.claims)
            fresh = pending if pending is outcomes else [Outcome(o.block) for o in pending]
            if truth is None or truth.by_slope:
                judge(comparator, fresh, one_by_one)
            else:
                _against(
                    comparator, AnalyticDerivative(truth.problem, comparator.claims.opening), fresh
                )
            _take_what_is_better(pending, fresh)
            pending = [o for o in outcomes if o.ruling == Ruling.UNRESOLVED and not o.non_finite]
            pending = [
                o
                for o in pending
                if o.obstacle != Obstacle.KINK or problem.function.has_inner_differences
            ]
            if not pending or any(outcome.fault for outcome in outcomes):
                break
        for outcome in outcomes:
            outcome.zero |= outcome.negligible and outcome.ruling == Ruling.UNRESOLVED
        with contextlib.suppress(MemoryError):  # the verdict stands
            explain(outcomes)
    except clock.OutOfTime:
        _take_what_is_better(pending, fresh if len(fresh) == len(pending) else pending)
        _mark_as_late(outcomes)
    compared_by_entry = exhaustive and (truth is None or truth.by_slope)
    return Judgement(conclude(subject, outcomes, label, compared_by_entry), outcomes, subject)


def _against(
    comparator: Comparator, reference: AnalyticDerivative, outcomes: list[Outcome]
) -> None:
    judge_against(comparator, reference, outcomes)
    for outcome in outcomes:
        outcome.zero = outcome.ruling == Ruling.UNRESOLVED and is_zero(comparator, outcome)


def _take_what_is_better(outcomes: list[Outcome], others: list[Outcome]) -> None:
    for outcome, other in zip(outcomes, others, strict=True):
        sees_kink = other.obstacle == Obstacle.KINK and not outcome.negligible
        if other.ruling != Ruling.UNRESOLVED or sees_kink:
            outcome.adopt(other)
        outcome.negligible |= other.negligible


def _mark_as_late(outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.ruling == Ruling.UNRESOLVED:
            outcome.obstacle = Obstacle.TIME
    if not any(outcome.fault or outcome.obstacle == Obstacle.TIME for outcome in outcomes):
        last = outcomes[-1]
        last.own_resolution, last.zero, last.obstacle = math.inf, False, Obstacle.TIME


def _with_tested_rtol(
    result: Result, rtol: float, subject: TracedFunction, truth: _Truth | None, options: Options
) -> Result:
    """`rtol` is relative to each entry, so the small ones may need more than was sampled."""
    while not _judged(
        subject, truth, "", replace(options, slack=Slack(rtol, options.slack.atol))
    ).result:
        if (rtol := round_up(rtol * 2)) > limits.WORST_RESOLUTION:
            return result
    note = f"if so small an error is deliberate, this check passes with rtol={short(rtol, 1)}"
    details = {**result.details, "suggested_rtol": rtol}
    return amended(result, notes=[*result.notes, note], details=details)


def _varies(problem: RealProblem, repeats: int) -> bool:
    """Whether repeats differ by more than a changing order of summation explains."""
    try:
        base = problem.run(problem.x)
        allowed = (
            limits.DECISIVE * limits.rounding_of_a_run(problem.precision.eps) * local_scale(base)
        )
        return any(compare(problem.run(problem.x), base, allowed).disagrees for _ in range(repeats))
    except clock.OutOfTime:
        return False
