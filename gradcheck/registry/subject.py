"""Turns a function or a layer factory into what is checked on one example."""

from __future__ import annotations

import inspect
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gradcheck.autodiff.call import bind, name_of
from gradcheck.registry.specs import ArraySpec
from gradcheck.registry.symmetry import symmetrised


def is_factory(fn: Any) -> bool:
    """Whether `fn` takes `dtype`, and needs nothing else."""
    if isinstance(fn, keras.Layer):
        return False
    if isinstance(fn, type) and issubclass(fn, keras.Layer):
        return True
    try:
        parameters = inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return False
    needed = {
        name
        for name, p in parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    return needed <= {"dtype"} and "dtype" in parameters


def subject(fn: Any, inputs: Any, dtype: str, args: Sequence[Any], seed: int) -> Any:
    if is_factory(fn):
        fn = _made(fn, dtype, args, seed)
    listed = enumerate(inputs) if isinstance(inputs, tuple) else ()
    positions = [k for k, spec in listed if isinstance(spec, ArraySpec) and spec.structure]
    if not positions:
        return fn
    wrapper: Any = symmetrised(fn, positions)
    wrapper.__name__ = name_of(fn)
    wrapper.__signature__ = inspect.signature(fn.call if isinstance(fn, keras.Layer) else fn)
    return wrapper


def _made(factory: Any, dtype: str, args: Sequence[Any], seed: int) -> Any:
    """A built layer with repeatable weights. The streams that seed them are put back."""
    streams = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        layer = factory(dtype=dtype)
        with bind(layer, args):
            return layer
    finally:
        random.setstate(streams[0])
        np.random.set_state(streams[1])
