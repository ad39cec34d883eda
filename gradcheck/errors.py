"""`UsageError`, and the checks of the user's options that raise it."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class UsageError(ValueError):
    """A call that makes no sense. The text names the argument and the remedy."""


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice and type(value) is not bool for choice in choices):
        raise UsageError(f"{name}={value!r} is unknown: use one of {', '.join(map(repr, choices))}")


def require_choices(name: str, values: Any, choices: Collection[str]) -> tuple[str, ...]:
    """One choice or several, as a tuple without repeats."""
    listed = list(values) if isinstance(values, list | tuple | set | frozenset) else [values]
    if not listed:
        raise UsageError(f"{name} is empty: list at least one of {', '.join(map(repr, choices))}")
    for value in listed:
        require_choice(name, value, choices)
    return tuple(dict.fromkeys(listed))


def require_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise UsageError(f"{name}={value!r} will not do: pass an integer of at least {least}")


def require_tolerance(name: str, value: Any) -> float:
    if value is None:
        return 0.0
    if not isinstance(value, Real) or not 0 <= float(value) < float("inf"):
        raise UsageError(f"{name}={value!r} will not do: pass a finite number >= 0, or None")
    return float(value)


def require_time_limit(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise UsageError(f"time_limit={value!r} will not do: pass a number of seconds above 0")
    return float(value)


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise UsageError(
            f"{name} is a {type(value).__name__}, which is not callable: "
            "pass the function or layer itself, not what it returns"
        )


def first_line(error: BaseException, limit: int = 300) -> str:
    """An exception on one line, without the graph dumps that TensorFlow appends."""
    text = getattr(error, "message", None) or str(error)
    text = " ".join(str(text).split())
    for noise in ("{{function_node ", "Detected at node"):
        if text.startswith(noise) and "}}" in text[:400]:
            text = text.split("}}", 1)[1].strip()
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}"


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name}={value!r} is unknown: use True or False")
