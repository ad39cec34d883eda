"""Judges autodiff by another gradient, entry by entry."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Fault, Obstacle, Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, compare
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import Array, Block, dot, only, peak, thinned


def usual_rounding(claims: AnalyticDerivative, gradient: Array) -> float:
    """How far any entry of a right gradient may be off, besides its allowance."""
    precision, sample = claims.problem.precision, np.abs(thinned(gradient))
    typical = float(np.median(sample[sample > 0])) if (sample > 0).any() else 0.0
    share = max(limits.rounding_of_a_sum(precision.eps), limits.FAINT * limits.NEGLIGIBLE)
    return share * peak(gradient) + precision.beside_neighbours * typical + claims.underflow


def compare_gradients(
    comparator: Comparator,
    reference: AnalyticDerivative,
    cotangent: Array,
    block: Block,
    rounding_estimate: float = 0.0,
    among: Array | None = None,
) -> Comparison:
    """Entries at which the reference is not finite count as equal."""
    claims, expected = comparator.claims, reference.gradient(cotangent)[block.span]
    actual = _claimed(claims, cotangent, block, expected)
    defined = np.isfinite(expected) if among is None else np.isfinite(expected) & among
    if not defined.all():
        actual, expected = np.where(defined, actual, 0), np.where(defined, expected, 0)
    allowance = max(comparator.allowance, reference.problem.precision.allowance)
    bound = max(usual_rounding(each, expected) for each in (claims, reference)) + rounding_estimate
    if block in claims.silent and not claims.forward_mode:  # then all of it is rounding
        bound += 2 * peak(actual)
    slack = comparator.slack.of(expected, peak(cotangent))
    return compare(actual, expected, allowance * np.abs(expected) + bound, slack)


def _claimed(claims: AnalyticDerivative, cotangent: Array, block: Block, expected: Array) -> Array:
    """Forward mode has no gradient: it is built by columns, or its worst entry found by halves."""
    if not claims.forward_mode:
        return claims.gradient(cotangent)[block.span]
    if claims.problem.x.size <= limits.MOST_REFERENCE_ROWS:
        return np.asarray(cotangent @ claims.jacobian[:, block.span])
    weights = signed_weights(np.random.default_rng(0), claims.problem.x.size)

    def gap(entries: Array) -> float:
        tangent = only(weights, entries)
        found = abs(claims.slope(cotangent, tangent) - dot(tangent[block.span], expected))
        return np.inf if np.isnan(found) else found

    entries = _worst(np.arange(block.start, block.span.stop), gap)
    claimed = expected.astype(np.float64)
    claimed[entries - block.start] = claims.entries(cotangent, entries.tolist())
    return claimed


def judge_against(
    comparator: Comparator, reference: AnalyticDerivative, outcomes: list[Outcome]
) -> None:
    claims, outputs = comparator.claims, comparator.problem.outputs
    cotangents = claims.cotangents(comparator.rng, np.ones(outputs.size, outputs.dtype))
    for number, cotangent in enumerate([claims.opening, *cotangents]):
        if number > 1 and not np.isfinite(reference.gradient(cotangent)).all():
            break  # a large one may overflow
        for outcome in (outcome for outcome in outcomes if outcome.fault is None):
            block = outcome.block
            comparison = compare_gradients(comparator, reference, cotangent, block)
            if comparison.disagrees and not any(other.fault for other in outcomes):
                tangent = comparator.problem.inputs.one_hot(block.start + comparison.entry)
                rounding_estimate = sum(
                    c.problem.rounding_estimate(cotangent, tangent, 0.0)
                    for c in (claims, reference)
                )
                comparison = compare_gradients(
                    comparator, reference, cotangent, block, rounding_estimate
                )
            if (undefined := ~np.isfinite(reference.gradient(cotangent)[block.span])).any():
                outcome.leave_out(undefined, Obstacle.NON_FINITE)
                outcome.non_finite = Obstacle.NON_FINITE
            if comparison.disagrees:
                known = next((o.fault.cotangent for o in outcomes if o.fault), None)
                entry = block.start + comparison.entry
                if (shown := known) is None or len(outcomes) <= limits.MOST_NARROWED:
                    shown = _narrowed(claims, reference, cotangent, entry)
                convict_entry(comparator, outcome, reference, (shown, cotangent), comparison)
            else:
                outcome.credit(comparison)
                outcome.largest_slope = reference.strengths[
                    reference.problem.inputs.find(block.start)
                ]


def _narrowed(
    claims: AnalyticDerivative, reference: AnalyticDerivative, cotangent: Array, entry: int
) -> Array:
    """`cotangent` on the output that contributes most to one entry's error."""

    def gap(outputs: Array) -> float:
        part = only(cotangent, outputs)
        found = claims.entries(part, [entry]) - reference.entries(part, [entry])
        return float(np.nan_to_num(abs(found[0]), nan=np.inf))

    return only(cotangent, _worst(np.arange(cotangent.size), gap))


def _worst(places: Array, gap: Callable[[Array], float]) -> Array:
    """The one place that is left when the half with the larger gap is taken, again and again."""
    while len(places) > 1:
        places = max(np.array_split(places, 2), key=gap)
    return places


def convict_entry(
    comparator: Comparator,
    outcome: Outcome,
    reference: AnalyticDerivative,
    cotangents: tuple[Array, Array],
    comparison: Comparison,
) -> None:
    """Shows the fault under the first upstream gradient, which has one output, if that does."""
    claims, block, (shown, dense) = comparator.claims, outcome.block, cotangents
    entry = block.start + comparison.entry
    alone = compare_gradients(comparator, reference, shown, block)
    if alone.disagrees and not alone.wrong[entry - block.start]:
        entry = block.start + alone.entry
    shown = shown if alone.disagrees else dense
    output = int(np.abs(shown).argmax())
    analytic, numeric = (
        float(c.entries(shown, [entry])[0] / shown[output]) for c in (claims, reference)
    )
    uncertainty = usual_rounding(reference, reference.gradient(shown)[block.span]) / abs(
        float(shown[output])
    )
    fault = Fault(entry, output, analytic, numeric, uncertainty, shown, wrong=comparison.wrong)
    fault.undecided = comparison.undecided
    if np.count_nonzero(shown) > 1:
        fault.remark = "these values are for an upstream gradient on all outputs at once"
    outcome.convict(comparator, fault, 0.0)
    outcome.truth = reference
    outcome.error, outcome.tolerance = comparison.error, comparison.tolerance
