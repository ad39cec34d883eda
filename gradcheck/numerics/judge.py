"""Runs the whole comparison of autodiff with a true slope, for every input."""

from __future__ import annotations

import math

import numpy as np

from gradcheck import clock
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.claims import Claims
from gradcheck.numerics.compare import Ruling
from gradcheck.numerics.confirm import Inquiry, confirm
from gradcheck.numerics.explain.causes import diagnose
from gradcheck.numerics.explain.evidence import Evidence
from gradcheck.numerics.explain.extent import survey
from gradcheck.numerics.layout import Array, Layout, only
from gradcheck.numerics.outcome import Fault, Obstacle, Outcome
from gradcheck.numerics.probe import Probe
from gradcheck.numerics.prober import Prober, is_zero
from gradcheck.numerics.reference import judge_against
from gradcheck.numerics.table import judge_tables


def is_small(inputs: Layout, outputs: Layout) -> bool:
    """Whether every input entry is moved alone by default."""
    few = inputs.size <= limits.SMALL_INPUT and len(inputs.blocks) <= limits.FEW_TENSORS
    return few and (outputs.size <= limits.SMALL_OUTPUT or inputs.size <= limits.TINY_INPUT)


def judge(
    inquiry: Inquiry, broken: Array, exhaustive: bool, reference: Claims | None = None
) -> list[Outcome]:
    """An outcome for each input that has entries, also if time runs out.

    `broken` lists the places at which the pull or push of a dense vector is not finite.
    """
    claims = inquiry.claims
    outcomes = [Outcome(block) for block in claims.problem.inputs.blocks if block.size]
    if not claims.problem.outputs.size:
        return [_with_no_output(outcome, claims) for outcome in outcomes]
    try:
        if reference is None:
            _measure(inquiry, outcomes, broken, exhaustive)
        else:
            judge_against(claims, reference, outcomes, inquiry.slack, inquiry.rng)
        for outcome in outcomes:
            if outcome.ruling(inquiry.limit) == Ruling.UNRESOLVED:
                outcome.zero = is_zero(inquiry, outcome)
        evidence = None
        for outcome in outcomes:
            if outcome.fault is not None:
                evidence = evidence or Evidence(inquiry)
                clock.doing(f"explaining the fault in '{outcome.block.name}'")
                survey(evidence.about(outcome), outcome.block, outcome.fault)
                diagnose(evidence.about(outcome), outcome.block, outcome.fault)
    except clock.OutOfTime:
        for outcome in outcomes:
            if outcome.ruling(inquiry.limit) == Ruling.UNRESOLVED:
                outcome.obstacle = Obstacle.TIME
        if not any(outcome.fault or outcome.obstacle == Obstacle.TIME for outcome in outcomes):
            outcomes[-1].own_resolution, outcomes[-1].obstacle = math.inf, Obstacle.TIME
    return outcomes


def _measure(inquiry: Inquiry, outcomes: list[Outcome], broken: Array, exhaustive: bool) -> None:
    claims, problem = inquiry.claims, inquiry.claims.problem
    free, excluded = np.isfinite(problem.x), np.zeros(problem.outputs.size, bool)
    if broken.size and claims.forward_mode:
        excluded[broken] = True
        _judge_non_finite(inquiry, outcomes, free, excluded)
    elif broken.size:
        _judge_non_finite(inquiry, outcomes, only(free, broken), ~excluded)
        free[broken] = False
    fixed = np.flatnonzero(~free)
    pending = [o for o in outcomes if o.fault is None and free[o.block.span].any()]
    inputs, outputs = problem.inputs.size, problem.outputs.size
    if not exhaustive:
        _probe(inquiry, pending, free, excluded)
    elif outputs > max(limits.SMALL_OUTPUT, inputs) or inputs * outputs > limits.LARGEST_TABLE:
        for outcome in pending:
            Prober(inquiry, free, excluded).examine_columns(outcome)
    elif pending:
        judge_tables(inquiry, pending, free, bool(broken.size))
    for outcome in outcomes:
        span = outcome.block.span
        if outcome.fault is None and not free[span].all():
            from_the_start = np.isin(np.arange(span.start, span.stop), fixed)
            outcome.leave_out(from_the_start, outcome.non_finite or Obstacle.NON_FINITE)
            outcome.leave_out(~free[span], Obstacle.KINK)


def _probe(inquiry: Inquiry, outcomes: list[Outcome], free: Array, excluded: Array) -> None:
    """Huge constants move apart from their neighbours, whose slopes they would drown."""
    scales = inquiry.claims.scales.of
    masked = [outcome for outcome in outcomes if scales[outcome.block].huge.any()]
    huge = np.concatenate([scale.huge for scale in scales.values()]) & free if masked else False
    ordinary = free & ~huge if masked else free
    Prober(inquiry, ordinary, excluded).examine(outcomes)
    for outcome in (outcome for outcome in masked if outcome.fault is None):
        free[outcome.block.span] = (ordinary | huge)[outcome.block.span]
        part = Outcome(outcome.block)
        Prober(inquiry, np.array(huge), excluded).examine([part])
        if part.fault is not None:
            outcome.adopt(part)
        elif part.own_resolution > limits.WORST_RESOLUTION and not is_zero(inquiry, part):
            outcome.leave_out(scales[outcome.block].huge, Obstacle.NOISE)


def _judge_non_finite(
    inquiry: Inquiry, outcomes: list[Outcome], entries: Array, outputs: Array
) -> None:
    """`entries` and `outputs` flag the inputs and outputs between which autodiff broke down.

    One kink excuses all of them: zero times infinity spreads NaN far from where it arose.
    """
    claims, oracle, rng = inquiry.claims, inquiry.oracle.unheld(), inquiry.rng
    inquiry = Inquiry(claims, oracle, inquiry.slack, rng)
    affected = [outcome for outcome in outcomes if entries[outcome.block.span].any()]
    parts = [
        (o.block, claims.scales.random(rng, o.block, entries[o.block.span]), 1.0) for o in affected
    ]
    effort = oracle.efforts[-1]
    on_kink = bool(parts) and not oracle.slopes(claims.scales.along(parts), effort).smooth.all()
    for number, outcome in enumerate(affected):
        outcome.non_finite = Obstacle.KINK
        if on_kink:
            continue
        if (
            sum(o.fault is not None for o in affected) >= limits.MOST_TRACED_IN_A_MODEL
            and number >= limits.MOST_TRACED
        ):
            outcome.suspect, outcome.non_finite = True, None
            continue
        entry = outcome.block.start + int(entries[outcome.block.span].argmax())
        probe = Probe(inquiry, [outcome.block], claims.scales.along_entry(entry), effort)
        everything = claims.opening * probe.weights()
        hearing = confirm(inquiry, everything, probe.direction)
        if hearing.obstacle or not probe.slope.smooth.all():
            outcome.non_finite = hearing.obstacle or Obstacle.KINK
            continue
        output = int(np.where(outputs, np.abs(probe.slope.value), -1).argmax())
        upstream = claims.problem.outputs.one_hot(output)
        if not np.isfinite(analytic := claims.slope(upstream, probe.direction.vector)):
            hearing.analytic = analytic
        # A finite value here means that it overflows only for some upstream gradients.
        outcome.non_finite = Obstacle.NON_FINITE if np.isfinite(hearing.analytic) else None
        if outcome.non_finite is None:
            hearing.numeric, hearing.bound = (
                float(a[output]) for a in (probe.slope.value, probe.slope.bound)
            )
            fault = hearing.as_fault(upstream, entry, output)
            fault.wrong = None if claims.forward_mode else entries[outcome.block.span]
            outcome.convict(fault, hearing.bound)


def _with_no_output(outcome: Outcome, claims: Claims) -> Outcome:
    """With nothing in the output, every gradient must be exactly zero."""
    block, outcome.zero = outcome.block, True
    gradient = None if claims.forward_mode else claims.gradient(claims.opening)
    if gradient is not None and (wrong := gradient[block.span] != 0).any():
        entry = block.start + int(wrong.argmax())
        fault = Fault(entry, 0, float(gradient[entry]), 0.0, 0.0, claims.opening)
        fault.count = int(block.entries(wrong).sum())
        fault.cause = "unknown" if np.isfinite(fault.analytic) else "non_finite"
        fault.explanation = "the output is empty, so the gradient must be zero"
        outcome.convict(fault, 0.0)
    return outcome
