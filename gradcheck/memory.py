"""Says whether a check will fit into memory, tells when it has run out, and hands some back."""

from __future__ import annotations

import contextlib
import ctypes
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import NamedTuple

from gradcheck.errors import first_line
from gradcheck.frameworks.state import Watch

# The bytes that a check holds at its peak, for each entry. A leaf has a saved copy and a gradient.
# The largest tensor is in float64 up to three times over while an op reads it, or twice if frozen.
_FOR_A_LEAF, _FOR_THE_LARGEST_LEAF, _FOR_THE_LARGEST_FROZEN = 8, 24, 12
_FOR_A_RESULT, _FOR_THE_LARGEST_RESULT, _FOR_AN_OUTPUT = 14, 40, 80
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


class Sizes(NamedTuple):
    """The numbers of entries in the tensors of a call."""

    weights: list[int]
    inputs: list[int]  # which grow with the batch
    frozen: list[int]
    outputs: int


def needed(watch: Watch, sizes: Sizes, passes: int = 1) -> tuple[int, int]:
    """The bytes that do not depend on the batch size, and those that grow with it.

    `passes` is how many forward passes one recording holds.
    """

    def for_leaves(leaves: list[int]) -> int:
        return _FOR_A_LEAF * sum(leaves) + _FOR_THE_LARGEST_LEAF * max(leaves, default=0)

    fixed = for_leaves(sizes.weights) + _FOR_THE_LARGEST_FROZEN * max(sizes.frozen, default=0)
    results = _FOR_A_RESULT * watch.entries * passes + _FOR_THE_LARGEST_RESULT * watch.largest
    return fixed, results + for_leaves(sizes.inputs) + _FOR_AN_OUTPUT * sizes.outputs


def require_room(
    watch: Watch, sizes: Sizes, passes: int, batch: int | None, on_device: int | None = None
) -> None:
    """`on_device` is what is free on an accelerator, if the twin is to run there."""
    if on_device is not None:
        # The outputs, and the leaves' gradients, are compared on the host.
        _require(
            needed(watch, sizes._replace(outputs=0), passes),
            lambda: on_device,
            batch,
            "device memory",
        )
        watch, sizes = Watch(), sizes._replace(frozen=[])
    _require(needed(watch, sizes, passes), available, batch, "memory")


def _require(need: tuple[int, int], free: Callable[[], int], batch: int | None, kind: str) -> None:
    fixed, growing = need
    if fixed + growing < _WORTH_ASKING or fixed + growing <= (room := free()):
        return
    fitting = int((batch or 0) * (room - fixed) / max(growing, 1) * 0.9)
    remedy = "Check shorter inputs, or narrow it with `wrt`"
    if fitting > 0:
        remedy = f"A batch size of {fitting} would fit"
    raise WillNotFitError(
        f"this check needs about {(fixed + growing) / 1e9:.1f} GB of {kind}, and "
        f"{room / 1e9:.1f} GB is free. {remedy}"
    )
