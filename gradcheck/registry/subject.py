"""Turns a function or a layer factory into what is checked on one example."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.choice import framework_of
from gradcheck.frameworks.keras.layers import is_layer, layer_classes
from gradcheck.frameworks.loading import load
from gradcheck.frameworks.modules import entry_of, is_module
from gradcheck.frameworks.signatures import name_of
from gradcheck.registry.specs import ArraySpec
from gradcheck.registry.structures import confined


def is_factory(fn: Any) -> bool:
    """Whether `fn` takes `dtype`, and needs nothing else."""
    if is_module(fn):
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
    fn: Any, inputs: Any, dtype: str, args: Sequence[Any], seed: int, kwargs: Any, framework: str
) -> Any:
    """`framework` is that of the op. A reference may be written in another."""
    framework = framework_of(None, fn, usual=framework)
    if is_factory(fn):
        fn = _made(fn, dtype, args, kwargs, seed, framework)
    elif not is_layer(fn):
        fn = load(framework).modules.in_type(fn, dtype)
    if not (plan := _structures(inputs)):
        return fn
    wrapper: Any = confined(fn, plan, load(framework).project)
    wrapper.__name__ = name_of(fn)
    wrapper.__signature__ = inspect.signature(entry_of(fn))
    return wrapper


def _structures(inputs: Any) -> Any:
    if not isinstance(inputs, list | tuple | dict):
        return inputs.structure if isinstance(inputs, ArraySpec) else None
    items = inputs.items() if isinstance(inputs, dict) else enumerate(inputs)
    return {key: plan for key, item in items if (plan := _structures(item))}


def _made(
    factory: Any, dtype: str, args: Sequence[Any], kwargs: Any, seed: int, framework: str
) -> Any:
    """A built layer with repeatable weights. The streams that seed them are put back."""
    streams = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        layer = load(framework).made(factory, dtype, seed)
        with bind(layer, args, kwargs, framework=framework):
            return layer
    finally:
        random.setstate(streams[0])
        np.random.set_state(streams[1])
