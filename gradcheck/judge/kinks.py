"""Finds the entries that lie on a kink, and judges what a kink does not excuse."""

from __future__ import annotations

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Fault, Outcome
from gradcheck.judge.probe import Probe, Trial
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import EPS32, Array, peak, sparse_dot, thinned

_TIES = (
    "moving equal entries together keeps their ties, and autodiff gives another slope for that "
    "than it does just beside them (is a tie counted twice, or not at all?)"
)


def random_move(comparator: Comparator) -> Array:
    """Of natural size, and by another amount in every entry."""
    scales, rng = comparator.problem.scales, comparator.rng
    move = np.concatenate([scales.random(rng, block) for block in scales.of])
    return np.asarray(move * rng.uniform(0.75, 1, move.size))


def _beside(comparator: Comparator, move: Array) -> Comparator:
    size = min(limits.BESIDE_A_KINK * comparator.oracle.function.eps, limits.PROOF_MOVES[1])
    size = max(size, limits.FEW_ULPS * comparator.problem.precision.eps)
    return comparator.at(comparator.problem.x + size * move)


def entries_on_kinks(comparator: Comparator) -> Array:
    """Flags those whose gradient differs between two sides of the point, and their equals."""
    move, problem = random_move(comparator), comparator.problem
    one, other = (
        _beside(comparator, m).problem.vjp(comparator.claims.opening) for m in (move, -move)
    )
    share = limits.SHARP if problem.precision.eps < EPS32 else limits.STEADY
    flags = np.zeros(problem.x.size, bool)
    for block in problem.inputs.blocks:
        a, b, x = one[block.span], other[block.span], problem.x[block.span]
        sizes = np.abs(a) + np.abs(b)
        typical = float(np.nanmean(thinned(sizes))) if block.size else 0.0
        if block in comparator.claims.silent and not typical > limits.FAINT * peak(
            comparator.claims.opening
        ):
            continue
        bent = ~(np.abs(a - b) <= share * (sizes + limits.SHARP * np.nan_to_num(typical)))
        flags[block.span] = np.isin(x, x[bent]) if bent.any() else False
    return flags


def judge_along_ties(comparator: Comparator, outcomes: list[Outcome]) -> None:
    """Along a direction that keeps the ties the function is smooth, so any choice of side gives
    the same slope. A rule that gives another one has taken no side."""
    problem, rng = comparator.problem, comparator.rng
    x = np.nan_to_num(problem.x, posinf=0, neginf=0)
    distinct, places = np.unique(x, return_inverse=True)
    by_value = signed_weights(rng, distinct.size)[places] * problem.scales.units
    blocks = [outcome.block for outcome in outcomes]
    for tangent in (by_value, x):
        direction = problem.scales.along((b, tangent[b.span], 1.0) for b in blocks)
        probe = Probe(comparator, blocks, direction, comparator.oracle.efforts[0])
        trial = probe.trial(comparator.claims.opening * probe.weights())
        clear = (
            trial.gap
            > limits.DECISIVE * (trial.bound + comparator.allowance * trial.scale) + trial.slack
        )
        if clear and not probe.bends and _convicts(comparator, outcomes, trial):
            return


def _convicts(comparator: Comparator, outcomes: list[Outcome], trial: Trial) -> bool:
    """The direction keeps the ties if autodiff gives the measured slope on every side of them."""
    tangent, cotangent = trial.probe.direction.tangent, trial.cotangent
    for _ in range(limits.SIDES_OF_A_TIE):
        beside = _beside(comparator, random_move(comparator)).claims
        if (
            not abs(beside.slope(cotangent, tangent) - trial.measured)
            < limits.NEGLIGIBLE * trial.gap
        ):
            return False
    here = comparator.claims.gradient(cotangent)
    changes = np.nan_to_num((here - beside.gradient(cotangent)) * tangent, posinf=0, neginf=0)
    outcome = max(
        outcomes, key=lambda o: abs(sparse_dot(changes[o.block.span], np.ones(o.block.size)))
    )
    entry = outcome.block.start + int(np.abs(changes[outcome.block.span]).argmax())
    output = int(np.abs(cotangent).argmax())
    fault = Fault(entry, output, trial.claim, trial.measured, trial.bound, cotangent)
    fault.cause, fault.explanation, fault.where = "ties", _TIES, "on ties"
    fault.remark = "these values are along that direction, for an upstream gradient on all outputs"
    outcome.convict(comparator, fault, trial.bound)
    return True
