"""Judges a bound call: each order and mode, against its slope or a reference."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradcheck import clock, memory
from gradcheck.announcing import out_of_time
from gradcheck.calls.call import Call, Function
from gradcheck.calls.counterparts import as_reference
from gradcheck.calls.cuts import without_intended, without_own_surrogates
from gradcheck.calls.engine import Derivative, Engine
from gradcheck.checks.derivative import Judgement, Options, Reference, judge_derivative
from gradcheck.checks.verdicts import SURROGATE_HINT, merge, not_finite_on_kink
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, epsilon, norm
from gradcheck.reproduce.script import reproduction
from gradcheck.result import Result, Verdict, amended, with_script
from gradcheck.text import short

_SHARED = "the reference has this fault too, so it was judged by its slope"


@dataclass
class Judged:
    """One derivative's judgement, with the function that it is of."""

    function: Function
    judgement: Judgement


@contextmanager
def repeating_draws(call: Call, backend: str = "eager") -> Iterator[None]:
    before = call.draws
    call.draws = (before or call.framework.new_draws()) if backend == "eager" else None
    try:
        yield
    finally:
        call.draws = before
        call.state.restore()


def require_room(call: Call, passes: int = 1) -> None:
    """Raises before the costly part of a check that will not fit into memory."""
    weights, inputs = [
        sum(v.value.size for v in call.leaves if v.kind == kind) for kind in ("weight", "input")
    ]
    memory.require_room(
        call.watch, weights, inputs, sum(y.size for y in call.outputs), passes, call.batch_size
    )


def judge_call(
    call: Call, reference: Any, intended: Any, options: Options
) -> tuple[Result, Judged | None]:
    """The result, and the derivative that decided it."""
    __tracebackhide__ = True
    require_room(call, options.order)
    if intended and reference is None:
        return _with_intended(call, intended, options)
    if reference is None:
        judged = _climb(call, None, options)
        return _merged(judged)
    with as_reference(call, reference) as (other, by_slope):
        result, decided = _against(call, other, by_slope, intended, options)
    call.evaluations += other.evaluations
    return result, decided


def _merged(judged: list[Judged]) -> tuple[Result, Judged | None]:
    results = [each.judgement.result for each in judged]
    failed = [each for each in judged if each.judgement.result.findings]
    doubtful = [each for each in judged if not each.judgement.result]
    return merge(results), next(iter(failed or doubtful or judged), None)


def _with_intended(call: Call, intended: Any, options: Options) -> tuple[Result, Judged | None]:
    """Steps are cut out of an eager run. A compiled one must then give the eager gradient."""
    __tracebackhide__ = True
    cut = without_intended(call, intended)
    judged = _climb(cut, None, replace(options, backend="eager"))
    if options.backend != "eager" and not any(each.judgement.result.findings for each in judged):
        judged += _climb(call, (call, False), options)
    result, decided = _merged(judged)
    added = {leaf.name for leaf in cut.added}
    names = list(dict.fromkeys(site.names[0] for site in cut.sites))
    own = {name: [n for n in getattr(result, name) if n not in added] for name in ("right", "zero")}
    return amended(result, **own, intended=names), decided


def _against(
    call: Call, reference: Call, by_slope: bool, intended: Any, options: Options
) -> tuple[Result, Judged | None]:
    """Nothing is compared with itself: what the reference shares with the call, or leaves out of
    it, is judged by its slope."""
    __tracebackhide__ = True
    leaves, read = call.leaves, {id(leaf) for leaf in reference.weights}
    pairs = list(zip(leaves, reference.leaves, strict=True))
    unread = [own for own, other in pairs if other.argument is None and id(other) not in read]
    judged, names = list[Judged](), list[str]()
    try:
        call.leaves = [own for own, _ in pairs if own not in unread]
        reference.leaves = [other for own, other in pairs if own not in unread]
        if call.leaves:
            judged += _climb(call, (reference, by_slope), options)
        if call.leaves and not by_slope and not _have_failed(judged):
            broken = any(s.is_broken for each in judged if (s := each.judgement.subject))
            judged += _shared_faults(call, reference, intended, options, broken)
        call.leaves = unread
        if unread and not _have_failed(judged):
            rest, decided = judge_call(call, None, intended, options)
            judged.append(Judged(decided.function if decided else call, Judgement(rest)))
    finally:
        call.leaves = leaves
    if intended:
        names = list(dict.fromkeys(p.names[0] for p in without_intended(call, intended).sites))
    result, decided = _merged(judged)
    notes = [note for note in result.notes if note != SURROGATE_HINT] + _gap_in_values(
        call, reference
    )
    return amended(result, notes=notes, intended=names), decided


def _have_failed(judged: list[Judged]) -> bool:
    return any(each.judgement.result.findings for each in judged)


def _shared_faults(
    call: Call, reference: Call, intended: Any, options: Options, broken: bool
) -> list[Judged]:
    """A NaN of the reference's is the call's too only if its own gradient is `broken`."""
    cut = without_own_surrogates(reference, call, intended)
    own = replace(options, backend="eager", modes=("reverse",))
    names = {
        other.name: leaf.name for leaf, other in zip(call.leaves, reference.leaves, strict=True)
    }
    judged = _climb(cut, None, own)
    for each in judged:
        result = each.judgement.result
        shared = (f for f in result.findings if broken or f.cause != "non_finite")
        findings = [replace(f, input=names.get(f.input, f.input), remark=_SHARED) for f in shared]
        each.judgement.result = amended(result, findings=findings, right=[], zero=[])
    return [each for each in judged if each.judgement.result.findings]


def _gap_in_values(call: Call, reference: Call) -> list[str]:
    for name, own, other in zip(call.output_names, call.outputs, reference.outputs, strict=True):
        one, two = (
            np.nan_to_num(np.ravel(y).astype(complex), posinf=0, neginf=0) for y in (own, other)
        )
        gap, size = norm(np.abs(one - two)), max(norm(np.abs(one)), norm(np.abs(two)))
        rounding = limits.rounding_of_a_run(max(map(epsilon, (own.dtype, other.dtype))))
        if gap > max(rounding, limits.ALLOWANCE_32) * size:
            return [
                f"the reference's values differ: '{name}' by {short(gap / size, 1)} of its size"
            ]
    return []


def _climb(
    function: Function, reference: tuple[Function, bool] | None, options: Options
) -> list[Judged]:
    """Each order is the same check on the derivative of the last, in each mode over each mode."""
    judged: list[Judged] = []
    level = [(function, reference, "")]
    try:
        with repeating_draws(function.root, options.backend):
            if reference and reference[0].root.framework is function.root.framework:
                reference[0].root.draws = function.root.draws
            for order in range(1, options.order + 1):
                below, level = level, []
                for own, other, inner in below:
                    modes = modes_over(function.root, inner, options.modes)
                    here = [_judge(own, other, mode, inner, options) for mode in modes]
                    judged += here
                    for mode in modes if order < options.order else ():
                        how = mode, options.backend, options.seed, _kinks(own, here)
                        # A reference that is differenced has no derivative to differentiate.
                        above = (
                            (Derivative(other[0], *how), False) if other and not other[1] else None
                        )
                        level.append((Derivative(own, *how), above, f" over {mode}{inner}"))
                if any(_rules_out_next_order(each.judgement.result) for each in judged):
                    break
    except clock.OutOfTime:
        done = f"only {len(judged)} of the orders and modes were compared"
        judged.append(Judged(function, Judgement(out_of_time(done) if judged else out_of_time())))
    return judged


def modes_over(call: Call, inner: str, modes: tuple[str, ...]) -> tuple[str, ...]:
    if call.framework.nests_forward_mode or "forward" not in inner or "forward" not in modes:
        return modes
    note = f"{call.framework.title} cannot nest forward mode, so reverse mode was taken over it"
    call.notes += [note] * (note not in call.notes)
    return ("reverse",)


def _judge(
    function: Function, other: tuple[Function, bool] | None, mode: str, inner: str, options: Options
) -> Judged:
    engine = Engine(function, options.backend, mode)
    reference = other and Reference(Engine(other[0]), other[1])
    judgement = judge_derivative(engine, reference, mode + inner, options)
    result, subject = judgement.result, judgement.subject
    if other is not None:
        findings = [replace(f, labels=("autodiff", "reference")) for f in result.findings]
        result = amended(result, findings=findings)
    if result.findings and subject is not None:
        finding = result.findings[0]
        fault = next((o.fault for o in judgement.outcomes if o.block.name == finding.input), None)
        upstream = None if fault is None else subject.real.outputs.unpack(fault.cotangent)
        result = with_script(
            result, functools.partial(reproduction, engine, finding, upstream, other)
        )
    judgement.result = result
    return Judged(function, judgement)


def _kinks(function: Function, judged: list[Judged]) -> list[Array]:
    """For each input, flags on the entries that have no derivative."""
    flags = {leaf.name: np.zeros(leaf.value.shape, bool) for leaf in function.leaves}
    for outcome in (outcome for each in judged for outcome in each.judgement.outcomes):
        if outcome.skipped is not None and outcome.obstacle != "noise":
            flags[outcome.block.name] |= outcome.block.entries(outcome.skipped)
    return list(flags.values())


def _rules_out_next_order(result: Result) -> bool:
    # Zero times infinity would spread NaN from a kink to entries that are smooth.
    stops = result.reason_code in ("non_finite", "random", "time") or not_finite_on_kink(result)
    return stops or result.verdict == Verdict.FAIL
