"""Compares the run that was judged with the call as the user gave it.

To be judged, a call is changed: its arguments are copied, all of them are made to need a gradient,
and under `intended` nothing is compiled or checkpointed. Any of that can hide a fault. So the call
runs once more with nothing changed, and must give the values and derivatives of the judged run,
entry by entry. Its values must also be those that it gives when nothing is differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gradcheck import clock, counting
from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.cuts import Cut, Uncut
from gradcheck.calls.defects import UnsupportedError
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import Slot, gradient_slots, or_zeros
from gradcheck.counting import Stage
from gradcheck.errors import first_line
from gradcheck.frameworks.engine import Leaf
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.layout import EPS32, Array, epsilon
from gradcheck.numerics.sampling import random_like
from gradcheck.numerics.vectors import Vector
from gradcheck.pipeline.baseline import Baseline, Run, inner_eps
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.two_runs import failure_of, tally
from gradcheck.pipeline.unwritten import UNWRITTEN
from gradcheck.results.inconclusive import inconclusive
from gradcheck.results.result import Finding, Result
from gradcheck.text import listing
from gradcheck.twin.real import RealProblem, conformed
from gradcheck.twin.record import first_vector

Values = Callable[[Sequence[Array]], list[Array]]  # the outputs at a point

_VALUE = "it is another value when the function is differentiated"
_FIRST_RUN = (
    "the first run of fn gave other values than later ones, so it uses something up or keeps state "
    "that cannot be put back. Pass an iterator as an argument, or name the state in `variables`"
)
_NO_FORWARD_MODE = "forward mode runs only {}. As it was given, the call raises {}"
_CHANGED = (
    "'{}' is {:.4g} in the call as it was given, and {:.4g} in the one that can be judged, {}. "
    "Check a function whose values do not depend on that"
)


@dataclass(frozen=True, eq=False)
class _Pass:
    """The values of one run, and its gradients under some cotangents."""

    engine: Engine
    cotangents: list[Array]
    outputs: list[Array]
    gradients: Vector | None  # None in forward mode, or if they have failed already


@counting.stage(Stage.AS_GIVEN)
def compare_with_given(call: Call, judgement: Judgement, options: Options) -> Result | None:
    """A result if the two runs differ. The gradients of a failed check are not compared again."""
    if judgement.result.reason_code in ("time", "random", "non_finite"):
        return None
    if any(finding.cause == UNWRITTEN for finding in judgement.result.findings):
        return None  # no two runs need agree
    clock.doing("running the call as it was given")
    if (judged := _judged_pass(call, judgement, options)) is None:
        return None
    return _Comparison(call, judged, options).run(with_gradients=not judgement.result.findings)


def _judged_pass(call: Call, judgement: Judgement, options: Options) -> _Pass | None:
    """The judgement's first run, if that was an eager one of the whole call. Else such a run."""
    mode = "reverse" if "reverse" in options.modes else "forward"
    function: BoundFunction = call
    if isinstance(cut := judgement.engine.function, Cut) and cut.root is call:
        function = Uncut(cut)
    traced, engine = judgement.traced, Engine(function, mode=mode)
    if traced is not None and _is_the_same_run(traced.real, engine):
        real, vector, derivative = traced.real, traced.vector, traced.derivative
    else:
        real = RealProblem(engine)
        vector = first_vector(real, options.seed)
        try:
            derivative = real.first_run(vector)
        except UnsupportedError:
            return None
        except engine.kernels.cannot_run():
            return None
    has_gradients = not real.forward_mode and not real.defects
    gradients = derivative if has_gradients else None
    return _Pass(engine, real.vectors(vector), _outputs_of(real), gradients)


def _outputs_of(real: RealProblem) -> list[Array]:
    """With the infinite ones, which the problem reads as zero."""
    y = real.y.copy()
    y[real.masked] = real.outputs.pack([each for _, each in real.engine.outputs])[real.masked]
    return real.outputs.unpack(y)


def _is_the_same_run(real: RealProblem, engine: Engine) -> bool:
    own, names = real.engine, [block.name for block in real.inputs.blocks]
    alike = own.function is engine.function and (own.mode, own.backend) == (engine.mode, "eager")
    return alike and names == [leaf.name for leaf in engine.leaves]


class _Comparison:
    """Runs the call as it was given, and says how it differs from the judged run."""

    def __init__(self, call: Call, judged: _Pass, options: Options) -> None:
        self._call, self._judged, self._options = call, judged, options
        self._needing = [leaf for leaf in call.leaves if leaf.needs_gradient]
        self._is_cut = judged.engine.function is not call

    def run(self, with_gradients: bool) -> Result | None:
        call = self._call
        if self._against_judged(call.outputs):
            if self._against(call.outputs, self._watched_values):
                return inconclusive("random", _FIRST_RUN)
            if (result := self._if_values_differ(self._given_values())) is not None:
                return result
        for leaves in self._ways_to_run() if with_gradients else ():
            if (result := self._compare_run(leaves)) is not None:
                return result
        if with_gradients and "forward" in self._options.modes:
            return self._compare_tangents()
        return None

    def _ways_to_run(self) -> Iterator[list[Leaf]]:
        """Which leaves need a gradient, in each run that can show more than the judged one did."""
        call, needing = self._call, self._needing
        if self._judged.gradients is None:
            needing = []
        # Where tensors cannot change, the first run and the judged one were as given already.
        if call.framework.marks_inputs or 0 < len(needing) < len(call.leaves):
            yield needing
            if len(needing) == len(call.leaves):
                return
        # The inputs that need no gradient got theirs from a run that may differ in more than that.
        inputs = [leaf.like for leaf in call.leaves if leaf.variable is None]
        if self._judged.gradients is not None and (
            self._is_cut or call.state.loses_in_copying(inputs)
        ):
            yield call.leaves

    def _compare_run(self, leaves: list[Leaf]) -> Result | None:
        call, judged = self._call, self._judged
        engine = Engine(call.as_given(leaves))
        try:
            if leaves:
                outputs, found = engine.derivatives(engine.point, judged.cotangents)
            else:
                outputs, found = engine.values(engine.point), []
        except call.framework.kernels.cannot_run() as error:
            return self._if_it_raises(leaves, error)
        if (result := self._if_values_differ(outputs)) is not None or not leaves:
            return result
        assert judged.gradients is not None
        layout, places = RealProblem(engine).inputs, list(map(call.leaves.index, leaves))

        def gradients(point: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
            again = or_zeros(judged.engine.derivatives(point, cotangents)[1], point)
            return [again[k] for k in places]

        actual = conformed(found, layout)
        blocks = (judged.gradients.layout.blocks[k] for k in places)
        expected = [block.shaped(part) for block, part in judged.gradients.parts(blocks)]
        slots = gradient_slots(leaves)
        findings = self._findings(slots, actual, expected, gradients, judged.cotangents)
        return self._if_derivatives_differ("gradient", leaves, findings)

    def _compare_tangents(self) -> Result | None:
        """Compares one JVP of the two runs.

        A leaf that needs no gradient has no tangent in the user's call, so in the judged run it
        gets a tangent of zeros.
        """
        call, leaves = self._call, self._needing or self._call.leaves
        if leaves == call.leaves and not self._is_cut:
            return None
        judged = Engine(self._judged.engine.function, mode="forward")
        given = Engine(call.with_leaves(leaves), mode="forward")
        drawn = random_like(given.point, np.random.default_rng(self._options.seed))
        own = dict(zip(leaves, drawn, strict=True))
        with_zeros = or_zeros([own.get(leaf) for leaf in call.leaves], judged.point)

        def jvp(engine: Engine, point: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
            return or_zeros(engine.derivatives(point, tangents)[1], call.outputs)

        try:
            expected = jvp(judged, judged.point, with_zeros)
        except judged.kernels.cannot_run():  # there is no tangent to compare with
            return None
        try:
            found = jvp(given, given.point, drawn)
        except given.kernels.cannot_run() as error:
            how = self._difference(leaves)
            return inconclusive("unsupported", _NO_FORWARD_MODE.format(how, first_line(error)))
        # A zero tangent times an infinite slope is NaN in the judged run alone, so skip those.
        actual = [np.where(np.isfinite(e), f, e) for f, e in zip(found, expected, strict=True)]
        slots = [Slot(f"tangent({name})", "output") for name in call.output_names]
        findings = self._findings(slots, actual, expected, partial(jvp, judged), with_zeros)
        return self._if_derivatives_differ("tangent", leaves, findings)

    def _if_derivatives_differ(
        self, kind: str, leaves: list[Leaf], findings: list[Finding]
    ) -> Result | None:
        remark = f"the {kind} changes when the call runs {self._difference(leaves)}"
        return failure_of([replace(finding, remark=remark) for finding in findings])

    def _if_it_raises(self, leaves: list[Leaf], error: Exception) -> Result | None:
        """A forward pass may need what the check adds, as when it differentiates by its input."""
        if not leaves or self._given_values() is None:
            self._call.notes.append(f"as it was given, the call raises {first_line(error, 120)}")
            return None
        finding = Finding(
            input=leaves[0].name,
            analytic=np.nan,
            numeric=np.nan,
            cause="error",
            explanation=f"the backward pass raises {first_line(error)}",
            kind=leaves[0].kind,
            shape=leaves[0].value.shape,
            error=np.inf,
            remark=f"it runs only {self._difference(leaves)}",
        )
        return failure_of([finding])

    def _difference(self, leaves: list[Leaf]) -> str:
        """How the judged run was changed, in words."""
        changes = ["on copies of the arguments"] if self._call.framework.marks_inputs else []
        if others := [f"'{leaf.name}'" for leaf in self._call.leaves if leaf not in leaves]:
            changes = [f"with a gradient for {listing(others)} too"]
        if self._is_cut:
            changes.append("op by op, as `intended` needs it")
        return " and ".join(changes)

    def _given_values(self) -> list[Array] | None:
        """None if the forward pass raises."""
        engine = Engine(self._call.as_given(self._needing))
        try:
            return engine.values(engine.point)
        except engine.kernels.cannot_run():
            return None

    def _watched_values(self, point: Sequence[Array]) -> list[Array]:
        """As the first run computed them."""
        self._call.state.restore()
        with self._call.state.watching():
            return Engine(self._call).values(point)

    def _plain_values(self, point: Sequence[Array]) -> list[Array]:
        """On copies, of which only those need a gradient that were given so."""
        engine = Engine(self._call.with_leaves(self._needing))
        moved = dict(zip(self._call.leaves, point, strict=True))
        return engine.values([moved[leaf] for leaf in self._needing])

    def _if_values_differ(self, given: list[Array] | None) -> Result | None:
        """Finds out which change to the call is the reason."""
        call, judged = self._call, self._judged
        if given is None or not (findings := self._against_judged(given)):
            return None
        differentiated = judged.outputs
        if self._is_cut:
            engine = Engine(call, mode=judged.engine.mode)
            differentiated = engine.derivatives(engine.point, judged.cotangents)[0]
        if changed := self._against(differentiated, self._plain_values):
            labels = "differentiated", "plain"
            return failure_of(
                [replace(f, cause="value", explanation=_VALUE, labels=labels) for f in changed]
            )
        worst = findings[0]
        how = self._difference(call.leaves)
        return inconclusive(
            "unsupported", _CHANGED.format(worst.output, worst.analytic, worst.numeric, how)
        )

    def _against_judged(self, outputs: list[Array]) -> list[Finding]:
        engine = self._judged.engine
        return self._value_findings(
            outputs, self._judged.outputs, lambda *there: engine.derivatives(*there)[0]
        )

    def _against(self, outputs: list[Array], values: Values) -> list[Finding]:
        expected = values(self._judged.engine.point)
        return self._value_findings(outputs, expected, lambda point, _: values(point))

    def _value_findings(
        self, actual: list[Array], expected: list[Array], run: Run
    ) -> list[Finding]:
        slots = [Slot(name, "output") for name in self._call.output_names]
        if len(actual) != len(expected):
            actual = [np.zeros(0, y.dtype) for y in expected]
        return self._findings(slots, actual, expected, run, self._judged.cotangents)

    def _findings(
        self,
        slots: list[Slot],
        actual: list[Array],
        expected: list[Array],
        run: Run,
        vectors: list[Array],
    ) -> list[Finding]:
        """`run` repeats the expected side with `vectors` at other points, to measure rounding."""
        pairs = enumerate(zip(actual, expected, strict=True))
        if not (places := [k for k, pair in pairs if not np.array_equal(*pair)]):
            return []

        def chosen(items: list[Any]) -> list[Any]:
            return [items[k] for k in places]

        judged, rng = self._judged, np.random.default_rng(self._options.seed)
        baseline = Baseline(
            lambda *there: chosen(run(*there)),
            judged.engine.point,
            vectors,
            rng,
            chosen(expected),
        )
        baseline.eps = max(baseline.eps, *(epsilon(y.dtype) for y in self._call.outputs))
        found = baseline.pairs(
            chosen(slots), chosen(actual), lambda: inner_eps(judged.engine), find_zeros=False
        )
        own = self._options.slack
        slack = Slack(own.rtol + limits.allowance(min(baseline.eps, EPS32)), own.atol)
        return tally(found, ("as given", "as judged"), slack, baseline.eps).findings
