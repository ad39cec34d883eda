"""Saves the Python objects that a function can reach, and puts them back.

Much state lives outside variables: a module's hooks, a cache of keys and values, a random key in an
attribute. An object is put back as a whole or not at all, since a flag that says "done" must never
outlive what was done.

A module, an argument, and whatever these own are always put back. Any other object is put back only
if a run has changed the tensors in it. So a counter or a log that the user keeps beside the
function goes on counting.
"""

from __future__ import annotations

import collections
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gradcheck.frameworks import nests
from gradcheck.frameworks.discovery import is_library, names_in
from gradcheck.frameworks.loading import owner

_UNSET = object()
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_CODE = (types.ModuleType, types.FunctionType, type)


class Contents:
    """What one dict, list, set or deque held. A subclass's own methods are passed by."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self._base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
        self.saved = self.now()

    def now(self) -> list[Any]:
        """Of a dict, each key followed by its value."""
        if issubclass(self._base, dict):
            return list(itertools.chain.from_iterable(self._base.items(self.container)))
        return list(self._base.__iter__(self.container))

    def differs(self, items: list[Any]) -> bool:
        now = self.now()
        return len(now) != len(items) or not all(map(operator.is_, now, items))

    def has_changed(self) -> bool:
        return self.differs(self.saved)

    def restore(self) -> None:
        self.put(self.saved)

    def put(self, items: list[Any]) -> None:
        """`items` are as `now` gives them."""
        if self.differs(items):
            self._write(items)

    def _write(self, items: list[Any]) -> None:
        base, container = self._base, self.container
        base.clear(container)
        if issubclass(base, dict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(container, key, value)
        elif base is set:
            base.update(container, items)
        else:
            base.extend(container, items)


class _Attributes(Contents):
    """Some attributes that have no dict of their own: slots, a cell's, or a class's."""

    def __init__(self, holder: Any, names: Sequence[str]) -> None:
        self._holder, self._names = holder, names
        self._base = type if isinstance(holder, type) else object
        self.saved = self.now()

    def now(self) -> list[Any]:
        return list(map(self._read, self._names))

    def _read(self, name: str) -> Any:
        try:
            return self._base.__getattribute__(self._holder, name)
        except (AttributeError, ValueError):  # the latter for a cell that is empty
            return _UNSET

    def _write(self, items: list[Any]) -> None:
        for name, value in zip(self._names, items, strict=True):
            if value is not _UNSET:
                self._base.__setattr__(self._holder, name, value)
            elif self._read(name) is not _UNSET:
                self._base.__delattr__(self._holder, name)


class _Globals:
    """Shows a function's globals as attributes."""

    def __init__(self, function: types.FunctionType) -> None:
        self.__dict__ = function.__globals__


@dataclass
class _Whole:
    """An instance or a captured name, with the containers inside it."""

    holder: Any
    parts: list[Contents]
    always: bool
    is_instance: bool


class Objects:
    """The saved objects of one call."""

    def __init__(self, is_built: Callable[[Any], bool], is_stray: Callable[[Any], bool]) -> None:
        """A run that adds an item which `is_built` has built its object, which then stays as it
        is. An item that `is_stray` is of no use after its run, and must not stay anywhere."""
        self._is_built, self._is_stray = is_built, is_stray
        self._wholes: dict[Any, _Whole] = {}
        self._containers: dict[int, Contents] = {}

    @property
    def parts(self) -> list[Contents]:
        return [part for whole in self._wholes.values() for part in whole.parts]

    def add_owned(self, roots: Iterable[Any]) -> None:
        """These, and the instances inside them, are always put back."""
        pending = list(roots)
        for holder in pending:
            if id(holder) not in self._wholes:
                pending += self._add(id(holder), holder, _parts_of(holder), always=True)
            self._wholes[id(holder)].always = True

    def add(self, reachable: Iterable[Any]) -> None:
        """Of the user's instances, classes and functions among these."""
        for item in reachable:
            if type(item) is types.FunctionType:
                self._add_captures(item)
            elif issubclass(type(item), type):
                if not is_library(item.__module__):
                    self._add_names(item, item, vars(item), list(vars(item)))
            elif is_users_instance(item) and id(item) not in self._wholes:
                self._add(id(item), item, _parts_of(item), is_instance=True)

    def _add_captures(self, function: types.FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")):
            return
        for cell in function.__closure__ or ():
            if id(cell) not in self._wholes:
                self._add(id(cell), cell, [_Attributes(cell, ["cell_contents"])])
        namespace = function.__globals__
        self._add_names(namespace, _Globals(function), namespace, names_in(function.__code__))

    def _add_names(self, key: Any, holder: Any, namespace: Any, names: Iterable[str]) -> None:
        for name in names:
            if name not in namespace or name.startswith("__") or (id(key), name) in self._wholes:
                continue
            value = namespace[name]
            if value is None or _is_container(value) or _is_tensor(value):
                self._add((id(key), name), holder, [_Attributes(holder, [name])])

    def _add(
        self,
        key: Any,
        holder: Any,
        parts: list[Contents],
        always: bool = False,
        is_instance: bool = False,
    ) -> list[Any]:
        """Returns the instances inside it."""
        instances, pending = [], [item for part in parts for item in part.saved]
        for item in pending:
            if issubclass(type(item), tuple):
                pending += tuple.__iter__(item)
            elif not _is_container(item):
                if always and is_users_instance(item):
                    instances.append(item)
            elif id(item) not in self._containers:
                parts.append(self._containers.setdefault(id(item), Contents(item)))
                pending += parts[-1].saved
        self._wholes[key] = _Whole(holder, parts, always, is_instance)
        return instances

    def keep(self, holder: Any) -> None:
        """Takes an instance as it is now."""
        self._keep(id(holder))

    def _keep(self, key: Any) -> None:
        whole = self._wholes[key]
        for part in whole.parts:
            part.saved = part.now()
        self.add_owned(self._add(key, whole.holder, whole.parts, whole.always, whole.is_instance))

    def restore(self) -> None:
        for key, whole in list(self._wholes.items()):
            if not (changed := [part for part in whole.parts if part.has_changed()]):
                continue
            before = [item for part in changed for item in part.saved]
            after = [item for part in changed for item in part.now()]
            gone, new = list(_inside(before, after)), list(_inside(after, before))
            if any(map(self._is_built, new)):
                self._keep(key)
                continue
            is_state = _is_tensor if whole.is_instance else self._is_stray
            if whole.always or any(map(_is_tensor, gone)) or any(map(is_state, new)):
                for part in changed:
                    part.restore()


def is_users_instance(item: Any) -> bool:
    kind = type(item)
    if kind is types.SimpleNamespace:
        return True
    return not is_library(kind.__module__) and not issubclass(kind, _CODE)


def _is_container(item: Any) -> bool:
    return issubclass(type(item), _CONTAINERS)


def _is_tensor(item: Any) -> bool:
    framework = owner(item)
    return framework is not None and framework.is_tensor(item)


def _parts_of(instance: Any) -> list[Contents]:
    slots = nests.slots_of(type(instance))
    parts: list[Contents] = [_Attributes(instance, slots)] if slots else []
    with suppress(AttributeError):  # it has slots alone
        if type(attributes := object.__getattribute__(instance, "__dict__")) is dict:
            parts.append(Contents(attributes))
    return parts


def _inside(items: list[Any], but: list[Any]) -> Iterator[Any]:
    """The items that are not in `but`, and all that is nested in those."""
    others = set(map(id, but))
    for item in (item for item in items if id(item) not in others):
        yield item
        yield from nests.leaves_of_any(item)
