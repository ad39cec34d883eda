"""Leaves a drawn example where it is, and takes any move back onto its structure."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def project(value: Any, structure: str) -> Any:
    if structure == "unit":
        return value / tf.sqrt(tf.reduce_sum(value * tf.math.conj(value), -1, keepdims=True))
    if structure == "simplex":
        return tf.abs(value) / tf.reduce_sum(tf.abs(value), -1, keepdims=True)
    return tf.sort(value) if structure == "sorted" else (value + tf.linalg.adjoint(value)) / 2
