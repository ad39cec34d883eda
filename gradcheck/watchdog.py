"""Interrupts the thread that runs a check, as Ctrl-C would, when the user's code does not return."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable

_POLL_SECONDS = 0.02


class Interrupted(BaseException):
    """Not an Exception, so that no handler in the user's function can take it for its own."""


class Watchdog:
    """A thread that raises `Interrupted` in the one that armed it, once that is overdue.

    It can stop any Python code, but not a kernel: the exception arrives when that has returned.
    """

    def __init__(self) -> None:
        self.has_fired = False
        self._armed: tuple[int, Callable[[], bool]] | None = None
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_armed(self) -> bool:
        return self._armed is not None

    def arm(self, is_overdue: Callable[[], bool]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="gradcheck", daemon=True)
            self._thread.start()
        self._armed = threading.get_ident(), is_overdue

    def disarm(self) -> None:
        """An interrupt that is on its way arrives here at the latest."""
        with self._lock:
            self._armed = None

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            with self._lock:
                # It fires once: a second interrupt could land in the clean-up after the first.
                if self._armed is not None and not self.has_fired and self._armed[1]():
                    self.has_fired = True
                    thread, error = ctypes.c_ulong(self._armed[0]), ctypes.py_object(Interrupted)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
