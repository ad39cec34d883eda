"""Which layer, custom gradient or op makes a gradient wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck import clock, counting
from gradcheck.announcing import out_of_time
from gradcheck.calls.alone import bound_alone
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.signatures import as_list
from gradcheck.checks.derivative import Judgement, Options
from gradcheck.checks.orders import Judged, judge_call, repeating_draws, require_room
from gradcheck.checks.verdicts import SURROGATE_HINT, merge, not_finite_on_kink
from gradcheck.counting import Stage
from gradcheck.errors import UsageError
from gradcheck.explain import naming
from gradcheck.explain.origins import origin_of_non_finite
from gradcheck.explain.suspects import Audit, units_of
from gradcheck.frameworks.protocol import Keep, UnsupportedError
from gradcheck.judge.outcome import Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.layout import Array
from gradcheck.program.program import Kind, Op, Tensor, Trait, flatten, walk
from gradcheck.result import Culprit, Result, amended, with_script
from gradcheck.twin.traced import TracedFunction

_MOST_LAYERS = 600  # in the picture of a model by depth
_EVERYTHING = Keep.VALUES | Keep.SOURCES | Keep.OPENED


class _CutShortError(Exception):
    pass


@contextmanager
def _keeping_the_verdict(call: Call) -> Iterator[None]:
    try:
        yield
    except clock.OutOfTime:
        raise _CutShortError("time") from None
    except call.framework.out_of_memory:
        raise _CutShortError("memory") from None


def _as_written(op: Op) -> tuple[Any, ...]:
    """The same for each run of a step in a loop."""
    return *map(id, op.layers[-1:]), op.name, op.source


def _opened(judged: Judged, seed: int) -> TracedFunction | None:
    """The function eagerly and in reverse mode, with each step's place."""
    subject, function = judged.judgement.subject, judged.function
    if subject and subject.tensors and not subject.saw_graphs and not subject.real.forward_mode:
        return subject
    for keep in (_EVERYTHING, _EVERYTHING & ~Keep.OPENED):
        try:
            with repeating_draws(function.root):
                subject = TracedFunction(Engine(function), np.random.default_rng(seed), keep)
        except UnsupportedError:
            return None
        if subject.program is not None:
            return subject
    return None


def with_culprits(result: Result, judged: Judged, reference: Any, options: Options) -> Result:
    try:
        with _keeping_the_verdict(judged.function.root):
            clock.doing("looking for the culprit")
            require_room(judged.function.root)
            if result.details.get("value_not_finite"):
                return amended(result, culprits=_origin(judged))
            if result.findings or not_finite_on_kink(result):
                return _with_culprits(result, judged, reference, options)
            return result
    except _CutShortError as what:
        return amended(result, notes=[*result.notes, f"{what} ran out before a culprit was found"])


@counting.stage(Stage.BLAME)
def _origin(judged: Judged) -> list[Culprit]:
    call = judged.function.root
    (engine := Engine(call)).wanted = []
    with repeating_draws(call):
        recording = engine.record(engine.point, [], _EVERYTHING)
    if (found := origin_of_non_finite(recording, engine.kernels)) is None:
        return []
    return [naming.of_non_finite(call, recording, *found)]


@counting.stage(Stage.BLAME)
def _with_culprits(result: Result, judged: Judged, reference: Any, options: Options) -> Result:
    call, subject = judged.function.root, _opened(judged, options.seed)
    culprits, details = list[Culprit](), dict[str, Any]()
    why = "the function could not be recorded, so its parts could not be opened"
    if subject is not None and subject.twin is not None:
        inquest = _Inquest(call, subject, options)
        culprits, why = inquest.culprits(result, judged.judgement.outcomes), inquest.why_not()
        if reference is not None and judged.function is call:  # it says what a surrogate is to give
            culprits = [culprit for culprit in culprits if not culprit.intended] or culprits
        details = {"by_depth": inquest.by_depth()}
    elif subject is not None:
        why = "its steps could not be run again, so its parts could not be opened"
    if not culprits and result.findings:
        cause, leak = result.findings[0].cause, subject and subject.proof.leak
        culprits = [
            naming.of_leak(call, leak, cause) if leak else naming.of_whole(call, cause, why)
        ]
    return amended(result, culprits=culprits, details={**result.details, **details})


@counting.stage(Stage.OP_ALONE)
def _check_alone(
    call: Call,
    op: Op,
    tensors: Sequence[Tensor],
    moving: Sequence[bool],
    used: Sequence[bool],
    options: Options,
) -> Result | None:
    """A step on the values that it received. None if it cannot run alone."""
    try:
        with bound_alone(call, op, tensors, moving, used) as alone:
            result = judge_call(
                alone, None, None, replace(options, keep=Keep.VALUES, exhaustive=None)
            )[0]
    except call.framework.kernels.cannot_run:
        return None
    if result.reason_code == "time":
        raise clock.OutOfTime
    return result


class _Inquest:
    def __init__(self, call: Call, subject: TracedFunction, options: Options) -> None:
        assert subject.twin is not None
        self.call, self.subject, self.twin = call, subject, subject.twin
        self.program = subject.twin.wide.program
        self.options, self.plain = options, Options(slack=options.slack, seed=options.seed)
        self.rng, self.found = np.random.default_rng(options.seed), dict[Op, Culprit]()
        self._used = set(self.program.outputs).union(*(op.inputs for op in self.program.forward))
        self._verdicts: dict[Any, Culprit | None] = {}
        self._tried: set[Op] = set()
        self._not_run: list[Op] = []
        self._audit: Audit | None = None

    def culprits(self, result: Result, outcomes: Sequence[Outcome]) -> list[Culprit]:
        for audit in self._audits(result, outcomes):
            self._audit = self._audit or audit
            for op, blamed in audit.suspects():
                self._hear(op, blamed, audit)
            if self.found:
                break
        setting = replace(
            self.plain,
            order=self.options.order,
            modes=self.options.modes,
            backend=self.options.backend,
        )
        if not self.found and setting != self.plain:
            self._judge_each_in(setting)
        in_order = (blamed for _, blamed in units_of(self.program) if blamed in self.found)
        return list(
            {(*map(id, s.layers[-1:]), self.found[s]): self.found[s] for s in in_order}.values()
        )

    def _audits(self, result: Result, outcomes: Sequence[Outcome]) -> Iterator[Audit]:
        """At the size and sign that showed the fault, which may have only just reached a clip."""
        finding = result.findings[0] if result.findings else None
        if finding is None or finding.cause == "non_finite":
            yield Audit(self.subject.in_own_types(), self.subject.vector, self.rng, measured=False)
        if finding is not None:
            size = limits.LARGE_COTANGENT if finding.cause == "upstream" else finding.upstream
            # To move padding would flip its mask, and every step behind that would show a jump.
            still = np.zeros(self.twin.x.size, bool)
            for outcome in (o for o in outcomes if o.skipped is not None):
                still[outcome.block.span] = outcome.skipped
            yield Audit(self.twin, self._upstream(finding.upstream), self.rng, still=still)
            yield Audit(self.twin.op_by_op(), self._upstream(size), self.rng)

    def _upstream(self, size: float) -> Array:
        weights = signed_weights(self.rng, self.twin.outputs.size)
        weights = weights * self.rng.uniform(0.75, 1, weights.size)  # so that none cancel
        return np.asarray((weights if weights.size > 1 else abs(weights)) * size)

    def _hear(self, op: Op, blamed: Op, audit: Audit) -> None:
        if op in self._tried or blamed in self.found:
            return
        key = (*_as_written(op), not op.layers and op)
        if self._verdicts.get(key) is None:  # a step in a loop is convicted once
            self._verdicts[key] = self._judge(op, blamed, audit)
        if audit.flow:
            self._tried.add(op)
        if (culprit := self._verdicts[key]) is not None:
            self.found[blamed] = culprit

    def _judge(self, op: Op, blamed: Op, audit: Audit) -> Culprit | None:
        if op in audit.jumps and audit.jumps[op].not_finite:
            return naming.of_op(
                self.call, blamed, "non_finite", "the gradient first stops being finite here"
            )
        result = self._alone(op, self.plain)
        if result is not None and result.findings:
            return naming.of_result(self.call, op, blamed, result)
        if op not in audit.idle and self._captures(op):
            why = "it uses a tensor that is not among its arguments, which so gets no gradient"
            return naming.of_op(self.call, op, "missing", why)
        return None

    def _alone(self, op: Op, options: Options) -> Result | None:
        tensors = [self.subject.tensors[k] for k in op.inputs]
        moving = self.program.floats(op.inputs)
        flags = [k in moving for k in op.inputs], [k in self._used for k in op.outputs]
        if (result := _check_alone(self.call, op, tensors, *flags, options)) is None:
            self._not_run.append(op)
        return result

    def _captures(self, op: Op) -> bool:
        """Whether a custom gradient's body reads a tensor that is no argument and no variable."""
        body, leaves = list(flatten(op.body)), self.subject.real.engine.leaves
        known = {*op.inputs, *(k for inner in body for k in inner.outputs)}
        outer = self.program.floats(k for inner in body for k in inner.inputs if k not in known)
        positions = map(self.program.leaves.get, outer)
        return op.kind == Kind.CUSTOM_GRADIENT and any(
            k is None or leaves[k].variable is None for k in positions
        )

    def _judge_each_in(self, setting: Options) -> None:
        """For a fault of forward mode or of a backend, which no ledger shows."""
        kinds = {_as_written(s): s for s, _ in units_of(self.program)[::-1]}
        for op in (s for s in kinds.values() if not s.has(Trait.EXACT) or s.has(Trait.STOPS)):
            result = self._alone(op, setting)
            if result is not None and result.findings and self._alone(op, self.plain):
                self.found[op] = naming.of_result(self.call, op, op, result)

    def why_not(self) -> str:
        """Why no step was named."""
        for op, _ in units_of(self.program):
            if closed := naming.why_closed(self.call, op):
                return f"'{op.name}' could not be opened, as {closed}"
        if not self.subject.proof.same_path:
            return "Python control flow hides some of its steps"
        if self._not_run:
            return f"'{self._not_run[0].name}' could not be run alone"
        return "no step that was judged alone is wrong"

    def by_depth(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for op, error in self._audit.built_up() if self._audit else ():
            name = naming.path_of(self.call, op) or op.name
            if not rows or rows[-1]["name"] != name:
                rows.append({"name": name, "culprit": False, "error": error})
            rows[-1]["culprit"] |= op in self.found
        stride = len(rows) // _MOST_LAYERS + 1
        return [row for k, row in enumerate(rows) if row["culprit"] or not k % stride]


def with_dormant_rules(result: Result, judged: Judged, options: Options) -> Result:
    """A custom rule that met only zeros has not been compared, so it is judged alone."""
    subject = judged.judgement.subject
    if subject is None or subject.real.forward_mode or subject.program is None:
        return result
    if subject.saw_graphs and subject.has_zero_gradient and subject.has_custom_rules:
        subject = _opened(judged, options.seed)
    call, plain = judged.function.root, Options(slack=options.slack, seed=options.seed)
    dormant, results = subject.dormant if subject else [], [result]
    if len(dormant) > limits.MOST_IDLE_RULES:  # a step in a loop is heard once
        kinds = {_as_written(d[0]): d for d in dormant[::-1]}
        dormant = list(kinds.values())[::-1]
    try:
        for op, tensors, moving in dormant:
            alone = _check_alone(call, op, tensors, moving, [True] * len(op.outputs), plain)
            if alone is not None and alone.findings:
                culprit = naming.of_result(call, op, op, alone)
                remark = "only zeros reach this rule here, so it was judged alone, on its own input"
                findings = [
                    replace(f, input=f"input({op.name})", remark=remark) for f in alone.findings[:1]
                ]
                culprits = [*results[-1].culprits, culprit]
                found = amended(alone, findings=findings, culprits=culprits, right=[], zero=[])
                results.append(with_script(found, None))
    except clock.OutOfTime:
        results.append(out_of_time("a custom rule that met only zeros was not judged alone"))
    return result if len(results) == 1 else amended(merge(results), culprits=results[-1].culprits)


def uncut_samplers(call: Call, judgement: Judgement, intended: Any) -> list[str]:
    """The framework's own rejection samplers behind a failure. Their gradient is right on average
    over the draws, and is not the slope of any one draw, so they are taken at their word."""
    program = judgement.subject and judgement.subject.program
    if not program or not judgement.result.findings:
        return []
    moved = {op.name for op in program.body if program.floats(op.inputs)}
    listed = [item for item in as_list(intended) if isinstance(item, str)]
    return [name for name in call.framework.samplers if name in moved and name not in listed]


def with_surrogates(result: Result, judged: Judged, intended: Any, options: Options) -> Result:
    """Where stops and surrogates are the only culprits, says how to take them at their word."""
    subject, call = judged.judgement.subject, judged.function.root
    ops = walk(subject.program.body) if subject and subject.program else ()
    if not result.culprits and not any(map(naming.looks_deliberate, ops)):
        return result
    try:
        with _keeping_the_verdict(call):
            culprits = result.culprits or _with_culprits(result, judged, None, options).culprits
            items = [culprit.intended for culprit in culprits]
            if not all(items):
                return result
            listed = list(dict.fromkeys([*as_list(intended), *items]))
            if not judge_call(call, None, listed, replace(options, keep=Keep.VALUES))[0]:
                return result
    except (_CutShortError, UsageError):  # the latter, if `intended` cannot name a culprit
        return result
    lines = [" at ".join(filter(None, (c.intended, c.source))) for c in culprits]
    paste = ", ".join(f'"{item}"' for item in dict.fromkeys(items))
    paste = f"add {paste} to `intended`" if intended else f"pass intended=[{paste}]"
    note = (
        f"the gradient differs from the slope only at {'; '.join(dict.fromkeys(lines))}, "
        "and all else is right. If that is deliberate, state the gradient with `reference=`, "
        f"or {paste}"
    )
    notes = [each for each in result.notes if each != SURROGATE_HINT]
    return amended(
        result,
        notes=[*notes, note],
        details={**result.details, "intended": list(dict.fromkeys(items))},
    )
