"""Turns a function or a layer factory into what is checked on one example."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradcheck.autodiff.call import bind
from gradcheck.autodiff.layers import is_layer, layer_classes
from gradcheck.autodiff.signatures import name_of
from gradcheck.registry.specs import ArraySpec
from gradcheck.registry.structures import confined


def is_factory(fn: Any) -> bool:
    """Whether `fn` takes `dtype`, and needs nothing else."""
    if is_layer(fn):
        return False
    kind = fn.func if isinstance(fn, functools.partial) else fn
    if isinstance(kind, type) and issubclass(kind, layer_classes()):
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


def subject(
    fn: Any, inputs: Any, dtype: str, args: Sequence[Any], seed: int, kwargs: Any = None
) -> Any:
    if is_factory(fn):
        fn = _made(fn, dtype, args, kwargs, seed)
    if not (plan := _structures(inputs)):
        return fn
    wrapper: Any = confined(fn, plan)
    wrapper.__name__ = name_of(fn)
    wrapper.__signature__ = inspect.signature(fn.call if is_layer(fn) else fn)
    return wrapper


def _structures(inputs: Any) -> Any:
    if not isinstance(inputs, list | tuple | dict):
        return inputs.structure if isinstance(inputs, ArraySpec) else None
    items = inputs.items() if isinstance(inputs, dict) else enumerate(inputs)
    return {key: plan for key, item in items if (plan := _structures(item))}


def _made(factory: Any, dtype: str, args: Sequence[Any], kwargs: Any, seed: int) -> Any:
    """A built layer with repeatable weights. The streams that seed them are put back."""
    streams = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        layer = factory(dtype=dtype)
        with bind(layer, args, kwargs):
            return layer
    finally:
        random.setstate(streams[0])
        np.random.set_state(streams[1])
