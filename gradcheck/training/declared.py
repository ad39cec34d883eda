"""The third question: does the step descend the loss that was declared?

A loss is declared by `loss=`, by a Keras model's `compute_loss`, or by returning it. Many steps
have none, and nothing is asked of them here.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras import models
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32
from gradcheck.observing.events import Loss, Step, Update, Weight
from gradcheck.results.inconclusive import inconclusive
from gradcheck.results.result import Finding, Result
from gradcheck.training.bookkeeping import Account
from gradcheck.training.gradients import Gradient, Mistake, added, factor_between, scaled
from gradcheck.training.losses import Losses
from gradcheck.training.request import Request
from gradcheck.training.wording import (
    DECLARE_THE_CLIP,
    NEGATED,
    OTHER_DRAWS,
    UNREACHED,
    scale_mistakes,
)

_LABELS = "the step", "the declared loss"
_ANOTHER = (
    "the step descends another loss than the declared one. If that is meant, pass as `loss` a "
    "function with no arguments that computes it"
)
Terms = dict[Loss, float]  # a sum of losses, each with its weight


@dataclass
class Answer:
    """To this question, for one update."""

    findings: list[Finding]
    notes: list[str]
    obstacle: Result | None = None


class Declared:
    """The loss that was declared for one update, if any was."""

    def __init__(self, update: Update, losses: Losses, request: Request, is_alone: bool) -> None:
        """Unless it `is_alone`, other optimizers descend other losses."""
        self._update, self._losses, self._request = update, losses, request
        self._observer, self._is_alone = losses.observer, is_alone
        own = [loss.step for loss in update.losses if loss.step] or self._observer.steps[-1:]
        self._steps: list[Step] = list(dict.fromkeys(own))
        self._calls = max(len(self._steps) // max((s.replicas for s in own), default=1), 1)
        self._first: dict[Step | None, Loss] = {}  # the first loss of each step that counts
        self._draws: list[bool] = []  # for each run, whether it drew what the step did

    # What is declared

    def terms(self, of_a_batch: Callable[..., Any] | None = None) -> Terms | None:
        """Summed over the calls of the step. `of_a_batch` takes the place of a model's loss."""
        if self._request.loss is not None:
            first = next(iter(self._first.values()), None)
            return {self._in_place_of(first, self._request.loss, "loss"): self._calls}
        steps = [step for step in self._steps if step.model is not None]
        if steps and self._is_alone and models.has_a_loss(model := steps[0].model):
            of_a_batch = of_a_batch or functools.partial(models.compiled_loss, model)
            terms = {}
            for step, batch, share in self._batches(steps):
                function = functools.partial(of_a_batch, *batch)
                terms[self._in_place_of(self._first.get(step), function, "compute_loss")] = share
            return terms
        if steps or not self._is_alone:
            return None
        reported = [self._reported(step.returned) for step in self._steps]
        return (
            None if None in reported or not reported else dict.fromkeys(filter(None, reported), 1.0)
        )

    def _batches(self, steps: list[Step]) -> list[tuple[Step, models.Batch, float]]:
        batches = [models.unpacked(step.data) for step in steps]
        if steps[0].replicas > 1 and models.pools_its_replicas(steps[0].model):
            return [(steps[0], self._observer.joined(batches), self._calls)]
        return [(s, batch, 1 / s.replicas) for s, batch in zip(steps, batches, strict=True)]

    def _in_place_of(self, loss: Loss | None, function: Callable[[], Any], source: str) -> Loss:
        framework, like = self._observer.framework, loss or Loss(function)
        function = self._observer.as_the_step_runs(function)

        def declared() -> Any:
            __tracebackhide__ = True
            with like.in_its_place() as drew_the_same:
                value = function()
                self._draws.append(drew_the_same())
            if not nests.is_float(value) or not framework.is_tensor(value):
                raise UsageError(
                    f"{source} returns a {type(value).__name__}: return a float tensor"
                )
            return framework.total(value)

        around = like.circumstances if loss else self._observer.at_the_start
        model = next((step.model for step in self._steps), None)
        scale = loss.scale if loss else self._update.scale
        return Loss(declared, scale=scale, circumstances=around, model=model)

    def _reported(self, returned: Any) -> Loss | None:
        """The one scalar that a step returns, or the one that it calls "loss"."""
        named = returned.get("loss") if isinstance(returned, Mapping) else None
        scalars = _scalars_in(returned if named is None else named)
        return self._observer.reporting(scalars[0]) if len(scalars) == 1 else None

    def _share_by_value(self, account: Account) -> float | None:
        """If a step returns the sum or the mean of its losses, the weight of each in that."""
        if self._request.loss is not None or any(step.model for step in self._steps):
            return None
        values = [(loss.value or 0.0, weight) for loss, weight in account.weights.items()]
        total, descended = sum(v for v, _ in values), sum(v * weight for v, weight in values)
        ranks = self._losses.ranks
        totals = [total, sum(ranks.gather(total)) / ranks.size]
        rows = [
            [float(nests.to_numpy(x).real.sum()) for x in _scalars_in(s.returned)]
            for s in self._steps
        ]
        sums = [sum(column) for column in zip(*rows, strict=False)]
        returned = [*sums, *(each / self._calls for each in sums)]
        share = limits.rounding_of_a_run(max(account.comparison.eps, EPS32))
        for weight in (descended / total if total else 1.0, 1.0, 1 / len(values)):
            pairs = ((x, weight * each) for x in returned for each in totals)
            if any(math.isclose(*pair, rel_tol=share) for pair in pairs):
                return weight
        return None

    # The comparison

    def compare(
        self, account: Account, unclaimed: Callable[[Weight], bool], is_the_same: bool
    ) -> Answer:
        """`unclaimed` tells the weights that the step should train, and no optimizer has. The
        account `is_the_same` if it was kept with the declared loss in the first place."""
        for loss in account.weights:
            self._first.setdefault(loss.step, loss)
        share = 1.0 if is_the_same else self._share_by_value(account)
        if all(self._losses.ranks.gather(share is not None)):
            mean = sum(account.weights.values()) / len(account.weights)
            wanted = scaled(account.gradient, (share or 1.0) / mean)
            return self._answer(account, wanted, 1, unclaimed)
        if self._is_kerass_own():
            return Answer([], [])
        try:
            terms = self.terms()
            wanted = {} if terms is None else self._gradient(terms)
        except self._observer.framework.kernels.cannot_run():
            if self._request.loss is not None:
                raise
            return Answer([], [])  # the step may take other data than its compiled loss does
        if not any(part.any() for part in wanted.values()) and self._request.loss is None:
            return Answer([], [])  # a step may return an accuracy
        return self._answer(account, wanted, self._calls, unclaimed)

    def _is_kerass_own(self) -> bool:
        own = [
            step.model is not None and models.has_the_stock_step(step.model) for step in self._steps
        ]
        return self._request.loss is None and any(own)

    def _gradient(self, terms: Terms) -> Gradient:
        total: Gradient = {}
        for loss, weight in terms.items():
            total = added(total, scaled(self._losses.run(loss).gradient, weight))
        for each in (w for w in self._update.gradients if w in total):
            total[each] = self._losses.ranks.mean(total[each])
        return total

    def _answer(
        self, account: Account, wanted: Gradient, calls: int, unclaimed: Callable[[Weight], bool]
    ) -> Answer:
        handed, is_strict = account.comparison.actual, self._request.holds_to_its_loss
        # A loss that is given applies to the weights that it reads.
        compared = [w for w in handed if w in wanted or self._request.loss is None]
        actual = {w: account.gradient.get(w, np.zeros_like(handed[w])) for w in compared}
        comparison = replace(account.comparison, actual=actual, slack={})
        shares = [1.0, 1 / calls]
        if self._update.by_hand:
            shares = [abs(factor_between(actual, wanted)) or 1.0]
        expected = min((scaled(wanted, s) for s in shares), key=lambda g: len(comparison.wrong(g)))
        lacking = {w: 0 * part for w, part in expected.items() if unclaimed(w) and part.any()}
        findings = []
        if is_strict:
            missing = replace(comparison, actual=lacking)
            findings += missing.findings(expected, "missing", UNREACHED, _LABELS, lacking)
            if (clip := account.by_hand) is not None:
                why = f"{clip.explanation}. {DECLARE_THE_CLIP}"
                findings += account.comparison.findings(account.gradient, clip.cause, why, _LABELS)
        if comparison.fits(expected):
            return Answer(findings, [])
        draws_differ = not all(self._draws)
        mistake = comparison.first_fit(self._mistakes(actual, expected))
        if mistake is not None and (is_strict or mistake.cause != "scale"):
            found = comparison.findings(expected, mistake.cause, mistake.explanation, _LABELS)
            return Answer(findings + found, [])
        if not is_strict:
            return Answer([], ["train_step descends another loss than the model's compiled one"])
        if draws_differ:
            return Answer(findings, [], inconclusive("random", OTHER_DRAWS))
        return Answer(findings + comparison.findings(expected, "unknown", _ANOTHER, _LABELS), [])

    def _mistakes(self, actual: Gradient, expected: Gradient) -> Iterator[Mistake]:
        framework, step = self._observer.framework, self._steps[0]
        scale = max(self._update.scale, *(loss.scale for loss in self._update.losses), 1.0)
        for why, factor in scale_mistakes(scale, framework.name).items():
            yield Mistake("loss_scale", why, scaled(expected, factor))
        if (replicas := max(step.replicas, self._losses.ranks.size)) > 1:
            why = f"the loss is not divided by the {replicas} replicas"
            why += ": use tf.nn.compute_average_loss" if step.replicas > 1 else ""
            yield Mistake("replicas", why, scaled(expected, replicas))
            why = f"the loss is divided by the {replicas} replicas twice"
            yield Mistake("replicas", why, scaled(expected, 1 / replicas))
        if (factor := factor_between(actual, expected)) < 0:
            yield Mistake("sign", NEGATED, scaled(expected, factor))
        elif factor:
            why = f"the step descends {factor:.4g} times the declared loss"
            yield Mistake("scale", why, scaled(expected, factor))
        if step.model is not None and self._request.loss is None:
            for cause, why, loss in models.other_losses(step.model, framework, step.replicas):
                other = self._gradient(self.terms(loss) or {})
                for share in dict.fromkeys([1.0, 1 / self._calls]):
                    yield Mistake(cause, why, scaled(other, share))


def _scalars_in(returned: Any) -> list[Any]:
    def is_scalar(leaf: Any) -> bool:
        if nests.is_array(leaf):
            return nests.is_float(leaf) and math.prod(leaf.shape) == 1
        return isinstance(leaf, numbers.Real) and not isinstance(leaf, numbers.Integral)

    return list(filter(is_scalar, nests.leaves_of_any(returned)))
