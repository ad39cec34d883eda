"""`check_train_step`: the gradients that reach the optimizer, against the slope of the loss."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import clock
from gradcheck.autodiff.call import Call, bind
from gradcheck.autodiff.devices import unoptimised
from gradcheck.autodiff.signatures import as_list
from gradcheck.autodiff.trace import functions_opened
from gradcheck.autodiff.training import Step, StepProblem, as_batch, require_compiled
from gradcheck.checks.derivative import Options, judge_problem
from gradcheck.checks.verdicts import SURROGATE_HINT, described, inconclusive
from gradcheck.errors import UsageError, require_callable, require_count
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block, norm, peak
from gradcheck.recording import recorded
from gradcheck.result import Finding, Result, amended

_OTHER_DRAWS = (
    "the step draws other random numbers than the loss does, as dropout does on micro-batches. "
    "Pass as `loss` a function that calls the model as the step does"
)
_DECLARE = "If that is meant, pass the same clipping as `clip=`, or leave it to the optimizer"
_Hypothesis = tuple[str, str, Array]  # a cause, its explanation, and the gradient that it gives


@recorded
def check_train_step(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    loss: Callable[[], Any] | None = None,
    wrt: Any = None,
    clip: Callable[[list[Any]], Any] | None = None,
    seed: int = 0,
    time_limit: float | None = None,
) -> Result:
    """Runs a compiled model's `train_step`, and judges the gradients that reach the optimizer.

    They must be the slope of `model.compute_loss` on `model(x, training=True)`, or of `loss()`.
    `wrt` names the weights that this loss trains. `clip` declares clipping that the step does by
    hand: it takes the list of gradients, and returns them clipped. The model is left as it was.
    """
    __tracebackhide__ = True
    require_compiled(model)
    require_count("seed", seed, 0)
    for name, given in (("loss", loss), ("clip", clip)):
        if given is not None:
            require_callable(name, given)
    batch = as_batch(model, (x, y, sample_weight))
    objective = functools.partial(_total, loss or functools.partial(_compiled_loss, model, *batch))
    with unoptimised(), bind(objective, (), own_stream=True) as call, np.errstate(all="ignore"):
        call.drop_losses("")
        call.notes.clear()
        call.output_names, step = ["loss"], Step(model, batch, call)
        applied = step.gradients([leaf.value for leaf in call.leaves])
        if not applied:
            raise UsageError(
                f"the train_step of '{model.name}' hands no gradient to an optimizer. If it "
                "applies them only on some steps, check it just before one of those"
            )
        _choose_weights(call, model, wrt, [] if loss else list(step.variables.values()))
        problem = StepProblem(step, applied, clip)
        same_draws = problem.share_draws()
        result = judge_problem(problem, None, "reverse", Options(seed=seed))[0]
        if result.findings and not same_draws:
            result = inconclusive("random", _OTHER_DRAWS)
        elif result.findings:
            result = _explained(result, problem, set(applied), own_loss=loss is None)
    notes = [note for note in result.notes if note != SURROGATE_HINT]
    notes += ["of several updates of one weight, the first was compared"] * step.repeated
    result.details.pop("suggested_rtol", None)
    facts = {"name": model.name, "args": (), "check": "train_step", "seed": seed}
    return described(amended(result, notes=notes), call, **facts)


def _compiled_loss(model: Any, x: Any, y: Any, sample_weight: Any, training: bool = True) -> Any:
    __tracebackhide__ = True
    predicted = model(x, training=training)
    try:
        return model.compute_loss(x, y, predicted, sample_weight)
    except ValueError as error:
        if model.loss is not None and y is not None:
            raise
        missing = "has no compiled loss" if model.loss is None else "needs targets, and y is None"
        raise UsageError(
            f"the model {missing}: pass as `loss` a function that computes what the step descends"
        ) from error


def _total(loss: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    with functions_opened():  # as in the step: XLA would draw another dropout mask from one seed
        value = loss()
    if not isinstance(value, tf.Tensor) or not value.dtype.is_floating:
        raise UsageError(f"loss returns a {type(value).__name__}: return a float tensor")
    return tf.reduce_sum(value)


def _choose_weights(call: Call, model: Any, wrt: Any, stepped: list[Any]) -> None:
    """In the model's order. A layer in `wrt` stands for its trainable weights."""
    chosen = [w for item in as_list(wrt) for w in getattr(item, "trainable_weights", [item])]
    call.state.add(chosen)
    leaves = call.select("wrt", chosen)
    if wrt is None:
        everything = [*model.trainable_weights, *(leaf.variable for leaf in call.weights), *stepped]
        used = {id(leaf.variable) for leaf in call.weights + call.select("wrt", stepped)}
        leaves = [leaf for leaf in call.select("wrt", everything) if id(leaf.variable) in used]
    if not leaves:
        raise UsageError("no weight to check: wrt is empty, or the loss reads no trainable weight")
    call.leaves = leaves


def _explained(result: Result, problem: StepProblem, reached: set[int], own_loss: bool) -> Result:
    """Names a cause only where the gradient that it would give is the one that was applied."""
    leaves = {leaf.name: leaf for leaf in problem.program.leaves}
    blocks = {block.name: block for block in problem.inputs.blocks}
    causes = {
        finding.input: (
            "missing",
            "this weight never reaches the optimizer, or its gradient is None",
        )
        for finding in result.findings
        if id(leaves[finding.input].variable) not in reached
    }
    clock.doing("testing the usual causes")
    with contextlib.suppress(clock.OutOfTime):
        wrong = [blocks[f.input] for f in result.findings if f.input not in causes]
        for cause, explanation, gradient in _hypotheses(problem, own_loss) if wrong else ():
            if all(_gives(problem, gradient, block) for block in wrong):
                causes |= {block.name: (cause, explanation) for block in wrong}
                break

    def explain(finding: Finding) -> Finding:
        cause, explanation = causes.get(finding.input, (finding.cause, finding.explanation))
        labels = ("the step", "the loss's slope")
        return replace(finding, cause=cause, explanation=explanation, labels=labels, mode="")

    return amended(result, findings=list(map(explain, result.findings)))


def _gives(problem: StepProblem, gradient: Array, block: Block) -> bool:
    applied, predicted, right = (g[block.span] for g in (problem.applied, gradient, problem.own))
    rounding = limits.GOAL * limits.allowance(problem.eps) * norm(applied)
    return norm(applied - predicted) <= min(rounding, norm(applied - right) / limits.DECISIVE)


def _hypotheses(problem: StepProblem, own_loss: bool) -> Iterator[_Hypothesis]:
    step, right, applied = problem.step, problem.own, problem.applied
    if step.loss_scale != 1:
        why = "the loss scale was not applied: take the gradient of optimizer.scale_loss(loss)"
        yield "loss_scale", why, right / step.loss_scale
        yield "loss_scale", "the loss scale was applied twice", right * step.loss_scale
    for cause, explanation, loss in _other_losses(step.model, *step.batch) if own_loss else ():
        original, step.call.fn = step.call.fn, functools.partial(_total, loss)
        try:
            gradient = problem.taped()
        finally:
            step.call.fn = original
        yield cause, explanation, gradient
    yield from _clippings(problem, right, applied)


def _other_losses(
    model: Any, x: Any, y: Any, weights: Any
) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    whole = functools.partial(_compiled_loss, model, x, y, weights)

    def without(terms: Callable[[], list[Any]]) -> Any:
        total = _total(whole)
        return total - sum(tf.cast(tf.reduce_sum(term), total.dtype) for term in terms())

    def regularisers() -> list[Any]:
        return [
            w.regularizer(w) for w in model.trainable_weights if getattr(w, "regularizer", None)
        ]

    def unmasked() -> Any:
        predicted = tf.nest.map_structure(lambda t: t * 1, model(x, training=True))
        return model.compute_loss(x, y, predicted, weights)

    advice = "are left out of the loss: add model.losses to it, or use model.compute_loss"
    yield "regularizers", f"the regularisers {advice}", functools.partial(without, regularisers)
    added = functools.partial(without, lambda: list(model.losses))
    yield "regularizers", f"the regularisers and the losses that layers add {advice}", added
    if weights is not None:
        why = "the sample weights are ignored: pass them to model.compute_loss"
        yield "sample_weight", why, functools.partial(_compiled_loss, model, x, y, None)
    why = "the model runs in inference mode: training=True is missing from its call"
    yield "training_flag", why, functools.partial(whole, training=False)
    yield (
        "mask",
        "the loss counts padding: the predictions lost their Keras mask on the way",
        unmasked,
    )


def _clippings(problem: StepProblem, right: Array, applied: Array) -> Iterator[_Hypothesis]:
    """A constant factor looks like a clipped norm, but at a nearby point the norm would change."""
    spans, limit = [block.span for block in problem.inputs.blocks], peak(applied)
    why = f"the step clips the gradients by hand, to values within {limit:.3g}. {_DECLARE}"
    yield "clipped", why, np.clip(right, -limit, limit)
    nearby = problem.pull(np.ones(1), problem.x * (1 + limits.PROOF_MOVES[0]))
    for kind, parts in (("a global norm", [slice(None)]), ("a norm", spans)):
        limit, there = (max(norm(g[part]) for part in parts) for g in (applied, nearby))
        if abs(there - limit) <= limits.allowance(problem.eps) * limit:
            clipped = [right[p] * min(limit / (norm(right[p]) or limit), 1) for p in parts]
            why = f"the step clips the gradients by hand, to {kind} of {limit:.3g}. {_DECLARE}"
            yield "clipped", why, np.concatenate(clipped)
