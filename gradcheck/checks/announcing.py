"""Wraps every public check: its time limit, and telling a test run of its result."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec

from gradcheck import clock, counting, fatal, watchdog
from gradcheck.checks.origin import with_origin
from gradcheck.errors import first_line, require_time_limit
from gradcheck.frameworks import loading
from gradcheck.frameworks.patching import ONE_AT_A_TIME
from gradcheck.memory import WillNotFitError
from gradcheck.results.inconclusive import inconclusive, out_of_time
from gradcheck.results.result import Result, amended

listeners: list[Callable[[Result], None]] = []
# A run that writes a report pushes a function that adds culprits and tolerances to a result.
completers: list[Callable[[Result], Result]] = []
default_time_limit: list[float | None] = [None]  # a test run pushes its own
_local = threading.local()
_P = ParamSpec("_P")
_CHECK_NAMES = {"check": "gradient"}
_DEVICE_LOST = (
    "a kernel has crashed the device, perhaps at a moved point ({}). Nothing more can run on it, "
    "and weights there were not put back. Restart the process, and run the check on a CPU"
)
_MISTAKE = (
    "gradcheck itself has raised {}, in {}, with {}. That says nothing about the gradient. Upgrade "
    "gradcheck, or install an earlier release of the framework"
)


@contextmanager
def unannounced() -> Iterator[bool]:
    """Keeps the checks made inside from being announced. Yields whether they were already."""
    nested, _local.inside = getattr(_local, "inside", False), True
    try:
        yield nested
    finally:
        _local.inside = nested


def _out_of_memory(error: MemoryError, **fields: Any) -> Result:
    if isinstance(error, WillNotFitError):
        return inconclusive("memory", str(error), **fields)
    what = f" ({error})" if str(error) else ""
    return inconclusive("memory", f"memory ran out{what}. Check a smaller batch", **fields)


def _ended_by(error: Exception, **fields: Any) -> Result:
    if (place := fatal.place_of_mistake(error)) is None:
        return inconclusive("device", _DEVICE_LOST.format(first_line(error, 160)), **fields)
    versions = ", ".join(f"{name} {sys.modules[name].__version__}" for name in loading.loaded)
    return inconclusive("internal", _MISTAKE.format(first_line(error), place, versions), **fields)


def announced(check: Callable[_P, Result]) -> Callable[_P, Result]:
    """Runs a check under its `time_limit`, and announces it, unless another check called it."""

    @functools.wraps(check)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> Result:
        __tracebackhide__ = True
        start, limit = time.perf_counter(), require_time_limit(kwargs.get("time_limit"))
        subject = args[0] if args else kwargs.get("fn")
        name = str(getattr(subject, "__name__", getattr(subject, "name", type(subject).__name__)))
        kind = _CHECK_NAMES.get(check.__name__, check.__name__.removeprefix("check_"))
        facts: dict[str, Any] = {"name": name, "check": kind, "seed": kwargs.get("seed", 0)}
        with (
            ONE_AT_A_TIME,
            unannounced() as nested,
            clock.running(name, limit or default_time_limit[-1]),
            watchdog.on_duty(),
            counting.counted() as counts,
        ):
            try:
                result = check(*args, **kwargs)
            except clock.OutOfTime:
                result = out_of_time(**facts)
            except MemoryError as error:
                result = _out_of_memory(error, **facts)
            except Exception as error:
                if nested or not fatal.is_fatal(error):
                    raise
                result = _ended_by(error, **facts)
            result = amended(
                result, runs=counting.in_order(counts), seconds=time.perf_counter() - start
            )
            if nested:
                return result
            reported = result
            if completers:
                with suppress(clock.OutOfTime):
                    reported = completers[-1](result)
        for listener in listeners:
            listener(reported)
        return with_origin(result, None)

    return wrapper
