"""Walks nested arguments and outputs, naming each leaf by its path."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gradcheck.errors import UsageError
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.keras.private import keras_mask
from gradcheck.frameworks.loading import loaded, owner
from gradcheck.frameworks.tensors import Named, Parts
from gradcheck.numerics.layout import Array

if TYPE_CHECKING:
    from gradcheck.frameworks.protocol import Framework

DEEPEST = 100
_PLAIN = (np.ndarray, np.generic, str, int, float, complex, type(None))


def map_leaves(
    change: Callable[[str, Any], Any], nest: Any, path: str, _above: tuple[int, ...] = ()
) -> Any:
    """A copy of `nest` with `change(path, leaf)` in place of each leaf."""
    parts = None if isinstance(nest, _PLAIN) else _parts(nest)
    if parts is None or (not _is_container(nest) and not _holds_floats(nest)):
        return change(path, nest)
    if id(nest) in _above and not _is_container(nest):  # an object's way back to its owner
        return nest
    if id(nest) in _above or len(_above) >= DEEPEST:
        why = "holds itself" if id(nest) in _above else f"is nested more than {DEEPEST} deep"
        raise UsageError(f"{path[:60]} {why}: pass the tensors in a plainer structure")
    items, rebuild = parts
    return rebuild(
        [map_leaves(change, v, path + suffix, (*_above, id(nest))) for suffix, v in items]
    )


def _is_container(nest: Any) -> bool:
    return isinstance(nest, Mapping | list | tuple) or dataclasses.is_dataclass(nest)


def _parts(nest: Any) -> Parts | None:
    """The items of `nest`, each with its part of a path, and how to build one like it."""
    if isinstance(nest, Mapping):
        keys = sorted(nest, key=str)  # a traced function and an eager one may order them apart

        def mapping(values: list[Any]) -> Any:
            built = copy.copy(nest) if isinstance(nest, dict) else dict.fromkeys(nest)
            built.update(zip(keys, values, strict=True))
            return built

        return [(f"[{key!r}]", nest[key]) for key in keys], mapping
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return [(f".{k}", v) for k, v in zip(nest._fields, nest, strict=True)], type(nest)._make  # type: ignore[attr-defined]
    if isinstance(nest, tuple) and hasattr(nest, "n_fields"):  # as `torch.sort` returns
        return [(f"[{k}]", item) for k, item in enumerate(nest)], type(nest)
    for kind in (list, tuple, collections.deque):
        if isinstance(nest, kind):
            return [(f"[{k}]", item) for k, item in enumerate(nest)], kind
    if is_array(nest) or is_variable(nest) or isinstance(nest, type):
        return None
    if parts := next(filter(None, (each.parts(nest) for each in list(loaded.values()))), None):
        return parts
    record = dataclasses.is_dataclass(nest) or isinstance(nest, types.SimpleNamespace)
    if not record and (callable(nest) or is_library(type(nest).__module__)):
        return None  # a layer's tensors are its weights
    return attributes(nest, copy.copy)


def attributes(record: Any, blank: Callable[[Any], Any]) -> Parts:
    """`blank` gives an object like `record`, whose attributes can be set."""
    declared = [vars(kind).get("__slots__", ()) for kind in type(record).__mro__]
    slots = [name for each in declared for name in ([each] if isinstance(each, str) else each)]
    names = [
        name
        for name in (*getattr(record, "__dict__", ()), *slots)
        if not name.startswith(("__", "_tf_")) and hasattr(record, name)
    ]

    def rebuild(values: list[Any]) -> Any:
        built = blank(record)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(built, name, value)
        return built

    return [(f".{name}", getattr(record, name)) for name in names], rebuild


def _holds_floats(record: Any) -> bool:
    """Any other object is passed on as it is, not copied."""
    pending, seen = [record], {}
    while pending:
        item = pending.pop()
        if is_float(item):
            return True
        if id(item) not in seen and not isinstance(item, _PLAIN) and (parts := _parts(item)):
            seen[id(item)] = item
            pending += [value for _, value in parts[0]]
    return False


def leaves(nest: Any, path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []

    def note(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    map_leaves(note, nest, path)
    return found


def is_variable(value: Any) -> bool:
    framework = owner(value)
    return framework is not None and framework.is_variable(value)


def is_array(value: Any) -> bool:
    """Whether `value` holds numbers or booleans as an array or tensor, dense or not."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    framework = owner(value)
    return framework is not None and framework.is_tensor(value)


def dtype_of(value: Any) -> np.dtype[Any] | None:
    """None for all but an array or a variable of numbers."""
    if not is_array(value) and not is_variable(value):
        return None
    framework = owner(value)
    return value.dtype if framework is None else framework.dtype_of(value)


def is_float(value: Any) -> bool:
    """Whether it is an array or a variable that can have a gradient."""
    dtype = dtype_of(value)
    return dtype is not None and (dtype.kind in "fc" or "float" in dtype.name)


def unwrap(value: Any) -> Any:
    framework = owner(value)
    return value if framework is None else framework.unwrap(value)


def to_numpy(value: Any) -> Array:
    """The numbers of any tensor or variable, perhaps without a copy: treat them as read-only."""
    framework = owner(value)
    return np.asarray(value) if framework is None else framework.numbers(value)


def values_of(value: Any, framework: Framework) -> Any:
    """The dense tensor that holds the numbers of an array, a variable or a tensor."""
    if owner(value) is not None:
        return framework.values_of(value)
    array = np.asarray(value)
    if array.dtype.char in "gG":
        raise UsageError(f"{framework.title} has no {array.dtype.name} (longdouble): use float64")
    return framework.tensor(array.astype(array.dtype.newbyteorder("="), copy=False))


def with_values(like: Any, values: Any) -> Any:
    framework = owner(like)
    return values if framework is None else framework.with_values(like, values)


def structure(value: Any) -> Named:
    framework = owner(value)
    return [] if framework is None else framework.structure(value)


def output_tensors(outputs: Any, framework: Framework, differentiable: bool = True) -> Named:
    """The numeric leaves of what a function returned, as named dense tensors."""
    found, tensors = leaves(outputs, "output"), []
    for name, leaf in found:
        if isinstance(leaf, Iterator):
            raise UsageError(f"{name} is an iterator, whose tensors stay hidden: return a list")
        if is_array(leaf) or is_variable(leaf) or isinstance(leaf, float | complex):
            if (other := owner(leaf)) not in (None, framework):
                raise UsageError(
                    f"{name} is a tensor of {other and other.title}, in a check of "
                    f"{framework.title}: keep one call to one framework, or name it in `framework`"
                )
            tensors.append((name, values_of(leaf, framework)))
    if differentiable:
        return [(name, tensor) for name, tensor in tensors if is_float(tensor)]
    tensors += [(name + suffix, part) for name, leaf in found for suffix, part in structure(leaf)]
    return [(name, tensor) for name, tensor in tensors if dtype_of(tensor) is not None]


def detached(nest: Any) -> Any:
    """A copy whose dense arrays, tensors and variables are NumPy arrays of their own."""

    def detach(_: str, leaf: Any) -> Any:
        if (framework := owner(leaf)) is None:
            return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf
        plain = dtype_of(leaf) is not None and keras_mask(leaf) is None
        return np.array(to_numpy(leaf)) if plain and framework.fits_an_array(leaf) else leaf

    return map_leaves(detach, nest, "")
