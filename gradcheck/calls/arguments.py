"""The arguments of a call, taken apart into tensors, and put together again for each run."""

from __future__ import annotations

import copy
import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.modules import is_module
from gradcheck.frameworks.objects import is_users_instance
from gradcheck.frameworks.protocol import Framework

Filled = tuple[list[Any], dict[str, Any]]  # positional and keyword arguments


class Arguments:
    """Knows where each tensor sits among the arguments. Each float one is a candidate leaf."""

    def __init__(
        self, positional: dict[str, Any], keywords: dict[str, Any], framework: Framework
    ) -> None:
        self._positional, self._keywords, self._framework = positional, keywords, framework
        self.candidates: list[Leaf] = []
        self.places: dict[Leaf, list[str]] = {}  # its paths, and the names of their arguments
        self.python_floats: list[str] = []
        self.integers: set[str] = set()  # the paths and the arguments that hold such arrays
        self.modules: dict[str, Any] = {}  # by path
        self.objects: list[Any] = []  # that every run shares, as they hold no float to replace
        self.unusable: dict[str, Any] = {}  # tensors that are passed on, and cannot be moved
        self.tensors: dict[str, tuple[Leaf | None, Any]] = {}  # of each array, by its path
        self._iterators: dict[str, Iterator[Any]] = {}
        self._by_identity: dict[int, Leaf] = {}
        for name, value in (positional | keywords).items():
            for path, item in nests.leaves(value, name):
                self._adopt(name, path, item)

    def leaf_at(self, path: str) -> Leaf | None:
        return self.tensors[path][0] if path in self.tensors else None

    def _adopt(self, argument: str, path: str, value: Any) -> None:
        nests.require_order(path, value)
        if nests.unusable_kind(value):
            self.unusable[path] = value
        elif nests.is_array(value) or nests.is_variable(value):
            self._adopt_tensor(argument, path, value)
        elif isinstance(value, float | complex):
            self.python_floats.append(path)
        elif is_module(value):
            self.modules[path] = value
        elif is_users_instance(value):
            self.objects.append(value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            # Every run gets the same items. Only an iterator that can be copied keeps its own.
            own = copy.copy(value) if hasattr(value, "__setstate__") else value
            self._iterators[path] = itertools.tee(own, 1)[0]

    def _adopt_tensor(self, argument: str, path: str, value: Any) -> None:
        framework = self._framework
        variable = nests.unwrap(value) if nests.is_variable(value) else None
        tensor = nests.values_of(value, framework) if variable is None else variable
        leaf = None
        if not nests.is_float(tensor):
            self.integers |= {argument, path}
        elif (leaf := self._by_identity.get(id(tensor))) is None:
            numbers = nests.to_numpy(tensor)
            leaf = Leaf(path, numbers if variable is None else np.array(numbers), variable)
            leaf.argument, leaf.like = argument, tensor
            leaf.needs_gradient = framework.needs_gradient(value)
            self.candidates.append(leaf)
            if framework.has_identity or variable is not None:
                self._by_identity[id(tensor)] = leaf
        if leaf is not None:
            self.places.setdefault(leaf, []).extend((path, argument))
        if variable is None:
            self.tensors[path] = leaf, tensor

    def usual_leaves(self) -> list[Leaf]:
        """If tensors say whether they need a gradient, and one does, the others are constants."""
        needing = [leaf for leaf in self.candidates if leaf.needs_gradient]
        return needing if needing and self._framework.marks_inputs else list(self.candidates)

    def pass_as_it_is(self, leaf: Leaf) -> None:
        """Makes a variable of a tensor that the function also reaches by another way."""
        leaf.variable = leaf.like
        self.tensors = {path: item for path, item in self.tensors.items() if item[0] is not leaf}

    def filled(self, value: Callable[[Leaf, Any, Any], Any]) -> Filled:
        """The arguments, with `value(leaf, as given, its tensor)` for each float array."""

        def fill(path: str, like: Any) -> Any:
            if path in self._iterators:
                return copy.copy(self._iterators[path])
            if path not in self.tensors:
                return like
            leaf, tensor = self.tensors[path]
            if leaf is None:
                return nests.with_values(like, tensor)
            return value(leaf, like, tensor)

        positional, keywords = (
            {name: nests.map_leaves(fill, given, name) for name, given in each.items()}
            for each in (self._positional, self._keywords)
        )
        return list(positional.values()), keywords

    def holding(self, tensors: Mapping[Leaf, Any]) -> Filled:
        """The arguments, with these tensors in the places of the float arrays."""
        return self.filled(lambda leaf, like, _: nests.with_values(like, tensors[leaf]))

    @contextmanager
    def replaced(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        """Puts other tensors at some paths, for a while."""
        before = self.tensors
        self.tensors = before | {path: (before[path][0], t) for path, t in tensors.items()}
        try:
            yield
        finally:
            self.tensors = before

    def for_a_result(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies in NumPy. Beside constants, a tensor that needs a gradient must still say so."""
        usual, source = self.usual_leaves(), self._framework.source
        marked = [] if usual == self.candidates else usual
        copies = {id(leaf.like): source(leaf.value, leaf.like) for leaf in marked}
        given = tuple(self._positional.values()), self._keywords
        args, kwargs = (nests.detached(each, copies) for each in given)
        return args, kwargs
