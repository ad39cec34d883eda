"""Probes a small input whose entries would be costly to move one by one.

A faint entry is lost in the sum of a probe. So after a probe of all entries, the faint ones get a
probe of their own, and then the faintest. A tensor that this does not settle is left to a table.
"""

from __future__ import annotations

import math

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Outcome, Outcomes
from gradcheck.judge.probing import Probing
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling
from gradcheck.numerics.layout import Array, Block, peak
from gradcheck.numerics.vectors import Flags


def judge_by_size(comparator: Comparator, outcomes: Outcomes) -> None:
    """Takes the tensors that are not settled out of `outcomes`."""
    problem, blocks = comparator.problem, list(outcomes)
    outcomes.clear()
    has_masks = any(problem.scales.of(block).huge is not None for block in blocks)
    if has_masks or problem.forward_mode or not problem.outputs.size:
        return
    if problem.scales.non_finite or comparator.analytic.non_finite:
        return
    found = _probed(comparator, {block: np.ones(block.size, bool) for block in blocks})
    settled = [block for block, outcome in found.items() if _is_settled(outcome)]
    sizes = {block: _sizes(comparator, block) for block in settled}
    for share in (1 / limits.GROUP_SPREAD_32, 1 / limits.GROUP_SPREAD_32**2):
        faint = {block: size < share * peak(size) for block, size in sizes.items()}
        if not found.faults:
            again = _probed(comparator, {b: flags for b, flags in faint.items() if flags.any()})
            found.update((block, each) for block, each in again.items() if each.is_wrong)
    outcomes.update(found if found.faults else {block: found[block] for block in settled})


def _probed(comparator: Comparator, moving: dict[Block, Array]) -> Outcomes:
    outcomes, ignored = Outcomes.blank(moving), np.zeros(comparator.problem.outputs.size, bool)
    still = Flags().union({block: ~flags for block, flags in moving.items()})
    probing = Probing(comparator, outcomes, still, ignored)
    probing.run()
    for block in outcomes.keys() & (probing.kinks or {}).keys():
        if not outcomes[block].is_wrong:  # a table tells the entries on kinks more sharply
            outcomes.put(Outcome(block))
    return outcomes


def _is_settled(outcome: Outcome) -> bool:
    """The probe's error bound must be under 1% of a typical entry. What shows is a few bounds."""
    in_one_entry = outcome.agreement.in_one_entry or math.inf
    is_sharp = in_one_entry <= limits.DECISIVE * limits.WORST_RESOLUTION
    return is_sharp and outcome.ruling == Ruling.AGREES and outcome.left_out.obstacle is None


def _sizes(comparator: Comparator, block: Block) -> Array:
    """What each entry adds to the sum of a probe, if autodiff is right."""
    gradient = comparator.analytic.gradients.part(comparator.cotangent, block)
    return np.asarray(np.abs(gradient) * comparator.problem.scales.units(block))
