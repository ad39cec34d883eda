"""The half of the framework protocol that is about single tensors and variables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gradcheck.numerics.layout import Array
from gradcheck.program.program import Tensor

Parts = tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]]  # items by path, and a rebuilder
Named = list[tuple[str, Tensor]]


class Tensors(ABC):
    """A framework's tensors and variables. Each method is handed only that framework's own."""

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def is_variable(self, value: Any) -> bool: ...

    def unwrap(self, value: Any) -> Any:
        """The framework's own variable behind a Keras one. Anything else stays as it is."""
        return value

    @abstractmethod
    def dtype_of(self, value: Any) -> np.dtype[Any] | None:
        """None if it holds no numbers."""

    @abstractmethod
    def numbers(self, value: Any) -> Array:
        """Perhaps without a copy: treat them as read-only."""

    @abstractmethod
    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        """A new tensor, on the device and with the memory layout of `like`. It shares no memory
        with `array`."""

    @abstractmethod
    def variable(self, array: Array, like: Any) -> Any:
        """A new variable of the same kind as `like`."""

    def values_of(self, value: Any) -> Tensor:
        """The dense tensor that holds the numbers of a variable, or a sparse or ragged tensor."""
        return value

    def with_values(self, like: Any, values: Tensor) -> Any:
        """The reverse of `values_of`: a tensor with the structure of `like`."""
        return values

    def accessor(self, value: Any) -> str:
        """`values_of`, as the attribute to write in source code."""
        return ""

    def structure(self, value: Any) -> Named:
        """The integer tensors that say where a sparse or ragged tensor's numbers lie."""
        return []

    def fits_an_array(self, value: Any) -> bool:
        """Whether a NumPy array can stand for all of it."""
        return True

    def unusable_kind(self, value: Any) -> str:
        """In words, if gradcheck cannot get at its numbers."""
        return ""

    def needs_gradient(self, value: Any) -> bool:
        """Whether the user's own training would differentiate by this argument."""
        return self.is_variable(value) and bool(getattr(value, "trainable", True))

    def parts(self, nest: Any) -> Parts | None:
        """Opens a container that only this framework knows. It is handed any object."""
        return None

    def renewed(self, tensor: Tensor) -> Tensor:
        """A new tensor with these values, through which gradients flow."""
        return tensor

    def as_argument(
        self, tensor: Tensor, watched: bool | None = None, like: Tensor = None
    ) -> Tensor:
        """A tensor with these values, for the user's code to do with as it likes.

        By default gradients flow back to `tensor`. For one of the user's own tensors, whose past is
        to play no part, `watched` says whether the new one needs a gradient. `like` is the user's
        tensor that it stands for, if that is another.
        """
        return tensor

    def dense(self, gradient: Tensor) -> Tensor:
        """A sparse gradient as a dense one. None stays None."""
        return gradient

    @abstractmethod
    def total(self, tensor: Tensor) -> Tensor:
        """The sum of all entries."""

    @abstractmethod
    def cast(self, tensor: Tensor, like: Tensor) -> Tensor:
        """`tensor` in the type of `like`."""

    @abstractmethod
    def where(self, flags: Tensor | Array, number: float, tensor: Tensor) -> Tensor:
        """`tensor`, with `number` at the flags."""
