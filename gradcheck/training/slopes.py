"""The first question: is each gradient the slope of its loss? That is `blame`, on each loss."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gradcheck import clock, counting
from gradcheck.calls.call import Call
from gradcheck.calls.cuts import matching
from gradcheck.calls.engine import Engine
from gradcheck.counting import Stage
from gradcheck.explain import naming
from gradcheck.frameworks.signatures import as_list
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import peak, widen
from gradcheck.observing.events import Loss, Weight
from gradcheck.observing.ranks import Exchange
from gradcheck.pipeline.conclusion import SURROGATE_HINT
from gradcheck.pipeline.examine import examine
from gradcheck.pipeline.options import Options
from gradcheck.results.inconclusive import inconclusive
from gradcheck.results.result import Finding, Result, amended, with_script
from gradcheck.text import listing
from gradcheck.training.losses import Losses
from gradcheck.training.request import Request
from gradcheck.training.wording import COMPILED

_NO_REFERENCE = "state the gradient with `reference=`, or "


class Slopes:
    """Judges losses one at a time, so that it takes no more memory than one does."""

    def __init__(self, losses: Losses, request: Request) -> None:
        self._losses, self._request = losses, request
        self.matched: list[Any] = []  # the items of `intended` that some loss has run

    def judge(
        self, loss: Loss, weights: Collection[Weight], idle: Collection[Weight]
    ) -> Result | None:
        """None if it reads none of these weights. Those that are `idle` got only zeros."""
        __tracebackhide__ = True
        with (
            self._losses.ranks.alone(),
            self._losses.bound(loss, Exchange.FROZEN) as (call, leaves),
        ):
            call.leaves = [leaves[weight] for weight in weights if weight in leaves]
            if not call.leaves:
                return None
            intended = matching(call, as_list(self._request.intended))
            self.matched += intended
            result = self._examined(call, intended, loss.backend)
            notes = [n.replace(_NO_REFERENCE, "") for n in result.notes if n != SURROGATE_HINT]
            names = {weight.name for weight in idle}
            if result and (never := _still_idle(call, names)):
                notes.append(
                    "these still get a gradient of zero once the others have moved, so they never "
                    f"train: {listing(never)}"
                )
        if result and loss.doubt:
            return inconclusive("unsupported", loss.doubt)
        details = {key: value for key, value in result.details.items() if key != "suggested_rtol"}
        findings = [replace(_explained(f, result), kind="weight", mode="") for f in result.findings]
        facts = {
            "dtype": result.dtype or call.dtype,
            "notes": notes + call.notes,
            "backend": loss.backend,
        }
        return with_script(amended(result, findings=findings, details=details, **facts), None)

    def _examined(self, call: Call, intended: list[Any], backend: str) -> Result:
        """As the loop compiles it, if it can be judged in that way."""
        __tracebackhide__ = True
        options = Options(backend=backend, exhaustive=False, seed=self._request.seed)
        eager = replace(options, backend="eager")
        result = examine(call, None, intended, options, blaming=True)
        if any(naming.is_of_whole(culprit) for culprit in result.culprits):
            with self._losses.observer.without_compiler():
                if examine(call, None, intended, eager):
                    return _of_the_compiler(result)
        if backend == "eager" or result.reason_code not in ("unsupported", "random"):
            return result
        result = examine(call, None, intended, eager, blaming=True)
        return amended(result, notes=[*result.notes, "the loss was judged without its compiler"])


def _explained(finding: Finding, result: Result) -> Finding:
    """A fault mixes with other paths on its way to a weight, so one culprit's cause is clearer."""
    if finding.cause != "unknown" or len(result.culprits) != 1:
        return finding
    (culprit,) = result.culprits
    why = f"it comes from '{culprit.path or culprit.name}'"
    return replace(finding, cause=culprit.cause, explanation=why)


def _of_the_compiler(result: Result) -> Result:
    findings = [
        replace(f, cause="compiled", explanation=COMPILED, remark=f.explanation or f.remark)
        for f in result.findings
    ]
    culprits = [replace(c, cause="compiled", detail=COMPILED) for c in result.culprits]
    return amended(result, findings=findings, culprits=culprits)


@counting.stage(Stage.UPDATE)
def _still_idle(call: Call, names: set[str]) -> list[str]:
    """One factor of a low-rank pair starts at zero, and the other then trains a step later."""
    engine = Engine(call)
    point, ones = engine.point, [call.outputs[0] * 0 + 1]
    idle = [k for k, leaf in enumerate(call.leaves) if leaf.name in names and leaf.value.size]
    has_moved = False
    while idle:
        clock.doing("looking for weights that never train")
        found = engine.derivatives(point, ones)[1]
        still = [k for k in idle if (part := found[k]) is not None and not part.any()]
        if still == idle and has_moved:
            break
        idle, has_moved = still, True
        for k, slope in enumerate(found):
            if slope is not None:
                x, slope = widen(point[k]), widen(slope)
                rate = limits.NEARBY_MOVE * (peak(abs(x)) or 1.0) / (peak(abs(slope)) or 1.0)
                point[k] = (x - rate * slope).astype(point[k].dtype)
    return [call.leaves[k].name for k in idle]
