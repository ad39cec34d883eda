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


class SecondOpinion:
    def __init__(self, inquiry: Inquiry, in_a_model: bool) -> None:
        self.inquiry, self.in_a_model, claims = inquiry, in_a_model, inquiry.claims
        self.claims = Claims(
            claims.problem, claims.scales, (claims.opening, None), claims.problem.second_opinion
        )
        self.usable = claims.problem.has_second_opinion and not claims.forward_mode
        self.confirmed: Fault | None = None  # in a model, one by differences stands for all

    def convicts(self, group: list[Outcome], failed: Trial) -> bool:
        if not self.usable:
            return False
        clock.doing("finding the wrong entries")
        vouched = failed.probe.trial(failed.upstream, self.claims)
        gap = abs(failed.claim - failed.measured)
        self.usable = abs(vouched.claim - vouched.measured) <= max(
            vouched.bound, limits.EXPLAINS * gap
        )
        # A probe vouches for it, so one of them must have been able to tell the two apart.
        if not (self.usable and (self.confirmed or vouched.bound < gap / 2)):
            return False
        self.usable = self._compare(group, failed)
        return self.usable

    def _compare(self, group: list[Outcome], failed: Trial) -> bool:
        inquiry, claims, opinion, upstream = (
            self.inquiry,
            self.inquiry.claims,
            self.claims,
            failed.upstream,
        )
        found = {
            o: compare_gradients(claims, opinion, upstream, o.block, inquiry.slack) for o in group
        }
        if not (wrong := [outcome for outcome in group if found[outcome].disagrees]):
            return False
        if (confirmed := self.confirmed) is None:
            # The last tensor is nearest to the outputs, where least else has mixed with the fault.
            worst = max(found[outcome].largest_error for outcome in wrong)
            last = [o for o in wrong if found[o].largest_error >= worst / 2][-1]
            column = inquiry.oracle.column(entry := last.block.start + found[last].entry)
            direction = claims.scales.along_entry(entry)
            if (smooth := upstream * column.smooth).any():
                trace(inquiry, last, smooth, direction, column, failed.probe.effort)
            if (confirmed := last.fault) is None:
                return False
            confirmed.wrong, confirmed.undecided = found[last].wrong, found[last].undecided
        for outcome in wrong:
            if outcome.fault is None:
                upstreams = confirmed.upstream, upstream
                convict_entry(outcome, claims, opinion, upstreams, found[outcome], inquiry.slack)
            outcome.truth = Referenced(opinion, inquiry.oracle)
        self.confirmed = confirmed if self.in_a_model else None
        return True
