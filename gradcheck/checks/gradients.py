"""`check`: autodiff against finite differences, or against a reference's gradients."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradcheck.autodiff.backends import Derivative
from gradcheck.autodiff.call import Call, Program, bind
from gradcheck.autodiff.flat import FlatProblem, UnsupportedError
from gradcheck.autodiff.twins import NoTwinError, narrow_dtype, widened
from gradcheck.checks.precision import compare_with_twin
from gradcheck.checks.script import reproduction
from gradcheck.checks.verdicts import (
    NOT_FINITE_ON_KINK,
    RANDOM_REMEDY,
    conclude,
    inconclusive,
    merge,
)
from gradcheck.errors import (
    UsageError,
    require_callable,
    require_choice,
    require_choices,
    require_count,
    require_tolerance,
)
from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.gauge import Gauge
from gradcheck.numerics.judge import judge, judge_empty_output
from gradcheck.numerics.problem import Array, peak
from gradcheck.numerics.reference import judge_against
from gradcheck.recording import recorded
from gradcheck.result import Result, Verdict, amended, with_script
from gradcheck.settings import BACKENDS, MODES


@dataclass(frozen=True)
class Options:
    order: int
    modes: tuple[str, ...]
    backend: str
    exhaustive: bool | None
    rtol: float
    atol: float
    seed: int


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
) -> Result:
    """Checks the gradients of `fn(*args, **kwargs)`, choosing its own steps and bounds.

    Float and complex arrays in the arguments are differentiated, and so are the trainable
    variables that `fn` reads; `wrt` narrows that to argument positions, names or variables.
    Every variable is left as it was. docs/interface.md describes each option.
    """
    __tracebackhide__ = True
    require_choice("order", order, (1, 2))
    require_choice("backend", backend, BACKENDS)
    require_count("seed", seed, 0)
    if exhaustive not in (None, True, False):
        raise UsageError(f"exhaustive={exhaustive!r} is unknown: use True, False or None")
    if reference is not None:
        require_callable("reference", reference)
    modes = require_choices("modes", modes, MODES)
    slack = require_tolerance("rtol", rtol), require_tolerance("atol", atol)
    options = Options(order, modes, backend, exhaustive, *slack, seed)
    with bind(fn, args, kwargs, wrt, variables) as call, np.errstate(all="ignore"):
        call.require_leaves()
        if narrow_dtype(call):
            result = _check_narrow(call, reference, options)
        else:
            result = _check_wide(call, reference, options)
    return amended(
        result,
        **call.facts(),
        check="gradient" if order == 1 else "second_order",
        modes=modes,
        backend=backend,
        seed=seed,
        rtol=rtol,
        atol=atol,
    )


def assert_gradients(fn: Any, args: Any, **options: Any) -> Result:
    """`check`, raising `GradientError` on "fail" and `InconclusiveError` on "inconclusive"."""
    __tracebackhide__ = True
    return check(fn, args, **options).raise_for_verdict()


def _check_narrow(call: Call, reference: Any, options: Options) -> Result:
    """Differences are useless in 16 bits, so they judge a float32 twin, and the twin judges."""
    try:
        with widened(call) as twin:
            slack = options.rtol, options.atol
            results = [
                _check_wide(twin, reference, replace(options, backend="eager")),
                compare_with_twin(
                    call, twin, options.order, options.backend, options.modes, slack, options.seed
                ),
            ]
            call.evaluations += twin.evaluations
    except NoTwinError as error:
        return inconclusive("unsupported", f"{error}, in check_precision")
    return merge(results)


def _check_wide(call: Call, reference: Any, options: Options) -> Result:
    if reference is None:
        return _check_orders(call, None, options)
    try:
        with call.counterpart(reference) as other:
            return _check_orders(call, other, options)
    finally:
        call.state.restore()


def _check_orders(call: Call, reference: Call | None, options: Options) -> Result:
    kinks = [np.zeros(leaf.value.shape, bool) for leaf in call.leaves]
    results = [_check_once(call, reference, mode, mode, options, kinks) for mode in options.modes]
    if options.order == 1 or any(map(_rules_out_second_order, results)):
        return merge(results)
    for inner, outer in itertools.product(options.modes, repeat=2):
        own, other = (
            c and Derivative(c, inner, options.backend, options.seed, kinks)
            for c in (call, reference)
        )
        assert own is not None
        results.append(_check_once(own, other, outer, f"{outer} over {inner}", options))
    return merge(results)


def _rules_out_second_order(first: Result) -> bool:
    # Zero times infinity would spread NaN from a kink to entries that are smooth.
    not_finite = NOT_FINITE_ON_KINK in (first.reason or "")
    return (
        first.verdict == Verdict.FAIL or first.reason_code in ("non_finite", "random") or not_finite
    )


def _check_once(
    program: Program,
    reference: Program | None,
    mode: str,
    label: str,
    options: Options,
    kinks: Sequence[Array] = (),
) -> Result:
    """Flags in `kinks`, which has an array for each input, the entries that it leaves out."""
    rng = np.random.default_rng(options.seed)
    problem = FlatProblem(program, options.backend, mode)
    seeded = problem.inputs if problem.forward_mode else problem.outputs
    blocks = [block for block in problem.inputs.blocks if block.size]
    try:
        seed = signed_weights(rng, seeded.size).astype(seeded.dtype, copy=False)
        first = problem.first_derivative(seed)
        other = None if reference is None else FlatProblem(reference, "eager", "reverse")
        if other is not None:
            other.first_derivative(np.ones(other.outputs.size, other.outputs.dtype))
            if other.defects:
                why = next(iter(other.defects.values())).explanation
                raise UsageError(f"reference has no usable gradient ({why}): pass one that has")
    except UnsupportedError as error:
        where = f"{label} mode, backend '{options.backend}'"
        return inconclusive("unsupported", f"TensorFlow cannot run this in {where}: {error}")
    gauge = Gauge(problem, rng, options.rtol, options.atol)
    if not np.isfinite(gauge.y).all():
        name = problem.outputs.find(int(np.isfinite(gauge.y).argmin())).name
        return inconclusive(
            "non_finite", f"'{name}' is not finite at this point. Choose inputs inside the domain"
        )
    # Binding ran the function once already, which is repeat enough if it gave the same.
    repeated = np.array_equal(gauge.y, problem.outputs.pack(program.outputs)) and gauge.y.any()
    if _varies(problem, gauge.y, 4 if problem.x.size <= 64 else 0 if repeated else 1):
        return inconclusive("random", RANDOM_REMEDY)
    if not problem.outputs.size:
        outcomes, exhaustive = judge_empty_output(gauge, blocks, first), True
    elif other is not None:
        outcomes, exhaustive = judge_against(gauge, other, blocks), False
    else:
        outcomes, exhaustive = judge(gauge, blocks, seed, first, options.exhaustive)
    for outcome in outcomes if kinks else ():
        flags = kinks[problem.inputs.blocks.index(outcome.block)]
        for entry in outcome.left_out_entries:
            flags[outcome.block.index(entry)] = True
    result = conclude(problem, outcomes, label, exhaustive)
    # A few random bits, such as dropout on three entries, can repeat by chance.
    if not result and problem.x.size <= 512 and _varies(problem, gauge.y, 24):
        return inconclusive("random", RANDOM_REMEDY)
    if other is not None:
        findings = [replace(f, labels=("autodiff", "reference")) for f in result.findings]
        notes = [note for note in result.notes if "`reference=`" not in note]
        result = amended(result, findings=findings, notes=notes)
    if result.findings:
        faults = {o.block.name: o.fault for o in outcomes}
        finding = result.findings[0]
        writer = functools.partial(
            reproduction, problem, options.backend, finding, faults.get(finding.input), reference
        )
        return with_script(result, writer)
    return result


def _varies(problem: FlatProblem, base: Array, repeats: int) -> bool:
    """Whether repeats differ by more than a changing order of summation explains."""
    for _ in range(repeats):
        again = problem.evaluate(problem.x)
        if not np.array_equal(again, base):
            gap = float(np.abs(again - base).max())
            if math.isnan(gap) or gap > 1024 * problem.outputs.eps * peak(base):
                return True
    return False
