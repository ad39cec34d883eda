"""Runs the rules that `intended` lists.

Their values are taken at their word, and the check runs without them. But a rule that raises, or
gives NaN or the wrong shape, is of no use to anyone. So the whole call is differentiated once.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradcheck.calls.cuts import Cut, Uncut
from gradcheck.calls.defects import Defect, UnsupportedError
from gradcheck.calls.engine import Engine
from gradcheck.explain import naming
from gradcheck.frameworks.engine import Keep
from gradcheck.pipeline.conclusion import of_defects
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.program.kernels import Kernels
from gradcheck.program.program import Op, Recording, walk
from gradcheck.results.result import amended
from gradcheck.text import listing
from gradcheck.twin.record import RealRun, record

_NOT_FINITE = Defect("non_finite", "the gradient is not finite")
_REMARK = "the rest is right, so this comes from what `intended` lists"


def faults_of_listed_rules(cut: Cut, options: Options) -> list[Judgement]:
    """A failure for each mode in which the rules give no usable derivative."""
    found = []
    for mode in options.modes if cut.has_rules else ():
        engine = Engine(Uncut(cut), mode=mode)
        try:
            with repeating_draws(cut.root):
                run = record(engine, options.seed, Keep.VALUES | Keep.SOURCES)
        except UnsupportedError:  # as where a rule has no forward mode
            continue
        rule, defect = _first_unusable_rule(run.recording, engine.kernels)
        if defects := run.problem.defects or _spoiled_leaves(run, defect):
            # An op with no rule at all raises too, and no slope is measured here to excuse it.
            run.problem.defects = {
                k: replace(each, cause="error") if each.cause == "missing" else each
                for k, each in defects.items()
            }
            worst = next(iter(run.problem.defects.values()))
            rule = rule or Op(listing(cut.names), (), ())
            culprit = naming.of_op(cut.root, rule, worst.cause, worst.explanation)
            result = of_defects(run.problem, engine.label)
            findings = [replace(finding, remark=_REMARK) for finding in result.findings]
            result = amended(result, findings=findings, culprits=[culprit], notes=[])
            found.append(Judgement(result, engine))
    return found


def _spoiled_leaves(run: RealRun, defect: Defect | None) -> dict[int, Defect]:
    """By position. Where no one leaf shows the defect, the first stands for all."""
    if run.derivative_is_finite:  # a later op may hide a wrong shape, and may rightly mask a NaN
        return {0: defect} if defect is not None and defect.cause == "shape" else {}
    if run.problem.forward_mode:
        return {0: _NOT_FINITE}
    parts = run.derivative.parts()
    return {block.position: _NOT_FINITE for block, part in parts if not np.isfinite(part).all()}


def _first_unusable_rule(
    recording: Recording | None, kernels: Kernels
) -> tuple[Op | None, Defect | None]:
    """The custom gradient whose rule is the first to go wrong, and how."""
    if recording is None:
        return None, None
    owners, values = recording.program.owners, recording.program.values

    def are_finite(pairs: tuple[tuple[int, int], ...]) -> bool:
        held = (recording.tensors[k] for _, k in pairs if values[k].eps)
        return all(np.isfinite(kernels.numbers(tensor)).all() for tensor in held)

    for rule in (op for op in walk(recording.program.body) if op.rule_of in owners):
        owner = owners[rule.rule_of]
        for value, gradient in rule.input_cotangents:
            shapes = values[gradient].shape, values[value].shape
            if value in recording.program.varying and shapes[0] != shapes[1]:
                return owner, Defect("shape", "the gradient has shape {}, not {}".format(*shapes))
        if are_finite(rule.output_cotangents) and not are_finite(rule.input_cotangents):
            return owner, _NOT_FINITE
    return None, None
