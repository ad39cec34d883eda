"""Finds every wrong entry at once, from a second gradient that a probe has shown to be right."""

from __future__ import annotations

from gradcheck import clock
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.claims import Claims
from gradcheck.numerics.confirm import Inquiry
from gradcheck.numerics.locate import trace
from gradcheck.numerics.oracles import Referenced
from gradcheck.numerics.outcome import Fault, Outcome
from gradcheck.numerics.probe import Trial
from gradcheck.numerics.reference import compare_gradients, convict_entry


def convict_by_second_opinion(
    inquiry: Inquiry, group: list[Outcome], failed: Trial, confirmed: Fault | None
) -> Fault | None:
    """If it convicts any of `group`, a fault that differences have confirmed, now or before."""
    claims, problem, upstream = inquiry.claims, inquiry.claims.problem, failed.upstream
    if not problem.has_second_opinion:
        return None
    clock.doing("finding the wrong entries")
    opinion = Claims(problem, claims.scales, (claims.opening, None), problem.second_opinion)
    vouched, gap = failed.probe.trial(upstream, opinion), abs(failed.claim - failed.measured)
    close = abs(vouched.claim - vouched.measured) <= max(vouched.bound, limits.EXPLAINS * gap)
    if not (close and vouched.bound < gap / limits.DECISIVE):
        return None
    found = {o: compare_gradients(claims, opinion, upstream, o.block, inquiry.slack) for o in group}
    if not (wrong := [outcome for outcome in group if found[outcome].disagrees]):
        return None
    if confirmed is None:
        # The last tensor is nearest to the outputs, where least else has mixed with the fault.
        worst = max(found[outcome].largest_error for outcome in wrong)
        last = [o for o in wrong if found[o].largest_error >= worst / 2][-1]
        column = inquiry.oracle.column(entry := last.block.start + found[last].entry)
        direction = claims.scales.along_entry(entry)
        trace(inquiry, last, upstream * column.smooth, direction, column, failed.probe.effort)
        if (confirmed := last.fault) is None:
            return None
        confirmed.wrong, confirmed.undecided = found[last].wrong, found[last].undecided
    for outcome in wrong:
        if outcome.fault is None:
            upstreams = confirmed.upstream, upstream
            convict_entry(outcome, claims, opinion, upstreams, found[outcome], inquiry.slack)
        outcome.truth = Referenced(opinion, inquiry.oracle)
    return confirmed
