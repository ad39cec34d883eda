"""Finds the line of the user's code that an op or a function comes from."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.modules import entry_of

ENTRANCES = ("gradcheck.calls.call", "gradcheck.calls.engine")  # they call the user's code


def source_of(fn: Any) -> str | None:
    """Where a function, or a module's forward pass, is defined."""
    target = entry_of(fn)
    target = getattr(target, "func", getattr(target, "python_function", target))
    code = getattr(inspect.unwrap(target), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


def frames() -> Iterator[FrameType]:
    """From the innermost, up to where gradcheck called the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in ENTRANCES:
        yield frame
        frame = frame.f_back


def calling_line() -> str | None:
    """The innermost line of the user's code on the stack, unless gradcheck's call is nearer."""
    frame = next((f for f in frames() if not is_library(f.f_globals.get("__name__"))), None)
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_installed(source: str | None) -> bool:
    """Whether a "file:line" lies in an installed package, or is unknown."""
    return not source or not {"site-packages", "dist-packages"}.isdisjoint(PurePath(source).parts)
