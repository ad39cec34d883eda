"""What `blame` names when the call as it was given differs from the run that was judged."""

from __future__ import annotations

from contextlib import suppress

from gradcheck import counting
from gradcheck.calls.alone import bound_alone
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.clock import OutOfTime
from gradcheck.counting import Stage
from gradcheck.explain import naming
from gradcheck.pipeline.as_given import compare_with_given
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.rules_in_use import rules_wrong_in_use
from gradcheck.pipeline.single_ops import as_written, traced_with_sources
from gradcheck.program.program import Kind, Op, walk
from gradcheck.results.result import Culprit, Result, Verdict
from gradcheck.twin.traced import TracedFunction


@counting.stage(Stage.BLAME)
def culprits_of_departure(
    judgement: Judgement, departure: Result, options: Options
) -> list[Culprit]:
    """The custom gradients that show the same departure alone, or else the whole."""
    call, worst, culprits = judgement.engine.function.root, departure.findings[0], list[Culprit]()
    with suppress(OutOfTime):  # a verdict stands without its explanation
        if worst.cause != "value":
            culprits = rules_wrong_in_use(call, worst, options)
        traced = traced_with_sources(judgement, options.seed) if worst.cause == "value" else None
        if traced is not None and traced.program is not None and traced.has_sources:
            rules = (op for op in walk(traced.program.body) if op.kind == Kind.CUSTOM_GRADIENT)
            for op in {as_written(op): op for op in rules}.values():
                if _changes_its_value(call, traced, op, options):
                    culprits.append(naming.of_op(call, op, "value", worst.explanation))
    return culprits or [naming.of_whole(call, worst.cause, worst.remark or worst.explanation)]


@counting.stage(Stage.OP_ALONE)
def _changes_its_value(call: Call, traced: TracedFunction, op: Op, options: Options) -> bool:
    assert traced.program is not None
    floats = traced.program.floats(op.inputs)
    inputs, varying = [traced.tensors[k] for k in op.inputs], [k in floats for k in op.inputs]
    try:
        with bound_alone(call, op, inputs, varying, [True] * len(op.outputs)) as alone:
            unjudged = Judgement(Result(verdict=Verdict.PASS), Engine(alone))
            departure = compare_with_given(alone, unjudged, options)
    except call.framework.kernels.cannot_run():
        return False
    return departure is not None and any(f.cause == "value" for f in departure.findings)
