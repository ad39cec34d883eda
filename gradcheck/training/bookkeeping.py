"""The second question: does the optimizer get the gradients of the losses?

It should get their sum since its last update, with the loss scale undone, averaged over the ranks,
and through the clipping that was seen. Their mean, or any other sum with positive weights, descends
the same losses. Whatever else it gets is a fault of the loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gradcheck.errors import UsageError, first_line
from gradcheck.fatal import is_fatal
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Array, epsilon, extreme, finite, norm, thinned
from gradcheck.observing.events import Loss, Update, Weight
from gradcheck.results.result import Finding
from gradcheck.training import clips
from gradcheck.training.gradients import (
    Comparison,
    Gradient,
    Mistake,
    added,
    factor_between,
    flat,
    flattened,
    scaled,
)
from gradcheck.training.losses import Losses, Run, eps_of
from gradcheck.training.request import EDITED, Request
from gradcheck.training.wording import (
    BEFORE_UNSCALING,
    COMPILED,
    DROPPED,
    LABELS,
    NEGATED,
    NOT_AS_DECLARED,
    NOT_CLEARED,
    NOT_FINITE,
    NOT_HANDED,
    OTHER_GRADIENT,
    OTHER_VALUE,
    OVERFLOWED,
    RAISES,
    UNEXPLAINED,
    scale_mistakes,
)


class UnrepeatableError(Exception):
    """A loss that was observed raises when it is computed again."""


@dataclass
class Account:
    """What one update is made of."""

    update: Update
    weights: dict[Loss, float]  # of each loss that has a part in it
    gradient: Gradient  # of that sum, before any clipping, and also for weights of no optimizer
    comparison: Comparison  # of what the optimizer got
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    intended: list[str] = field(default_factory=list)
    by_hand: Mistake | None = None  # clipping that no call of the framework explains
    obstacle: str = ""  # why there is no verdict
    is_usual: bool = True  # it is the sum or the mean, or a fault with a name


class Bookkeeper:
    """Of one update. Each loss is run once, unless its weight in the sum has to be found."""

    def __init__(self, update: Update, losses: Losses, request: Request) -> None:
        self._update, self._losses, self._request = update, losses, request
        self._handed, self._ranks = flattened(update.gradients), losses.ranks
        self._samples: list[Array] = []
        self._reruns: list[tuple[Loss, Run]] = []  # with a sample of each gradient
        eps = eps_of(list(update.gradients))
        self._comparison = Comparison(self._handed, eps, lambda: losses.eps(update.losses))
        if update.by_hand:  # each weight has rounded its update
            values = {w: losses.observer.value_of(w) for w in self._handed}
            self._comparison.slack = {
                w: epsilon(x.dtype) * norm(flat(x)) for w, x in values.items()
            }

    def account(self) -> Account:
        update, count = self._update, len(self._update.losses)
        ones = dict.fromkeys(update.losses, 1.0)
        total = self._sum(ones)
        if not any(part.any() for part in self._handed.values()):
            return self._if_empty(ones, total)
        if not all(math.isfinite(extreme(part)) for part in self._handed.values()):
            return self._if_not_finite(ones, total)
        for share in dict.fromkeys([1.0, 1 / count]):
            weights, gradient = dict.fromkeys(update.losses, share), scaled(total, share)
            if (account := self._if_it_fits(weights, gradient)) is not None:
                return account
        for share in dict.fromkeys([1.0, 1 / count]):
            weights, gradient = dict.fromkeys(update.losses, share), scaled(total, share)
            if mistake := self._comparison.first_fit(self._mistakes(gradient)):
                return self._failure(weights, gradient, mistake.cause, mistake.explanation)
        return replace(self._otherwise(ones, total), is_usual=False)

    def _sum(self, weights: dict[Loss, float]) -> Gradient:
        """Of the gradients of these losses, averaged over the ranks."""
        total, self._samples = dict[Weight, Array](), []
        terms = self._comparison.terms = {}
        for loss, weight in weights.items():
            run = self._run(loss)
            sample = {each: thinned(part).copy() for each, part in run.gradient.items()}
            self._reruns.append((loss, Run(run.value, sample)))
            self._samples.append(self._sample(run.gradient))
            total = added(total, scaled(run.gradient, weight))
            for each, part in run.gradient.items() if len(weights) > 1 else ():
                terms[each] = terms.get(each, 0.0) + abs(weight) * norm(finite(part)) / len(weights)
        if self._ranks.size == 1:
            return total
        for each in self._update.gradients:
            part = self._losses.part_of(total, each)
            terms[each] = max(terms.get(each, 0.0), norm(finite(part)) / self._ranks.size)
            total[each] = self._ranks.mean(part)
        return total

    def _run(self, loss: Loss) -> Run:
        __tracebackhide__ = True
        try:
            return self._losses.run(loss)
        except Exception as error:  # it ran in the loop, so this is no fault of the user's code
            if loss.value is None or isinstance(error, UsageError | MemoryError) or is_fatal(error):
                raise
            raise UnrepeatableError(RAISES.format(loss.source, first_line(error))) from error

    def _why_unfaithful(self) -> str:
        """If a loss did not run again as it had in the loop, the gap is not the loop's fault."""
        share = limits.rounding_of_a_run(max(self._comparison.eps, EPS32))
        for loss, run in self._reruns:
            if loss.value is not None and abs(run.value - loss.value) > share * abs(loss.value):
                return OTHER_VALUE.format(loss.source, loss.value, run.value)
            seen = replace(self._comparison, actual=loss.sample, terms={}, slack={})
            if not seen.fits(run.gradient):
                return OTHER_GRADIENT.format(loss.source)
        return ""

    def _sample(self, gradient: Gradient) -> Array:
        parts = (thinned(gradient.get(w, 0 * part)) for w, part in self._handed.items())
        return finite(np.concatenate([np.zeros(0), *parts]))

    def _clipped(self, gradient: Gradient) -> Gradient:
        if (clip := self._request.clip) is not None:
            return clips.as_declared(gradient, clip, self._handed, self._losses.observer.framework)
        return clips.as_seen(gradient, self._update.clips, self._handed)

    def _if_it_fits(self, weights: dict[Loss, float], gradient: Gradient) -> Account | None:
        """Some faults were seen as they happened. They need only be borne out by the numbers."""
        update, comparison = self._update, self._comparison
        left = {w: part for w, part in flattened(update.earlier).items() if w in self._handed}
        if left and comparison.fits(self._clipped(added(gradient, left))):
            return self._failure(weights, gradient, "not_cleared", self._not_cleared, left)
        if not comparison.fits(clipped := self._clipped(gradient)):
            return None
        account = Account(update, weights, gradient, comparison)
        changed = [w for w in self._handed if w in gradient and (clipped[w] != gradient[w]).any()]
        if self._request.clip is None:
            early = [c for c in update.clips if c.scale != 1 and not c.minds_the_scale]
            if early and changed:
                why = BEFORE_UNSCALING.format(early[0].name, early[0].source, early[0].scale)
                findings = comparison.findings(
                    gradient, "clipped_before_unscaling", why, LABELS, changed
                )
                return replace(account, findings=findings)
            account.intended = list(dict.fromkeys(clip.name for clip in update.clips))
        account.findings = self._of_the_compiled_step() or self._of_dropped_losses(gradient)
        return account

    @property
    def _not_cleared(self) -> str:
        return NOT_CLEARED + self._losses.observer.clearing_advice

    def _of_the_compiled_step(self) -> list[Finding]:
        compiled = flattened(self._update.compiled)
        own = {weight: part for weight, part in compiled.items() if weight in self._handed}
        comparison = replace(self._comparison, actual=own)
        return comparison.findings(self._handed, "compiled", COMPILED, ("compiled", "op by op"))

    def _of_dropped_losses(self, gradient: Gradient) -> list[Finding]:
        """One that was cleared may have served something else, as in an adversarial attack."""
        update = self._update
        kept = {(loss.source, frozenset(loss.reached)) for loss in update.losses}
        dropped = [
            loss for loss in update.dropped if (loss.source, frozenset(loss.reached)) in kept
        ]
        dropped = [
            loss for loss in dropped if not loss.gap and loss.reached <= update.gradients.keys()
        ]
        if not dropped or self._losses.observer.overwritten() or self._ranks.size > 1:
            return []
        whole = added(gradient, self._sum(dict.fromkeys(dropped, 1.0)))
        why = DROPPED.format(len(dropped), len(dropped) + len(update.losses), dropped[0].source)
        return self._comparison.findings(self._clipped(whole), "missing", why, LABELS)

    def _mistakes(self, gradient: Gradient) -> Iterator[Mistake]:
        update, clipped = self._update, self._clipped(gradient)
        if update.previous and not update.by_hand:
            again = self._clipped(added(gradient, flattened(update.previous)))
            yield Mistake("not_cleared", self._not_cleared, again)
        scale = max(update.scale, *(loss.scale for loss in update.losses))
        for why, factor in scale_mistakes(scale, self._losses.observer.framework.name).items():
            yield Mistake("loss_scale", why, scaled(clipped, factor))
            yield Mistake("loss_scale", why, self._clipped(scaled(gradient, factor)))
        if self._request.clip is not None:
            yield Mistake("clipped", NOT_AS_DECLARED, gradient)

    def _if_empty(self, weights: dict[Loss, float], total: Gradient) -> Account:
        own = {w: part for w, part in total.items() if w in self._update.gradients} or total
        self._comparison.actual = {weight: np.zeros_like(part) for weight, part in own.items()}
        findings = self._comparison.findings(own, "missing", NOT_HANDED, LABELS)
        return Account(self._update, weights, total, self._comparison, findings)

    def _if_not_finite(self, weights: dict[Loss, float], total: Gradient) -> Account:
        """A scaler that skips such an update would have lowered its scale by now."""
        scale = max(loss.scale for loss in weights)
        cause, why = ("loss_scale", OVERFLOWED.format(scale)) if scale > 1 else ("non_finite", "")
        spoiled = [w for w, part in self._handed.items() if not math.isfinite(extreme(part))]
        findings = self._comparison.findings(total, cause, why or NOT_FINITE, LABELS, spoiled)
        return Account(self._update, weights, total, self._comparison, findings)

    def _otherwise(self, ones: dict[Loss, float], total: Gradient) -> Account:
        """The optimizer gets neither the sum nor the mean."""
        update, comparison = self._update, self._comparison
        if not update.by_hand and (
            clip := comparison.first_fit(clips.by_hand(total, self._handed))
        ):
            return Account(update, ones, total, comparison, by_hand=clip)
        weights, gradient = self._fitted(total)
        if weights and comparison.fits(self._clipped(gradient)):
            if min(weights.values()) < 0:
                used = {loss: abs(weight) for loss, weight in weights.items()}
                right = scaled(gradient, -1) if max(weights.values()) < 0 else total
                return self._failure(used, right, "sign", NEGATED)
            if (account := self._if_it_fits(weights, gradient)) is not None:
                return account
        account = self._failure(ones, total, "unknown", UNEXPLAINED.format(EDITED))
        obstacle = self._why_unfaithful() or update.doubt
        return replace(account, findings=[], obstacle=obstacle) if obstacle else account

    def _fitted(self, total: Gradient) -> tuple[dict[Loss, float], Gradient]:
        """The weights of the losses that come nearest, from a sample of the entries."""
        losses, clipped = self._update.losses, self._clipped(total)
        factor = factor_between(self._handed, clipped)
        # Other ranks might choose other weights, and would then wait for this one.
        if (
            len(losses) == 1
            or self._ranks.size > 1
            or self._comparison.fits(scaled(clipped, factor))
        ):
            return dict.fromkeys(losses if factor else (), factor), scaled(total, factor)
        columns = np.stack(self._samples, 1) * (factor_between(clipped, total) or 1.0)
        found = np.linalg.lstsq(columns, self._sample(self._handed), rcond=None)[0]
        sizes = np.abs(found) * np.linalg.norm(columns, axis=0)
        counts = sizes > limits.allowance(max(self._comparison.eps, EPS32)) * sizes.max()
        weights = {loss: float(w) for loss, w, on in zip(losses, found, counts, strict=True) if on}
        return weights, self._sum(weights)

    def _failure(
        self,
        weights: dict[Loss, float],
        gradient: Gradient,
        cause: str,
        why: str,
        named: Gradient | None = None,
    ) -> Account:
        account = Account(self._update, weights, gradient, self._comparison)
        if cause in ("unknown", "sign") and self._request.lists(EDITED):
            return replace(account, intended=[EDITED])
        expected = self._clipped(gradient)
        wrong = self._comparison.wrong(expected) or list(named or ())
        return replace(
            account, findings=self._comparison.findings(expected, cause, why, LABELS, wrong)
        )
