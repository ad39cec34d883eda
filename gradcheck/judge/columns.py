"""Moves every entry on its own, where the outputs are too many for a table."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.locate import trace
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.judge.probe import Probe
from gradcheck.numerics.directions import Effort
from gradcheck.numerics.layout import Array, norm


def judge_columns(comparator: Comparator, outcome: Outcome, free: Array, excluded: Array) -> None:
    block, claims, outputs = outcome.block, comparator.claims, comparator.problem.outputs
    cotangents = claims.cotangents(comparator.rng, np.ones(outputs.size, outputs.dtype))
    kinks, slopes = np.zeros(block.size, bool), []
    for entry in (block.start + np.flatnonzero(free[block.span])).tolist():
        for effort in comparator.oracle.efforts:
            probe = Probe(comparator, [block], claims.scales.along_entry(entry), effort)
            probe.exclude(excluded)
            trials = [probe.trial(cotangent * probe.usable) for cotangent in cotangents]
            still = effort > Effort.SINGLE and not probe.slope.swing
            if probe.usable.all() and (
                still or trials[0].bound <= comparator.goal * trials[0].scale
            ):
                break
        trials = [trials[0], *(trial for trial in trials[1:] if math.isfinite(trial.claim))]
        for trial in trials:
            trial.bound += comparator.allowance * trial.scale
        if failed := next((trial for trial in trials if trial.disagrees), None):
            trace(comparator, outcome, failed.cotangent, probe.direction, probe.slope, effort)
        if outcome.fault is not None:
            return
        kinks[entry - block.start] = not probe.slope.smooth.all()
        slopes.append(norm(np.abs(probe.slope.value) + probe.slope.bound) * probe.direction.unit)
        for trial in trials:
            outcome.credit(replace(trial, bound=2 * trial.bound).comparison(abs(trial.claim)))
    outcome.largest_slope = math.inf if kinks.all() else math.hypot(*slopes)
    outcome.leave_out(kinks, Obstacle.KINK)
