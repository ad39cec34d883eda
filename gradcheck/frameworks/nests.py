"""Walks nested arguments and outputs, naming each leaf by its path."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, MappingView, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from gradcheck.errors import UsageError
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.keras.private import keras_mask
from gradcheck.frameworks.loading import loaded, owner
from gradcheck.frameworks.modules import stays_whole
from gradcheck.frameworks.tensors import Named, Parts
from gradcheck.numerics.layout import Array

if TYPE_CHECKING:
    from gradcheck.frameworks.protocol import Framework

DEEPEST = 100
_PLAIN = (np.ndarray, np.generic, str, int, float, complex, type(None))


def map_leaves(change: Callable[[str, Any], Any], nest: Any, path: str) -> Any:
    """A copy of `nest` with `change(path, leaf)` in place of each leaf."""
    return _walk(change, True, nest, path, ())


def leaves(nest: Any, path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    _walk(lambda *named: found.append(named), False, nest, path, ())
    return found


def leaves_of_any(nest: Any) -> list[Any]:
    """Without their paths. A nest that holds itself has none."""
    try:
        return [leaf for _, leaf in leaves(nest, "")]
    except UsageError:
        return []


def _walk(
    change: Callable[[str, Any], Any], copies: bool, nest: Any, path: str, above: tuple[int, ...]
) -> Any:
    parts = None if isinstance(nest, _PLAIN) else _parts(nest)
    if parts is None or (not _is_container(nest) and not _holds_floats(nest)):
        return change(path, nest)
    if id(nest) in above and not _is_container(nest):  # an object's way back to its owner
        return nest
    if id(nest) in above or len(above) >= DEEPEST:
        why = "holds itself" if id(nest) in above else f"is nested more than {DEEPEST} deep"
        raise UsageError(f"{path[:60]} {why}: pass the tensors in a plainer structure")
    (items, rebuild), above = parts, (*above, id(nest))
    values = [_walk(change, copies, item, path + suffix, above) for suffix, item in items]
    return rebuild(values) if copies else None


def _is_container(nest: Any) -> bool:
    return isinstance(nest, Mapping | list | tuple) or dataclasses.is_dataclass(nest)


def _parts(nest: Any) -> Parts | None:
    """The items of `nest`, each with its part of a path, and how to build one like it."""
    if isinstance(nest, Mapping):
        keys = sorted(nest, key=str)  # a traced function and an eager one may order them apart
        return [(f"[{k!r}]", nest[k]) for k in keys], functools.partial(_mapping_like, nest, keys)
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return [(f".{k}", v) for k, v in zip(nest._fields, nest, strict=True)], type(nest)._make  # type: ignore[attr-defined]
    if isinstance(nest, tuple) and hasattr(nest, "n_fields"):  # as `torch.sort` returns
        return [(f"[{k}]", item) for k, item in enumerate(nest)], type(nest)
    if isinstance(nest, list | tuple | collections.deque):
        items = [(f"[{k}]", item) for k, item in enumerate(nest)]
        return items, functools.partial(_sequence_like, nest)
    if isinstance(nest, MappingView):  # as `values()` returns
        return _parts(list(nest))  # type: ignore[call-overload]
    if is_array(nest) or is_variable(nest) or isinstance(nest, type) or stays_whole(nest):
        return None
    if parts := next(filter(None, (each.parts(nest) for each in list(loaded.values()))), None):
        return parts
    record = dataclasses.is_dataclass(nest) or isinstance(nest, types.SimpleNamespace)
    if not record and (callable(nest) or is_library(type(nest).__module__)):
        return None  # a layer's tensors are its weights
    return attributes(nest, copy.copy)


def _mapping_like(nest: Any, keys: list[Any], values: list[Any]) -> Any:
    """A subclass may refuse to be written to, so its base class fills it."""
    items, kind = dict.fromkeys(nest) | dict(zip(keys, values, strict=True)), type(nest)
    if isinstance(nest, collections.UserDict | collections.defaultdict) or (
        isinstance(nest, dict) and is_library(kind.__module__)
    ):
        built = copy.copy(nest)
        built.update(items)
        return built
    if not isinstance(nest, dict):
        try:
            return kind(items)
        except TypeError:  # its constructor takes something else
            return items
    base: Any = collections.OrderedDict if isinstance(nest, collections.OrderedDict) else dict
    built = base.__new__(kind)
    for key, value in items.items():
        base.__setitem__(built, key, value)
    if getattr(nest, "__dict__", None) is nest:  # its items are its attributes
        built.__dict__ = built
        return built
    for name, value in getattr(nest, "__dict__", {}).items():
        vars(built)[name] = items[name] if name in items and value is nest[name] else value
    return built


def _sequence_like(nest: Any, values: list[Any]) -> Any:
    if isinstance(nest, collections.deque):
        return collections.deque(values, nest.maxlen)
    base: Any = list if isinstance(nest, list) else tuple
    if is_library(type(nest).__module__):
        return base(values)
    built = base.__new__(type(nest), values)
    if base is list:
        list.extend(built, values)
    getattr(built, "__dict__", {}).update(getattr(nest, "__dict__", {}))
    return built


def slots_of(kind: type) -> list[str]:
    declared = [vars(base).get("__slots__", ()) for base in kind.__mro__]
    slots = (name for each in declared for name in ([each] if isinstance(each, str) else each))
    # A subclass may hide a slot behind a property, which computes its value and cannot be set.
    return [
        name
        for name in slots
        if not name.startswith("__") and not isinstance(getattr(kind, name, None), property)
    ]


def attributes(record: Any, blank: Callable[[Any], Any]) -> Parts:
    """`blank` gives an object like `record`, whose attributes can be set."""
    names = [
        name
        for name in (*getattr(record, "__dict__", ()), *slots_of(type(record)))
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


def unusable_kind(value: Any) -> str:
    """In words, for a float tensor whose numbers gradcheck cannot get at. Otherwise empty."""
    framework = owner(value)
    return framework.unusable_kind(value) if framework and is_float(value) else ""


def require_usable(name: str, value: Any) -> None:
    if kind := unusable_kind(value):
        raise UsageError(
            f"'{name}' is {kind}, which gradcheck cannot read or move: check a function that "
            "takes and returns plain tensors, and converts them inside"
        )


def require_order(name: str, value: Any) -> None:
    if isinstance(value, Set) and any(map(is_float, value)):
        raise UsageError(f"{name} is a set, whose tensors have no fixed order: use a list")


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
        require_order(name, leaf)
        if is_array(leaf) or is_variable(leaf) or isinstance(leaf, float | complex):
            if (other := owner(leaf)) not in (None, framework):
                raise UsageError(
                    f"{name} is a tensor of {other and other.title}, in a check of "
                    f"{framework.title}: keep one call to one framework, or name it in `framework`"
                )
            require_usable(name, leaf)
            tensors.append((name, values_of(leaf, framework)))
    if differentiable:
        return [(name, tensor) for name, tensor in tensors if is_float(tensor)]
    tensors += [(name + suffix, part) for name, leaf in found for suffix, part in structure(leaf)]
    return [(name, tensor) for name, tensor in tensors if dtype_of(tensor) is not None]


def detached(nest: Any, copies: Mapping[int, Any] | None = None) -> Any:
    """A copy whose dense arrays, tensors and variables are NumPy arrays of their own.

    `copies` has other stand-ins for some of them, by their ids.
    """

    def detach(_: str, leaf: Any) -> Any:
        if copies and id(leaf) in copies:
            return copies[id(leaf)]
        if (framework := owner(leaf)) is None:
            return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf
        plain = dtype_of(leaf) is not None and keras_mask(leaf) is None
        plain = plain and framework.fits_an_array(leaf) and not unusable_kind(leaf)
        return np.array(to_numpy(leaf)) if plain else leaf

    return map_leaves(detach, nest, "")
