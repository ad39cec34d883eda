"""`check` and `blame`: autodiff against its slope, or against a reference's gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.checks.origin import Standard
from gradcheck.errors import (
    UsageError,
    require_callable,
    require_choices,
    require_count,
    require_flag,
)
from gradcheck.numerics.compare import require_slack
from gradcheck.pipeline.examine import examine
from gradcheck.pipeline.options import Options
from gradcheck.results.result import Result, amended
from gradcheck.settings import MODES, order_name


@announced
def check(
    fn: Any,
    args: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    order: int = 1,
    modes: Sequence[str] = ("reverse",),
    backend: str = "eager",
    reference: Any = None,
    compare_values: bool = True,
    intended: Any = None,
    exhaustive: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Checks the gradients of `fn(*args, **kwargs)`, choosing its own step sizes and bounds.

    Float and complex arrays in the arguments are differentiated, and so are the trainable
    variables that `fn` reads; `wrt` narrows that to argument positions, names, variables or layers.
    Every variable is left as it was. docs/interface.md describes each option.
    """
    __tracebackhide__ = True
    options = order, modes, backend, reference, intended, exhaustive, rtol, atol, seed, framework
    return _checked(False, fn, args, kwargs, wrt, variables, *options, compare_values)


def assert_gradients(fn: Any, args: Any = (), **options: Any) -> Result:
    """`check`, raising `GradientError` on "fail" and `InconclusiveError` on "inconclusive"."""
    __tracebackhide__ = True
    return check(fn, args, **options).raise_for_verdict()


@announced
def blame(fn: Any, args: Any = (), *, time_limit: float | None = None, **options: Any) -> Result:
    """`check`, with `culprits`: the innermost layers, custom gradients or ops at fault.

    It takes the options of `check`. A part is named only if the disagreement arises in it, and it
    then fails a check of its own on the values that it received. Where the value is not finite,
    the culprit is the first op that makes it so.
    """
    __tracebackhide__ = True
    return amended(_checked(True, fn, args, **options), check="blame")


def _checked(
    blaming: bool,
    fn: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    order: int = 1,
    modes: Sequence[str] = ("reverse",),
    backend: str = "eager",
    reference: Any = None,
    intended: Any = None,
    exhaustive: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    framework: str | None = None,
    compare_values: bool = True,
) -> Result:
    __tracebackhide__ = True
    require_flag("compare_values", compare_values)
    require_count("order", order, 1)
    require_count("seed", seed, 0)
    if exhaustive not in (None, True, False):
        raise UsageError(f"exhaustive={exhaustive!r} is unknown: use True, False or None")
    if reference is not None:
        require_callable("reference", reference)
    modes = require_choices("modes", modes, MODES)
    slack = require_slack(rtol, atol)
    options = Options(order, modes, backend, exhaustive, slack, seed, compare_values)
    bound = bind(fn, args, kwargs, wrt, variables, True, framework=framework, backends=[backend])
    with bound as call, np.errstate(all="ignore"):
        call.require_leaves()
        result = examine(call, reference, intended, options, blaming)
    settings = {"modes": modes, "backend": backend, "seed": seed, "rtol": rtol, "atol": atol}
    standard = Standard(reference, intended, options)
    return described(result, call, standard, check=order_name(order), **settings)
