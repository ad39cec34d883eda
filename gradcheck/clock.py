"""The time limit of a running check, the limit on each of its probes, and its progress line.

Work stops at a `tick`, which comes between two ops. A loop in plain Python or NumPy has no such
place, so while the user's code runs, a watchdog thread interrupts it if no tick does.
"""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from gradcheck.text import printable
from gradcheck.watchdog import Interrupted, Watchdog

_QUIET_SECONDS, _REFRESH_SECONDS = 3.0, 0.5
FAR_LONGER = 32  # a probe that runs this many times as long as the user's call has left the domain
# A garbage collection or a compilation may hold a run up for so many seconds more. Once a probe
# has been ended, the next long one is far more likely to be a loop too.
_HOLD_UP, _HOLD_UP_AFTER_A_LOOP = 2.0, 0.1
_TIMED_RUNS = 4  # the longest of so many says what is usual; the first may have paid for imports
_GRACE = 0.5  # seconds past the time limit, in which a tick can still stop the work in good order


class OutOfTime(BaseException):
    """Not an Exception, so that no handler in the user's function can take it for its own."""


class RanTooLongError(ArithmeticError):
    """A probe was ended. Like any other refusal of a value, it means "outside the domain"."""

    def __str__(self) -> str:
        return "a loop ran far longer than it does at the given point"


@dataclass
class _Clock:
    """The limits and the progress line of the outermost running check."""

    title: str
    start: float
    deadline: float
    next_line: float
    doing: str = "running the function"
    shown: bool = False
    # These are in CPU seconds, which a busy machine does not stretch.
    longest_run: float = 0.0  # at the user's point
    hold_up: float = _HOLD_UP
    probe_deadline: float = math.inf
    watchdog: Watchdog = field(default_factory=Watchdog)

    def is_overdue(self) -> bool:
        late = time.monotonic() >= self.deadline + _GRACE
        return late or time.process_time() >= self.probe_deadline


_running: ContextVar[_Clock | None] = ContextVar("gradcheck_clock", default=None)


@contextmanager
def running(title: str, time_limit: float | None) -> Iterator[None]:
    """A check inside another shares its progress line, and stops no later than it."""
    now, outer = time.monotonic(), _running.get()
    terminal = sys.stderr is not None and sys.stderr.isatty()
    clock = outer or _Clock(title, now, math.inf, now + _QUIET_SECONDS if terminal else math.inf)
    deadline, token = clock.deadline, _running.set(clock)
    clock.deadline = min(deadline, math.inf if time_limit is None else now + time_limit)
    try:
        yield
    finally:
        clock.deadline = deadline
        _running.reset(token)
        if outer is None:
            clock.watchdog.stop()
        if clock.shown and outer is None:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class RunTimer:
    """Times the runs of one piece of the user's code, and ends one that takes far too long."""

    def __init__(self) -> None:
        self._latest = deque[float](maxlen=_TIMED_RUNS)

    @contextmanager
    def running(self, is_probe: bool) -> Iterator[None]:
        """A probe is a run at a moved point, or under an unusual cotangent.

        Raises `RanTooLongError` if it takes far longer than the runs before it.
        """
        if (clock := _running.get()) is None or clock.watchdog.is_armed:
            yield
            return
        start = time.process_time()
        if is_probe:
            usual = max(self._latest, default=clock.longest_run)
            clock.probe_deadline = start + FAR_LONGER * usual + clock.hold_up
        with _watched(clock):
            yield
        self._latest.append(taken := time.process_time() - start)
        if not is_probe:
            clock.longest_run = max(clock.longest_run, taken)


@contextmanager
def _watched(clock: _Clock) -> Iterator[None]:
    watchdog = clock.watchdog
    try:
        if min(clock.deadline, clock.probe_deadline) < math.inf:
            watchdog.arm(clock.is_overdue)
        try:
            yield
        finally:
            watchdog.disarm()
    except (Interrupted, Exception):  # a framework may have wrapped the interrupt in an error
        watchdog.disarm()
        if not watchdog.has_fired:
            raise
        if time.monotonic() >= clock.deadline:
            raise OutOfTime from None
        clock.hold_up = _HOLD_UP_AFTER_A_LOOP
        raise RanTooLongError from None
    finally:
        clock.probe_deadline, watchdog.has_fired = math.inf, False


def is_watching() -> bool:
    """Whether a tick can have any effect."""
    clock = _running.get()
    return clock is not None and min(clock.deadline, clock.next_line) < math.inf


def has_deadline() -> bool:
    clock = _running.get()
    return clock is not None and clock.deadline < math.inf


def doing(what: str) -> None:
    if clock := _running.get():
        clock.doing = what


def tick() -> None:
    """Marks a place at which work can stop in good order."""
    if (clock := _running.get()) is None:
        return
    now = time.monotonic()
    if now >= clock.deadline:
        raise OutOfTime
    if now >= clock.next_line:
        clock.next_line, clock.shown = now + _REFRESH_SECONDS, True
        line = printable(f"gradcheck {clock.title}, {now - clock.start:.0f} s: {clock.doing}")
        print(f"\r\x1b[K{line[:79]}", end="", file=sys.stderr, flush=True)
