"""Saves a function's variables and the global random streams, and puts them back.

A check runs a function many times. Each run must start from the same state, and the user must get
that state back at the end.
"""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradcheck.frameworks import nests
from gradcheck.frameworks.discovery import Reach
from gradcheck.frameworks.keras.private import keras_global_seed
from gradcheck.frameworks.modules import is_module
from gradcheck.frameworks.objects import Objects
from gradcheck.numerics.layout import Array

Weights = Sequence[tuple[Any, Any]]  # variables, each with the tensor to read it as


@dataclass
class Watch:
    """What a first run of a function touched, and how much it computed."""

    read: list[Any] = field(default_factory=list)  # variables
    created: list[Any] = field(default_factory=list)
    unusable: list[Any] = field(default_factory=list)  # weights of a kind that cannot be moved
    on_purpose: list[str] = field(default_factory=list)  # items of `intended` that need no listing
    entries: int = 0  # in the results of all its ops
    largest: int = 0  # in the largest of those

    def count(self, size: int) -> None:
        self.entries, self.largest = self.entries + size, max(self.largest, size)


class Streams:
    """The global streams of NumPy and of Python."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        self._drawn_from = True, True

    def note_which_are_used(self) -> None:
        """The others are left alone from now on, as another thread may draw from them."""
        now: Any = np.random.get_state(legacy=False)
        same = all(np.array_equal(v, self._numpy["state"][k]) for k, v in now["state"].items())
        same &= now["has_gauss"] == self._numpy["has_gauss"]
        self._drawn_from = random.getstate() != self._python, not same

    def restore(self) -> None:
        if self._drawn_from[0]:
            random.setstate(self._python)
        if self._drawn_from[1]:
            np.random.set_state(self._numpy)


class State(ABC):
    """Variables, with the values that they had when they were added. Each adapter extends it."""

    def __init__(self) -> None:
        self.variables: dict[int, Any] = {}
        self.streams: Streams | None = None
        self.only_variables = False  # what else runs leave behind stays, so that they may differ
        self.objects = Objects(self._is_built, self._is_stray)
        self._saved: dict[int, Any] = {}
        self._wrappers: dict[int, Any] = {}  # Keras's variables, by the framework's own

    @abstractmethod
    def add(self, holders: Iterable[Any]) -> None: ...

    def add_reach(self, reach: Reach) -> None:
        self.add(reach.holders)
        self.objects.add(reach.objects)

    def _is_built(self, item: Any) -> bool:
        """Whether an object that gains this item in a run was being built by that run."""
        return nests.is_variable(item) or is_module(item)

    def _is_stray(self, item: Any) -> bool:
        """Whether an item is of no use once the run that made it has ended."""
        return False

    def as_given(self, tensor: Any, needs_gradient: bool) -> Any:
        """One of the user's tensors, changed as little as it takes to differentiate by it."""
        return tensor

    def loses_in_copying(self, tensors: list[Any]) -> bool:
        """Whether entries of these share memory, which those of their copies do not."""
        return False

    def free_on_device(self, tensors: list[Any]) -> int | None:
        """The bytes left on the accelerators that hold these, if a twin is to run there."""
        return None

    def version(self, tensor: Any) -> int:
        """It grows with each write to the tensor."""
        return 0

    @abstractmethod
    def _read(self, variable: Any) -> Any:
        """All that it takes to put a variable back."""

    @abstractmethod
    def _write(self, variable: Any, saved: Any) -> None: ...

    @abstractmethod
    def saved_tensor(self, variable: Any) -> Any: ...

    @abstractmethod
    def held(self, variable: Any) -> Any:
        """A tensor that keeps the variable's present value."""

    @abstractmethod
    def assign(self, variable: Any, tensor: Any) -> None: ...

    def _keep(self, variable: Any) -> None:
        self.variables[id(variable)], self._saved[id(variable)] = variable, self._read(variable)

    def hold_streams(self) -> None:
        """Each run is to start from the same place in the global random streams."""
        self.add(keras_global_seed())
        self.streams = Streams()

    @abstractmethod
    def watching(self) -> AbstractContextManager[Watch]:
        """Notes what a run touches, and saves each variable before it is first changed."""

    def watched(self, run: Callable[[], Any]) -> tuple[Any, Watch]:
        """What `run` returns, and what it touched."""
        __tracebackhide__ = True
        with self.watching() as watch:
            return run(), watch

    def weights_read(self, watch: Watch, run: Callable[[Weights], list[Any]]) -> list[Any]:
        """The variables that a function reads. `run` calls it with others in their place."""
        return watch.read

    def calling(self, weights: Weights | None) -> AbstractContextManager[Any]:
        """Around the user's code."""
        return nullcontext()

    def filling(self, filler: float) -> AbstractContextManager[Any]:
        """Around one run. Floats that are allocated and not initialised start as `filler`."""
        return nullcontext()

    def watching_creation(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @contextmanager
    def leaving_objects(self) -> Iterator[None]:
        """Restores only the variables, for a while."""
        before, self.only_variables = self.only_variables, True
        try:
            yield
        finally:
            self.only_variables = before

    def restore(self, but: Iterable[Any] = ()) -> None:
        if self.streams:
            self.streams.restore()
        if not self.only_variables:
            self.objects.restore()
        spared = set(map(id, but))
        for key, variable in self.variables.items():
            if key not in spared:
                self._write(variable, self._saved[key])

    def has_changed(self, variable: Any) -> bool:
        return not np.array_equal(nests.to_numpy(self.held(variable)), self.saved_value(variable))

    def saved_value(self, variable: Any) -> Array:
        return nests.to_numpy(self.saved_tensor(variable))

    def size(self, variable: Any) -> int:
        return math.prod(self.saved_tensor(variable).shape)

    def name(self, variable: Any) -> str:
        return str(self._wrappers[id(variable)].path)

    def trainable(self, variable: Any) -> bool:
        """Freezing a Keras layer may leave the variables behind it marked trainable."""
        return bool(self._wrappers.get(id(variable), variable).trainable)

    def takes_a_slope(self, variable: Any) -> bool:
        """A weight with `overwrite_with_gradient` is handed its new value in place of one."""
        return not getattr(self._wrappers.get(id(variable)), "overwrite_with_gradient", False)
