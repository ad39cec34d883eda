"""Compares autodiff with another gradient, entry by entry, with no finite differences.

The other gradient is that of the user's `reference`, or that of the built-in rules.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Fault
from gradcheck.judge.outcome import Obstacle, Outcome, Outcomes
from gradcheck.judge.problem import Problem
from gradcheck.judge.zero import is_zero
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, Ruling, compare
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import Array, Block, dot, only, peak, thinned

_ALL_OUTPUTS = "these values are for an upstream gradient on all outputs at once"


def judge_against(comparator: Comparator, problem: Problem, outcomes: Outcomes) -> None:
    """Judges each tensor in `outcomes` by the gradient of another problem."""
    reference = AnalyticDerivative(problem, comparator.cotangent)
    weights = np.ones(comparator.problem.outputs.size, comparator.problem.outputs.dtype)
    cotangents = comparator.analytic.random_cotangents(comparator.rng, weights)
    for number, cotangent in enumerate([comparator.cotangent, *cotangents]):
        if number > 1 and not np.isfinite(reference.vjp(cotangent)).all():
            break  # the large cotangent may overflow
        for block in [block for block, outcome in outcomes.items() if outcome.fault is None]:
            outcomes.put(_judge_tensor(comparator, reference, cotangent, block, outcomes))
    for outcome in outcomes.values():
        zero = outcome.ruling == Ruling.UNRESOLVED and is_zero(comparator, outcome)
        outcomes.put(replace(outcome, zero=zero))


def _judge_tensor(
    comparator: Comparator,
    reference: AnalyticDerivative,
    cotangent: Array,
    block: Block,
    outcomes: Outcomes,
) -> Outcome:
    outcome, earlier = outcomes[block], outcomes.faults
    comparison = compare_gradients(comparator, reference, cotangent, block)
    if comparison.disagrees and not earlier:  # the first fault must survive a rounding estimate
        tangent = comparator.problem.inputs.one_hot(block.start + comparison.entry)
        problems = comparator.problem, reference.problem
        rounding = sum(problem.rounding_estimate(cotangent, tangent, 0.0) for problem in problems)
        comparison = compare_gradients(comparator, reference, cotangent, block, rounding)
    if (undefined := ~np.isfinite(reference.vjp(cotangent)[block.span])).any():
        outcome = outcome.leaving_out(undefined, Obstacle.NON_FINITE)
        outcome = outcome.with_non_finite(Obstacle.NON_FINITE)
    if not comparison.disagrees:
        size = reference.sensitivities[reference.problem.inputs.find(block.start)]
        return outcome.credited(comparison).with_slope_at_most(size)
    if earlier and len(outcomes) > limits.MOST_NARROWED:
        narrowed = earlier[0].cotangent
    else:
        entry = block.start + comparison.entry
        narrowed = _worst_output(comparator.analytic, reference, cotangent, entry)
    fault = fault_against(comparator, reference, block, (narrowed, cotangent), comparison)
    return outcome.with_fault(fault)


def usual_rounding(derivative: AnalyticDerivative, gradient: Array) -> float:
    """How far any entry of a right gradient may be off, besides its allowance."""
    precision, sample = derivative.problem.precision, np.abs(thinned(gradient))
    typical = float(np.median(sample[sample > 0])) if (sample > 0).any() else 0.0
    share = max(limits.rounding_of_a_sum(precision.eps), limits.FAINT * limits.NEGLIGIBLE)
    return share * peak(gradient) + precision.beside_neighbours * typical + derivative.underflow


def compare_gradients(
    comparator: Comparator,
    reference: AnalyticDerivative,
    cotangent: Array,
    block: Block,
    rounding: float = 0.0,
    among: Array | None = None,
) -> Comparison:
    """Compares one tensor's two VJPs, at the entries in `among` where the reference is finite.

    `rounding` is allowed on top of the usual amount.
    """
    analytic, expected = comparator.analytic, reference.vjp(cotangent)[block.span]
    actual = _gradient(analytic, cotangent, block, expected)
    defined = np.isfinite(expected) if among is None else np.isfinite(expected) & among
    if not defined.all():
        actual, expected = np.where(defined, actual, 0), np.where(defined, expected, 0)
    allowance = max(comparator.allowance, reference.problem.precision.allowance)
    bound = max(usual_rounding(each, expected) for each in (analytic, reference)) + rounding
    if block in analytic.zero_gradients and not analytic.forward_mode:  # all of it is noise
        bound += 2 * peak(actual)
    slack = comparator.slack.of(expected, peak(cotangent))
    return compare(actual, expected, allowance * np.abs(expected) + bound, slack)


def _gradient(
    analytic: AnalyticDerivative, cotangent: Array, block: Block, expected: Array
) -> Array:
    """One tensor's gradient by the derivative under test.

    Forward mode gives no gradient. For a small input it is built from JVPs. For a large one, the
    worst entry is found by bisection, and the others are taken to be as `expected`.
    """
    if not analytic.forward_mode:
        return analytic.vjp(cotangent)[block.span]
    if analytic.problem.x.size <= limits.MOST_REFERENCE_ROWS:
        return np.asarray(cotangent @ analytic.jacobian[:, block.span])
    weights = signed_weights(np.random.default_rng(0), analytic.problem.x.size)

    def gap(entries: Array) -> float:
        tangent = only(weights, entries)
        found = abs(analytic.slope(cotangent, tangent) - dot(tangent[block.span], expected))
        return np.inf if np.isnan(found) else found

    entries = _bisect(np.arange(block.start, block.span.stop), gap)
    gradient = expected.astype(np.float64)
    gradient[entries - block.start] = analytic.entries(cotangent, entries.tolist())
    return gradient


def _worst_output(
    analytic: AnalyticDerivative, reference: AnalyticDerivative, cotangent: Array, entry: int
) -> Array:
    """`cotangent`, on just the output that contributes most to one entry's error."""

    def gap(outputs: Array) -> float:
        part = only(cotangent, outputs)
        found = analytic.entries(part, [entry]) - reference.entries(part, [entry])
        return float(np.nan_to_num(abs(found[0]), nan=np.inf))

    return only(cotangent, _bisect(np.arange(cotangent.size), gap))


def _bisect(positions: Array, gap: Callable[[Array], float]) -> Array:
    """Keeps the half with the larger gap, until one position is left."""
    while len(positions) > 1:
        positions = max(np.array_split(positions, 2), key=gap)
    return positions


def fault_against(
    comparator: Comparator,
    reference: AnalyticDerivative,
    block: Block,
    cotangents: tuple[Array, Array],
    comparison: Comparison,
) -> Fault:
    """Turns a comparison that disagrees into a fault at one entry.

    The first of `cotangents` has one output, and is used if the fault shows under it. Otherwise
    the second is, under which the comparison was made.
    """
    narrowed, dense = cotangents
    entry = block.start + comparison.entry
    alone = compare_gradients(comparator, reference, narrowed, block)
    if alone.disagrees and not alone.wrong[entry - block.start]:
        entry = block.start + alone.entry
    shown = narrowed if alone.disagrees else dense
    output = int(np.abs(shown).argmax())
    both = comparator.analytic, reference
    analytic, numeric = (float(each.entries(shown, [entry])[0] / shown[output]) for each in both)
    rounding = usual_rounding(reference, reference.vjp(shown)[block.span])
    return Fault(
        comparator,
        entry,
        output,
        analytic,
        numeric,
        uncertainty=rounding / abs(float(shown[output])),
        cotangent=shown,
        overall=(comparison.error, comparison.tolerance),
        wrong=comparison.wrong,
        undecided=comparison.undecided,
        standard=reference,
        remark=_ALL_OUTPUTS if np.count_nonzero(shown) > 1 else "",
    )
