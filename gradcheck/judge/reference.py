"""Compares autodiff with another gradient, entry by entry, with no finite differences.

The other gradient is that of the user's `reference`, or that of the built-in rules.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Fault, Sample
from gradcheck.judge.gradients import Sizes
from gradcheck.judge.outcome import Obstacle, Outcome, Outcomes
from gradcheck.judge.problem import Problem
from gradcheck.judge.zero import is_zero
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, Ruling, compare
from gradcheck.numerics.layout import Array, Block, dot, only, peak, some_of
from gradcheck.numerics.sampling import signed_weights
from gradcheck.numerics.vectors import Flags, Vector, side_by_side

_ALL_OUTPUTS = "these values are for an upstream gradient on all outputs at once"


@dataclass(frozen=True, eq=False)
class Difference:
    """One tensor's two gradients, compared. It outlives them, so it has all that a fault needs."""

    block: Block
    comparison: Comparison
    undefined: Array | None  # flags the entries at which the other gradient is not finite
    sample: Sample | None  # of the wrong entries, the worst first


def judge_against(comparator: Comparator, problem: Problem, outcomes: Outcomes) -> None:
    """Judges each tensor in `outcomes` by the gradient of another problem."""
    reference = AnalyticDerivative(problem, comparator.cotangent)
    weights = np.ones(comparator.problem.outputs.size, comparator.problem.outputs.dtype)
    cotangents = comparator.analytic.random_cotangents(comparator.rng, weights)
    for number, cotangent in enumerate([comparator.cotangent, *cotangents]):
        blocks = [block for block, outcome in outcomes.items() if outcome.fault is None]
        found = sorted(
            map(_without_flags, compare_gradients(comparator, reference, cotangent, blocks)),
            key=lambda difference: difference.block.position,
        )
        if number > 1 and any(difference.undefined is not None for difference in found):
            break  # the large cotangent may overflow
        for difference in found:
            outcomes.put(_judge_tensor(comparator, reference, difference, outcomes))
    for outcome in outcomes.values():
        zero = outcome.ruling == Ruling.UNRESOLVED and is_zero(comparator, outcome)
        outcomes.put(replace(outcome, zero=zero))


def _without_flags(difference: Difference) -> Difference:
    """Where no entry is wrong, a flag for each of them would only take room."""
    if difference.sample is not None:
        return difference
    return replace(difference, comparison=replace(difference.comparison, wrong=np.zeros(0, bool)))


def _judge_tensor(
    comparator: Comparator, reference: AnalyticDerivative, found: Difference, outcomes: Outcomes
) -> Outcome:
    block, earlier = found.block, outcomes.faults
    if found.sample and not earlier:  # the first fault must survive a rounding estimate
        cotangent, problems = found.sample.cotangent, (comparator.problem, reference.problem)
        tangent = Vector.one_hot(comparator.problem.inputs, found.sample.entries[0])
        rounding = sum(problem.rounding_estimate(cotangent, tangent, 0.0) for problem in problems)
        (found,) = compare_gradients(comparator, reference, cotangent, [block], rounding)
    outcome = outcomes[block]
    if found.undefined is not None:
        outcome = outcome.leaving_out(found.undefined, Obstacle.NON_FINITE)
        outcome = outcome.with_non_finite(Obstacle.NON_FINITE)
    if found.sample is None:
        size = reference.sensitivities[reference.problem.inputs.blocks[block.position]]
        return outcome.credited(found.comparison).with_slope_at_most(size)
    if earlier and len(outcomes) > limits.MOST_NARROWED:
        narrowed = earlier[0].cotangent
    else:
        narrowed = _worst_output(comparator.analytic, reference, found.sample)
    return outcome.with_fault(fault_against(comparator, reference, found, narrowed, not earlier))


def usual_rounding(derivative: AnalyticDerivative, sizes: Sizes) -> float:
    """How far any entry of a right gradient may be off, besides its allowance."""
    precision = derivative.problem.precision
    share = max(limits.rounding_of_a_sum(precision.eps), limits.FAINT * limits.NEGLIGIBLE)
    near = precision.beside_neighbours * sizes.typical
    return share * sizes.largest + near + derivative.underflow


def compare_gradients(
    comparator: Comparator,
    reference: AnalyticDerivative,
    cotangent: Array,
    blocks: Sequence[Block],
    rounding: float = 0.0,
    still: Flags | None = None,
    along: Vector | None = None,
) -> Iterator[Difference]:
    """Compares the two VJPs of some tensors, in one backward pass of each.

    Entries that `still` flags are left out, and `rounding` is allowed on top of the usual amount.
    Both sides note their products with the tangent `along`.
    """
    analytic, expected = comparator.analytic, reference.gradients.parts(cotangent, blocks, along)
    zeros = set() if analytic.forward_mode else analytic.zero_gradients
    allowance = max(comparator.allowance, reference.problem.precision.allowance)

    def compared(block: Block, actual: Array, expected: Array) -> Difference:
        undefined = None if math.isfinite(expected.sum()) else ~np.isfinite(expected)
        for flags in (undefined, still.get(block) if still else None):
            if flags is not None:
                actual, expected = np.where(flags, 0, actual), np.where(flags, 0, expected)
        sizes = Sizes.of(expected)
        bound = max(usual_rounding(each, sizes) for each in (analytic, reference)) + rounding
        if block in zeros:  # all of it is noise
            bound += 2 * peak(actual)
        slack = comparator.slack.of(expected, peak(cotangent))
        comparison, sample = compare(actual, expected, bound, slack, share=allowance), None
        if comparison.disagrees:
            others = some_of(comparison.wrong, 4 * limits.SAMPLE, np.random.default_rng(0))
            places = list(dict.fromkeys([comparison.entry, *others]))
            entries = tuple(block.start + place for place in places)
            values = actual[places].astype(float), expected[places].astype(float)
            sample = Sample(cotangent, entries, *values, usual_rounding(reference, sizes))
        is_defined = undefined is None or not undefined.any()
        return Difference(block, comparison, None if is_defined else undefined, sample)

    if analytic.forward_mode:
        return (compared(b, _from_jvps(analytic, cotangent, b, e), e) for b, e in expected)
    pairs = side_by_side(analytic.gradients.parts(cotangent, blocks, along), expected)
    return itertools.starmap(compared, pairs)


def _from_jvps(
    analytic: AnalyticDerivative, cotangent: Array, block: Block, expected: Array
) -> Array:
    """One tensor's gradient by forward mode, which gives none of its own.

    For a small input it is built from JVPs. For a large one, the worst entry is found by bisection,
    and the others are taken to be as `expected`.
    """
    inputs = analytic.problem.inputs
    if inputs.size <= limits.MOST_REFERENCE_ROWS:
        return np.asarray(cotangent @ analytic.jacobian[:, block.span])
    weights = signed_weights(np.random.default_rng(0), block.size)

    def gap(places: Array) -> float:
        part = only(weights, places)
        found = abs(
            analytic.slope(cotangent, Vector.of(inputs, {block: part})) - dot(part, expected)
        )
        return np.inf if np.isnan(found) else found

    places, gradient = _bisect(np.arange(block.size), gap), expected.astype(np.float64)
    gradient[places] = analytic.entries(cotangent, (block.start + places).tolist())
    return gradient


def _worst_output(
    analytic: AnalyticDerivative, reference: AnalyticDerivative, sample: Sample
) -> Array:
    """The sample's cotangent, on just the output that adds most to the worst entry's error."""
    cotangent, entry = sample.cotangent, sample.entries[:1]

    def gap(outputs: Array) -> float:
        part = only(cotangent, outputs)
        found = analytic.entries(part, entry) - reference.entries(part, entry)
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
    found: Difference,
    narrowed: Array,
    is_first: bool = False,
) -> Fault:
    """Turns a comparison that disagrees into a fault at one entry.

    The cotangent `narrowed` has one output, and is used if the fault shows under it. Of a large
    model, only the first tensor is worth the two backward passes that it takes to see that.
    """
    assert found.sample is not None
    comparison, shown = found.comparison, found.sample
    if is_first or comparator.analytic.gradients.keeps_whole:
        (alone,) = compare_gradients(comparator, reference, narrowed, [found.block])
        if alone.sample is not None and alone.comparison.wrong[comparison.entry]:
            entries, both = shown.entries[:1], (comparator.analytic, reference)
            analytic, right = (each.entries(narrowed, entries) for each in both)
            shown = Sample(narrowed, entries, analytic, right, alone.sample.rounding)
        elif alone.sample is not None:
            shown = alone.sample
    output = int(np.abs(shown.cotangent).argmax())
    weight = float(shown.cotangent[output])
    return Fault(
        comparator,
        shown.entries[0],
        output,
        analytic=float(shown.analytic[0]) / weight,
        numeric=float(shown.right[0]) / weight,
        uncertainty=shown.rounding / abs(weight),
        cotangent=shown.cotangent,
        overall=(comparison.error, comparison.tolerance),
        wrong=comparison.wrong,
        undecided=comparison.undecided,
        standard=reference,
        sample=found.sample,
        remark=_ALL_OUTPUTS if np.count_nonzero(shown.cotangent) > 1 else "",
    )
