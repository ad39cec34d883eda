"""Tells which compiled calls make an update, without tracing or compiling any of them again."""

from __future__ import annotations

from collections.abc import Hashable
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from gradcheck.adapters.jax import private
from gradcheck.observing.observer import COMPILED


def _is_of_an_optimizer(code: CodeType) -> bool:
    if code.co_name in ("update", "update_fn"):
        return "optax" in code.co_filename
    return code.co_name == "stateless_apply"


class CompiledSteps:
    """Remembers the optimizers in each jaxpr."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, None] = {}  # since the latest compiled call
        self._inside = WeakKeyDictionary[Any, tuple[Hashable, ...]]()

    def note_trace(self, optimizer: Hashable) -> None:
        self._traced.setdefault(optimizer)

    def optimizers_in(self, jaxpr: Any) -> tuple[Hashable, ...]:
        """Of a call that is about to run. If it was traced earlier, only its equations tell."""
        if jaxpr not in self._inside:
            updates = any(map(_is_of_an_optimizer, private.functions_behind(jaxpr)))
            self._inside[jaxpr] = (tuple(self._traced) or (COMPILED,)) if updates else ()
        self._traced = {}
        return self._inside[jaxpr]
