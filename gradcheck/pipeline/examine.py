"""From a bound call to its result: the verdict first, and then whatever follows from that."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcheck.calls.call import Call
from gradcheck.clock import OutOfTime
from gradcheck.frameworks.engine import Keep
from gradcheck.frameworks.signatures import as_list
from gradcheck.pipeline.as_given import compare_with_given
from gradcheck.pipeline.changed_values import culprits_of_departure
from gradcheck.pipeline.contexts import failure_in_usual_contexts
from gradcheck.pipeline.culprits import with_culprits
from gradcheck.pipeline.cut_off import with_integer_cuts
from gradcheck.pipeline.idle_rules import with_idle_rules_judged
from gradcheck.pipeline.options import Judgement, Options
from gradcheck.pipeline.standards import against_reference, against_slope
from gradcheck.pipeline.surrogates import samplers_behind, with_surrogates_named
from gradcheck.results.inconclusive import out_of_time
from gradcheck.results.merging import merge
from gradcheck.results.result import Result, amended


def examine(
    call: Call, reference: Any, intended: Any, options: Options, blaming: bool = False
) -> Result:
    """What `check` does with a bound call, and if `blaming` what `blame` does."""
    __tracebackhide__ = True
    if blaming:
        options = replace(options, keep=Keep.VALUES | Keep.SOURCES)
    judgement, intended = _judged(call, reference, intended, options)
    try:
        departure = compare_with_given(call, judgement, options)
        if departure is None and judgement.result:
            departure = failure_in_usual_contexts(call, judgement, options)
    except OutOfTime:
        departure = out_of_time("the call was not run as it was given")
    if departure is None or judgement.result.findings and not departure.findings:
        result = _explained(judgement, reference, intended, options, blaming)
        return with_integer_cuts(result, judgement, options, blaming)
    if (closer := _judged_as_given(call, departure, reference, intended, options)) is not None:
        return _explained(closer, reference, intended, options, blaming)
    result = merge([departure, judgement.result])
    if blaming and departure.findings:
        return amended(result, culprits=culprits_of_departure(judgement, departure, options))
    return result


def _judged(call: Call, reference: Any, intended: Any, options: Options) -> tuple[Judgement, Any]:
    """With all that was taken at its word."""
    __tracebackhide__ = True
    if reference is not None:
        return against_reference(call, reference, intended, options), intended
    judgement = against_slope(call, intended, options)
    while samplers := samplers_behind(judgement, intended):
        intended = [*as_list(intended), *samplers]
        judgement = against_slope(call, intended, options)
    return judgement, intended


def _judged_as_given(
    call: Call, departure: Result, reference: Any, intended: Any, options: Options
) -> Judgement | None:
    """A gradient that is wrong only where an input needs none can be judged in that very setting.

    That gives it a cause, a culprit and a script.
    """
    __tracebackhide__ = True
    leaves, needing = call.leaves, [leaf for leaf in call.leaves if leaf.needs_gradient]
    if not needing or needing == leaves or all(f.cause == "value" for f in departure.findings):
        return None
    call.leaves = needing
    judgement = _judged(call, reference, intended, options)[0]
    if not judgement.result.findings:
        call.leaves = leaves
        return None
    findings = [replace(f, remark=departure.findings[0].remark) for f in judgement.result.findings]
    return replace(judgement, result=amended(judgement.result, findings=findings))


def _explained(
    judgement: Judgement, reference: Any, intended: Any, options: Options, blaming: bool
) -> Result:
    if reference is not None:
        if blaming:
            return with_culprits(judgement, options)
        return judgement.result
    if judgement.result:
        return with_idle_rules_judged(judgement, options)
    if blaming:
        judgement = replace(judgement, result=with_culprits(judgement, options))
    return with_surrogates_named(judgement, intended, options)
