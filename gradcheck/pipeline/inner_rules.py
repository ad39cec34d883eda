"""Looks for the culprit among the rules that run inside another rule.

A solver has a rule of its own, which runs the rules in the function that it is given. If one of
those is wrong, the solver fails too, but to name the solver would lead nowhere.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.cuts import Cut
from gradcheck.calls.engine import Engine
from gradcheck.calls.source_lines import is_installed
from gradcheck.explain import naming
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.pipeline.single_ops import as_written, judge_alone
from gradcheck.program.program import Kind, Op, RuleCall, walk
from gradcheck.results.result import Culprit
from gradcheck.twin.traced import TracedFunction


def wrong_rules_in(outer: Op, traced: TracedFunction, options: Options) -> list[Culprit]:
    """Among the user's rules that were recorded inside a custom gradient."""
    function, lines = traced.real.engine.function, dict[object, list[Op]]()
    for op in walk(outer.body):
        if op.kind == Kind.CUSTOM_GRADIENT and not is_installed(op.source):
            lines.setdefault(as_written(op), []).append(op)
    ops = [op for alike in lines.values() for op in dict.fromkeys([alike[-1], alike[0]])]
    inputs, program = traced.real_inputs(ops), traced.program
    assert program is not None
    calls = (
        RuleCall(op, [inputs[k] for k in op.inputs], [bool(program.floats([k])) for k in op.inputs])
        for op in ops
    )
    found = _failing_alone(function.root, calls, options)
    # The user's own rule around a surrogate was written to replace that.
    return [culprit for culprit in found if is_installed(outer.source) or not culprit.intended]


def wrong_hidden_rules(function: BoundFunction, options: Options) -> list[Culprit]:
    """Among the user's rules that the framework has to look for, as no recording shows them."""
    call, listed = function.root, function.names if isinstance(function, Cut) else []
    try:
        with repeating_draws(call):
            calls = Engine(call).hidden_rules()
    except call.framework.kernels.cannot_run:
        return []
    return _failing_alone(call, (each for each in calls if each.op.name not in listed), options)


def _failing_alone(call: Call, calls: Iterable[RuleCall], options: Options) -> list[Culprit]:
    found: dict[object, Culprit] = {}
    for op, inputs, varying in calls:
        if as_written(op) in found or not any(varying):
            continue
        result = judge_alone(call, op, inputs, varying, [True] * len(op.outputs), options)
        if result is not None and result.findings:
            found[as_written(op)] = naming.of_result(call, op, op, result)
    return list(found.values())
