"""Moves each input entry alone, where the outputs are too many to keep a table of slopes.

Each column of the Jacobian is compared as soon as it is measured, as a probe along that entry.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.narrowing import narrow_to_entry
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.judge.probe import Probe, Trial
from gradcheck.numerics.directions import Effort
from gradcheck.numerics.layout import Array, norm
from gradcheck.numerics.vectors import Flags


def judge_columns(
    comparator: Comparator, outcome: Outcome, still: Flags, ignored: Array
) -> Outcome:
    """`still` flags the input entries that may not move, and `ignored` the outputs to ignore."""
    block, outputs = outcome.block, comparator.problem.outputs
    weights = np.ones(outputs.size, outputs.dtype)
    cotangents = comparator.analytic.random_cotangents(comparator.rng, weights)
    kinks, slopes = np.zeros(block.size, bool), []
    for entry in (block.start + np.flatnonzero(~still.of(block))).tolist():
        trials = _trials_along(comparator, entry, cotangents, ignored)
        failed = next((trial for trial in trials if trial.disagrees), None)
        if failed and (fault := narrow_to_entry(failed).fault):
            return outcome.with_fault(fault)
        probe = trials[0].probe
        kinks[entry - block.start] = not probe.slope.smooth.all()
        slopes.append(norm(np.abs(probe.slope.value) + probe.slope.bound) * probe.direction.unit)
        for trial in trials:
            doubled = replace(trial, bound=2 * trial.bound)
            outcome = outcome.credited(doubled.comparison(abs(trial.analytic)))
    outcome = outcome.with_slope_at_most(math.inf if kinks.all() else math.hypot(*slopes))
    return outcome.leaving_out(kinks, Obstacle.KINK)


def _trials_along(
    comparator: Comparator, entry: int, cotangents: list[Array], ignored: Array
) -> list[Trial]:
    """Probes one entry with more and more step sizes, until its slopes are sharp or flat."""
    problem = comparator.problem
    for effort in comparator.numeric.efforts:
        direction = problem.scales.along_entry(entry)
        probe = Probe(comparator, [problem.inputs.find(entry)], direction, effort)
        probe.exclude(ignored)
        trials = probe.trials([cotangent * probe.usable for cotangent in cotangents])
        flat = effort > Effort.SINGLE and not probe.slope.swing
        if probe.usable.all() and (flat or trials[0].bound <= comparator.goal * trials[0].scale):
            break
    return [replace(t, bound=t.bound + comparator.allowance * t.scale) for t in trials]
