"""Compares an autodiff derivative with measured slopes, for each input tensor of a problem.

There are four parts, in this order. Gradients that are not finite are judged, and set aside. The
rest is compared, by moving each entry alone or by probing along a few directions. Entries that lie
on kinks get a second look. Last, a tensor that is still unresolved may turn out to be zero.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gradcheck.judge.columns import judge_columns
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Diagnosis, Extent, Fault
from gradcheck.judge.kinks import judge_along_ties
from gradcheck.judge.non_finite import judge_non_finite
from gradcheck.judge.outcome import Obstacle, Outcome, Outcomes
from gradcheck.judge.probing import Probing
from gradcheck.judge.table import judge_tables
from gradcheck.judge.zero import is_negligible, is_zero
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling
from gradcheck.numerics.layout import EPS32, Array, Block, Layout
from gradcheck.numerics.vectors import Flags


def is_small(inputs: Layout, outputs: Layout) -> bool:
    """Whether every input entry is moved alone by default."""
    few = inputs.size <= limits.SMALL_INPUT and len(inputs.blocks) <= limits.FEW_TENSORS
    return few and (outputs.size <= limits.SMALL_OUTPUT or inputs.size <= limits.TINY_INPUT)


def judge(comparator: Comparator, outcomes: Outcomes, exhaustive: bool) -> None:
    """Judges each tensor in `outcomes`, and puts what it finds there."""
    if not comparator.problem.outputs.size:
        for block in outcomes:
            outcomes.put(Outcome(block, fault=_fault_with_no_output(comparator, block), zero=True))
        return
    still, ignored = _set_aside_non_finite(comparator, outcomes)
    left = [b for b, outcome in outcomes.items() if not (outcome.is_wrong or still.cover(b))]
    with outcomes.only(left) as pending:
        if exhaustive:
            _move_each_entry(comparator, pending, still, ignored)
        else:
            _probe(comparator, pending, still, ignored)
    if not any(outcome.fault or outcome.left_out.non_finite for outcome in outcomes.values()):
        with outcomes.only(left) as pending:
            _judge_at_kinks(comparator, pending, exhaustive)
    for outcome in outcomes.values():
        if outcome.ruling == Ruling.UNRESOLVED and not outcome.left_out.non_finite:
            zero, negligible = is_zero(comparator, outcome), is_negligible(comparator, outcome)
            outcomes.put(replace(outcome, zero=zero, negligible=negligible))


def _set_aside_non_finite(comparator: Comparator, outcomes: Outcomes) -> tuple[Flags, Array]:
    """Returns flags for the input entries that may not move, and for the outputs to ignore."""
    problem = comparator.problem
    still, ignored = problem.scales.non_finite, np.zeros(problem.outputs.size, bool)
    if problem.forward_mode:
        if (ignored := ~np.isfinite(problem.jvp(comparator.random_move()))).any():
            judge_non_finite(comparator, outcomes, {b: ~still.of(b) for b in outcomes}, ignored)
    else:
        broken = comparator.analytic.non_finite
        movable = {block: flags & ~still.of(block) for block, flags in broken.items()}
        judge_non_finite(comparator, outcomes, movable, ~ignored)
        still = still.union(broken)
    for block, outcome in outcomes.items():
        if outcome.fault is None and block in still:
            obstacle = outcome.left_out.non_finite or Obstacle.NON_FINITE
            outcomes.put(outcome.leaving_out(still[block], obstacle))
    return still, ignored


def _move_each_entry(
    comparator: Comparator, outcomes: Outcomes, still: Flags, ignored: Array
) -> None:
    if comparator.numeric.is_expensive:  # a plain fault shows in a few probes, at far less cost
        probed = Outcomes.blank(outcomes)
        Probing(comparator, probed, still, ignored).run()
        if probed.faults:
            outcomes.update(probed)
            return
    inputs, outputs = comparator.problem.inputs.size, comparator.problem.outputs.size
    if outputs > max(limits.SMALL_OUTPUT, inputs) or inputs * outputs > limits.LARGEST_TABLE:
        for outcome in outcomes.values():
            outcomes.put(judge_columns(comparator, outcome, still, ignored))
    elif outcomes:
        judge_tables(comparator, outcomes, still, bool(ignored.any() or still))


def _probe(comparator: Comparator, outcomes: Outcomes, still: Flags, ignored: Array) -> None:
    """Huge entries, such as a mask's -1e9, are probed apart: they would drown the other slopes."""
    scales = comparator.problem.scales
    huge = {b: flags for b in outcomes if (flags := scales.of(b).huge) is not None}
    probing = Probing(comparator, outcomes, still.union(huge), ignored)
    probing.run()
    for block, kinks in (probing.kinks or {}).items():
        if block in outcomes:
            outcomes.put(outcomes[block].leaving_out(kinks, Obstacle.KINK))
    for block in (block for block in huge if outcomes[block].fault is None):
        probed = Outcomes.blank([block])
        Probing(comparator, probed, still.union({block: ~huge[block]}), ignored).run()
        if probed.faults:
            outcomes.update(probed)
        elif probed[block].ruling != Ruling.AGREES and not is_zero(comparator, probed[block]):
            outcomes.put(outcomes[block].leaving_out(huge[block], Obstacle.NOISE))


def _judge_at_kinks(comparator: Comparator, outcomes: Outcomes, exhaustive: bool) -> None:
    """A kink does not excuse everything: the function is smooth along its ties, and beside them."""
    kinked = [b for b, outcome in outcomes.items() if outcome.left_out.obstacle == Obstacle.KINK]
    if not kinked:
        return
    fault, ties_agree = judge_along_ties(comparator, list(outcomes))
    if fault is not None:
        outcomes.put(outcomes[comparator.problem.inputs.find(fault.entry)].with_fault(fault))
        return
    some_agree = any(outcome.ruling == Ruling.AGREES for outcome in outcomes.values())
    if exhaustive:  # a table names just the entries that it left out, so the rest is enough
        kinked = [b for b in kinked if some_agree and outcomes[b].ruling != Ruling.AGREES]
    else:  # in a quantised image, every entry may be equal to one that lies on a kink
        some_agree |= ties_agree
    if kinked:
        with outcomes.only(kinked) as pending:
            _judge_beside(comparator, pending, some_agree)


def _probed_at(nearby: Comparator, blocks: Iterable[Block]) -> Outcomes:
    """None of them, if that point lies outside the domain."""
    problem = nearby.problem
    if not np.isfinite(problem.y).all() or nearby.analytic.non_finite:
        return Outcomes()
    there = Outcomes.blank(blocks)
    Probing(nearby, there, problem.scales.non_finite, np.zeros(problem.outputs.size, bool)).run()
    return there


def _judge_beside(comparator: Comparator, outcomes: Outcomes, some_agree: bool) -> None:
    """Probes at a point beside the kinks. A fault there is a fault.

    Agreement there counts only if something was compared at the user's own point too.
    """
    there = _probed_at(nearby := comparator.nearby(), outcomes)
    if there.faults and comparator.numeric.function.eps >= EPS32:
        # The kinks now lie closer than the step sizes of float32 can tell, and may mimic a fault.
        # They would hardly do so at a second point too.
        there = _probed_at(nearby := comparator.nearby(), outcomes)
    for block, found in there.items():
        here = outcomes[block].left_out
        all_on_kinks = here.entries is not None and bool(here.entries.all())
        if found.is_wrong:
            outcomes.put(replace(found, beside=True))
        elif outcomes[block].ruling == Ruling.UNRESOLVED and (some_agree or not all_on_kinks):
            left_out = found.left_out if all_on_kinks else here
            zero = is_zero(nearby, found)
            outcomes.put(replace(found, zero=zero, left_out=left_out, beside=all_on_kinks))


def _fault_with_no_output(comparator: Comparator, block: Block) -> Fault | None:
    """With nothing in the output, every gradient must be exactly zero."""
    if comparator.problem.forward_mode:
        return None
    gradient = comparator.analytic.gradients.part(comparator.cotangent, block)
    if not (wrong := gradient != 0).any():
        return None
    entry, analytic = block.start + int(wrong.argmax()), float(gradient[wrong.argmax()])
    cause = "unknown" if np.isfinite(analytic) else "non_finite"
    return Fault(
        comparator,
        entry,
        output=0,
        analytic=analytic,
        numeric=0.0,
        uncertainty=0.0,
        cotangent=comparator.cotangent,
        extent=Extent(count=int(block.entries(wrong).sum())),
        diagnosis=Diagnosis(cause, "the output is empty, so the gradient must be zero"),
    )
