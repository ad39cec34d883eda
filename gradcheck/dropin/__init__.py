"""Stand-ins for the gradient checkers of PyTorch and JAX, with their arguments and exceptions."""

from __future__ import annotations

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Each imports its framework, and so loads on first use."""
    if name in ("torch", "jax"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
