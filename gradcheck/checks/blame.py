"""`blame`: which layer, custom gradient or op makes a gradient wrong."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck import clock
from gradcheck.autodiff import op_kinds, private
from gradcheck.autodiff.attribution import Attribution, Sweep
from gradcheck.autodiff.call import Call, bind
from gradcheck.autodiff.discovery import is_library
from gradcheck.autodiff.draws import Draws
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.layers import is_layer
from gradcheck.autodiff.proof import Proof
from gradcheck.autodiff.trace import Kind, Step, source_of
from gradcheck.checks.gradients import check
from gradcheck.checks.verdicts import not_finite_on_kink
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import power_of_two, signed_weights
from gradcheck.numerics.layout import Array, norm
from gradcheck.recording import recorded
from gradcheck.result import Culprit, Result, Verdict, amended

_MOST_LAYERS = 600  # in the picture of a model by depth
_SEALED = {
    Kind.GRAPH: "it is a concrete function",
    Kind.CUSTOM_GRADIENT: "its body leaves TensorFlow",
    Kind.OP: "it is a compiled op",
}


@recorded
def blame(
    fn: Any,
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    **options: Any,
) -> Result:
    """`check`, with `culprits`: the innermost layers, custom gradients or ops at fault.

    It takes the options of `check`. A part is named only if the disagreement arises in it, and it
    then fails a check of its own on the values that it received.
    """
    __tracebackhide__ = True
    result = check(fn, args, kwargs=kwargs, wrt=wrt, variables=variables, **options)
    result = amended(result, check="blame")
    if result.verdict != Verdict.FAIL and not not_finite_on_kink(result):
        return result
    try:
        with (
            bind(fn, args, kwargs, wrt, variables, own_stream=True) as call,
            np.errstate(all="ignore"),
        ):
            call.draws = Draws()
            return _with_culprits(result, call, options)
    except clock.OutOfTime:
        return amended(result, notes=[*result.notes, "time ran out before a culprit was found"])


def _with_culprits(result: Result, call: Call, options: dict[str, Any]) -> Result:
    clock.doing("looking for the culprit")
    problem, culprits, details = FlatProblem(call, "eager", "reverse", places=True), [], {}
    unopened = ["the function could not be recorded, so its parts could not be opened"]
    if (proof := problem.proof) is not None:
        try:
            for size in _upstream_sizes(result, problem.eps):
                inquest = _Inquest(problem, proof, size, options)
                culprits, unopened = inquest.culprits(), inquest.unopened()
                details = {"by_depth": inquest.by_depth()}
                if culprits:
                    break
        except CANNOT_RUN:  # its steps do not run alone
            pass
        if not culprits and proof.leak is not None and result.findings:
            culprits = [
                _culprit(call, proof.leak, result.findings[0].cause, _leak_text(proof.leak))
            ]
    if not culprits and result.findings:
        name, kind = (call.fn.name, "layer") if is_layer(call.fn) else (call.name, "function")
        why = unopened[0] if unopened else "each of its steps is right where it stands"
        cause = result.findings[0].cause
        culprits = [Culprit(name, source_of(call.fn), kind, cause, f"the whole is wrong: {why}")]
    return amended(
        result,
        culprits=culprits,
        evaluations=result.evaluations + call.evaluations,
        details={**result.details, **details},
    )


def _upstream_sizes(result: Result, eps: float) -> list[float]:
    """The size and sign that showed the fault, which may have only just reached a clip."""
    if not result.findings:
        return [1.0]
    size, bent = result.findings[0].upstream, result.findings[0].cause == "upstream"
    return [size, limits.LARGE_UPSTREAM] if bent and not limits.is_half(eps) else [size]


def _leak_text(step: Step) -> str:
    if step.kind != Kind.OP or not step.repeatable and step.inputs:
        return f"it could not be opened, as {_SEALED[step.kind]}"
    return (
        "it takes a value that left TensorFlow, through NumPy, Python or a variable, "
        "so no gradient goes back; the part that computed it could not be opened"
    )


class _Inquest:
    def __init__(
        self, problem: FlatProblem, proof: Proof, size: float, options: dict[str, Any]
    ) -> None:
        self.problem, self.proof, self.call = problem, proof, problem.program.root
        self.options = {k: v for k, v in options.items() if k in ("rtol", "atol", "seed")}
        self.setting = {k: v for k, v in options.items() if k in ("order", "modes", "backend")}
        self.reference = options.get("reference")
        rng = np.random.default_rng(options.get("seed", 0))
        weights = signed_weights(rng, problem.outputs.size)
        weights *= rng.uniform(0.75, 1, weights.size)  # so that those of twin outputs never cancel
        self.upstream = problem.outputs.rounded(
            (weights if weights.size > 1 else abs(weights)) * size
        )
        self.attribution = Attribution(problem, proof, self._directions(rng))
        self.first = self.attribution.sweep(self.upstream)
        self.found: dict[Step, Culprit] = {}

    def _directions(self, rng: np.random.Generator) -> list[Array]:
        """Two random ones, in which the tensors have like shares as far as float64 allows."""
        scales, gradient = (
            self.problem.scales,
            np.nan_to_num(self.problem.guide(self.upstream), posinf=0.0, neginf=0.0),
        )
        strengths = {b: norm(gradient[b.span] * s.units()) for b, s in scales.of.items()}
        least = max(strengths.values()) / limits.GROUP_SPREAD_64**0.5
        factors = {b: power_of_two(least / s) if s > least else 1.0 for b, s in strengths.items()}
        return [
            scales.along((b, scales.random(rng, b), f) for b, f in factors.items()).vector
            for _ in range(2)
        ]

    def culprits(self) -> list[Culprit]:
        sweep, tried = self.first, set[Step]()
        while suspects := [step for step in self._suspects(sweep) if step not in tried]:
            tried.update(suspects)
            verdicts: dict[Any, Culprit | None] = {}
            for step in suspects:  # a step in a loop is judged once
                key = (step.layers[-1:], step.name, step.source, not step.layers and step)
                if verdicts.get(key) is None:
                    verdicts[key] = self._judge(step, sweep)
                self.found |= {step: culprit} if (culprit := verdicts[key]) else {}
            # Behind a step that hands nothing on, other faults show only once it is mended.
            if all(c.cause in ("scale", "sign") for c in self.found.values()):
                break
            sweep = self.attribution.sweep(self.upstream, self.found)
        if self.reference is not None:
            self._spare_what_the_reference_shares()
        if not self.found and self.setting:
            self._judge_each_in_the_setting()
        in_order = (step for step in self.proof.steps if step in self.found)
        distinct = {(*map(id, s.layers[-1:]), self.found[s]): self.found[s] for s in in_order}
        return list(distinct.values())

    def _suspects(self, sweep: Sweep) -> list[Step]:
        """The steps whose jump is neither small nor changed by another rounding."""
        mended = () if sweep is self.first else self.found
        again = self.attribution.sweep(self.upstream * limits.OTHER_ROUNDING, mended).jumps
        eps, suspects = self.problem.eps, []
        largest = np.max([abs(jump.size) for jump in sweep.jumps.values()], axis=0, initial=0.0)
        flow = np.max([jump.scale for jump in sweep.jumps.values()], axis=0, initial=0.0)
        for step in (step for step in self.proof.steps if step in sweep.jumps and step in again):
            jump, other = sweep.jumps[step], again[step].size / limits.OTHER_ROUNDING
            least = limits.SUSPICION * limits.allowance(eps) * jump.scale + jump.noise
            least += limits.DECISIVE * np.minimum(abs(jump.size - other), eps**0.5 * flow)
            if step.name in op_kinds.STOP_GRADIENTS:  # it has no products before it to go by
                least += limits.ROUGH * largest + limits.places_of_a_run(eps) * flow
            if jump.not_finite or jump.unusable or (abs(jump.size) > least).any():
                suspects.append(step)
        return suspects

    def _judge(self, step: Step, sweep: Sweep) -> Culprit | None:
        if sweep.jumps[step].not_finite:
            return _culprit(
                self.call, step, "non_finite", "the gradient first stops being finite here"
            )
        result = self._check_alone(step)
        if result is not None and result.verdict == Verdict.FAIL:
            return self._from_result(step, result)
        if self.attribution.captured_by(step)[1]:
            why = "it uses a tensor that is not among its arguments, which so gets no gradient"
            return _culprit(self.call, step, "missing", why)
        return None

    def _from_result(self, step: Step, result: Result) -> Culprit:
        finding = result.findings[0]
        why = finding.explanation or "autodiff disagrees with finite differences"
        if rtol := result.details.get("suggested_rtol"):
            why += f"; alone it passes with rtol={rtol:g}"
        if _is_sealed(step):
            why += f" (it could not be opened, as {_SEALED[step.kind]})"
        return _culprit(self.call, step, finding.cause, why)

    def _check_alone(self, step: Step, **setting: Any) -> Result | None:
        """The step on the values that it received. None if it cannot run alone."""
        tensors, used = self.attribution.inputs_of(step), self._used
        variables = list(self.attribution.captured_by(step)[0].values())

        def alone(*moved: Any) -> list[Any]:
            given = dict(zip(map(id, tensors), moved, strict=True))
            outputs = step.run(*(given.get(id(tensor), tensor) for tensor in step.inputs))
            # Some ops return scratch space beside their results.
            return [new for old, new in zip(step.outputs, outputs, strict=True) if id(old) in used]

        wrt, state = [*range(len(tensors)), *variables], list(self.call.state.variables.values())
        try:
            return check(
                alone,
                tensors,
                wrt=wrt,
                variables=state * (step.kind != Kind.OP),
                **self.options,
                **setting,
            )
        except CANNOT_RUN:
            return None

    @property
    def _used(self) -> set[int]:
        inputs = (tensor for step in self.proof.steps for tensor in step.inputs)
        return set(map(id, (*inputs, *self.proof.recording.outputs)))

    def _spare_what_the_reference_shares(self) -> None:
        """A surrogate gradient is deliberate if the whole is nearer the reference with it."""
        with self.call.counterpart(self.reference) as other:
            expected = FlatProblem(other, "eager", "reverse").guide(self.upstream)

        def distance(mended: set[Step]) -> float:
            return norm(self.attribution.sweep(self.upstream, mended).gradient - expected)

        every = set(self.found)
        groups = {c: {s for s in every if self.found[s] == c} for c in self.found.values()}
        for steps in groups.values():
            if distance(every - steps) < distance(every):
                self.found = {s: c for s, c in self.found.items() if s not in steps}

    def _judge_each_in_the_setting(self) -> None:
        """For a fault of a higher order, of forward mode or of a backend, which no sweep shows."""
        kinds = {(s.layers[-1:], s.name, s.source): s for s in reversed(self.proof.steps)}
        for step in (s for s in kinds.values() if s.name not in op_kinds.EXACT or s.children):
            result = self._check_alone(step, **self.setting)
            if result is not None and result.verdict == Verdict.FAIL and self._check_alone(step):
                self.found[step] = self._from_result(step, result)

    def unopened(self) -> list[str]:
        sealed = (step for step in self.proof.steps if _is_sealed(step))
        texts = [f"'{s.name}' could not be opened, as {_SEALED[s.kind]}" for s in sealed]
        return texts + ["Python control flow hides some of its steps"] * (not self.proof.same_path)

    def by_depth(self) -> list[dict[str, Any]]:
        """For each layer from the first, the disagreement that has built up on the way back."""
        rows: list[dict[str, Any]] = []
        total = np.zeros(2)
        flow = np.max([jump.scale for jump in self.first.jumps.values()], axis=0, initial=0.0)
        for step in reversed(self.proof.steps):
            name = _path(self.call, step) or step.name
            if not rows or rows[-1]["name"] != name:
                rows.append({"name": name, "culprit": False})
            total += self.first.jumps[step].size if step in self.first.jumps else 0
            rows[-1]["error"] = float(np.nan_to_num(abs(total) / flow).max())
            rows[-1]["culprit"] |= step in self.found
        stride = len(rows) // _MOST_LAYERS + 1
        return [row for k, row in enumerate(reversed(rows)) if row["culprit"] or not k % stride]


def _is_sealed(step: Step) -> bool:
    return (
        not op_kinds.is_built_in(step.name)
        if step.kind == Kind.OP
        else not step.children or step.kind == Kind.GRAPH
    )


def _path(call: Call, step: Step) -> str:
    """Empty if no layer but the model itself was running, which says nothing about where."""
    inner = step.layers and step.layers[-1] is not call.fn
    return "/".join(layer.name for layer in step.layers) if inner else ""


def _culprit(call: Call, step: Step, cause: str, why: str) -> Culprit:
    """A fault inside a layer goes by the layer, which tells its instances apart."""
    rule = private.registered_gradients().get(step.name) if step.kind == Kind.OP else None
    if rule is not None and not is_library(rule.__module__):
        why += f" (its gradient is registered at {source_of(rule)})"
    culprit = Culprit(step.name, step.source, str(step.kind), cause, why)
    if not (path := _path(call, step)):
        return culprit
    layer, detail = step.layers[-1], f"in {step.kind.replace('_', ' ')} '{step.name}', {why}"
    source = step.source or source_of(layer)
    return replace(culprit, name=layer.name, source=source, kind="layer", detail=detail, path=path)
