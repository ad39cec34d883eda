"""Notes a fault under the names of the ops that it affects."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradcheck import KnownFault

FAULTS: dict[str, list[KnownFault]] = {}
SEARCHES = ("search", "search_forward", "search_second_order")


def fault(ops: str, reason: str, *args: Any, **scope: Any) -> None:
    """A fault at every point."""
    arrays = [np.array(arg) if isinstance(arg, list | np.ndarray) else arg for arg in args]
    known = KnownFault(reason, versions="TensorFlow 2.22, Keras 3.16", args=arrays, **scope)
    for name in ops.split():
        FAULTS.setdefault(name, []).append(known)


def special(ops: str, reason: str, *args: Any, **scope: Any) -> None:
    """A fault at special points only."""
    fault(ops, reason, *args, check=SEARCHES, **scope)


def in_complex(ops: str, reason: str, *args: Any) -> None:
    fault(ops, reason, *args, dtype="complex128")


def scalar(value: float) -> Any:
    return np.array(value)
