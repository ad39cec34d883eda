"""Finds the variables that a function can reach, without running or tracing it.

Tapes miss moving statistics and seed generators, and tracing is slow and fails on eager-only
code. So this follows the function's closure, globals and attributes instead.
"""

from __future__ import annotations

import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from gradcheck.frameworks.keras.layers import variable_classes
from gradcheck.frameworks.loading import name_for_module, name_for_type

if TYPE_CHECKING:
    from gradcheck.frameworks.protocol import Framework

_LIBRARIES = frozenset([
    "tensorflow", "keras", "tf_keras", "torch", "jax", "jaxlib", "numpy", "optree", "gradcheck",
    *sys.stdlib_module_names,
])  # fmt: skip
_HOLD_NO_MODELS = frozenset({"_pytest", "pluggy", "hypothesis", "logging", "threading", "unittest"})
_WRITTEN_AS_A_USER = frozenset({"suites", "fixtures", "audit", "structures"})
_ATOMS = (
    str, bytes, int, float, complex, type(None), np.ndarray, np.generic, types.ModuleType,
    types.FrameType, types.CodeType, weakref.ref,
)  # fmt: skip
_MOST_OBJECTS, _MOST_CODE, _REMEMBERED = 300_000, 2_000, 1 << 14


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module belongs to Python, NumPy or a framework rather than to the user."""
    parts = str(module).split(".")
    shipped = parts[0] == "gradcheck" and not _WRITTEN_AS_A_USER.isdisjoint(parts)
    return parts[0] in _LIBRARIES and not shipped


class Reach(NamedTuple):
    """What some objects lead to, in a repeatable order."""

    holders: list[Any]  # variables, and what else the framework keeps state in
    objects: list[Any]  # all that lay on the way


def reachable_state(framework: Framework, *roots: Any) -> list[Any]:
    return reach_of(framework, *roots).holders


def reach_of(framework: Framework, *roots: Any) -> Reach:
    holders, found, seen = (*framework.holders, *variable_classes()), [], {}
    sorts, pending = _sorter(holders, framework.atoms), list(reversed(roots))
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item  # holding it keeps its id unique
        is_holder, may_lead_to_more = sorts(type(item))
        if is_holder:
            found.append(item)
        if len(seen) > _MOST_OBJECTS:
            found = [o for o in gc.get_objects() if issubclass(type(o), holders)]
            break
        if may_lead_to_more:
            pending += [n for n in _neighbours(item) if any(sorts(type(n)))]
    return Reach(found, list(seen.values()))


@functools.cache
def _sorter(
    holders: tuple[type, ...], atoms: tuple[type, ...]
) -> Callable[[Any], tuple[bool, bool]]:
    @functools.lru_cache(_REMEMBERED)  # `issubclass` is slow on abstract classes
    def sorts(kind: type) -> tuple[bool, bool]:
        closed: Any = (*_ATOMS, *atoms, *variable_classes())
        return issubclass(kind, holders), not issubclass(kind, closed)

    return sorts


def packages_used(*roots: Any) -> set[str]:
    """The frameworks that the user's code names or holds objects of, and "keras" if it does."""
    found, seen, pending = set[str](), dict[int, Any](), list(roots)
    for item in pending:
        if id(item) in seen or len(seen) > _MOST_CODE:
            continue
        seen[id(item)], kind = item, cast(Any, type(item))
        if issubclass(kind, types.ModuleType):
            module = item.__name__
        elif issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
            module = item.__module__
        else:
            module = kind.__module__
        name = name_for_module(module) or name_for_type(item if issubclass(kind, type) else kind)
        if name:
            found.add("keras" if str(module).startswith("keras") else name)
        elif not issubclass(kind, _ATOMS):
            pending += _neighbours(item)
    return found


def _neighbours(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is types.FunctionType:
        own = [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
        library = is_library(item.__globals__.get("__name__"))
        return own if library else [*own, *_named_globals(item)]
    if issubclass(kind, type):
        return () if is_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if kind.__name__.endswith("Graph") and name_for_type(kind) == "tensorflow":  # type: ignore[arg-type]
        return list(getattr(item, "variables", ()))
    if str(kind.__module__).split(".")[0] in _HOLD_NO_MODELS:
        return ()
    return gc.get_referents(item)


def _named_globals(function: types.FunctionType) -> Iterator[Any]:
    names = names_in(function.__code__)
    cells = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
    pending = [function.__globals__[n] for n in names if n in function.__globals__] + cells
    pending += [sys.modules[name] for name in names if sys.modules.get(name)]  # a local import
    modules = set()
    for value in pending:
        yield value
        if (
            type(value) is types.ModuleType
            and value not in modules
            and not is_library(value.__name__)
        ):
            modules.add(value)
            pending += [vars(value)[name] for name in names if name in vars(value)]


@functools.lru_cache(_REMEMBERED)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Those by which it may refer to a global."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += names_in(constant)
        elif isinstance(constant, str):
            names.append(constant)  # for getattr(module, "name") and globals()["name"]
    return tuple(dict.fromkeys(names))
