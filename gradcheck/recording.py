"""Lets a test run hear of every check that the user's code makes."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec

from gradcheck.result import Result, amended

listeners: list[Callable[[Result], None]] = []
_local = threading.local()
_P = ParamSpec("_P")


@contextmanager
def unrecorded() -> Iterator[bool]:
    """Keeps the checks made inside from being announced. Yields whether they were already."""
    nested, _local.inside = getattr(_local, "inside", False), True
    try:
        yield nested
    finally:
        _local.inside = nested


def recorded(check: Callable[_P, Result]) -> Callable[_P, Result]:
    """Times a public check and announces its result, unless another check called it."""

    @functools.wraps(check)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> Result:
        __tracebackhide__ = True
        start = time.perf_counter()
        with unrecorded() as nested:
            result = check(*args, **kwargs)
        result = amended(result, seconds=time.perf_counter() - start)
        for listener in () if nested else listeners:
            listener(result)
        return result

    return wrapper
