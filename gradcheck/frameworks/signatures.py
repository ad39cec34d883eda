"""Names a user's function and its arguments, and refuses arguments that cannot fit."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.modules import entry_of

LIST_HINT = "A model that takes a list is called as check(model, ([a, b],))"


def name_of(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return name_of(fn.func)
    if isinstance(getattr(fn, "__self__", None), type) and fn.__name__ == "apply":
        return name_of(fn.__self__)
    if is_layer(fn) and hasattr(fn, "layers"):  # a model's class says nothing about it
        return str(fn.name)
    return str(getattr(fn, "__name__", None) or type(fn).__name__)


def as_arguments(args: Any) -> tuple[Any, ...]:
    if isinstance(args, list | tuple):
        return tuple(args)
    if nests.is_array(args) or nests.is_variable(args):
        return (args,)
    raise UsageError(
        f"args is a {type(args).__name__}: pass one array, or a tuple of positional arguments "
        "such as (x,). Keyword arguments go in kwargs"
    )


def argument_names(fn: Any, count: int, keywords: Sequence[str] = ()) -> list[str]:
    """Names for `count` positional arguments. Raises if they cannot fit the signature."""
    layer = is_layer(fn)
    try:
        signature = inspect.signature(entry_of(fn))
    except (TypeError, ValueError):
        return [f"args[{k}]" for k in range(count)]
    try:
        signature.bind(*range(count), **({} if layer else dict.fromkeys(keywords)))
    except TypeError as error:
        # A decorator may take other arguments than the function it wraps.
        wrapper = inspect.isfunction(fn) and hasattr(fn, "__wrapped__")
        if not wrapper and not (layer and keywords and "missing" in str(error)):
            hint = f". {LIST_HINT}" if count > 1 and "too many" in str(error) else ""
            raise UsageError(
                f"args do not fit {name_of(fn)}({', '.join(signature.parameters)}): {error}{hint}"
            ) from None
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{k}]" for k in range(count)])[:count]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
