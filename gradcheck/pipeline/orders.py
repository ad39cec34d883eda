"""Runs the pipeline for each order and mode that was asked for.

A higher order is the same check on the derivative below, taken as a function of its own. With two
modes there are two derivatives of the first order, four of the second, and so on.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from gradcheck import clock
from gradcheck.calls.call import BoundFunction, Call
from gradcheck.calls.engine import Derivative, Engine
from gradcheck.errors import UsageError
from gradcheck.frameworks.engine import Keep
from gradcheck.judge.outcome import Obstacle
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array
from gradcheck.pipeline.derivative import judge_derivative
from gradcheck.pipeline.options import Judgement, Options, Reference
from gradcheck.reproduce.script import reproduction
from gradcheck.results.inconclusive import out_of_time
from gradcheck.results.merging import merge
from gradcheck.results.result import Condition, Result, Verdict, amended, met, with_script


def judge_orders(
    function: BoundFunction, reference: Reference | None, options: Options
) -> list[Judgement]:
    """A judgement for each derivative, from the first order up, until one rules out the next."""
    call, judgements = function.root, list[Judgement]()
    level = [(function, reference)]
    try:
        with repeating_draws(call, options.backend):
            if reference and reference.engine.framework is call.framework:
                reference.engine.function.root.draws = call.draws
            for order in range(1, options.order + 1):
                below, level = level, []
                for own, other in below:
                    modes = modes_over(own, options.modes)
                    here = [_judge(own, mode, other, options) for mode in modes]
                    judgements += here
                    if order < options.order:
                        level += [_next_order(own, m, other, here, options) for m in modes]
                if any(_rules_out_next_order(each.result) for each in judgements):
                    break
    except clock.OutOfTime:
        done = f"only {len(judgements)} of the orders and modes were compared"
        late = out_of_time(done) if judgements else out_of_time()
        judgements.append(Judgement(late, Engine(function)))
    return judgements


def combined(judgements: Sequence[Judgement]) -> Judgement:
    """The judgement that decides the verdict, with the results of all merged into its own."""
    failed = [each for each in judgements if each.result.findings]
    doubtful = [each for each in judgements if not each.result]
    deciding = (failed or doubtful or judgements)[0]
    return replace(deciding, result=merge([each.result for each in judgements]))


def modes_over(function: BoundFunction, modes: tuple[str, ...]) -> tuple[str, ...]:
    """The modes in which a function can be differentiated, if it is itself a derivative."""
    call = function.root
    if (
        call.framework.nests_forward_mode
        or "forward" not in function.modes
        or "forward" not in modes
    ):
        return modes
    note = f"{call.framework.title} cannot nest forward mode, so reverse mode was taken over it"
    if note not in call.notes:
        call.notes.append(note)
    return ("reverse",)


@contextmanager
def repeating_draws(call: Call, backend: str = "eager") -> Iterator[None]:
    """Every eager run inside gets the same random numbers from the global streams."""
    before = call.draws
    call.draws = (before or call.framework.draws_class()) if backend == "eager" else None
    try:
        yield
    finally:
        call.draws = before
        call.state.restore()


def _judge(
    function: BoundFunction, mode: str, reference: Reference | None, options: Options
) -> Judgement:
    """One derivative. A failure gets the script that reproduces it."""
    size = sum(leaf.value.size for leaf in function.leaves)
    if options.exhaustive and size > limits.LARGEST_EXHAUSTIVE:
        raise UsageError(
            f"exhaustive=True would move {size:,} entries one by one, above the "
            f"limit of {limits.LARGEST_EXHAUSTIVE:,}: leave it out, or narrow the check with `wrt`"
        )
    engine = Engine(function, options.backend, mode)
    judgement = judge_derivative(
        engine, reference, replace(options, keep=options.keep | Keep.SHORT)
    )
    is_unresolved = judgement.result.reason_code in ("noise", "kink")
    if is_unresolved and judgement.traced and judgement.traced.was_too_long_to_record:
        judgement = judge_derivative(engine, reference, options)  # only a twin can resolve it
    result, traced = judgement.result, judgement.traced
    if not result.findings or traced is None:
        return judgement
    if reference is not None:
        findings = [replace(f, labels=("autodiff", "reference")) for f in result.findings]
        result = amended(result, findings=findings)
    worst = result.findings[0]
    fault = next((o.fault for o in judgement.outcomes if o.block.name == worst.input), None)
    cotangents = None if fault is None else traced.real.outputs.unpack(fault.cotangent)
    other = reference and (reference.engine.function, reference.by_slope)
    script = functools.partial(reproduction, engine, worst, cotangents, other)
    return replace(judgement, result=with_script(result, script))


def _next_order(
    function: BoundFunction,
    mode: str,
    reference: Reference | None,
    judgements: list[Judgement],
    options: Options,
) -> tuple[BoundFunction, Reference | None]:
    """The derivative of a function, and that of its reference, as the next ones to judge."""
    how = mode, options.backend, options.seed, _kinks(function, judgements)
    # If the reference's slope stood in for its gradient, there is no gradient to differentiate.
    if reference is None or all(each.by_slope for each in judgements):
        return Derivative(function, *how), None
    return Derivative(function, *how), Reference(
        Engine(Derivative(reference.engine.function, *how))
    )


def _kinks(function: BoundFunction, judgements: list[Judgement]) -> list[Array]:
    """For each input, flags on the entries that have no derivative."""
    flags = {leaf.name: np.zeros(leaf.value.shape, bool) for leaf in function.leaves}
    for outcome in (outcome for each in judgements for outcome in each.outcomes):
        left_out = outcome.left_out
        if left_out.entries is not None and left_out.obstacle != Obstacle.NOISE:
            flags[outcome.block.name] |= outcome.block.entries(left_out.entries)
    return list(flags.values())


def _rules_out_next_order(result: Result) -> bool:
    if result.verdict == Verdict.FAIL or result.reason_code in ("non_finite", "random", "time"):
        return True
    # Zero times infinity would spread NaN from the kink to entries that are smooth.
    return met(result, Condition.NOT_FINITE_ON_KINK)
