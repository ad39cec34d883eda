"""Says whether a check will fit into memory, and tells when a framework has run out of it."""

from __future__ import annotations

import contextlib
import ctypes
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from gradcheck.errors import first_line
from gradcheck.frameworks.state import Watch

# The bytes that a check holds at its peak, for each entry.
_FOR_A_RESULT, _FOR_THE_LARGEST, _FOR_A_LEAF, _FOR_AN_OUTPUT = 14, 40, 48, 100
_WORTH_ASKING = 1 << 26
_CONTROL_GROUP = Path("/sys/fs/cgroup")


class WillNotFitError(MemoryError):
    """Its text says what would fit."""


@dataclass(frozen=True)
class NamingMemory:
    """Raises MemoryError in the place of a framework's own errors for that."""

    ran_out: Callable[[BaseException], bool]

    def __enter__(self) -> None:
        return

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None and self.ran_out(error):
            raise MemoryError(first_line(error, 160)) from error


def release(entries: int) -> None:
    """Hands memory back to the system, after tensors with so many entries were freed.

    The GNU C library keeps what mid-sized tensors took, and then cannot use it for large ones.
    """
    if entries > _WORTH_ASKING and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available() -> int:
    """Bytes: the least that the machine, this process's limits and its container leave."""
    import psutil  # the commands start without it

    process, room = psutil.Process(), [psutil.virtual_memory().available]
    if sys.platform == "linux":
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = process.rlimit(kind)[0]
            if limit != psutil.RLIM_INFINITY:
                room.append(limit - taken)
        with contextlib.suppress(OSError, ValueError):  # no container, or no limit
            room.append(int((_CONTROL_GROUP / "memory.max").read_text()) - used.rss)
    return max(min(room), 0)


def require_room(
    watch: Watch,
    weights: list[int],
    inputs: list[int],
    outputs: int,
    passes: int,
    batch: int | None,
) -> None:
    """`passes` is how many forward passes one recording holds."""
    fixed = _FOR_A_LEAF * sum(weights)
    growing = _FOR_A_RESULT * watch.entries * passes + _FOR_THE_LARGEST * watch.largest
    growing += _FOR_A_LEAF * sum(inputs) + _FOR_AN_OUTPUT * outputs
    if fixed + growing < _WORTH_ASKING or fixed + growing <= (room := available()):
        return
    fitting = int((batch or 0) * (room - fixed) / max(growing, 1) * 0.9)
    remedy = f"A batch size of {fitting} would fit" if fitting > 0 else "Narrow it with `wrt`"
    raise WillNotFitError(
        f"this check needs about {(fixed + growing) / 1e9:.1f} GB of memory, and "
        f"{room / 1e9:.1f} GB is free. {remedy}"
    )
