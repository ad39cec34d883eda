"""Keras's layers and each framework's modules, alike."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.loading import owner


def is_module(value: Any) -> bool:
    framework = owner(value)
    return is_layer(value) or (framework is not None and framework.is_module(value))


def module_of(fn: Any) -> Any:
    """The module that `fn` is, or is a method or partial application of; else None."""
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
    if is_layer(fn):
        return fn.call
    framework = owner(fn)
    return framework.entry_of(fn) if framework and framework.is_module(fn) else fn


def weights_of(module: Any) -> list[Any]:
    """The trainable ones, in the module's order."""
    if is_layer(module):
        return list(module.trainable_variables)
    framework = owner(module)
    return framework.weights_of(module) if framework and framework.is_module(module) else []


def title_of(module: Any) -> str:
    name = getattr(module, "name", None)
    return name if isinstance(name, str) else type(module).__name__


def path_of(modules: Sequence[Any]) -> str:
    """Of the last one, through those that are running around it."""
    last, framework = modules[-1], owner(modules[-1])
    for k, outer in enumerate(modules[:-1]) if framework and not is_layer(last) else ():
        if framework and (name := framework.name_within(last, outer)):
            return "/".join([*map(title_of, modules[:k]), name])
    return "/".join(map(title_of, modules))
