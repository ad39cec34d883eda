"""What the families share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import gradcheck
from gradcheck import array
from gradcheck.audit.faults import FAULTS

REAL = ("float32", "float64")
COMPLEX = (*REAL, "complex128")
SINGLE = ("float32",)

VECTOR, MATRIX, SQUARE = array("n"), array("m n"), array("n n")
POSITIVE, UNIT, PROBABILITY = (array("n", low=0), array("n", low=-1, high=1), array("n", low=0, high=1))
IMAGE, VOLUME = array((1, 3, 4, 1)), array((1, 2, 3, 2, 1))


def register_op(name: str, fn: Callable[..., Any], *inputs: Any, **options: Any) -> None:
    """`gradcheck.register`, eager by default, with the faults that are known under this name."""
    defaults = {"dtypes": REAL, "backends": "eager", "known_faults": FAULTS.get(name, ())}
    gradcheck.register(fn, name=name, inputs=inputs, **{**defaults, **options})


def register_ops(module: Any, names: str, *inputs: Any, prefix: str = "", **options: Any) -> None:
    """Several functions of one module that take the same inputs, as far as this version has them."""
    for name in (name for name in names.split() if hasattr(module, name)):
        register_op(prefix + name, getattr(module, name), *inputs, **options)


def traced(fn: Callable[..., Any]) -> Any:
    """For ops that exist only in a graph."""
    return tf.function(fn, autograph=False)


def like(value: Any, x: Any) -> Any:
    return tf.constant(value, x.dtype)
