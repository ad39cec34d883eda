"""Routes the methods of Keras's optimizers through a hook."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from gradcheck.errors import UsageError
from gradcheck.frameworks.patching import all_of, patched


def optimizer_classes() -> tuple[type[Any], ...]:
    found = [sys.modules["keras"].optimizers.Optimizer] if sys.modules.get("keras") else []
    if legacy := getattr(sys.modules.get("tf_keras"), "optimizers", None):
        found += [legacy.Optimizer, legacy.legacy.Optimizer]
    return tuple(found)


def handled_by(
    handlers: dict[str, Callable[..., Any]], kinds: Iterable[type[Any]] | None = None
) -> AbstractContextManager[None]:
    """Routes these methods of Keras's optimizers, or of `kinds`, wherever they are defined."""
    pending = list(optimizer_classes() if kinds is None else kinds)
    found = {base for kind in pending for base in kind.__mro__}
    while pending:
        found.add(kind := pending.pop())
        pending += kind.__subclasses__()
    methods = ((kind, name) for kind in found for name in handlers.keys() & vars(kind).keys())
    return all_of(patched(kind, name, handlers[name]) for kind, name in methods)


def refuse_a_step(*_: Any, **__: Any) -> None:
    raise UsageError(
        "fn runs an optimizer, and a check of its value would say nothing of what it applies: "
        "pass it to check_train_step(step, x, y)"
    )


def refusing_optimizers() -> AbstractContextManager[None]:
    return handled_by(dict.fromkeys(("apply", "apply_gradients"), refuse_a_step))


def is_a_step_counter(name: str) -> bool:
    return name.rpartition("/")[2] in ("iteration", "iter")
