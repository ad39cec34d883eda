"""Finds every wrong entry at once, from a second gradient that a probe has shown to be right."""

from __future__ import annotations

from gradcheck import clock
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.claims import Claims
from gradcheck.numerics.confirm import Inquiry
from gradcheck.numerics.layout import Array
from gradcheck.numerics.locate import trace
from gradcheck.numerics.oracles import Referenced
from gradcheck.numerics.outcome import Outcome
from gradcheck.numerics.probe import Trial
from gradcheck.numerics.reference import compare_gradients, convict_entry


def convict_by_second_opinion(inquiry: Inquiry, group: list[Outcome], failed: Trial) -> bool:
    """Whether it convicted any of `group`. The worst entry is still confirmed by differences."""
    claims, problem, probe = inquiry.claims, inquiry.claims.problem, failed.probe
    if not problem.has_second_opinion:
        return False
    clock.doing("finding the wrong entries")
    opinion = Claims(problem, claims.scales, (claims.opening, None), problem.second_opinion)
    upstream: Array = failed.upstream
    vouched = probe.trial(upstream, opinion)
    gap = abs(failed.claim - failed.measured)
    if not abs(vouched.claim - vouched.measured) <= max(vouched.bound, limits.EXPLAINS * gap):
        return False
    if not vouched.bound < gap / limits.DECISIVE:
        return False
    found = {o: compare_gradients(claims, opinion, upstream, o.block, inquiry.slack) for o in group}
    wrong = [o for o in group if found[o].disagrees]
    if not wrong:
        return False
    # The last tensor is nearest to the outputs, where least else has mixed with the fault.
    first = max(
        wrong,
        key=lambda o: (
            found[o].largest_error > 0.5 * max(found[w].largest_error for w in wrong),
            o.block.start,
        ),
    )
    direction = claims.scales.along_entry(first.block.start + found[first].entry)
    column = inquiry.oracle.column(direction.entry or 0)
    trace(inquiry, first, upstream * column.smooth, direction, column, probe.effort)
    if first.fault is None:
        return False
    first.fault.wrong, first.fault.undecided = found[first].wrong, found[first].undecided
    for outcome in wrong:
        if outcome is not first:
            entry = outcome.block.start + found[outcome].entry
            convict_entry(
                outcome,
                claims,
                opinion,
                (first.fault.upstream, upstream),
                found[outcome],
                entry,
                inquiry.slack,
            )
        outcome.truth = Referenced(opinion, inquiry.oracle)
    return True
