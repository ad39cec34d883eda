"""Confines a function to symmetric arguments. Reproduction scripts include this source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def symmetrised(fn: Any, positions: list[int]) -> Callable[..., Any]:
    def on_symmetric(*args: Any, **kwargs: Any) -> Any:
        own = [(a + tf.linalg.adjoint(a)) / 2 if k in positions else a for k, a in enumerate(args)]
        return fn(*own, **kwargs)

    return on_symmetric
