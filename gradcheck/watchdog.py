"""Ends a run of the user's code that goes on far too long, or past the time limit.

A loop in plain Python or NumPy runs no op, so no `clock.tick` can stop it. A thread therefore
watches each run, and interrupts it as Ctrl-C would. That stops any Python code, but not a kernel:
the exception arrives once the kernel has returned.
"""

from __future__ import annotations

import ctypes
import gc
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

from gradcheck import clock

FAR_LONGER = 32  # a probe that runs this many times as long as usual has left the domain
# An import or a compilation may hold a run up for so many seconds more. Once a probe has
# been ended, the next long one is far more likely to be a loop too.
_HOLD_UP, _HOLD_UP_AFTER_A_LOOP = 2.0, 0.1
_TIMED_RUNS = 4  # the longest of so many says what is usual; the first may have paid for imports
_GRACE = 0.5  # seconds past the time limit, in which a tick can still stop the work in good order
_POLL_SECONDS = 0.02
# A finaliser can swallow an interrupt, so it is repeated, but not so soon as to hit the clean-up.
_REPEAT_SECONDS = 1.0


class RanTooLongError(ArithmeticError):
    """A probe was ended. Like any other refusal of a value, it means "outside the domain"."""

    def __str__(self) -> str:
        return "a loop ran far longer than it does at the given point"


class _Interrupted(BaseException):
    """Not an Exception, so that no handler in the user's function can take it for its own."""


class _Limits(NamedTuple):
    """When a run is to be interrupted. A probe's limit is in CPU time, which load leaves alone."""

    thread: int
    by_the_clock: float
    by_the_cpu: float
    not_before: float  # by the clock, since other threads use CPU time too


class _Watchdog:
    """The thread that watches the runs of one check. It starts with the first that has a limit."""

    def __init__(self) -> None:
        self.longest_run, self.hold_up = 0.0, _HOLD_UP  # in CPU seconds
        self.limits: _Limits | None = None
        self._verdict: type[BaseException] | None = None  # why it has interrupted this run
        self._interrupted_at = -math.inf
        self._collected, self._collecting_since = 0.0, math.inf  # the garbage collector's CPU time
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    @contextmanager
    def watching(self, limits: _Limits) -> Iterator[None]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="gradcheck", daemon=True)
            self._thread.start()
            gc.callbacks.append(self._on_collection)
        try:
            try:
                self._verdict, self._interrupted_at, self.limits = None, -math.inf, limits
                yield
            finally:
                self._stand_down()
        except (_Interrupted, Exception):  # a framework may have wrapped the interrupt in an error
            self._stand_down()
            if self._verdict is None:
                raise
            self.hold_up = _HOLD_UP_AFTER_A_LOOP
            raise self._verdict from None

    def _stand_down(self) -> None:
        """An interrupt that is on its way arrives here at the latest."""
        with self._lock:
            self.limits = None

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()
            gc.callbacks.remove(self._on_collection)

    def cpu_time(self) -> float:
        """Without that of the garbage collector, which may pause any run for a second."""
        return min(time.process_time(), self._collecting_since) - self._collected

    def _on_collection(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collecting_since = time.process_time()
        else:
            self._collected += max(time.process_time() - self._collecting_since, 0.0)
            self._collecting_since = math.inf

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            with self._lock:
                is_due = time.monotonic() >= self._interrupted_at + _REPEAT_SECONDS
                if self.limits is not None and is_due and self._collecting_since == math.inf:
                    self._interrupt_if_late(self.limits)

    def _interrupt_if_late(self, limits: _Limits) -> None:
        if time.monotonic() >= limits.by_the_clock:
            self._verdict = clock.OutOfTime
        elif self.cpu_time() >= limits.by_the_cpu and time.monotonic() >= limits.not_before:
            self._verdict = RanTooLongError
        else:
            return
        self._interrupted_at = time.monotonic()
        thread, error = ctypes.c_ulong(limits.thread), ctypes.py_object(_Interrupted)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


_current: ContextVar[_Watchdog | None] = ContextVar("gradcheck_watchdog", default=None)


@contextmanager
def on_duty() -> Iterator[None]:
    """Around one check."""
    token = _current.set(watchdog := _Watchdog())
    try:
        yield
    finally:
        _current.reset(token)
        watchdog.stop()


class RunTimer:
    """Times the runs of one piece of the user's code, so as to know what is too long for it."""

    def __init__(self) -> None:
        self._latest = deque[float](maxlen=_TIMED_RUNS)

    @contextmanager
    def running(self, is_probe: bool) -> Iterator[None]:
        """A probe is a run at a moved point, or under an unusual cotangent.

        Raises `RanTooLongError` if it takes far longer than the runs before it.
        """
        if (watchdog := _current.get()) is None or watchdog.limits is not None:
            yield
            return
        start, left = watchdog.cpu_time(), clock.seconds_left() + _GRACE
        usual = max(self._latest, default=watchdog.longest_run)
        allowed = FAR_LONGER * usual + watchdog.hold_up if is_probe else math.inf
        now = time.monotonic()
        limits = _Limits(threading.get_ident(), now + left, start + allowed, now + watchdog.hold_up)
        with watchdog.watching(limits) if min(left, allowed) < math.inf else nullcontext():
            yield
        self._latest.append(taken := watchdog.cpu_time() - start)
        if not is_probe:
            watchdog.longest_run = max(watchdog.longest_run, taken)
