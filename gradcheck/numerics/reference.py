"""Judges autodiff by another gradient, entry by entry."""

from __future__ import annotations

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.claims import Claims
from gradcheck.numerics.compare import Comparison, Slack, compare
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import Array, Block, dot, only, peak
from gradcheck.numerics.oracles import Referenced
from gradcheck.numerics.outcome import Fault, Obstacle, Outcome


def compare_gradients(
    claims: Claims,
    reference: Claims,
    upstream: Array,
    block: Block,
    slack: Slack,
    rounding: Array | float = 0.0,
) -> Comparison:
    """Entries at which the reference is not finite count as equal."""
    expected = reference.gradient(upstream)[block.span]
    actual = _claimed(claims, upstream, block, expected)
    if not (defined := np.isfinite(expected)).all():
        actual, expected = np.where(defined, actual, 0), np.where(defined, expected, 0)
    allowance = limits.allowance(max(claims.problem.eps, reference.problem.eps))
    bound = allowance * np.abs(expected) + reference.usual_rounding(upstream, block) + rounding
    if reference.is_only_noise(block) and not claims.forward_mode and claims.is_only_noise(block):
        bound += peak(actual) * (reference.strength(block) > 0)
    return compare(actual, expected, bound + claims.underflow, slack.of(expected, peak(upstream)))


def _claimed(claims: Claims, upstream: Array, block: Block, expected: Array) -> Array:
    """Forward mode has no gradient: it is built by columns, or its worst entry found by halves."""
    if not claims.forward_mode:
        return claims.gradient(upstream)[block.span]
    if claims.problem.x.size <= limits.MOST_REFERENCE_ROWS:
        return np.asarray(upstream @ claims.jacobian[:, block.span])
    weights = signed_weights(np.random.default_rng(0), claims.problem.x.size)

    def gap(entries: Array) -> float:
        tangent = only(weights, entries)
        found = abs(claims.slope(upstream, tangent) - dot(tangent[block.span], expected))
        return np.inf if np.isnan(found) else found

    entries, claimed = np.arange(block.start, block.span.stop), expected.astype(np.float64)
    while len(entries) > 1:
        entries = max(np.array_split(entries, 2), key=gap)
    claimed[entries - block.start] = claims.entries(upstream, entries.tolist())
    return claimed


def judge_against(
    claims: Claims,
    reference: Claims,
    outcomes: list[Outcome],
    slack: Slack,
    rng: np.random.Generator,
) -> None:
    outputs = claims.problem.outputs
    small, large = claims.upstreams(rng, np.ones(outputs.size, outputs.dtype))
    for upstream in (claims.opening, small, large):
        rounding = None
        if upstream is large and not np.isfinite(reference.gradient(large)).all():
            break
        for outcome in (outcome for outcome in outcomes if outcome.fault is None):
            block = outcome.block
            comparison = compare_gradients(claims, reference, upstream, block, slack)
            if comparison.disagrees:
                if rounding is None:
                    rounding = claims.rounding(upstream, None) + reference.rounding(upstream, None)
                comparison = compare_gradients(
                    claims, reference, upstream, block, slack, rounding[block.span]
                )
            if (undefined := ~np.isfinite(reference.gradient(upstream)[block.span])).any():
                outcome.leave_out(undefined, Obstacle.NON_FINITE)
                outcome.non_finite = Obstacle.NON_FINITE
            if comparison.disagrees:
                shown = _narrowed(claims, reference, upstream, block.start + comparison.entry)
                convict_entry(outcome, claims, reference, (shown, upstream), comparison, slack)
                outcome.truth = Referenced(reference)
            else:
                outcome.credit(comparison)
                outcome.largest_slope = reference.strength(block)


def _narrowed(claims: Claims, reference: Claims, upstream: Array, entry: int) -> Array:
    """`upstream` on the output that contributes most to one entry's error."""

    def gap(outputs: Array) -> float:
        part = only(upstream, outputs)
        found = claims.entries(part, [entry]) - reference.entries(part, [entry])
        return float(np.nan_to_num(abs(found[0]), nan=np.inf))

    outputs = np.arange(upstream.size)
    while len(outputs) > 1:
        outputs = max(np.array_split(outputs, 2), key=gap)
    return only(upstream, outputs)


def convict_entry(
    outcome: Outcome,
    claims: Claims,
    reference: Claims,
    upstreams: tuple[Array, Array],
    comparison: Comparison,
    slack: Slack,
) -> None:
    """Shows the fault under the first upstream gradient, which has one output, if that does."""
    block, (shown, dense) = outcome.block, upstreams
    entry = block.start + comparison.entry
    alone = compare_gradients(claims, reference, shown, block, slack)
    if alone.disagrees and not alone.wrong[entry - block.start]:
        entry = block.start + alone.entry
    shown = shown if alone.disagrees else dense
    output = int(np.abs(shown).argmax())
    analytic, numeric = (
        float(c.entries(shown, [entry])[0] / shown[output]) for c in (claims, reference)
    )
    uncertainty = reference.usual_rounding(shown, block) / abs(float(shown[output]))
    fault = Fault(entry, output, analytic, numeric, uncertainty, shown, wrong=comparison.wrong)
    fault.undecided = comparison.undecided
    if np.count_nonzero(shown) > 1:
        fault.remark = "these values are for an upstream gradient on all outputs at once"
    outcome.convict(fault, 0.0)
    outcome.error, outcome.tolerance = comparison.error, comparison.tolerance
