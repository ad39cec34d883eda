"""The time limit of a running check, and its progress on a terminal."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gradcheck.text import printable

_QUIET_SECONDS, _REFRESH_SECONDS = 3.0, 0.5


class OutOfTime(BaseException):
    """Not an Exception, so that no handler in the user's function can take it for its own."""


@dataclass
class _Clock:
    """The deadline and the progress line of the outermost running check."""

    title: str
    start: float
    deadline: float
    next_line: float
    last_tick: float
    doing: str = "running the function"
    shown: bool = False


_running: ContextVar[_Clock | None] = ContextVar("gradcheck_clock", default=None)


@contextmanager
def running(title: str, time_limit: float | None) -> Iterator[None]:
    """A check inside another shares its progress line, and stops no later than it."""
    now, outer = time.monotonic(), _running.get()
    terminal = sys.stderr is not None and sys.stderr.isatty()
    first_line = now + _QUIET_SECONDS if terminal else math.inf
    clock = outer or _Clock(title, now, math.inf, first_line, last_tick=now)
    deadline, token = clock.deadline, _running.set(clock)
    clock.deadline = min(deadline, math.inf if time_limit is None else now + time_limit)
    try:
        yield
    finally:
        clock.deadline = deadline
        _running.reset(token)
        if clock.shown and outer is None:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def is_watching() -> bool:
    """Whether a tick can have any effect."""
    clock = _running.get()
    return clock is not None and min(clock.deadline, clock.next_line) < math.inf


def has_deadline() -> bool:
    return seconds_left() < math.inf


def seconds_left() -> float:
    """As of the last tick."""
    return math.inf if (clock := _running.get()) is None else clock.deadline - clock.last_tick


def doing(what: str) -> None:
    if clock := _running.get():
        clock.doing = what


@contextmanager
def part(title: str) -> Iterator[None]:
    """Names one of several like parts of a check, on its progress line."""
    if (clock := _running.get()) is None:
        yield
        return
    before, clock.title = clock.title, f"{clock.title}, {title}"
    try:
        yield
    finally:
        clock.title = before


def say(line: str) -> None:
    """Shows a line of progress on a terminal, while no check is running."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[K{printable(line)[:79]}\r", end="", file=sys.stderr, flush=True)


def tick() -> None:
    """Marks a place at which work can stop in good order."""
    if (clock := _running.get()) is None:
        return
    clock.last_tick = now = time.monotonic()
    if now >= clock.deadline:
        raise OutOfTime
    if now >= clock.next_line:
        clock.next_line, clock.shown = now + _REFRESH_SECONDS, True
        line = printable(f"gradcheck {clock.title}, {now - clock.start:.0f} s: {clock.doing}")
        print(f"\r\x1b[K{line[:79]}", end="", file=sys.stderr, flush=True)
