"""The calls in a trace."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from gradcheck.calls.source_lines import is_installed
from gradcheck.frameworks.discovery import is_library
from gradcheck.observing.snapshots import Snapshot

_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    module: str

    @staticmethod
    def here() -> Place | None:
        """The innermost one outside Python and the frameworks."""
        return next(_places(), None)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """From a frame that bears this line, so that `blame` and tracebacks name it."""
        code = _CALL.replace(co_filename=self.file, co_firstlineno=self.line)
        names = {"__name__": self.module, "__builtins__": builtins}
        return types.FunctionType(code, names)(function, args, kwargs)


def users_line() -> str | None:
    """As `Place.here`, but past a training library if a line of the user's own calls that."""
    lines = list(map(str, _places()))
    return next((line for line in lines if not is_installed(line)), lines[0] if lines else None)


def _places() -> Iterator[Place]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_library(module := frame.f_globals.get("__name__")):
            yield Place(frame.f_code.co_filename, frame.f_lineno, str(module))
        frame = frame.f_back


class Value(NamedTuple):
    """One result of one call."""

    node: int
    position: int


class Source(NamedTuple):
    """Where an argument comes from. It has a value, a constant, or both."""

    value: Value | None
    # Beside a value, it was cut from an earlier loss and carried over, as a hidden state may be.
    constant: Any = None


class Role(Enum):
    """What a call does to the values that it is handed."""

    COMPUTES = auto()
    WRITES = auto()  # to its first argument
    CUTS = auto()  # gives its first argument without a gradient, or as a Python number
    HOOKS = auto()  # changes the backward pass of its first argument, whoever uses that


@dataclass(eq=False)
class Node:
    """One call that the training code made itself: of an op, a custom gradient or a module."""

    function: Callable[..., Any]
    template: Any  # its positional and keyword arguments, with stand-ins for the tensors
    sources: dict[int, Source]  # by the position of each stand-in among the template's leaves
    role: Role
    setting: Any  # the framework's modes that were on, such as autocast
    place: Place | None
    after: list[int] = field(default_factory=list)  # the nodes that wrote to its arguments' memory
    variables: list[Any] = field(default_factory=list)  # the weights that it may read
    snapshot: Snapshot | None = None  # if it runs the user's own code
    held: dict[int, Value] = field(default_factory=dict)  # the values in that, by their ids
    draws: Any = None  # where the random numbers stood, if it may draw some
    last_draws: Any = None  # and where they stood afterwards, if that matters
    gap: str = ""  # why it cannot be run again
    doubt: str = ""  # why one of its constants may depend on the weights
