"""Runs the whole comparison of autodiff with a true slope."""

from __future__ import annotations

import numpy as np

from gradcheck.judge.columns import judge_columns
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.kinks import judge_along_ties, random_move
from gradcheck.judge.non_finite import judge_non_finite
from gradcheck.judge.outcome import Fault, Obstacle, Outcome
from gradcheck.judge.probing import Probing
from gradcheck.judge.table import judge_tables
from gradcheck.judge.zero import is_negligible, is_zero
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling
from gradcheck.numerics.layout import Array, Layout, only

_BESIDE = "these values are from a point just beside the given one, which lies on a kink"


def is_small(inputs: Layout, outputs: Layout) -> bool:
    """Whether every input entry is moved alone by default."""
    few = inputs.size <= limits.SMALL_INPUT and len(inputs.blocks) <= limits.FEW_TENSORS
    return few and (outputs.size <= limits.SMALL_OUTPUT or inputs.size <= limits.TINY_INPUT)


def judge(comparator: Comparator, outcomes: list[Outcome], exhaustive: bool) -> None:
    """Fills in an outcome for each of some inputs. What it has found stands if time runs out."""
    if not comparator.problem.outputs.size:
        for outcome in outcomes:
            _with_no_output(comparator, outcome)
        return
    free, excluded = _without_what_is_not_finite(comparator, outcomes)
    pending = [o for o in outcomes if not (o.fault or o.suspect) and free[o.block.span].any()]
    if exhaustive:
        _move_each_entry(comparator, pending, free, excluded)
    else:
        _probe(comparator, pending, free, excluded)
    if not any(outcome.fault or outcome.non_finite for outcome in outcomes):
        _judge_at_kinks(comparator, pending, exhaustive)
    for outcome in outcomes:
        if outcome.ruling == Ruling.UNRESOLVED and not outcome.non_finite:
            outcome.zero = is_zero(comparator, outcome)
            outcome.negligible = is_negligible(comparator, outcome)


def _without_what_is_not_finite(
    comparator: Comparator, outcomes: list[Outcome]
) -> tuple[Array, Array]:
    """Flags for the input entries that may move, and for the outputs to ignore."""
    problem, claims = comparator.problem, comparator.claims
    free, excluded = np.isfinite(problem.x), np.zeros(problem.outputs.size, bool)
    if claims.forward_mode:
        excluded = ~np.isfinite(problem.jvp(random_move(comparator).astype(problem.x.dtype)))
        judge_non_finite(comparator, outcomes, free & excluded.any(), excluded)
    else:
        broken = ~np.isfinite(claims.gradient(claims.opening))
        judge_non_finite(comparator, outcomes, only(free, broken), ~excluded)
        free &= ~broken
    for outcome in (outcome for outcome in outcomes if outcome.fault is None):
        outcome.leave_out(~free[outcome.block.span], outcome.non_finite or Obstacle.NON_FINITE)
    return free, excluded


def _move_each_entry(
    comparator: Comparator, outcomes: list[Outcome], free: Array, excluded: Array
) -> None:
    inputs, outputs = comparator.problem.inputs.size, comparator.problem.outputs.size
    if comparator.oracle.is_expensive:  # a plain fault shows in a few probes
        probed = [Outcome(outcome.block) for outcome in outcomes]
        Probing(comparator, probed, free, excluded).run()
        for outcome, found in zip(outcomes, probed, strict=True):
            if any(each.fault for each in probed):
                outcome.adopt(found)
    outcomes = [] if any(outcome.fault for outcome in outcomes) else outcomes
    if outputs > max(limits.SMALL_OUTPUT, inputs) or inputs * outputs > limits.LARGEST_TABLE:
        for outcome in outcomes:
            judge_columns(comparator, outcome, free, excluded)
    elif outcomes:
        judge_tables(comparator, outcomes, free, bool(excluded.any() or not free.all()))


def _probe(comparator: Comparator, outcomes: list[Outcome], free: Array, excluded: Array) -> None:
    """Huge constants move apart from their neighbours, whose slopes they would drown."""
    scales = comparator.problem.scales.of
    masked = [outcome for outcome in outcomes if scales[outcome.block].huge.any()]
    huge = np.concatenate([scale.huge for scale in scales.values()]) & free if masked else None
    probing = Probing(comparator, outcomes, free if huge is None else free & ~huge, excluded)
    probing.run()
    for outcome in outcomes if probing.kinks is not None else ():
        outcome.leave_out(probing.kinks[outcome.block.span], Obstacle.KINK)  # type: ignore[index]
    for outcome in (outcome for outcome in masked if outcome.fault is None):
        Probing(comparator, [part := Outcome(outcome.block)], np.asarray(huge), excluded).run()
        if part.fault is not None:
            outcome.adopt(part)
        elif part.ruling != Ruling.AGREES and not is_zero(comparator, part):
            outcome.leave_out(scales[outcome.block].huge, Obstacle.NOISE)


def _judge_at_kinks(comparator: Comparator, outcomes: list[Outcome], exhaustive: bool) -> None:
    """What lies on a kink is judged along its ties, and at a point beside them."""
    kinked = [outcome for outcome in outcomes if outcome.obstacle == Obstacle.KINK]
    if not kinked:
        return
    judge_along_ties(comparator, outcomes)
    resolved = any(outcome.ruling == Ruling.AGREES for outcome in outcomes)
    if exhaustive:  # a table says just which entries it left out, which is enough if some are left
        kinked = [outcome for outcome in kinked if resolved and outcome.ruling != Ruling.AGREES]
    if not kinked or any(outcome.fault for outcome in outcomes):
        return
    problem = comparator.problem
    nearby = comparator.at(problem.x + problem.safe_move / 4 * random_move(comparator))
    if not (
        np.isfinite(nearby.problem.y).all()
        and np.isfinite(nearby.claims.gradient(nearby.claims.opening)).all()
    ):
        return
    there = [Outcome(outcome.block) for outcome in kinked]
    Probing(nearby, there, np.isfinite(problem.x), np.zeros(problem.outputs.size, bool)).run()
    for outcome, found in zip(kinked, there, strict=True):
        whole = outcome.skipped is not None and bool(outcome.skipped.all())
        if found.fault or found.suspect:
            outcome.adopt(found)
            outcome.remark = _BESIDE
        elif outcome.ruling == Ruling.UNRESOLVED and (resolved or not whole):
            found.zero = is_zero(nearby, found)
            if not whole:
                found.skipped, found.obstacle = outcome.skipped, Obstacle.KINK
                found.lost_outputs = outcome.lost_outputs
            found.compared_beside = whole
            outcome.adopt(found)


def _with_no_output(comparator: Comparator, outcome: Outcome) -> None:
    """With nothing in the output, every gradient must be exactly zero."""
    claims, block, outcome.zero = comparator.claims, outcome.block, True
    gradient = None if claims.forward_mode else claims.gradient(claims.opening)
    if gradient is not None and (wrong := gradient[block.span] != 0).any():
        entry = block.start + int(wrong.argmax())
        fault = Fault(entry, 0, float(gradient[entry]), 0.0, 0.0, claims.opening)
        fault.count = int(block.entries(wrong).sum())
        fault.cause = "unknown" if np.isfinite(fault.analytic) else "non_finite"
        fault.explanation = "the output is empty, so the gradient must be zero"
        outcome.convict(comparator, fault, 0.0)
