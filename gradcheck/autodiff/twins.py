"""Copies of a function or layer: in float32, or with variables of their own."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff.call import Call
from gradcheck.autodiff.private import copy_layer, record
from gradcheck.errors import UsageError, first_line
from gradcheck.numerics.problem import Array

NARROW = ("float16", "bfloat16")
_REMEDY = "pass a float32 version of the function as `reference`"


class NoTwinError(Exception):
    """The function cannot be run in float32."""


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(tf.as_dtype(dtype).as_numpy_dtype)


def narrow_dtype(call: Call) -> str | None:
    """The 16-bit type among the call's leaves and outputs, if there is one."""
    arrays = [*(leaf.value for leaf in call.leaves), *call.outputs]
    return next((array.dtype.name for array in arrays if array.dtype.name in NARROW), None)


def to_float32(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in NARROW else array
