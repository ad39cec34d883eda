"""Copies of a function or layer: in float32, or with variables of their own."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff.backends import Engine, sources_of
from gradcheck.autodiff.call import Call
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.layers import layer_of
from gradcheck.autodiff.private import NARROW, copy_layer, keras_2_in_float32, sublayers
from gradcheck.autodiff.trace import operations, recording
from gradcheck.errors import first_line
from gradcheck.numerics.layout import Array

_REMEDY = "pass a float32 version of the function as `reference`"


class NoTwinError(Exception):
    """The function cannot be run in float32."""


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    kind: type[np.generic] = tf.as_dtype(dtype).as_numpy_dtype
    return np.dtype(kind)


def with_layer(fn: Any, layer: Any) -> Any:
    """`fn`, with another layer in the place of `layer_of(fn)`."""
    if isinstance(fn, functools.partial):
        return functools.partial(with_layer(fn.func, layer), *fn.args, **fn.keywords)
    return types.MethodType(fn.__func__, layer) if isinstance(fn, types.MethodType) else layer


def narrow_dtype(call: Call) -> str | None:
    """The 16-bit type among the call's leaves, outputs and layers, if there is one."""
    names = [array.dtype.name for array in (*(leaf.value for leaf in call.leaves), *call.outputs)]
    if (layer := layer_of(call.fn)) is not None:
        names += [part.compute_dtype for part in sublayers(layer)]
    return next((name for name in names if name in NARROW), None)


def computes_in(call: Call) -> set[str]:
    """The 16-bit types of the forward pass. Casting an argument up is no such work."""
    engine = Engine(call)
    sources = sources_of(call.leaves, engine.load(engine.point))
    with recording() as steps:
        tensors = call(sources)
    for step in operations(steps):
        tensors += [*step.outputs, *(() if step.name == "Cast" else step.inputs)]
    return {tensor.dtype.name for tensor in tensors} & set(NARROW)


def to_float32(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name in NARROW else array


def _in_float32(fn: Any) -> Any:
    layer = layer_of(fn)
    if layer is None or isinstance(layer, keras.Layer):
        return fn if layer is None else with_layer(fn, copy_layer(layer, widen=True))

    def twin(*args: Any, **kwargs: Any) -> Any:
        with keras_2_in_float32(layer):
            return fn(*args, **kwargs)

    return twin


@contextmanager
def widened(call: Call, reference: Any = None) -> Iterator[Call]:
    """The float32 twin of a call, on the same (already rounded) values."""
    __tracebackhide__ = True
    if reference is not None:
        with call.counterpart(reference, to_float32) as twin:
            yield twin
        return
    with ExitStack() as stack:
        try:
            call.state.restore()
            twin = stack.enter_context(call.counterpart(_in_float32(call.fn), to_float32))
            still_narrow = computes_in(twin)
        except CANNOT_RUN as error:
            why = first_line(error, 160)
            raise NoTwinError(f"fn cannot run in float32 ({why}): {_REMEDY}") from error
        if still_narrow:
            raise NoTwinError(f"fn still computes in 16 bits on float32 arguments: {_REMEDY}")
        yield twin
