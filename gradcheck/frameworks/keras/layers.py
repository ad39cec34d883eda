"""Keras's layers on any back end. Keras 3 and Keras 2 (`tf_keras`) are used only if loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from gradcheck.frameworks.patching import all_of, patched


def layer_classes() -> tuple[type[Any], ...]:
    modules = (getattr(sys.modules.get(name), "layers", None) for name in ("keras", "tf_keras"))
    return tuple(module.Layer for module in modules if module is not None)


def variable_classes() -> tuple[type[Any], ...]:
    return (sys.modules["keras"].Variable,) if sys.modules.get("keras") else ()


def is_layer(value: Any) -> bool:
    return isinstance(value, layer_classes())


def is_keras_variable(value: Any) -> bool:
    return isinstance(value, variable_classes())


def around_layers(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes each call of a layer through `around(call, layer, *args, **kwargs)`."""
    return all_of(patched(kind, "__call__", around) for kind in layer_classes())


@contextmanager
def added_losses(is_wanted: Callable[[Any], bool]) -> Iterator[list[Any]]:
    """What layers pass to `add_loss`."""
    found: list[Any] = []

    def add_loss(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        for given in (*args, *kwargs.values()):
            found.extend(filter(is_wanted, given if isinstance(given, list | tuple) else [given]))
        return original(layer, *args, **kwargs)

    with all_of(patched(kind, "add_loss", add_loss) for kind in layer_classes()):
        yield found


@contextmanager
def watching_variables(touched: Callable[[Any], None], read: list[Any]) -> Iterator[None]:
    """Reports each variable before it is first read or assigned to."""
    seen: dict[int, Any] = {}

    def note(original: Any, variable: Any, *args: Any) -> Any:
        if id(variable) not in seen:
            seen[id(variable)] = variable
            touched(variable)
            read.append(variable)
        return original(variable, *args)

    names = ("value", "assign")
    with all_of(patched(kind, name, note) for kind in variable_classes() for name in names):
        yield
