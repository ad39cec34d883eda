"""Which of the registered gradient functions a run reaches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gradcheck.adapters.tensorflow.private import around_rules, registered_gradients
from gradcheck.frameworks.discovery import is_library


def authors_of_gradients() -> dict[str, str]:
    return {
        name: "tensorflow" if is_library(getattr(rule, "__module__", None)) else "user"
        for name, rule in registered_gradients().items()
    }


def listening_to_gradients(listener: Callable[[str], None]) -> AbstractContextManager[None]:
    """Reports the op type each time a registered gradient function has run."""

    def reporting(rule: Any, op_type: str, *args: Any) -> Any:
        gradients = rule(*args)
        listener(op_type)
        return gradients

    return around_rules(lambda *named: functools.partial(reporting, *named))
