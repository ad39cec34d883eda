"""Handles Keras's layers and each framework's own modules alike.

A module is an object that owns weights and can be called. Each kind has a subclass of `Modules`,
and the functions below pick the one that an object belongs to.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any

from gradcheck.frameworks.keras.layers import is_layer, layer_classes
from gradcheck.frameworks.keras.private import copy_layer, keras_2_in_float32
from gradcheck.frameworks.loading import owner


class Modules:
    """One kind of module. As it stands, it suits a framework that has none."""

    def __init__(self, *classes: type) -> None:
        self._classes = classes

    @property
    def classes(self) -> tuple[type, ...]:
        return self._classes

    def stays_whole(self, module: Any) -> bool:
        """Whether it is passed on as it is, though the framework could take it apart as a nest."""
        return False

    def weights_of(self, module: Any) -> list[Any]:
        """The trainable ones, in the module's order."""
        return list(module.trainable_variables)

    def entry_of(self, module: Any) -> Any:
        """The method that takes its arguments."""
        return module

    def path_of(self, running: Sequence[Any]) -> str:
        """The name of the last of these modules, through those that are running around it."""
        return "/".join(map(title_of, running))

    def in_type(self, fn: Any, dtype: str) -> Any:
        """`fn`, with a copy of its module that computes in `dtype`, if it needs one."""
        return fn

    def in_float32(self, fn: Any) -> Any:
        """The same for float32, and with nothing that narrows types on the way."""
        return fn


class KerasLayers(Modules):
    """Keras's layers, on any back end."""

    def entry_of(self, module: Any) -> Any:
        return module.call

    def in_float32(self, fn: Any) -> Any:
        if isinstance(layer := module_of(fn), layer_classes()[0]):
            return with_module(fn, copy_layer(layer, widen=True))

        def of_keras_2(*args: Any, **kwargs: Any) -> Any:
            with keras_2_in_float32(layer):
                return fn(*args, **kwargs)

        return of_keras_2


KERAS_LAYERS = KerasLayers()


def kind_of(value: Any) -> Modules | None:
    """None if it is no module."""
    if is_layer(value):
        return KERAS_LAYERS
    framework = owner(value)
    return framework.modules if framework and isinstance(value, framework.modules.classes) else None


def is_module(value: Any) -> bool:
    return kind_of(value) is not None


def stays_whole(value: Any) -> bool:
    kind = kind_of(value)
    return kind is not None and kind.stays_whole(value)


def module_of(fn: Any) -> Any:
    """The module that `fn` is, or is a method or partial application of. Otherwise None."""
    if isinstance(fn, functools.partial):
        return module_of(fn.func)
    subject = getattr(fn, "__self__", fn)
    return subject if is_module(subject) else None


def layer_of(fn: Any) -> Any:
    """The same, for a Keras layer alone."""
    module = module_of(fn)
    return module if is_layer(module) else None


def with_module(fn: Any, module: Any) -> Any:
    """`fn`, with another module in the place of `module_of(fn)`."""
    if isinstance(fn, functools.partial):
        return functools.partial(with_module(fn.func, module), *fn.args, **fn.keywords)
    return types.MethodType(fn.__func__, module) if isinstance(fn, types.MethodType) else module


def entry_of(fn: Any) -> Any:
    """The function that takes the arguments of `fn`."""
    kind = kind_of(fn)
    return kind.entry_of(fn) if kind else fn


def weights_of(value: Any) -> list[Any]:
    """The trainable weights of a module. Anything else has none."""
    kind = kind_of(value)
    return kind.weights_of(value) if kind else []


def names_of_variables(named: Iterable[tuple[Any, Sequence[tuple[str, Any]]]]) -> dict[int, str]:
    """By their ids, from modules with the paths of their variables. A variable goes by its path in
    the outermost module. Of several models, each one's class goes first."""
    roots, seen = [], set[int]()
    for module, variables in sorted(named, key=lambda pair: -len(pair[1])):
        if not seen.issuperset(ids := [id(variable) for _, variable in variables]):
            roots.append((module, variables))
            seen.update(ids)
    names: dict[int, str] = {}
    for module, variables in roots:
        prefix = f"{type(module).__name__}." if len(roots) > 1 else ""
        for path, variable in variables:
            names.setdefault(id(variable), prefix + path)
    return names


def title_of(module: Any) -> str:
    name = getattr(module, "name", None)
    return name if isinstance(name, str) else type(module).__name__


def path_of(running: Sequence[Any]) -> str:
    """The name of the last of these modules, through those that are running around it."""
    return (kind_of(running[-1]) or Modules()).path_of(running)
