"""What the stand-ins share: the check behind them, and a function that goes by another's name."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.checks.facts import described
from gradcheck.checks.origin import Standard
from gradcheck.frameworks.modules import entry_of
from gradcheck.frameworks.op_names import op_name
from gradcheck.pipeline.examine import examine
from gradcheck.pipeline.options import Options
from gradcheck.results.result import Result, Verdict
from gradcheck.settings import order_name


def judged(
    fn: Any, args: Sequence[Any], wrt: list[int], options: Options, framework: str
) -> Result:
    """As for the namesakes, a function with no float output passes."""
    __tracebackhide__ = True
    bound = bind(fn, args, wrt=wrt, own_stream=True, framework=framework)
    with bound as call, np.errstate(all="ignore"):
        result = Result(verdict=Verdict.PASS, notes=["it has no float output"])
        if call.outputs:
            call.require_leaves()
            result = examine(call, None, None, options)
    slack = {"rtol": options.slack.rtol or None, "atol": options.slack.atol or None}
    settings = {"check": order_name(options.order), "modes": options.modes, **slack}
    return described(result, call, Standard(None, None, options), **settings)


def named_as(fn: Any, wrapper: Any) -> Callable[..., Any]:
    """`wrapper`, which a result then names as it would `fn` and its arguments."""
    wrapper.__name__ = op_name(fn)
    with contextlib.suppress(TypeError, ValueError):  # a function in C may have no signature
        wrapper.__signature__ = inspect.signature(entry_of(fn))
    named: Callable[..., Any] = wrapper
    return named
