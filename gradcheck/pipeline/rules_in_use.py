"""Names a custom rule that is right in a plain call, and wrong in the way that a model uses it.

A suspect is checked alone, which takes it out of its context: it is then called once, and gets a
contiguous cotangent. So where that names nothing, each rule is tried alone in the contexts that the
model is seen to have.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from gradcheck import counting
from gradcheck.calls.alone import bound_alone
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.situations import Setup
from gradcheck.counting import Stage
from gradcheck.explain import naming
from gradcheck.fatal import passing_over
from gradcheck.numerics.sampling import random_like
from gradcheck.pipeline.contexts import first_failure
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.pipeline.single_ops import EVERYTHING, judge_alone
from gradcheck.pipeline.unwritten import UNWRITTEN
from gradcheck.program.program import Kind, Op, Recording, RuleCall, Trait, walk
from gradcheck.results.result import Culprit, Finding


@dataclass
class _Use:
    """How a model uses one rule."""

    calls: list[RuleCall] = field(default_factory=list)
    contexts: set[str] = field(default_factory=set)


def rules_wrong_in_use(call: Call, worst: Finding, options: Options) -> list[Culprit]:
    culprits = list[Culprit]()
    for use in _uses(call, options.seed):
        if worst.cause == UNWRITTEN:
            culprits += _leaving_memory_unwritten(call, use.calls, options)
        else:
            culprits += _wrong_in(use.contexts | {worst.mode}, call, use.calls[0], options)
    return culprits


def _uses(call: Call, seed: int) -> Iterable[_Use]:
    engine, cotangents = Engine(call), random_like(call.outputs, np.random.default_rng(seed))
    with passing_over(engine.kernels.cannot_run), repeating_draws(call):
        return _recorded_uses(engine.record(engine.point, cotangents, EVERYTHING))
    # JAX cannot record a rule that keeps a value in Python, where two calls may share it.
    uses = defaultdict[object, _Use](_Use)
    with passing_over(engine.kernels.cannot_run), repeating_draws(call):
        for rule in engine.hidden_rules():
            (use := uses[rule.op.name, rule.op.source]).calls.append(rule)
            if rule.inputs is not use.calls[0].inputs:
                use.contexts.add("reuse")
    return uses.values()


def _recorded_uses(recording: Recording) -> Iterable[_Use]:
    program, uses = recording.program, defaultdict[object, _Use](_Use)
    runs = defaultdict[Op | None, list[Op]](list)  # of the backward pass of each call
    for op in (op for op in walk(program.body) if op.kind == Kind.RULE):
        runs[program.owners.get(op.rule_of)].append(op)
    for op in walk(program.body):
        if op.kind != Kind.CUSTOM_GRADIENT or not program.floats(op.inputs):
            continue
        (use := uses[op.name, op.source]).calls.append(recording.call_of(op))
        tests = {
            "reuse": len(use.calls) > 1,
            "second_backward": len(runs[op]) > 1,
            "strided_inputs": op.has(Trait.STRIDED),
            "strided_upstream": any(rule.has(Trait.STRIDED) for rule in runs[op]),
        }
        use.contexts.update(context for context, is_met in tests.items() if is_met)
    return uses.values()


def _leaving_memory_unwritten(call: Call, rules: list[RuleCall], options: Options) -> list[Culprit]:
    """That may depend on the shapes, as a last, partial block does."""
    for rule in {tuple(tuple(x.shape) for x in each.inputs): each for each in rules}.values():
        result = judge_alone(call, *rule, [True] * len(rule.op.outputs), options.plain)
        for finding in result.findings if result is not None else ():
            if finding.cause == UNWRITTEN:
                return [naming.of_op(call, rule.op, UNWRITTEN, finding.explanation)]
    return []


@counting.stage(Stage.OP_ALONE)
def _wrong_in(met: Collection[str], call: Call, rule: RuleCall, options: Options) -> list[Culprit]:
    contexts = {name: ways for name, ways in call.framework.contexts.ways.items() if name in met}
    if not contexts:
        return []
    every = [True] * len(rule.op.outputs)
    with passing_over(call.framework.kernels.cannot_run), bound_alone(call, *rule, every) as alone:
        setup = Setup(alone, np.random.default_rng(options.seed))
        for context, ways in contexts.items():
            if (result := first_failure(setup, context, ways)) is not None:
                worst = result.findings[0]
                why = f"it is wrong only as it is used here: {worst.remark}"
                return [naming.of_op(call, rule.op, worst.cause, why)]
    return []
