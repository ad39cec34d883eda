"""Runs the whole comparison of autodiff with finite differences, for every input."""

from __future__ import annotations

import numpy as np

from gradcheck.numerics.diagnose import diagnose
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.extent import survey
from gradcheck.numerics.gauge import Gauge
from gradcheck.numerics.non_finite import judge_non_finite
from gradcheck.numerics.outcome import Fault, Outcome
from gradcheck.numerics.prober import Prober
from gradcheck.numerics.problem import Array, Block, norm, peak
from gradcheck.numerics.table import compare_tables
from gradcheck.numerics.truth import MeasuredTruth

# By default every column is measured only up to these sizes.
_SMALL_INPUT, _FEW_TENSORS, _SMALL_OUTPUT, _TINY_INPUT = 512, 16, 2048, 16
_LARGEST_TABLE = 1 << 22


def judge(
    gauge: Gauge,
    blocks: list[Block],
    seed: Array,
    first_derivative: Array,
    exhaustive: bool | None,
) -> tuple[list[Outcome], bool]:
    """Outcomes for the non-empty `blocks`, and whether every column was measured.

    `first_derivative` is the pull or push of a dense `seed`. It shows where autodiff breaks down.
    """
    outcomes = [Outcome(block) for block in blocks]
    inputs, outputs = gauge.x.size, gauge.y.size
    free, excluded = np.zeros(inputs, bool), np.zeros(outputs, bool)
    for block in blocks:
        free[block.span] = gauge.scales.movable[block.span]
    broken = ~np.isfinite(first_derivative)
    if gauge.problem.forward_mode:
        excluded = broken
        if broken.any():
            judge_non_finite(gauge, outcomes, free, broken)
    elif (broken & free).any():
        judge_non_finite(gauge, outcomes, broken & free, ~excluded)
        free &= ~broken

    pending = [o for o in outcomes if o.fault is None and free[o.block.span].any()]
    if exhaustive is None:
        small = inputs <= _SMALL_INPUT and len(blocks) <= _FEW_TENSORS
        exhaustive = small and (outputs <= _SMALL_OUTPUT or inputs <= _TINY_INPUT)
    opening = None if gauge.problem.forward_mode else (seed, first_derivative)
    prober = Prober(gauge, free, excluded, opening)
    if not pending:
        pass
    elif not exhaustive:
        prober.examine(pending)
    elif outputs <= max(_SMALL_OUTPUT, inputs) and inputs * outputs <= _LARGEST_TABLE:
        compare_tables(gauge, pending, excuse_non_finite=bool(broken.any()))
    else:
        for outcome in pending:
            prober.examine_columns(outcome)

    for outcome in outcomes:
        block = outcome.block
        if not outcome.left_out_entries and not outcome.left_out and outcome.fault is None:
            held = ~free[block.span]
            outcome.left_out = int(block.entries(held).sum()) if held.any() else 0
            if outcome.left_out:
                outcome.obstacle = outcome.obstacle or outcome.non_finite or "non_finite"
        if outcome.fault is not None:
            truth = MeasuredTruth(gauge)
            survey(truth, block, outcome.fault)
            diagnose(truth, block, outcome.fault)
    _confirm_zeros(gauge, outcomes)
    return outcomes, exhaustive


def _confirm_zeros(gauge: Gauge, outcomes: list[Outcome]) -> None:
    """A slope lost in noise counts as zero only if autodiff finds nothing but rounding too."""
    candidates = [outcome for outcome in outcomes if outcome.zero and outcome.fault is None]
    if not candidates:
        return
    problem, units = gauge.problem, gauge.scales.even * gauge.scales.movable
    cotangent = signed_weights(gauge.rng, gauge.y.size).astype(problem.outputs.dtype)
    tangent = signed_weights(gauge.rng, gauge.x.size) * units

    def responses(x: Array, factor: float, among: list[Outcome]) -> list[Array]:
        if not problem.forward_mode:
            gradient = problem.pull(cotangent * factor, x) * units / factor
            return [gradient[outcome.block.span] for outcome in among]
        masks = np.zeros((len(among), x.size), bool)
        for mask, outcome in zip(masks, among, strict=True):
            mask[outcome.block.span] = True
        return [problem.push(tangent * mask * factor, x) / factor for mask in masks]

    largest = max(map(peak, responses(gauge.x, 1.0, outcomes)))
    here = [np.nan_to_num(r, posinf=0, neginf=0) for r in responses(gauge.x, 1.0, candidates)]
    noise = np.zeros(len(candidates))
    for factor in (1.1, 0.7, 1.3, 0.9) if any(r.any() for r in here) else ():
        nearby = gauge.at(signed_weights(gauge.rng, units.size) * units, 64 * gauge.eps)
        pairs = zip(here, responses(nearby, factor, candidates), strict=True)
        noise = np.fmax(noise, [norm(a - b) for a, b in pairs])
    for outcome, response, own_noise in zip(candidates, here, noise, strict=True):
        negligible = peak(response) <= 64 * gauge.eps * largest
        outcome.zero = bool(negligible or norm(response) <= 4 * own_noise)


def judge_empty_output(gauge: Gauge, blocks: list[Block], gradient: Array) -> list[Outcome]:
    """With nothing in the output, every gradient must be exactly zero."""
    outcomes = [Outcome(block, compared=True, zero=True) for block in blocks]
    for outcome in () if gauge.problem.forward_mode else outcomes:
        block, wrong = outcome.block, gradient[outcome.block.span] != 0
        if wrong.any():
            entry = block.start + int(wrong.argmax())
            fault = Fault(entry, 0, float(gradient[entry]), 0.0, 0.0, gauge.y)
            fault.count = int(block.entries(wrong).sum())
            fault.cause = "unknown" if np.isfinite(fault.analytic) else "non_finite"
            fault.explanation = "the output is empty, so the gradient must be zero"
            outcome.convict(fault, 0.0)
    return outcomes
