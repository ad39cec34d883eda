"""Notes a fault under the names of the ops that it affects. One reason is one cause."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradcheck import KnownFault

FAULTS: dict[str, list[KnownFault]] = {}
SEARCHES = ("search", "search_forward", "search_second_order")
Cause = tuple[str, str]  # its class, and its reason


def fault(ops: str, cause: Cause, *args: Any, **scope: Any) -> None:
    """A fault at every point."""
    arrays = [np.array(arg) if isinstance(arg, list | np.ndarray) else arg for arg in args]
    facts = {"versions": "TensorFlow 2.22, Keras 3.16", "fault_class": cause[0], **scope}
    for name in ops.split():
        FAULTS.setdefault(name, []).append(KnownFault(cause[1], args=arrays or None, **facts))


def special(ops: str, cause: Cause, *args: Any, **scope: Any) -> None:
    """A fault at special points only."""
    fault(ops, cause, *args, check=SEARCHES, **scope)


def in_complex(ops: str, cause: Cause, *args: Any) -> None:
    fault(ops, cause, *args, dtype="complex128")


def scalar(value: float) -> Any:
    return np.array(value)
