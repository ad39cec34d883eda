"""Names a user's function and its arguments, and refuses arguments that cannot fit."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from gradcheck.errors import UsageError
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.modules import entry_of

LIST_HINT = "A model that takes a list is called as check(model, ([a, b],))"
_MAPPING_HINT = "A mapping is passed as keywords; to pass it as one argument, write (batch,)"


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
        "such as (x,), or a mapping of keyword arguments"
    )


def as_call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments. A mapping in the place of `args` holds keywords."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs is a {type(kwargs).__name__}: pass a dict of arguments")
    keywords = dict(kwargs or {})
    if not isinstance(args, Mapping):
        return as_arguments(args), keywords
    if not all(isinstance(key, str) for key in args):
        raise UsageError(f"args has a key that is no string. {_MAPPING_HINT}")
    if twice := sorted(keywords.keys() & set(args)):
        raise UsageError(f"args and kwargs both hold {', '.join(twice)}: give each argument once")
    return (), {**args, **keywords}


def argument_names(fn: Any, count: int, keywords: Sequence[str] = ()) -> list[str]:
    """Names for `count` positional arguments. Raises if they cannot fit the signature."""
    try:
        signature = inspect.signature(entry_of(fn))
    except (TypeError, ValueError):
        return [f"args[{k}]" for k in range(count)]
    if is_layer(fn):  # its `__call__` takes some keywords, such as `training`, for itself
        keywords = [name for name in keywords if name in signature.parameters]
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        # A decorator may take other arguments than the function it wraps.
        if not (inspect.isfunction(fn) and hasattr(fn, "__wrapped__")):
            hint = f". {LIST_HINT}" if count > 1 and "too many" in str(error) else ""
            hint = hint if count else f". {_MAPPING_HINT}"
            raise UsageError(
                f"args do not fit {name_of(fn)}({', '.join(signature.parameters)}): {error}{hint}"
            ) from None
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{k}]" for k in range(count)])[:count]


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
