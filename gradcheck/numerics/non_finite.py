"""Decides whether a NaN or infinite derivative is a fault or sits on a kink."""

from __future__ import annotations

import numpy as np

from gradcheck.numerics.confirm import confirm
from gradcheck.numerics.gauge import Effort, Gauge
from gradcheck.numerics.locate import fault_at
from gradcheck.numerics.outcome import Outcome
from gradcheck.numerics.problem import Array


def judge_non_finite(gauge: Gauge, outcomes: list[Outcome], entries: Array, outputs: Array) -> None:
    """`entries` and `outputs` flag the inputs and outputs between which autodiff broke down.

    One kink excuses all of them: zero times infinity spreads NaN far from where it arose.
    """
    affected = [outcome for outcome in outcomes if entries[outcome.block.span].any()]
    effort = Effort.FULL if gauge.y.size <= 1 << 20 else Effort.SPARSE
    on_kink = gauge.slopes(gauge.random_direction(entries), effort).kink.any()
    for outcome in affected:
        block = outcome.block
        if on_kink:
            outcome.non_finite = "kink"
            continue
        entry = block.start + int(entries[block.span].argmax())
        direction = gauge.entry_direction(entry)
        slopes = gauge.slopes(direction, effort)
        everything = gauge.cotangent(slopes.bound, np.isfinite(slopes.bound), slopes.moved)
        ruling = confirm(gauge, everything, direction)
        if slopes.kink.any() or ruling.kind in ("kink", "overflow"):
            outcome.non_finite = "non_finite" if ruling.kind == "overflow" else "kink"
            continue
        output = int(np.where(outputs, np.abs(slopes.value), -1).argmax())
        cotangent = gauge.problem.outputs.one_hot(output)
        analytic = gauge.analytic(cotangent, direction.vector)
        if not np.isfinite(analytic):
            ruling.analytic = analytic
        if np.isfinite(ruling.analytic):
            outcome.non_finite = "non_finite"  # it overflows only for some upstream gradients
            continue
        ruling.numeric, ruling.bound = float(slopes.value[output]), float(slopes.bound[output])
        fault = fault_at(ruling, cotangent, entry, output)
        if not gauge.problem.forward_mode:
            fault.wrong = entries[block.span]
        outcome.convict(fault, ruling.bound)
