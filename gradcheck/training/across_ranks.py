"""The faults that only several processes can have."""

from __future__ import annotations

from dataclasses import replace

from gradcheck.errors import UsageError
from gradcheck.observing.events import Loss, Update
from gradcheck.observing.ranks import Exchange
from gradcheck.pipeline.two_runs import failure_of
from gradcheck.results.result import Culprit, Result, amended
from gradcheck.training.gradients import Comparison, Gradient, flattened, scaled
from gradcheck.training.losses import Losses, eps_of
from gradcheck.training.request import Request
from gradcheck.training.wording import ACROSS_RANKS, NOT_SYNCHRONISED


def require_replicas(updates: list[Update], losses: Losses) -> None:
    """Each rank must hold the same model, or the mean of their gradients means nothing."""
    shapes = [[tuple(w.variable.shape) for w in update.gradients] for update in updates]
    if any(other != shapes for other in losses.ranks.gather(shapes)):
        raise UsageError(
            "the ranks train weights of different shapes, as in pipeline or tensor parallelism, "
            "which gradcheck does not follow: watch the same model in one process"
        )


def _mean(gradient: Gradient, update: Update, losses: Losses) -> Gradient:
    return {w: losses.ranks.mean(losses.part_of(gradient, w)) for w in update.gradients}


def if_not_synchronised(update: Update, losses: Losses) -> Result | None:
    handed = flattened(update.gradients)
    mean = _mean(handed, update, losses)
    comparison = Comparison(handed, eps_of(list(handed)), lambda: 0.0)
    labels = f"rank {losses.ranks.rank} got", "the mean of all ranks"
    found = failure_of(comparison.findings(mean, "not_synchronised", NOT_SYNCHRONISED, labels))
    return next((result for result in losses.ranks.gather(found) if result is not None), None)


def judge_exchanges(
    loss: Loss, update: Update, losses: Losses, request: Request
) -> tuple[Result | None, list[str]]:
    """Compares the loss's gradient with the one under exact exchanges. Also gives notes.

    This must come before any run that a rank makes alone, as it keeps the others' values for those.
    """
    written = _mean(losses.run(loss).gradient, update, losses)
    if not (exchanges := losses.ranks.exchanges_in(loss)):
        return None, []
    exact = _mean(losses.run(loss, Exchange.EXACT).gradient, update, losses)
    comparison = Comparison(written, eps_of(list(written)), lambda: losses.eps([loss]))
    if comparison.fits(exact) or any(request.lists(name) for name, _ in exchanges):
        return None, []
    name, source = exchanges[0]
    if comparison.fits(scaled(exact, 1 / losses.ranks.size)):
        return None, [
            f"each rank keeps only its own part of the gradient through '{name}' at {source}, so "
            f"the optimizer gets 1/{losses.ranks.size} of the whole"
        ]
    findings = comparison.findings(exact, "across_ranks", ACROSS_RANKS, ("autodiff", "exact"))
    result = failure_of([replace(finding, output="loss") for finding in findings])
    culprits = [
        Culprit(n, at, "op", "across_ranks", ACROSS_RANKS, intended=n) for n, at in exchanges
    ]
    assert result is not None
    return amended(result, culprits=culprits), []
