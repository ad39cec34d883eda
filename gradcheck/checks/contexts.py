"""`check_contexts`: values and gradients as real programs get them, against a plain call's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gradcheck import clock
from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.situations import Setup
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.checks.origin import Standard
from gradcheck.errors import UsageError, require_choices, require_count
from gradcheck.frameworks.protocol import STOP
from gradcheck.frameworks.signatures import as_list
from gradcheck.numerics.vectors import Vector
from gradcheck.pipeline.contexts import compare_in, remark_on, shown_by
from gradcheck.pipeline.examine import examine
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.unwritten import UNWRITTEN
from gradcheck.results.inconclusive import inconclusive, out_of_time
from gradcheck.results.merging import merge
from gradcheck.results.result import Result, Verdict, amended, with_script
from gradcheck.settings import CONTEXTS, CONTEXTS_OF
from gradcheck.text import listing
from gradcheck.twin.real import RealProblem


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
    """Calls `fn` as real programs do: twice, with an input frozen, on strided tensors, vectorized.

    Each context must give the values and gradients of a plain call, and those must match their
    slope. A finding's `mode` is the context that shows it. docs/checks.md lists the contexts of
    each framework.
    """
    __tracebackhide__ = True
    chosen = None if contexts is None else require_choices("contexts", contexts, CONTEXTS)
    require_count("seed", seed, 0)
    with bind(fn, args, kwargs, wrt, variables, own_stream=True, framework=framework) as call:
        chosen = chosen or CONTEXTS_OF[call.framework.name]
        return judge_contexts(call, chosen, Options(seed=seed), intended=intended)


def judge_contexts(
    call: Call,
    contexts: Sequence[str],
    options: Options,
    reference: Any = None,
    intended: Any = None,
    may_raise: bool = False,
) -> Result:
    """With `may_raise`, an exception in a context is noted, as it misleads nobody."""
    __tracebackhide__ = True
    call.require_leaves()
    with np.errstate(all="ignore"):
        result = plain = examine(call, reference, intended, options)
        if plain.reason_code not in ("random", "non_finite", "time", "unsupported"):
            runner = _Contexts(call, options, (reference, intended), bool(plain), may_raise)
            with call.framework.contexts.settings():
                runner.compare_in(contexts if plain or _can_be_compared(call, plain) else ())
            result = runner.conclusion(plain, contexts)
    standard = Standard(reference, intended, options)
    return described(result, call, standard, check="contexts", seed=options.seed)


def _can_be_compared(call: Call, plain: Result) -> bool:
    """Whether a plain call gives a gradient, and the same one each time."""
    if any(finding.cause == UNWRITTEN for finding in plain.findings):
        return False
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
        self.setup = Setup(call, np.random.default_rng(options.seed))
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
                self.results[context] = shown_by(merge(found), context)
            if self.late:
                return

    def _compare_in_one(self, context: str, found: list[Result]) -> None:
        framework = self.call.framework
        if context not in framework.contexts.ways:
            self.not_run[context] = f"{framework.title} has no such context"
            return
        for each in compare_in(
            self.setup, context, framework.contexts.ways[context], self.may_raise
        ):
            if isinstance(each, Result):
                found.append(each)
            else:
                self.not_run.setdefault(context, str(each))
        if context == "reuse" and found and all(found) and self.plain_is_right:
            found += [shown_by(r, context, remark_on(context)) for r in self._slope_elsewhere()]

    def _slope_elsewhere(self) -> list[Result]:
        """A stale cache spoils a plain call too, once the inputs and the variables have moved."""
        call, framework = self.call, self.call.framework
        call.state.restore()
        pairs = list(zip(call.leaves, self.setup.elsewhere, strict=True))
        for leaf, value in pairs:
            if leaf.variable is not None:
                call.state.assign(leaf.variable, framework.tensor(value))
        args, kwargs = call.arguments({leaf: framework.source(x, leaf.like) for leaf, x in pairs})
        wrt = [leaf.name if leaf.variable is None else leaf.variable for leaf in call.leaves]
        state = list(call.state.variables.values())
        with bind(call.fn, args, kwargs, wrt, None, True, state, framework=framework.name) as moved:
            reference, intended = self.standard
            result = examine(moved, reference, intended, self.options)
            if result.findings and STOP not in as_list(intended):
                # A stop may be harmless only once its state has converged, as in a power iteration.
                with suppress(UsageError):  # it has none
                    result = examine(moved, reference, [*as_list(intended), STOP], self.options)
        call.evaluations += moved.evaluations
        if result.reason_code == "time":
            raise clock.OutOfTime
        if result.verdict != Verdict.INCONCLUSIVE:
            return [amended(result, notes=[], left_out=0)]
        self.not_run["reuse"] = f"no slope could be measured at another point ({result.reason})"
        return []

    def conclusion(self, plain: Result, contexts: Sequence[str]) -> Result:
        if plain.findings and plain.findings[0].mode not in CONTEXTS:
            sharing = next((name for name in self.results if self.results[name]), contexts[0])
            plain = shown_by(plain, sharing, "a plain call has this fault too: `blame` finds it")
        results = [plain, *self.results.values()]
        if self.late:
            results.append(out_of_time(f"these contexts were not compared: {listing(self.late)}"))
        elif not self.results and not plain.findings:
            results.append(inconclusive("unsupported", "none of these contexts applies to fn"))
        result = merge(results)
        # Every check tries a few situations, so a plain call's finding may stand twice.
        distinct = {(f.input, f.output, f.mode, f.remark): f for f in result.findings}
        result = amended(result, findings=list(distinct.values()))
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
