"""Finds the variables that a function can reach, without running or tracing it.

Tapes miss moving statistics and seed generators, and tracing is slow and fails on eager-only
code. So this follows the function's closure, globals and attributes instead.
"""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

_FRAMEWORKS = frozenset(
    {"tensorflow", "keras", "tf_keras", "numpy", "gradcheck", *sys.stdlib_module_names}
)
_HOLD_NO_MODELS = frozenset({"_pytest", "pluggy", "hypothesis", "logging", "threading", "unittest"})
_WRITTEN_AS_A_USER = frozenset({"suites", "fixtures", "audit", "structures"})
_ATOMS = (
    str, bytes, int, float, complex, type(None), np.ndarray, np.generic, tf.Tensor, tf.Operation,
    tf.TensorShape, tf.DType, types.ModuleType, types.FrameType, types.CodeType,
)  # fmt: skip
_MOST_OBJECTS, _REMEMBERED = 300_000, 1 << 14
TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
_STATE = (tf.Variable, keras.Variable, *TABLES)


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module belongs to Python, TensorFlow, Keras or NumPy rather than to the user."""
    parts = str(module).split(".")
    shipped = parts[0] == "gradcheck" and not _WRITTEN_AS_A_USER.isdisjoint(parts)
    return parts[0] in _FRAMEWORKS and not shipped


def reachable_variables(*roots: Any) -> list[Any]:
    """TensorFlow and Keras variables and mutable tables, in a repeatable order."""
    found, seen, pending = [], {}, list(reversed(roots))
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item  # holding it keeps its id unique
        if issubclass(type(item), _STATE):
            found.append(item)
        elif len(seen) > _MOST_OBJECTS:
            return [o for o in gc.get_objects() if issubclass(type(o), _STATE)]
        else:
            pending += [n for n in _neighbours(item) if _may_hold_state(cast(Any, type(n)))]
    return found


@functools.lru_cache(_REMEMBERED)  # `issubclass` is slow on abstract classes
def _may_hold_state(kind: type) -> bool:
    return issubclass(kind, _STATE) or not issubclass(kind, _ATOMS)


def _neighbours(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is types.FunctionType:
        own = [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
        library = is_library(item.__globals__.get("__name__"))
        return own if library else [*own, *_named_globals(item)]
    if issubclass(kind, type):
        return () if is_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if issubclass(kind, tf.Graph):
        return list(getattr(item, "variables", ()))
    if str(kind.__module__).split(".")[0] in _HOLD_NO_MODELS:
        return ()
    return gc.get_referents(item)


def _named_globals(function: types.FunctionType) -> Iterator[Any]:
    names = _names(function.__code__)
    cells = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
    pending = [function.__globals__[n] for n in names if n in function.__globals__] + cells
    pending += [sys.modules[name] for name in names if name in sys.modules]
    modules = set()
    for value in pending:
        if type(value) is not types.ModuleType:
            yield value
        elif value not in modules and not is_library(value.__name__):
            modules.add(value)
            pending += [vars(value)[name] for name in names if name in vars(value)]


@functools.lru_cache(_REMEMBERED)
def _names(code: types.CodeType) -> tuple[str, ...]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names(constant)
        elif isinstance(constant, str):
            names.append(constant)  # for getattr(module, "name") and globals()["name"]
    return tuple(dict.fromkeys(names))
