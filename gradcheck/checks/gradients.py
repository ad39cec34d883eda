"""`check`: autodiff against finite differences, or against a reference's gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck import clock
from gradcheck.autodiff.backends import Derivative
from gradcheck.autodiff.call import Call, Program, bind
from gradcheck.autodiff.draws import Draws
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.private import NARROW
from gradcheck.autodiff.twins import NoTwinError, widened
from gradcheck.checks.derivative import Options, judge_derivative
from gradcheck.checks.precision import compare_with_twin
from gradcheck.checks.verdicts import described, merge, not_finite_on_kink
from gradcheck.errors import (
    UsageError,
    require_callable,
    require_choice,
    require_choices,
    require_count,
    require_slack,
)
from gradcheck.numerics.layout import Array
from gradcheck.recording import out_of_time, recorded
from gradcheck.result import Result, Verdict
from gradcheck.settings import BACKENDS, MODES, order_name


@recorded
def check(
    fn: Any,
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    order: int = 1,
    modes: Sequence[str] = ("reverse",),
    backend: str = "eager",
    reference: Any = None,
    exhaustive: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_limit: float | None = None,
) -> Result:
    """Checks the gradients of `fn(*args, **kwargs)`, choosing its own steps and bounds.

    Float and complex arrays in the arguments are differentiated, and so are the trainable
    variables that `fn` reads; `wrt` narrows that to argument positions, names or variables.
    Every variable is left as it was. docs/interface.md describes each option.
    """
    __tracebackhide__ = True
    require_count("order", order, 1)
    require_choice("backend", backend, BACKENDS)
    require_count("seed", seed, 0)
    if exhaustive not in (None, True, False):
        raise UsageError(f"exhaustive={exhaustive!r} is unknown: use True, False or None")
    if reference is not None:
        require_callable("reference", reference)
    modes = require_choices("modes", modes, MODES)
    options = Options(order, modes, backend, exhaustive, require_slack(rtol, atol), seed)
    with bind(fn, args, kwargs, wrt, variables, own_stream=True) as call, np.errstate(all="ignore"):
        call.require_leaves()
        result = judge_call(call, reference, options)
    settings = {"modes": modes, "backend": backend, "seed": seed, "rtol": rtol, "atol": atol}
    return described(result, call, check=order_name(order), **settings)


def assert_gradients(fn: Any, args: Any, **options: Any) -> Result:
    """`check`, raising `GradientError` on "fail" and `InconclusiveError` on "inconclusive"."""
    __tracebackhide__ = True
    return check(fn, args, **options).raise_for_verdict()


def judge_call(call: Call, reference: Any, options: Options) -> Result:
    """A function of 16-bit tensors is judged through its float32 twin, if it has one."""
    if any(leaf.value.dtype.name in NARROW for leaf in call.leaves):
        try:
            with widened(call) as twin:
                results = [_judge_orders(twin, reference, replace(options, backend="eager"))]
                if results[0].reason_code != "time":
                    results.append(compare_with_twin(call, twin, options))
                call.evaluations += twin.evaluations
            return merge(results)
        except NoTwinError:
            call.state.restore()
    return _judge_orders(call, reference, options)


def _judge_orders(call: Call, reference: Any, options: Options) -> Result:
    before, call.draws = call.draws, (call.draws or Draws()) if options.backend == "eager" else None
    try:
        if reference is None:
            return merge(_climb(call, None, options))
        with call.counterpart(reference) as other:
            return merge(_climb(call, other, options))
    finally:
        call.draws = before
        call.state.restore()


def _climb(call: Call, reference: Call | None, options: Options) -> list[Result]:
    """Each order is the same check on the derivative of the last, in each mode over each mode."""
    results: list[Result] = []
    level: list[tuple[Program, Program | None, str]] = [(call, reference, "")]
    try:
        for order in range(1, options.order + 1):
            below, level = level, []
            for program, other, inner in below:
                kinks: list[Array] = [np.zeros(v.value.shape, bool) for v in program.leaves]
                for mode in options.modes:
                    problem = FlatProblem(program, options.backend, mode)
                    results.append(judge_derivative(problem, other, mode + inner, options, kinks))
                for mode in options.modes if order < options.order else ():
                    how = mode, options.backend, options.seed, kinks
                    derivatives = Derivative(program, *how), other and Derivative(other, *how)
                    level.append((*derivatives, f" over {mode}{inner}"))
            if any(map(_rules_out_next_order, results)):
                break
    except clock.OutOfTime:
        done = f"only {len(results)} of the orders and modes were compared"
        results.append(out_of_time(done) if results else out_of_time())
    return results


def _rules_out_next_order(result: Result) -> bool:
    # Zero times infinity would spread NaN from a kink to entries that are smooth.
    stops = result.reason_code in ("non_finite", "random", "time") or not_finite_on_kink(result)
    return stops or result.verdict == Verdict.FAIL
