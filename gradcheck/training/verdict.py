"""Asks the three questions of some updates, and makes one result of the answers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradcheck import clock
from gradcheck.calls.cuts import refuse_unmatched
from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.signatures import as_list
from gradcheck.observing.events import Loss, Update, Weight
from gradcheck.observing.observer import Observer
from gradcheck.pipeline.two_runs import failure_of
from gradcheck.results.inconclusive import inconclusive, out_of_time
from gradcheck.results.merging import merge
from gradcheck.results.result import Finding, Result, amended
from gradcheck.training import across_ranks, notes
from gradcheck.training.bookkeeping import Account, Bookkeeper, UnrepeatableError
from gradcheck.training.declared import Declared
from gradcheck.training.losses import Losses
from gradcheck.training.request import EDITED, Request
from gradcheck.training.slopes import Slopes


def refusal(kind: str) -> UsageError:
    return UsageError(
        f"this run uses {kind}. gradcheck does not follow that: watch the same model in one "
        "process, or under plain data parallelism"
    )


class Judge:
    """Of the updates that one observer has taken. That must be disarmed by now."""

    def __init__(self, observer: Observer, updates: list[Update], request: Request) -> None:
        observer.name_weights()
        self._observer, self._request, self._losses = observer, request, Losses(observer)
        self._chosen = request.chosen(observer.weights)
        self._claimed = {w for u in updates for w, g in u.gradients.items() if g is not None}
        own = [u for u in updates if not set(self._chosen).isdisjoint(u.gradients)]
        self._updates, self._slopes = own or updates, Slopes(self._losses, request)
        self._accounts: list[Account] = []
        self._results: list[Result] = []
        self._notes: list[str] = []

    def keep_books(self) -> bool:
        """The cheap part, which all ranks do together. False if another update would show more."""
        __tracebackhide__ = True
        clock.doing("comparing what the optimizer gets with the gradients of the losses")
        ranks = self._losses.ranks
        if kind := next(filter(None, ranks.gather(self._observer.refusal)), ""):
            raise refusal(kind)
        if ranks.size > 1:
            across_ranks.require_replicas(self._updates, self._losses)
        with np.errstate(all="ignore"):
            self._accounts = list(filter(None, map(self._account, self._updates)))
        doubtful = (not a.is_usual and a.update.previous is None for a in self._accounts)
        return not any(ranks.gather(any(doubtful)))

    def _account(self, update: Update) -> Account | None:
        __tracebackhide__ = True
        losses, request, ranks = self._losses, self._request, self._losses.ranks
        if gap := next(filter(None, ranks.gather(update.gap)), ""):
            return self._by_the_declared_loss(update, gap)
        if ranks.size > 1:
            for loss in update.losses:
                result, more = across_ranks.judge_exchanges(loss, update, losses, request)
                self._results += [] if result is None else [result]
                self._notes += more
            if (result := across_ranks.if_not_synchronised(update, losses)) is not None:
                self._results.append(result)
                return None
        try:
            account = Bookkeeper(update, losses, request).account()
        except UnrepeatableError as error:
            return self._by_the_declared_loss(update, str(error))
        if obstacle := next(filter(None, ranks.gather(account.obstacle)), ""):
            return self._by_the_declared_loss(update, obstacle)
        if not any(ranks.gather(bool(account.findings))):
            self._compare_with_declared(account)
        return account

    def _declared(self, update: Update) -> Declared:
        values = {tuple(loss.value for loss in each.losses) for each in self._updates}
        return Declared(update, self._losses, self._request, is_alone=len(values) == 1)

    def _by_the_declared_loss(self, update: Update, why: str) -> Account | None:
        """Where the losses were not seen, as with gradients that are written by hand."""
        __tracebackhide__ = True
        terms = self._declared(update).terms() if self._losses.ranks.size == 1 else None
        if terms:
            losses = [loss.times(weight) for loss, weight in terms.items()]
            account = Bookkeeper(
                replace(update, losses=losses), self._losses, self._request
            ).account()
            if not update.losses or not account.findings and account.is_usual:
                self._compare_with_declared(account, is_the_same=True)
                return account
        self._results.append(inconclusive("unsupported", f"the update cannot be judged: {why}"))
        return None

    def _is_unclaimed(self, weight: Weight) -> bool:
        is_chosen = self._request.wrt is None or weight in self._chosen
        return is_chosen and weight not in self._claimed and nests.is_variable(weight.variable)

    def _compare_with_declared(self, account: Account, is_the_same: bool = False) -> None:
        __tracebackhide__ = True
        if account.findings:
            return
        answer = self._declared(account.update).compare(account, self._is_unclaimed, is_the_same)
        account.findings += answer.findings
        self._notes += answer.notes
        self._results += [] if answer.obstacle is None else [answer.obstacle]

    def verdict(self) -> Result:
        """The rest, which each rank does alone."""
        __tracebackhide__ = True
        accounts, results = self._accounts, self._results
        results += [r for a in accounts if (r := failure_of(self._among_chosen(a))) is not None]
        unclaimed = [
            w for a in accounts for w, g in a.gradient.items() if self._is_unclaimed(w) and g.any()
        ]
        remarks = [*self._notes, *(note for a in accounts for note in notes.of_account(a))]
        remarks += notes.of_weights(accounts, self._observer, self._chosen, unclaimed)
        wanted, idle = self._weights_by_loss(), self._idle()
        for account in accounts:  # the checks of the slopes need the room
            account.gradient = account.comparison.actual = {}
            account.update.release()
        with np.errstate(all="ignore"):
            slopes = self._of_slopes(wanted, idle)
        if any(finding.cause == "non_finite" for r in slopes for finding in r.findings):
            results = []  # the loop only hands on what a rule has made
        results = slopes + results
        if not results:
            results.append(inconclusive("unsupported", "no loss reads a weight of the optimizer"))
        results = [r for own in self._losses.ranks.gather(results) for r in own]
        lists = [each.intended for each in results] + [each.intended for each in accounts]
        culprits = {(c.name, c.source, c.path): c for r in reversed(results) for c in r.culprits}
        result = merge(results)
        return amended(
            result,
            culprits=list(culprits.values()),
            intended=list(dict.fromkeys(name for names in lists for name in names)),
            notes=list(dict.fromkeys([*result.notes, *remarks])),
            evaluations=self._losses.evaluations,
            framework=self._observer.framework.name,
            seed=self._request.seed,
        )

    def _among_chosen(self, account: Account) -> list[Finding]:
        names = {weight.name for weight in self._chosen}
        own = [f for f in account.findings if self._request.wrt is None or f.input in names]
        # An optimizer may have nothing to do in an update, while another has the loss's weights.
        others = {weight.name for weight in self._claimed - account.update.gradients.keys()}
        return [finding for finding in own if finding.input not in others]

    def _weights_by_loss(self) -> dict[Loss, list[Weight]]:
        """A weight that one loss leaves to another is judged with that other alone."""
        wanted: dict[Loss, list[Weight]] = {}
        chosen = set(self._chosen)
        for account in self._accounts:
            reached = set[Weight]().union(*(loss.reached for loss in account.weights))
            own = [weight for weight in account.update.gradients if weight in chosen]
            for loss in account.weights:
                others = reached - loss.reached
                wanted.setdefault(loss, []).extend(w for w in own if w not in others)
        return wanted

    def _idle(self) -> list[Weight]:
        handed = (pair for account in self._accounts for pair in account.comparison.actual.items())
        return [weight for weight, part in handed if not part.any()]

    def _of_slopes(self, wanted: dict[Loss, list[Weight]], idle: list[Weight]) -> list[Result]:
        """The micro-batches of one update share their faults, so one failure is enough for them."""
        __tracebackhide__ = True
        results, failed = list[Result](), set[frozenset[Weight]]()
        for number, (loss, weights) in enumerate(wanted.items(), 1):
            if frozenset(weights) in failed:
                continue
            try:
                with clock.part(f"loss {number} of {len(wanted)}"):
                    result = self._slopes.judge(loss, weights, idle if number == 1 else [])
            except clock.OutOfTime:
                return [*results, out_of_time("not every loss was compared with its slope")]
            if result is not None:
                results.append(result)
                failed.update([frozenset(weights)] if result.findings else [])
        if wanted and not failed:
            own = [
                EDITED,
                *(n for loss in wanted for n, _ in self._losses.ranks.exchanges_in(loss)),
            ]
            for item in as_list(self._request.intended):
                is_own = isinstance(item, str) and item in own
                if not is_own and not any(item is other for other in self._slopes.matched):
                    refuse_unmatched(item)
        return results
