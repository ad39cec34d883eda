"""Numbers the tensors of a run, and knows which of them hold a leaf."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.numerics.layout import widen
from gradcheck.program.numbering import Numbering
from gradcheck.program.program import Value


@functools.cache
def _described(type_number: int) -> tuple[np.dtype[Any] | None, float]:
    dtype = tf.as_dtype(type_number)
    if dtype in (tf.variant, tf.resource, tf.string):
        return None, 0.0
    inexact = dtype.is_floating or dtype.is_complex
    eps = float(ml_dtypes.finfo(dtype.as_numpy_dtype).eps) if inexact else 0.0
    return np.dtype(dtype.as_numpy_dtype), eps


class Values(Numbering):
    """Knows which value each tensor holds, from its serial number."""

    def __init__(self, keep_all: bool) -> None:
        super().__init__()
        self._numbers: dict[int, int] = {}  # by a tensor's serial number
        self._keep_all = keep_all

    def find(self, tensor: Any) -> int | None:
        return self._numbers.get(private.serial(tensor))

    def new(self, tensor: Any, keep: bool = False) -> int:
        serial, shape, type_number = private.identify(tensor)
        number = self._numbers[serial] = len(self.described)
        self.described.append(Value(shape, *_described(type_number)))
        if keep or self._keep_all:
            self.tensors[number] = tensor
        return number

    def of(self, tensor: Any) -> int:
        """A tensor that no op has made is a constant."""
        if (number := self.find(tensor)) is None:
            number = self.new(tensor, keep=True)
            if (written := private.written_value(tensor)) is not None:
                self.write(number, written)
        return number

    def kept(self, tensors: Iterable[Any]) -> tuple[int, ...]:
        numbered = [(self.of(tensor), tensor) for tensor in tensors]
        self.tensors.update(numbered)
        return tuple(number for number, _ in numbered)

    def write(self, number: int, written: Any) -> None:
        """Notes the numbers that a constant was made from, if they round to it."""
        held = private.numbers_of(self.tensors[number])
        try:
            exact = np.asarray(written, widen(held.ravel()[:0]).dtype)
            exact = exact.reshape(held.shape) if exact.size == held.size else exact
            exact = np.array(np.broadcast_to(exact, held.shape))
        except (TypeError, ValueError):  # it was padded with its last entry
            return
        with np.errstate(all="ignore"):
            gap = np.abs(exact - widen(held))
            close = gap <= self.described[number].eps * np.abs(exact)
            if (close | (exact.astype(held.dtype) == held)).all():
                self.written[number] = exact

    def leaf(self, tensor: Any, position: int) -> int:
        number = self.new(tensor, keep=True)
        self.leaves[number] = position
        self.varying.add(number)
        return number

    def alias(self, tensor: Any, number: int) -> None:
        self._numbers[private.serial(tensor)] = number
