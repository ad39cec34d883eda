"""Goes through the suspects that the ledger gives, and checks each of them alone.

The ledger gives a few suspects in a few runs of the whole twin. Each is then checked on the values
that it received, and is a culprit only if it fails there. That check also gives the cause, which is
clearer for one op than for a whole model.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gradcheck.calls.call import Call
from gradcheck.explain import naming
from gradcheck.explain.backward_only import hooks_that_change
from gradcheck.explain.imbalances import Imbalances, balanced_tangent, measure_imbalances, units_of
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array
from gradcheck.numerics.sampling import signed_weights
from gradcheck.numerics.vectors import Flags
from gradcheck.pipeline.inner_rules import wrong_hidden_rules
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.single_ops import (
    as_written,
    judge_alone,
)
from gradcheck.program.program import Kind, Op, Tensor, Trait, flatten
from gradcheck.results.result import Culprit, Finding, Result
from gradcheck.twin.traced import TracedFunction
from gradcheck.twin.twin import Twin

_MOST_LAYERS = 600  # in the picture of a model by depth


@dataclass(frozen=True)
class Blamed:
    """The culprits, and if the ledger was read, the error that has built up at each layer."""

    culprits: list[Culprit]
    by_depth: list[dict[str, Any]] | None = None


class Localiser:
    """Goes through the suspects of one twin, and remembers which ops it has checked already."""

    def __init__(self, call: Call, traced: TracedFunction, twin: Twin, options: Options) -> None:
        self._call, self._traced, self._twin, self._options = call, traced, twin, options
        self._program, self._rng = twin.wide.program, np.random.default_rng(options.seed)
        self._used = set(self._program.outputs).union(*(op.inputs for op in self._program.forward))
        self._found: dict[Op, list[Culprit]] = {}  # by the op that takes the blame
        self._by_line: dict[Any, list[Culprit]] = {}
        self._checked: set[Op] = set()
        self._not_runnable: list[Op] = []
        self._inputs: dict[int, Tensor] = {}  # of the ops that are being checked alone
        self._whole_raised = False

    def run(self, judgement: Judgement) -> Blamed:
        first, options = None, self._options
        self._whole_raised = any(each.cause == "error" for each in judgement.result.findings)
        for imbalances in self._readings(judgement):
            first = first or imbalances
            suspects = imbalances.suspects()
            self._inputs = self._traced.real_inputs(op for op, _ in suspects)
            for op, blamed in suspects:
                self._check_suspect(op, blamed, imbalances)
            if self._found:
                break
        as_asked = replace(
            options.plain, order=options.order, modes=options.modes, backend=options.backend
        )
        if not self._found and as_asked != options.plain:
            self._check_every_op(as_asked)
        in_order = (blamed for _, blamed in units_of(self._program) if blamed in self._found)
        # A loop gives the same culprit many times. Two layers that share a line are two culprits.
        distinct = {(*map(id, op.layers[-1:]), c): c for op in in_order for c in self._found[op]}
        culprits = list(distinct.values()) or self._hooks(judgement.result.findings)
        return Blamed(culprits, self._by_depth(first) if first else [])

    def _hooks(self, findings: list[Finding]) -> list[Culprit]:
        if not findings:
            return []
        return hooks_that_change(self._twin, self._showing_a_clip(findings[0]), findings[0].cause)

    def _readings(self, judgement: Judgement) -> Iterator[Imbalances]:
        """Readings of the ledger, of which each is needed only if the ones before named nothing."""
        twin, findings = self._twin, judgement.result.findings
        if not findings or findings[0].cause == "non_finite":  # float64 may not overflow
            yield measure_imbalances(twin.in_own_types(), self._traced.vector.joined(), None)
        if not findings:
            return
        # Entries on kinks stay still. To move padding would flip its mask, and then every op behind
        # that would show an imbalance.
        on_kinks, analytic = Flags(), self._traced.analytic
        assert analytic is not None
        for outcome in judgement.outcomes:
            if outcome.left_out.entries is not None:
                on_kinks.add(twin.inputs.blocks[outcome.block.position], outcome.left_out.entries)
        # The cotangent has the size and sign that showed the fault, which a clip may depend on.
        cotangent = self._cotangent(findings[0].upstream)
        tangent = balanced_tangent(analytic, on_kinks, self._rng)
        yield measure_imbalances(twin, cotangent, tangent)
        cotangent = self._showing_a_clip(findings[0])
        tangent = balanced_tangent(analytic, Flags(), self._rng)
        try:
            imbalances = measure_imbalances(twin.op_by_op(), cotangent, tangent)
        except ArithmeticError:  # a function with a tensor list cannot be differenced op by op
            return
        yield imbalances

    def _showing_a_clip(self, finding: Finding) -> Array:
        not_linear = finding.cause == "upstream"
        return self._cotangent(limits.LARGE_COTANGENT if not_linear else finding.upstream)

    def _cotangent(self, size: float) -> Array:
        weights = signed_weights(self._rng, self._twin.outputs.size)
        weights = weights * self._rng.uniform(0.75, 1, weights.size)  # so that no two cancel
        return np.asarray((weights if weights.size > 1 else abs(weights)) * size)

    def _check_suspect(self, op: Op, blamed: Op, imbalances: Imbalances) -> None:
        if op.has(Trait.LOOPS):  # the culprit is an op inside it
            return
        if op in self._checked or blamed in self._found:
            return
        # Within a layer, an op that a loop runs many times needs to fail only once.
        line = as_written(op) if op.layers else op
        if not self._by_line.get(line):
            self._by_line[line] = self._as_culprits(op, blamed, imbalances)
        if imbalances.largest_term:  # a reading with no tangents leaves it to the next one
            self._checked.add(op)
        if culprits := self._by_line[line]:
            self._found[blamed] = culprits

    def _as_culprits(self, op: Op, blamed: Op, imbalances: Imbalances) -> list[Culprit]:
        if imbalances.is_significant(op) and (inner := self._rules_inside(op)):
            return inner  # which spares the check of a whole solver
        if op in imbalances.of and imbalances.of[op].not_finite:
            why = "the gradient first stops being finite here"
            return [naming.of_op(self._call, blamed, "non_finite", why)]
        result = self._alone(op, self._options.plain)
        if result is not None and result.findings:
            if result.findings[0].cause == "error" and not self._whole_raised:
                # Alone, every input gets a tangent. A rule may refuse one that the call stops.
                self._not_runnable.append(op)
                return self._rules_inside(op)
            return self._rules_inside(op) or [naming.of_result(self._call, op, blamed, result)]
        if op not in imbalances.idle and self._captures_a_tensor(op):
            why = "it uses a tensor that is not among its arguments, which so gets no gradient"
            return [naming.of_op(self._call, op, "missing", why)]
        return []

    def _rules_inside(self, op: Op) -> list[Culprit]:
        return self._hidden_rules if op.has(Trait.HOLDS_RULES) else []

    @cached_property
    def _hidden_rules(self) -> list[Culprit]:
        return wrong_hidden_rules(self._traced.real.engine.function, self._options.plain)

    def _alone(self, op: Op, options: Options) -> Result | None:
        inputs, floats = [self._inputs[k] for k in op.inputs], self._program.floats(op.inputs)
        varying, used = [k in floats for k in op.inputs], [k in self._used for k in op.outputs]
        if (result := judge_alone(self._call, op, inputs, varying, used, options)) is None:
            self._not_runnable.append(op)
        return result

    def _captures_a_tensor(self, op: Op) -> bool:
        """Whether a custom gradient's body reads a tensor that is no argument and no variable."""
        if op.kind != Kind.CUSTOM_GRADIENT:
            return False
        body, leaves = list(flatten(op.body)), self._traced.real.engine.leaves
        known = {*op.inputs, *(k for inner in body for k in inner.outputs)}
        outer = self._program.floats(k for inner in body for k in inner.inputs if k not in known)
        positions = map(self._program.leaves.get, outer)
        return any(k is None or leaves[k].variable is None for k in positions)

    def _check_every_op(self, options: Options) -> None:
        """The ledger cannot show a fault of forward mode or of a backend, so each op is tried."""
        first_of_each_line = {as_written(op): op for op, _ in reversed(units_of(self._program))}
        self._inputs = self._traced.real_inputs(first_of_each_line.values())
        for op in first_of_each_line.values():
            if op.has(Trait.EXACT | Trait.LOOPS) and not op.has(Trait.STOPS):
                continue
            result = self._alone(op, options)
            if result is not None and result.findings and self._alone(op, options.plain):
                self._found[op] = [naming.of_result(self._call, op, op, result)]

    def why_none(self) -> str:
        """Why no op was named."""
        for op, _ in units_of(self._program):
            if closed := naming.why_closed(self._call, op):
                return f"'{op.name}' could not be opened, as {closed}"
        if not self._traced.proof.same_path:
            return "Python control flow hides some of its ops"
        if self._not_runnable:
            return f"'{self._not_runnable[0].name}' could not be run alone"
        return "no op that was judged alone is wrong"

    def _by_depth(self, imbalances: Imbalances) -> list[dict[str, Any]]:
        """A row for each layer, for the picture in a report."""
        rows: list[dict[str, Any]] = []
        for op, error in imbalances.accumulated():
            name = naming.path_of(self._call, op) or op.name
            if not rows or rows[-1]["name"] != name:
                rows.append({"name": name, "culprit": False, "error": error})
            rows[-1]["culprit"] |= op in self._found
        stride = len(rows) // _MOST_LAYERS + 1
        return [row for k, row in enumerate(rows) if row["culprit"] or not k % stride]
