"""`check_train_step`: the gradients that reach the optimizer, against the slope of the loss."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gradcheck import clock
from gradcheck.calls.step_engine import LossEngine, StepEngine
from gradcheck.calls.steps import bound_step, training_of
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.errors import require_callable, require_count
from gradcheck.explain import training as mistakes
from gradcheck.frameworks.keras.models import other_losses
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block, Layout, distance, norm, peak
from gradcheck.numerics.vectors import LazyArrays, Vector
from gradcheck.pipeline.conclusion import SURROGATE_HINT
from gradcheck.pipeline.culprits import with_culprits
from gradcheck.pipeline.derivative import judge_derivative
from gradcheck.pipeline.examine import examine
from gradcheck.pipeline.idle_rules import with_idle_rules_judged
from gradcheck.pipeline.options import Judgement, Options, Reference
from gradcheck.pipeline.surrogates import samplers_behind, with_surrogates_named
from gradcheck.results.inconclusive import inconclusive, out_of_time
from gradcheck.results.merging import merge
from gradcheck.results.result import Condition, Finding, Result, amended, met
from gradcheck.text import listing

_OTHER_DRAWS = (
    "the step draws other random numbers than the loss does, as dropout does on micro-batches. "
    "Pass as `loss` a function that calls the model as the step does"
)
_NOT_CLEARED = (
    "a sum of gradients is never cleared, so each step applies those of the earlier steps again"
)
_UNREACHED = "this weight never reaches the optimizer, or its gradient is None"
_Causes = dict[str, tuple[str, str]]  # by a weight's name


@announced
def check_train_step(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    loss: Callable[[], Any] | None = None,
    wrt: Any = None,
    clip: Callable[[list[Any]], Any] | None = None,
    intended: Any = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Runs a training step, and judges the gradients that reach its optimizers.

    `model` is a compiled Keras model, or a function that is called as `step(x, y)` or `step(x)`.
    The gradients must be the slope of `loss()`, or else of the model's compiled loss or of what
    the function returns. `wrt` names the weights that this loss trains. `clip` declares clipping
    that the step does by hand: it takes the list of gradients, and returns them clipped. Weights,
    optimizers and counters are left as they were.
    """
    __tracebackhide__ = True
    require_count("seed", seed, 0)
    for name, given in (("loss", loss), ("clip", clip)):
        if given is not None:
            require_callable(name, given)
    training = training_of(model, (x, y, sample_weight), loss, framework)
    with bound_step(training, wrt, clip) as (engine, applied), np.errstate(all="ignore"):
        result = _StepCheck(engine, applied, intended, Options(seed=seed)).verdict()
    notes = [note for note in result.notes if note != SURROGATE_HINT]
    if training.latest.repeated:
        notes.append("of several updates of one weight, the first was compared")
    if training.latest.by_hand:
        notes.append("the update was compared up to one positive factor")
    details = {key: value for key, value in result.details.items() if key != "suggested_rtol"}
    facts = {"name": training.name, "args": (), "check": "train_step", "seed": seed}
    return described(amended(result, notes=notes, details=details), engine.call, **facts)


class _StepCheck:
    """Judges what one run of a training step applied, and explains a failure."""

    def __init__(
        self, engine: StepEngine, applied: dict[int, Array], intended: Any, options: Options
    ) -> None:
        self.engine, self.call, self.training = engine, engine.call, engine.training
        self.intended, self.options = intended, options
        self.layout = Layout((v.name, v.value.shape, v.value.dtype) for v in engine.leaves)
        self.reached = {leaf.name for leaf in engine.leaves if id(leaf.variable) in applied}
        self.applied, self.eps = self._laid_out(applied), self.layout.eps

    def _laid_out(self, gradients: dict[int, Array]) -> Vector:
        return Vector.of_arrays(self.layout, self.engine.laid_out(gradients))

    @cached_property
    def own(self) -> Vector:
        """The gradient of the loss, as its tape has it."""
        return Vector.of_arrays(self.layout, self.engine.taped())

    def verdict(self) -> Result:
        __tracebackhide__ = True
        self.call.require_room(passes=2)
        later = self._second_step()
        result = self._judged(later)
        try:
            if result and later is not None and not self._is_like_the_first(later):
                result = self._judged_a_step_later(result)
            return (
                amended(result, notes=[*result.notes, *self._idle_weights()]) if result else result
            )
        except clock.OutOfTime:
            return merge([result, out_of_time("only the first step was compared")])

    def _second_step(self) -> Vector | None:
        """On the same weights and batch, from the state that the first one has just left."""
        found = self.engine.again()
        return self._laid_out(found) if found and not self.training.latest.skipped else None

    def _is_like_the_first(self, later: Vector) -> bool:
        later = (
            mistakes.up_to_a_factor(later, self.applied) if self.training.latest.by_hand else later
        )
        share = limits.rounding_of_a_run(self.layout.eps)
        return all(
            distance(later[b], first) <= share * norm(first) for b, first in self.applied.parts()
        )

    def _judged_a_step_later(self, first: Result) -> Result:
        """State may change a gradient for good reasons, as a schedule or a running average does."""
        self.engine.applied()
        with self.call.state.as_it_is_now(but=[leaf.variable for leaf in self.engine.leaves]):
            second = _StepCheck(self.engine, self.engine.applied(), self.intended, self.options)
            result = second._judged(second._second_step())
        remark = "the first step is right, and these values are from the second"
        findings = [replace(finding, remark=remark) for finding in result.findings]
        return amended(result, findings=findings) if findings else first

    def _judged(self, later: Vector | None) -> Result:
        """`later` is what a second step applies, which only helps to explain a failure."""
        __tracebackhide__ = True
        engine = self.engine
        parts = LazyArrays(self.layout, lambda block: block.shaped(self.applied[block]))
        same_draws = engine.share_draws(parts)
        if self.training.latest.by_hand:
            engine.choose_measuring_leaf(parts)
        if not self.intended:
            judgement = judge_derivative(engine, None, self.options)
            result, self.intended = judgement.result, samplers_behind(judgement, None)
        if self.intended:  # then the step must give the tape's gradient, and the tape the slope
            if not (of_loss := examine(self.call, None, self.intended, self.options, blaming=True)):
                return of_loss
            judgement = judge_derivative(engine, Reference(LossEngine(engine)), self.options)
            result = amended(merge([judgement.result, of_loss]), intended=of_loss.intended)
        if judgement.traced is not None:
            self.eps = judgement.traced.real.precision.eps
        if result.findings:
            del judgement  # its twin would not fit into memory beside that of `blame`
            return (
                self._explained(result, later)
                if same_draws
                else inconclusive("random", _OTHER_DRAWS)
            )
        if met(result, Condition.VALUE_NOT_FINITE):
            return with_culprits(replace(judgement, result=result), self.options)
        if result and not self.intended:
            return with_idle_rules_judged(judgement, self.options)
        return result

    def _explained(self, result: Result, later: Vector | None) -> Result:
        causes: _Causes = {
            f.input: ("missing", _UNREACHED) for f in result.findings if f.input not in self.reached
        }
        named = {finding.input for finding in result.findings}
        wrong = [b for b in self.layout.blocks if b.name in named and b.name not in causes]
        clock.doing("testing the usual causes")
        with contextlib.suppress(clock.OutOfTime):
            if self._is_the_tapes(named):
                result = self._with_culprits(result)
            else:
                causes |= self._mistake(wrong, later)

        def explain(finding: Finding) -> Finding:
            cause, explanation = causes.get(finding.input, (finding.cause, finding.explanation))
            labels = ("the step", "the loss's slope")
            return replace(finding, cause=cause, explanation=explanation, labels=labels, mode="")

        return amended(result, findings=list(map(explain, result.findings)))

    def _as_gradient(self, like: Vector) -> Vector:
        return (
            mistakes.up_to_a_factor(self.applied, like)
            if self.training.latest.by_hand
            else self.applied
        )

    def _is_the_tapes(self, names: set[str]) -> bool:
        """Whether the step applies what the loss's own tape gives, which then is at fault."""
        applied, share = self._as_gradient(self.own), limits.allowance(self.eps)
        blocks = (block for block in self.layout.blocks if block.name in names)
        pairs = ((np.nan_to_num(applied[b]), np.nan_to_num(self.own[b])) for b in blocks)
        return not self.intended and all(norm(a - g) <= share * norm(g) for a, g in pairs)

    def _with_culprits(self, result: Result) -> Result:
        result = with_culprits(Judgement(result, self.engine), self.options)
        result = with_surrogates_named(Judgement(result, self.engine), None, self.options)
        if len(result.culprits) != 1 or result.culprits[0].cause == "unknown":
            return result
        (culprit,) = result.culprits  # its fault mixes with other paths on the way to a weight
        own: dict[str, Any] = {
            "cause": culprit.cause,
            "explanation": f"it comes from '{culprit.path or culprit.name}'",
        }
        return amended(
            result,
            findings=[replace(f, **own) if f.cause == "unknown" else f for f in result.findings],
        )

    def _mistake(self, wrong: list[Block], later: Vector | None) -> _Causes:
        if not wrong:
            return {}
        share = limits.GOAL * limits.allowance(self.eps)
        for cause, explanation, gradient in self._hypotheses(later):
            if mistakes.gives(gradient, self._as_gradient(gradient), self.own, wrong, share):
                return {block.name: (cause, explanation) for block in wrong}
        return {}

    def _hypotheses(self, later: Vector | None) -> Iterator[mistakes.Hypothesis]:
        training, engine = self.training, self.engine
        if later is not None and not self._is_like_the_first(later):
            # Each step adds the right gradient to what the last one applied.
            yield "not_cleared", _NOT_CLEARED + training.latest.clearing_advice, later - self.own
        yield from mistakes.factors(self.own, training.latest.wrong_scales(), training.replicas)
        if training.model is not None and not training.own_loss:
            others = other_losses(training.model, engine.framework, training.replicas)
            for cause, explanation, loss in others:
                with training.with_loss(loss):
                    gradient = Vector.of_arrays(self.layout, engine.taped())
                yield cause, explanation, gradient

        def nearby() -> Vector:
            return self._laid_out(
                engine.applied([w * (1 + limits.NEARBY_MOVE) for w in engine.point])
            )

        share = limits.allowance(self.eps)
        yield from mistakes.clippings(self.own, self.applied, nearby, share)

    def _idle_weights(self) -> list[str]:
        """Notes on the trainable weights that this step will never train."""
        point, blocks, gradient = self.engine.point, self.layout.blocks, self.applied
        idle = [b for b in blocks if b.name in self.reached and b.size and not gradient[b].any()]
        while idle:
            for block in blocks:
                x, slope = block.flat(point[block.position], self.layout.dtype), gradient[block]
                rate = limits.NEARBY_MOVE * (peak(x) or 1.0) / (peak(slope) or 1.0)
                point[block.position] = block.shaped(x - rate * slope)
            gradient = self._laid_out(self.engine.applied(point))
            if idle == (idle := [block for block in idle if not gradient[block].any()]):
                break
        unreached = [
            *self.training.unused,
            *(b.name for b in self.layout.blocks if b.name not in self.reached),
        ]
        lists = {
            "these trainable weights get no gradient": unreached,
            "these still get a gradient of zero once the others have moved": [b.name for b in idle],
        }
        return [f"{what}, so they never train: {listing(n)}" for what, n in lists.items() if n]
