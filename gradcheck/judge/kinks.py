"""Finds the entries that lie on a kink, and judges what a kink does not excuse.

At a kink, such as a ReLU at zero or a tie for a maximum, the function has no derivative, so
autodiff may take either side. But if the tied entries move together, the function is smooth in that
direction, and it can still be checked.
"""

from __future__ import annotations

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Diagnosis, Extent, Fault
from gradcheck.judge.probe import Probe, Trial
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Block, finite, peak, thinned
from gradcheck.numerics.sampling import weights_by_value
from gradcheck.numerics.vectors import Flags, Vector, side_by_side

_TIES = (
    "when tied entries move together, autodiff gives another slope than it does just beside the "
    "tie (is a tie counted twice, or not at all?)"
)


def entries_on_kinks(comparator: Comparator) -> Flags:
    """Flags the entries whose gradient differs on two sides of the point, and all equal to them."""
    move, problem, cotangent = comparator.random_move(), comparator.problem, comparator.cotangent
    sides = (_just_beside(comparator, move * sign).problem for sign in (1, -1))
    share = limits.KINK_SHARE_64 if problem.precision.eps < EPS32 else limits.KINK_SHARE_32
    flags = Flags()
    for block, a, b in side_by_side(*(s.vjp(cotangent, problem.inputs.blocks) for s in sides)):
        sizes = np.abs(a) + np.abs(b)
        typical = float(np.nanmean(thinned(sizes))) if block.size else 0.0
        zero_here = block in comparator.analytic.zero_gradients
        if zero_here and not typical > limits.FAINT * peak(cotangent):
            continue  # its gradient is rounding noise on both sides
        floor = limits.FAINTEST_KINK * np.nan_to_num(typical)
        if (kinked := ~(np.abs(a - b) <= share * (sizes + floor))).any():
            x = problem.x[block]
            flags.add(block, np.isin(x, x[kinked]))
    return flags


def _just_beside(comparator: Comparator, move: Vector) -> Comparator:
    """Far enough along `move` to leave a kink, and too near to cross another."""
    size = limits.BESIDE_A_KINK * comparator.numeric.function.eps
    size = min(size, limits.FURTHEST_BESIDE_A_KINK)
    size = max(size, limits.FEW_ULPS * comparator.problem.precision.eps)
    return comparator.moved(move * size)


def judge_along_ties(comparator: Comparator, blocks: list[Block]) -> tuple[Fault | None, bool]:
    """Probes two directions that keep equal entries equal: a random one, and scaling the input.

    Along those, every choice of side gives the same slope. A rule that gives another one has taken
    no side, as when it hands the whole gradient to each of two maxima. Gives that fault, and
    whether a direction has sharply agreed.
    """
    problem, salt = comparator.problem, int(comparator.rng.integers(1 << 64, dtype=np.uint64))
    x = Vector(problem.inputs, blocks, lambda block: finite(problem.x[block]))
    by_value = x.map(lambda block, part: weights_by_value(part, salt) * problem.scales.units(block))
    agrees = False
    for tangent in (by_value, x):
        direction = problem.scales.along(tangent)
        probe = Probe(comparator, blocks, direction, comparator.numeric.efforts[0])
        trial = probe.trial(comparator.cotangent * probe.weights())
        allowed = limits.DECISIVE * (trial.bound + comparator.allowance * trial.scale) + trial.slack
        if trial.gap > allowed and not probe.crosses_a_kink and (fault := _confirmed(trial)):
            return fault, False
        agrees |= trial.is_sharp and not trial.disagrees and not probe.crosses_a_kink
    return None, agrees


def _confirmed(trial: Trial) -> Fault | None:
    """The direction really keeps the ties if autodiff has the measured slope on every side."""
    comparator, tangent = trial.probe.comparator, trial.probe.direction.tangent
    cotangent, allowed = trial.cotangent, limits.NEGLIGIBLE * trial.gap
    for _ in range(limits.SIDES_OF_A_TIE):
        beside = _just_beside(comparator, comparator.random_move()).analytic
        if not abs(beside.slope(cotangent, tangent) - trial.measured) < allowed:
            return None
    both = (
        each.gradients.parts(cotangent, tangent.blocks) for each in (comparator.analytic, beside)
    )
    changes = ((b, finite((here - there) * tangent[b])) for b, here, there in side_by_side(*both))
    block, terms = max(changes, key=lambda change: abs(change[1].sum(dtype=float)))
    return Fault(
        comparator,
        entry=block.start + int(np.abs(terms).argmax()),
        output=int(np.abs(cotangent).argmax()),
        analytic=trial.analytic,
        numeric=trial.measured,
        uncertainty=trial.bound,
        cotangent=cotangent,
        allowed=trial.bound,
        remark="these values are along that direction, for an upstream gradient on all outputs",
        extent=Extent("on ties"),
        diagnosis=Diagnosis("ties", _TIES),
    )
