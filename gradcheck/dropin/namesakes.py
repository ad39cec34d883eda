"""Puts a stand-in in the place of a framework's checker, under every name that it goes by.

A suite may have imported the checker long before, or hold it in a `partial`. So no name is bound
anew: the function object itself gets another body.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_originals: dict[Callable[..., Any], Callable[..., Any]] = {}


def original(function: Callable[..., Any]) -> Callable[..., Any]:
    """The framework's own checker, whether or not it is replaced."""
    return _originals.get(inspect.unwrap(function), function)


def _forward(*args: Any, _stand_in: Callable[..., Any], **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _stand_in(*args, **kwargs)


@contextmanager
def replaced(checker: Callable[..., Any], stand_in: Callable[..., Any]) -> Iterator[None]:
    function = inspect.unwrap(checker)
    own = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    own.__kwdefaults__ = function.__kwdefaults__
    _originals[function], function.__signature__ = own, inspect.signature(function)
    function.__code__, function.__kwdefaults__ = _forward.__code__, {"_stand_in": stand_in}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = own.__code__, own.__kwdefaults__
        del _originals[function], function.__signature__
