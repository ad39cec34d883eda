"""Judges the custom rules that a passing check did not exercise.

A rule that got a cotangent of zeros, as behind a head that starts at zero, gives zeros whether it
is right or wrong. It would show its fault only once training has begun, so it is judged alone. So
is a rule beside a solver, which was spared the huge cotangent that shows a clip.
"""

from __future__ import annotations

from dataclasses import replace

from gradcheck.clock import OutOfTime
from gradcheck.explain import naming
from gradcheck.numerics import thresholds as limits
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.single_ops import as_written, judge_alone, traced_with_sources
from gradcheck.program.program import RuleCall
from gradcheck.results.inconclusive import out_of_time
from gradcheck.results.merging import merge
from gradcheck.results.result import Culprit, Result, amended, with_script

_ALONE = "this call does not exercise the rule in full, so it was judged alone, on its own input"


def with_idle_rules_judged(judgement: Judgement, options: Options) -> Result:
    """The passing result, or a failure if one of those rules is wrong."""
    call, others, culprits = judgement.engine.function.root, list[Result](), list[Culprit]()
    rules = _idle_rules(judgement, options.seed)
    try:
        for op, inputs, varying in rules:
            alone = judge_alone(call, op, inputs, varying, [True] * len(op.outputs), options.plain)
            if alone is not None and alone.findings:
                culprits.append(naming.of_result(call, op, op, alone))
                finding = replace(alone.findings[0], input=f"input({op.name})", remark=_ALONE)
                failure = amended(alone, findings=[finding], right=[], zero=[])
                others.append(with_script(failure, None))
    except OutOfTime:
        others.append(out_of_time("a custom rule that this call does not exercise was not judged"))
    if not others:
        return judgement.result
    return amended(merge([judgement.result, *others]), culprits=culprits)


def _idle_rules(judgement: Judgement, seed: int) -> list[RuleCall]:
    traced = judgement.traced
    if traced is None or traced.real.forward_mode or traced.program is None:
        return []
    if traced.saw_graphs and traced.has_zero_gradient and traced.has_custom_rules:
        traced = traced_with_sources(judgement, seed)  # a graph does not show its rules
    rules = list(traced.idle_rules) if traced else []
    if len(rules) <= limits.MOST_IDLE_RULES:
        return rules
    first_of_each_line = {as_written(rule.op): rule for rule in reversed(rules)}
    return list(reversed(first_of_each_line.values()))
