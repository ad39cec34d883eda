"""Lets a test run hear of every check that the user's code makes."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import ParamSpec

from gradcheck.result import Result, amended

listeners: list[Callable[[Result], None]] = []
_local = threading.local()
_P = ParamSpec("_P")


def recorded(check: Callable[_P, Result]) -> Callable[_P, Result]:
    """Times a public check and announces its result, unless another check called it."""

    @functools.wraps(check)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> Result:
        __tracebackhide__ = True
        nested, start = getattr(_local, "inside", False), time.perf_counter()
        _local.inside = True
        try:
            result = check(*args, **kwargs)
        finally:
            _local.inside = nested
        result = amended(result, seconds=time.perf_counter() - start)
        for listener in () if nested else listeners:
            listener(result)
        return result

    return wrapper
