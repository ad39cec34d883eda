"""Confines a function to arguments with a structure. Reproduction scripts include this source.

Each projection leaves a drawn example where it is, and takes any move back onto the structure.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def projected(value: Any, plan: Any) -> Any:
    """`plan` is the name of a structure, or a dict of plans for the items of `value`."""
    if isinstance(plan, dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        moved = {key: projected(item, plan[key]) if key in plan else item for key, item in items}
        return moved if isinstance(value, dict) else type(value)(moved.values())
    if plan == "unit":
        return value / tf.sqrt(tf.reduce_sum(value * tf.math.conj(value), -1, keepdims=True))
    if plan == "simplex":
        return tf.abs(value) / tf.reduce_sum(tf.abs(value), -1, keepdims=True)
    return tf.sort(value) if plan == "sorted" else (value + tf.linalg.adjoint(value)) / 2


def confined(fn: Any, plan: dict[Any, Any]) -> Callable[..., Any]:
    def with_structure(*args: Any, **kwargs: Any) -> Any:
        return fn(*projected(args, plan), **kwargs)

    return with_structure
