"""`check_contexts`: values and gradients as real programs get them, against a plain call's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck import clock
from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.choice import framework_of
from gradcheck.calls.engine import Engine
from gradcheck.calls.situations import NotApplicableError, Situation
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.errors import first_line, require_choices, require_count
from gradcheck.frameworks.loading import part_of_tensorflow
from gradcheck.numerics.vectors import Vector
from gradcheck.pipeline.baseline import Baseline, inner_eps
from gradcheck.pipeline.examine import examine
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.two_runs import tally
from gradcheck.results.inconclusive import inconclusive, out_of_time
from gradcheck.results.merging import merge
from gradcheck.results.result import Finding, Result, Verdict, amended, with_script
from gradcheck.settings import CONTEXTS
from gradcheck.text import listing
from gradcheck.twin.real import RealProblem

# What a failure in each context usually means.
_MEANINGS = {
    "dynamic_shapes": "a static shape such as x.shape[0] is used where tf.shape(x) is needed",
    "reuse": "the backward pass reads state that is kept on self, or a cache has gone stale",
    "second_backward": "the backward pass consumes or overwrites what the forward pass saved",
    "sparse_upstream": "dy is IndexedSlices after a gather, and needs tf.convert_to_tensor first",
    "unused_output": "the backward pass mishandles the None or zeros of an unused output",
    "no_tape": "another forward pass runs with no tape, so the gradient belongs to other values",
    "vectorized": "vectorizing drops a custom gradient, or its state is shared between examples",
    "saved_model": "a custom gradient cannot be saved, or is lost on the way",
}


@announced
def check_contexts(
    fn: Any,
    args: Any = (),
    *,
    contexts: Sequence[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    intended: Any = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Calls `fn` as real programs do: under unknown shapes, twice, behind a gather, saved.

    Each context must give the values and gradients of a plain call, and those must match their
    slope. A finding's `mode` is the context that shows it. docs/checks.md lists all eight.
    """
    __tracebackhide__ = True
    chosen = CONTEXTS if contexts is None else require_choices("contexts", contexts, CONTEXTS)
    require_count("seed", seed, 0)
    part_of_tensorflow("check_contexts", framework_of(framework, fn, (args, kwargs)), "contexts")
    return judge_contexts(
        fn, args, chosen, Options(seed=seed), kwargs, wrt, variables, None, intended
    )


def judge_contexts(
    fn: Any,
    args: Any,
    contexts: Sequence[str],
    options: Options,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    reference: Any = None,
    intended: Any = None,
    may_raise: bool = False,
) -> Result:
    """With `may_raise`, an exception in a context is noted, as it misleads nobody."""
    __tracebackhide__ = True
    bound = bind(fn, args, kwargs, wrt, variables, own_stream=True, framework="tensorflow")
    with bound as call, np.errstate(all="ignore"):
        call.require_leaves()
        result = plain = examine(call, reference, intended, options)
        if plain.reason_code not in ("random", "non_finite", "time", "unsupported"):
            runner = _Contexts(call, options, (reference, intended), bool(plain), may_raise)
            with runner.contexts.unoptimised():
                runner.compare_in(contexts if plain or _has_a_plain_gradient(call) else ())
            result = runner.conclusion(plain, contexts)
    return described(result, call, check="contexts", seed=options.seed)


def _has_a_plain_gradient(call: Call) -> bool:
    problem = RealProblem(Engine(call))
    try:
        problem.first_run(Vector.ones(problem.outputs))
    except clock.OutOfTime:
        return False
    return not problem.defects


class _Contexts:
    """Runs a call in one context after another, and collects the result of each."""

    def __init__(
        self,
        call: Call,
        options: Options,
        standard: tuple[Any, Any],
        plain_is_right: bool,
        may_raise: bool,
    ) -> None:
        self.call, self.options, self.standard = call, options, standard
        self.contexts = part_of_tensorflow("check_contexts", call.framework.name, "contexts")
        self.setup = self.contexts.Setup(call, np.random.default_rng(options.seed))
        self.plain_is_right, self.may_raise = plain_is_right, may_raise
        self.results: dict[str, Result] = {}
        self.not_run: dict[str, str] = {}
        self.late: list[str] = []

    def compare_in(self, contexts: Sequence[str]) -> None:
        for number, context in enumerate(contexts):
            clock.doing(f"in the context '{context}'")
            found: list[Result] = []
            try:
                self._compare_in_one(context, found)
            except clock.OutOfTime:
                self.late = list(contexts[number:])
                found = [result for result in found if result.findings]
            if found:
                remark = f"in the context '{context}' this usually means that {_MEANINGS[context]}"
                self.results[context] = _shown_by(merge(found), context, remark)
            if self.late:
                return

    def _compare_in_one(self, context: str, found: list[Result]) -> None:
        for way in self.contexts.WAYS[context]:
            try:
                found.extend(self._compare(situation, context) for situation in way(self.setup))
            except NotApplicableError as why:
                self.not_run[context] = str(why)
        if context == "reuse" and found and all(found) and self.plain_is_right:
            found += self._slope_elsewhere()

    def _compare(self, situation: Situation, context: str) -> Result:
        try:
            actual = situation.actual()
        except self.call.framework.kernels.cannot_run() as error:
            if self.may_raise:
                raise NotApplicableError(f"it raises there ({first_line(error, 160)})") from error
            return self._raised(error)
        baseline = Baseline(
            situation.expected, situation.point, situation.cotangents, self.setup.rng
        )
        pairs = baseline.pairs(situation.slots, actual, lambda: inner_eps(Engine(self.call)), False)
        return tally(pairs, (context, "a plain call"), eps=baseline.eps)

    def _raised(self, error: BaseException) -> Result:
        leaf = self.call.leaves[0]
        finding = Finding(
            input=leaf.name,
            kind=leaf.kind,
            shape=leaf.value.shape,
            analytic=math.nan,
            numeric=math.nan,
            error=math.inf,
            cause="error",
            explanation=f"it raises {first_line(error)}",
        )
        return Result(verdict=Verdict.FAIL, findings=[finding], error=math.inf)

    def _slope_elsewhere(self) -> list[Result]:
        """A stale cache spoils a plain call too, once the inputs and the variables have moved."""
        call, (args, kwargs) = self.call, self.contexts.moved_arguments(self.setup)
        wrt = [leaf.name if leaf.variable is None else leaf.variable for leaf in call.leaves]
        with bind(
            call.fn, args, kwargs, wrt, list(call.state.variables.values()), framework="tensorflow"
        ) as moved:
            result = examine(moved, *self.standard, self.options)
        call.evaluations += moved.evaluations
        if result.reason_code == "time":
            raise clock.OutOfTime
        if result.verdict != Verdict.INCONCLUSIVE:
            return [amended(result, notes=[], left_out=0)]
        self.not_run["reuse"] = f"no slope could be measured at another point ({result.reason})"
        return []

    def conclusion(self, plain: Result, contexts: Sequence[str]) -> Result:
        if plain.findings:
            sharing = next((name for name in self.results if self.results[name]), contexts[0])
            plain = _shown_by(plain, sharing, "a plain call has this fault too: `blame` finds it")
        results = [plain, *self.results.values()]
        if self.late:
            results.append(out_of_time(f"these contexts were not compared: {listing(self.late)}"))
        elif not self.results and not plain.findings:
            results.append(inconclusive("unsupported", "none of these contexts applies to fn"))
        result = merge(results)
        states = dict.fromkeys(contexts, "not run") | {
            name: str(each.verdict) for name, each in self.results.items()
        }
        notes = [
            f"{'run only in part' if name in self.results else 'not run'}: {name}, as {why}"
            for name, why in self.not_run.items()
        ]
        if passed := [name for name, state in states.items() if state == Verdict.PASS]:
            notes.insert(0, f"like a plain call in: {listing(passed)}")
        details = {**result.details, "contexts": states, "not_run": self.not_run}
        result = amended(
            result, notes=result.notes + notes, details=details, intended=plain.intended
        )
        return with_script(result, None)


def _shown_by(result: Result, context: str, remark: str) -> Result:
    findings = {(f.input, "" if f.input else f.output): f for f in reversed(result.findings)}
    shown = [replace(f, mode=context, remark=remark) for f in reversed(findings.values())]
    return amended(result, findings=shown)
