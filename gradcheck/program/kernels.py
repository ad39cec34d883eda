"""The interface through which a program's ops are run. Each adapter implements it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from gradcheck.fatal import Kinds
from gradcheck.numerics.layout import Array
from gradcheck.program.program import Op, Tensor, Value

Run = Callable[..., list[Tensor]]


class Width(Enum):
    """The precision that an op is run in. Narrower types are raised to it, and wider ones stay."""

    OWN = 0
    SINGLE = 4
    DOUBLE = 8

    def dtype(self, value: Value) -> np.dtype[Any] | None:
        """The type that a value has at this width."""
        if not value.eps or value.dtype is None:
            return value.dtype
        parts = 2 if value.dtype.kind == "c" else 1
        if value.dtype.itemsize >= parts * self.value:
            return value.dtype
        return _TYPES[parts, self.value]


_TYPES: dict[tuple[int, int], np.dtype[Any]] = {
    (1, 4): np.dtype("f4"),
    (1, 8): np.dtype("f8"),
    (2, 8): np.dtype("c16"),
}


class Stack(Sequence[Tensor]):
    """One value at several points, along the first axis of an array. Tensors are made on demand."""

    def __init__(self, array: Array, tensor: Callable[[Array], Tensor]) -> None:
        self.array, self._tensor = array, tensor

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return [self._tensor(values) for values in self.array]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self._tensors[index]


class Kernels(Protocol):
    """Runs single ops of one framework, and converts its tensors to and from NumPy."""

    def outside_domain(self) -> Kinds:
        """For an `except` clause: how a guard or a kernel refuses a value."""

    def cannot_run(self) -> Kinds:
        """Those, and how a missing kernel or rule shows."""

    def tensor(self, array: Array) -> Tensor:
        """It may share the array's memory."""

    def numbers(self, tensor: Tensor) -> Array:
        """Perhaps without a copy: treat them as read-only."""

    def cast(self, tensor: Tensor, dtype: np.dtype[Any] | None) -> Tensor:
        """With None, or with its own type, it returns the tensor itself."""

    def add(self, one: Tensor, other: Tensor) -> Tensor:
        """The sum of two cotangents of one value."""

    def prepare(self, op: Op, width: Width) -> Run:
        """The op as a function of inputs that have this width."""

    def run_stacked(
        self, op: Op, run: Run, moved: Sequence[Sequence[Tensor] | None], still: list[Tensor]
    ) -> Stack | None:
        """Runs a small op at many points in one call. None if it must run once for each.

        `moved` has the points of each input, or None for one that stays. `still` has the inputs and
        then the output, at the user's point.
        """

    def vjp(
        self, run: Run, sources: Sequence[Tensor], cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The framework's own vector-Jacobian product of `run(*sources)`."""
