"""Names a custom rule that is right in a plain call, and wrong in the way that a model uses it.

A suspect is checked alone, which takes it out of its context: it is then called once, and gets a
contiguous cotangent. So where that names nothing, each rule is tried alone in the contexts that the
recording shows it to have met.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from gradcheck import counting
from gradcheck.calls.alone import bound_alone
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.situations import Setup
from gradcheck.counting import Stage
from gradcheck.explain import naming
from gradcheck.numerics.sampling import random_like
from gradcheck.pipeline.contexts import first_failure
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.pipeline.single_ops import EVERYTHING, judge_alone
from gradcheck.pipeline.unwritten import UNWRITTEN
from gradcheck.program.program import Kind, Op, RuleCall, Trait, walk
from gradcheck.results.result import Culprit, Finding


def rules_wrong_in_use(call: Call, worst: Finding, options: Options) -> list[Culprit]:
    engine, cotangents = (
        Engine(call),
        random_like(call.outputs, np.random.default_rng(options.seed)),
    )
    try:
        with repeating_draws(call):
            recording = engine.record(engine.point, cotangents, EVERYTHING)
    except engine.kernels.cannot_run():
        return []
    ops = list(walk(recording.program.body))
    uses, culprits = defaultdict[tuple[str, str | None], list[Op]](list), []
    for op in ops:
        if op.kind == Kind.CUSTOM_GRADIENT and recording.program.floats(op.inputs):
            uses[op.name, op.source].append(op)
    for calls in uses.values():
        rules = [[rule for rule in ops if rule.rule_of in op.outputs] for op in calls]
        if worst.cause == UNWRITTEN:  # it may depend on the shapes, as a last, partial block does
            shapes = {
                tuple(recording.program.values[k].shape for k in op.inputs): op for op in calls
            }
            found = (_unwritten(call, recording.call_of(op), options) for op in shapes.values())
        else:
            met = _contexts_met(calls, rules) | {worst.mode}
            found = (_in_contexts(call, recording.call_of(op), met, options) for op in calls[:1])
        culprits += next(filter(None, found), [])
    return culprits


def _contexts_met(calls: list[Op], rules: list[list[Op]]) -> set[str]:
    """`rules` has the runs of the backward pass of each call."""
    tests = {
        "reuse": len(calls) > 1,
        "second_backward": any(len(runs) > 1 for runs in rules),
        "strided_inputs": any(op.has(Trait.STRIDED) for op in calls),
        "strided_upstream": any(rule.has(Trait.STRIDED) for runs in rules for rule in runs),
    }
    return {context for context, is_met in tests.items() if is_met}


def _unwritten(call: Call, rule: RuleCall, options: Options) -> list[Culprit]:
    result = judge_alone(call, *rule, [True] * len(rule.op.outputs), options.plain)
    findings = result.findings if result is not None else []
    unwritten = [finding for finding in findings if finding.cause == UNWRITTEN]
    return [naming.of_op(call, rule.op, UNWRITTEN, each.explanation) for each in unwritten[:1]]


@counting.stage(Stage.OP_ALONE)
def _in_contexts(
    call: Call, rule: RuleCall, met: Collection[str], options: Options
) -> list[Culprit]:
    contexts = {name: ways for name, ways in call.framework.contexts.ways.items() if name in met}
    if not contexts:
        return []
    try:
        with bound_alone(call, *rule, [True] * len(rule.op.outputs)) as alone:
            setup = Setup(alone, np.random.default_rng(options.seed))
            for context, ways in contexts.items():
                if (result := first_failure(setup, context, ways)) is not None:
                    worst = result.findings[0]
                    why = f"it is wrong only as it is used here: {worst.remark}"
                    return [naming.of_op(call, rule.op, worst.cause, why)]
    except call.framework.kernels.cannot_run():
        pass
    return []
