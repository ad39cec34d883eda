"""Finds the entries that lie on a kink, and judges what a kink does not excuse."""

from __future__ import annotations

import numpy as np

from gradcheck.judge.inquiry import Inquiry
from gradcheck.judge.outcome import Fault, Outcome
from gradcheck.judge.probe import Probe, Trial
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import EPS32, Array, peak, sparse_dot, thinned

_TIES = (
    "moving equal entries together keeps their ties, and autodiff gives another slope for that "
    "than it does just beside them (is a tie counted twice, or not at all?)"
)


def random_move(inquiry: Inquiry) -> Array:
    """Of natural size, and by another amount in every entry."""
    scales, rng = inquiry.problem.scales, inquiry.rng
    move = np.concatenate([scales.random(rng, block) for block in scales.of])
    return np.asarray(move * rng.uniform(0.75, 1, move.size))


def _beside(inquiry: Inquiry, move: Array) -> Inquiry:
    size = min(limits.BESIDE_A_KINK * inquiry.oracle.function.eps, limits.PROOF_MOVES[1])
    size = max(size, limits.FEW_PLACES * inquiry.problem.precision.eps)
    return inquiry.at(inquiry.problem.x + size * move)


def entries_on_kinks(inquiry: Inquiry) -> Array:
    """Flags those whose gradient differs between two sides of the point, and their equals."""
    move, problem = random_move(inquiry), inquiry.problem
    one, other = (_beside(inquiry, m).problem.pull(inquiry.claims.opening) for m in (move, -move))
    share = limits.SHARP if problem.precision.eps < EPS32 else limits.STEADY
    flags = np.zeros(problem.x.size, bool)
    for block in problem.inputs.blocks:
        a, b, x = one[block.span], other[block.span], problem.x[block.span]
        sizes = np.abs(a) + np.abs(b)
        typical = float(np.nanmean(thinned(sizes))) if block.size else 0.0
        if block in inquiry.claims.silent and not typical > limits.FAINT * peak(
            inquiry.claims.opening
        ):
            continue
        bent = ~(np.abs(a - b) <= share * (sizes + limits.SHARP * np.nan_to_num(typical)))
        flags[block.span] = np.isin(x, x[bent]) if bent.any() else False
    return flags


def judge_along_ties(inquiry: Inquiry, outcomes: list[Outcome]) -> None:
    """Along a direction that keeps the ties the function is smooth, so any choice of side gives
    the same slope. A rule that gives another one has taken no side."""
    problem, rng = inquiry.problem, inquiry.rng
    x = np.nan_to_num(problem.x, posinf=0, neginf=0)
    distinct, places = np.unique(x, return_inverse=True)
    by_value = signed_weights(rng, distinct.size)[places] * problem.scales.units
    blocks = [outcome.block for outcome in outcomes]
    for vector in (by_value, x):
        direction = problem.scales.along((b, vector[b.span], 1.0) for b in blocks)
        probe = Probe(inquiry, blocks, direction, inquiry.oracle.efforts[0])
        trial = probe.trial(inquiry.claims.opening * probe.weights())
        clear = (
            trial.gap
            > limits.DECISIVE * (trial.bound + inquiry.allowance * trial.scale) + trial.slack
        )
        if clear and not probe.bends and _convicts(inquiry, outcomes, trial):
            return


def _convicts(inquiry: Inquiry, outcomes: list[Outcome], trial: Trial) -> bool:
    """The direction keeps the ties if autodiff gives the measured slope on every side of them."""
    vector, upstream = trial.probe.direction.vector, trial.upstream
    for _ in range(limits.ATTEMPTS):
        beside = _beside(inquiry, random_move(inquiry)).claims
        if not abs(beside.slope(upstream, vector) - trial.measured) < limits.EXPLAINS * trial.gap:
            return False
    here = inquiry.claims.gradient(upstream)
    changes = np.nan_to_num((here - beside.gradient(upstream)) * vector, posinf=0, neginf=0)
    outcome = max(
        outcomes, key=lambda o: abs(sparse_dot(changes[o.block.span], np.ones(o.block.size)))
    )
    entry = outcome.block.start + int(np.abs(changes[outcome.block.span]).argmax())
    output = int(np.abs(upstream).argmax())
    fault = Fault(entry, output, trial.claim, trial.measured, trial.bound, upstream)
    fault.cause, fault.explanation, fault.where = "ties", _TIES, "on ties"
    fault.remark = "these values are along that direction, for an upstream gradient on all outputs"
    outcome.convict(inquiry, fault, trial.bound)
    return True
