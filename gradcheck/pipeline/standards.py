"""Decides what each part of a call is judged against: its slope, or a reference.

By default the standard is the slope. The ops in `intended` are cut out first. With a `reference`,
nothing is compared with itself: a rule that both functions run, or a weight that the reference does
not read, is still judged by its slope.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcheck.calls.call import Call
from gradcheck.calls.counterparts import as_reference
from gradcheck.calls.cuts import to_cut, without_intended, without_own_surrogates
from gradcheck.calls.engine import Engine
from gradcheck.pipeline.conclusion import SURROGATE_HINT
from gradcheck.pipeline.listed_rules import faults_of_listed_rules
from gradcheck.pipeline.options import Judgement, Options, Reference
from gradcheck.pipeline.orders import combined, judge_orders
from gradcheck.pipeline.reference_values import values_against
from gradcheck.results.merging import merge
from gradcheck.results.result import amended

_SHARED = "the reference has this fault too, so it was judged by its slope"


def against_slope(call: Call, intended: Any, options: Options) -> Judgement:
    """Judges every order and mode of a call, with the `intended` ops taken at their word."""
    __tracebackhide__ = True
    call.require_room(options.order)
    if not to_cut(call, intended):
        return combined(judge_orders(call, None, options))
    # Ops can be cut only out of an eager run. A compiled run must then give the eager gradient.
    cut = without_intended(call, intended)
    judgements = judge_orders(cut, None, replace(options, backend="eager"))
    if all(each.result for each in judgements):
        judgements += faults_of_listed_rules(cut, options)
    if options.backend != "eager" and not _have_failed(judgements):
        judgements += judge_orders(call, Reference(Engine(call)), options)
    judgement, added = combined(judgements), {leaf.name for leaf in cut.added}
    right = [name for name in judgement.result.right if name not in added]
    zero = [name for name in judgement.result.zero if name not in added]
    result = amended(judgement.result, right=right, zero=zero, intended=cut.names)
    return replace(judgement, result=result)


def against_reference(call: Call, reference: Any, intended: Any, options: Options) -> Judgement:
    """The same, with the gradient of the function `reference` as the standard."""
    __tracebackhide__ = True
    call.require_room(options.order)
    with as_reference(call, reference) as (other, in_numpy):
        judgement = combined(_judge_parts(call, other, in_numpy, intended, options))
        cut = without_intended(call, intended) if to_cut(call, intended) else None
        result = judgement.result
        gap = values_against(judgement, other, options) if options.compare_values else None
        if gap is not None:
            result = merge([gap, result])
    call.evaluations += other.evaluations
    notes = [note for note in result.notes if note != SURROGATE_HINT]
    result = amended(result, notes=notes, intended=cut.names if cut else [])
    is_whole = judgement.engine.function is call
    return replace(
        judgement, result=result, has_a_reference=is_whole, cut=cut if is_whole else None
    )


def _judge_parts(
    call: Call, reference: Call, in_numpy: bool, intended: Any, options: Options
) -> list[Judgement]:
    __tracebackhide__ = True
    leaves, read = call.leaves, {id(leaf) for leaf in reference.weights}
    pairs = list(zip(leaves, reference.leaves, strict=True))
    unread = [own for own, other in pairs if other.argument is None and id(other) not in read]
    judgements = list[Judgement]()
    try:
        call.leaves = [own for own, _ in pairs if own not in unread]
        reference.leaves = [other for own, other in pairs if own not in unread]
        if call.leaves:
            judgements += judge_orders(call, Reference(Engine(reference), in_numpy), options)
        if not all(each.by_slope for each in judgements) and not _have_failed(judgements):
            finite = all(each.traced.derivative_is_finite for each in judgements if each.traced)
            judgements += _shared_faults(call, reference, intended, options, finite)
        call.leaves = unread
        if unread and not _have_failed(judgements):
            rest = against_slope(call, intended, options)
            # Its recording has only some of the leaves, so `blame` must make one of its own.
            judgements.append(Judgement(rest.result, rest.engine))
    finally:
        call.leaves = leaves
    return judgements


def _have_failed(judgements: list[Judgement]) -> bool:
    return any(each.result.findings for each in judgements)


def _shared_faults(
    call: Call, reference: Call, intended: Any, options: Options, finite: bool
) -> list[Judgement]:
    """Judges the reference by its slope, apart from the stops and rules that it alone has.

    A fault that is left is one that the call has too. The exception is a NaN, if the call's own
    gradient is `finite`.
    """
    cut = without_own_surrogates(reference, call, intended)
    pairs = zip(call.leaves, reference.leaves, strict=True)
    names, failed = {other.name: own.name for own, other in pairs}, []
    for each in judge_orders(cut, None, replace(options, backend="eager", modes=("reverse",))):
        shared = [f for f in each.result.findings if not (finite and f.cause == "non_finite")]
        if findings := [
            replace(f, input=names.get(f.input, f.input), remark=_SHARED) for f in shared
        ]:
            result = amended(each.result, findings=findings, right=[], zero=[])
            failed.append(replace(each, result=result))
    return failed
