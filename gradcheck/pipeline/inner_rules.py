"""Looks for the culprit among the rules that run inside another rule.

A solver has a rule of its own, which runs the rules in the function that it is given. If one of
those is wrong, the solver fails too, but to name the solver would lead nowhere.
"""

from __future__ import annotations

from gradcheck.calls.call import BoundFunction
from gradcheck.calls.cuts import Cut
from gradcheck.calls.engine import Engine
from gradcheck.explain import naming
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.orders import repeating_draws
from gradcheck.pipeline.single_ops import as_written, judge_alone
from gradcheck.results.result import Culprit


def wrong_hidden_rules(function: BoundFunction, options: Options) -> list[Culprit]:
    """Those that fail alone, on the values that they received, and are not in `intended`."""
    call, listed = function.root, function.names if isinstance(function, Cut) else []
    (engine := Engine(call)).wanted = []
    try:
        with repeating_draws(call):
            calls = engine.hidden_rules()
    except call.framework.kernels.cannot_run():
        return []
    found: dict[object, Culprit] = {}
    for op, inputs, varying in calls:
        if as_written(op) in found or op.name in listed or not any(varying):
            continue
        result = judge_alone(call, op, inputs, varying, [True] * len(op.outputs), options)
        if result is not None and result.findings:
            found[as_written(op)] = naming.of_result(call, op, op, result)
    return list(found.values())
