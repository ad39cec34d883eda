"""Notes the calls of TensorFlow's own clipping that follow a backward pass."""

from __future__ import annotations

import functools
import inspect
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.observing.events import Clip, Clipping
from gradcheck.observing.nodes import users_line
from gradcheck.observing.observer import Observer

_KINDS = {
    "clip_by_global_norm": Clipping.GLOBAL_NORM,
    "clip_by_norm": Clipping.NORM,
    "clip_by_value": Clipping.VALUE,
}


def observing(observer: Observer) -> AbstractContextManager[None]:
    return all_of(patched(tf, name, functools.partial(_around, observer, name)) for name in _KINDS)


def _around(observer: Observer, name: str, clip: Any, *args: Any, **kwargs: Any) -> Any:
    result = clip(*args, **kwargs)
    if not observer.is_observing or not observer.losses or private.is_recording():
        return result
    given = inspect.signature(clip).bind(*args, **kwargs).arguments
    limits = list(given.values())[1 : 3 if name == "clip_by_value" else 2]
    with observer.paused():
        if any(np.size(limit) != 1 for limit in limits) or given.get("axes") is not None:
            return result
        numbers = tuple(map(float, limits))
        if name == "clip_by_global_norm":
            numbers = (numbers[0] / max(numbers[0], float(result[1])),)
    observer.add_clip(Clip(name, users_line(), _KINDS[name], numbers, observer.scale_left))
    return result
