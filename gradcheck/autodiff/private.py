"""The only uses of private TensorFlow and Keras API. tests/test_private.py guards each one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, core, execute, record
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import config, op_callbacks, op_def_registry, ops
from tensorflow.python.ops import custom_gradient
from tensorflow.python.util import _pywrap_util_port

from gradcheck.autodiff.patching import patched

OpListener = Callable[[str, list[Any], dict[str, Any], list[Any]], None]
NARROW = ("float16", "bfloat16")
KernelError: type[Exception] = core._NotOkStatusException  # as `around_ops` sees an OpError


@contextmanager
def listening_to_ops(listener: OpListener) -> Iterator[None]:
    """Reports the type, inputs, attributes and outputs of each op that runs eagerly."""

    def callback(
        op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            name = op_type.decode() if isinstance(op_type, bytes) else op_type
            flat = attrs or ()
            named = dict(zip(flat[::2], flat[1::2], strict=True))
            listener(name, list(inputs), named, list(outputs or ()))

    def read(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(v, tf.Variable) for v in value):
            return [read(item) for item in value]
        return tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value

    op_callbacks.add_op_callback(callback)
    try:
        # An op that is handed a variable would read it without a report.
        with around_ops(lambda run, *call: run(*call[:3], *map(read, call[3:]))):
            yield
    finally:
        op_callbacks.remove_op_callback(callback)


def around_ops(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes each eager op through `around(run, context, op_type, name, *arguments)`."""
    return patched(pywrap_tfe, "TFE_Py_FastPathExecute", around)


@functools.cache
def is_stateful(op_type: str) -> bool:
    """Functions and unknown ops count as stateful."""
    definition = op_def_registry.get(op_type)
    return definition is None or bool(definition.is_stateful)


def retyped(op_type: str, attrs: dict[str, Any], types: Mapping[Any, Any]) -> dict[str, Any]:
    """The op's attributes, with each dtype that `types` lists replaced."""

    def retype(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [retype(item) for item in value]
        return types.get(dtype := tf.as_dtype(value), dtype).as_datatype_enum

    typed = _typed_attributes(op_type)
    return {k: retype(v) if k in typed and v is not None else v for k, v in attrs.items()}


@functools.cache
def _typed_attributes(op_type: str) -> frozenset[str]:
    return frozenset(a.name for a in op_def_registry.get(op_type).attr if "type" in a.type)


def op_runner(op_type: str, attrs: dict[str, Any], outputs: int) -> Callable[..., list[Any]]:
    """Runs a recorded op again on other tensors, eagerly and visibly to tapes and listeners."""
    flat = tuple(item for pair in attrs.items() if pair[1] is not None for item in pair)
    name, reported = op_type.encode(), tuple(item for pair in attrs.items() for item in pair)

    def run(*inputs: Any) -> list[Any]:
        results: list[Any] = execute.execute(name, outputs, list(inputs), flat, context.context())
        if execute.must_record_gradient():
            execute.record_gradient(op_type, list(inputs), reported, results)
        return results

    return run


def eager_tensor(values: Any) -> Any:
    """`tf.constant` of a NumPy array, at a fifth of the cost."""
    return ops.EagerTensor(values, context.context().device_name, None)


def numbers_of(tensor: Any) -> np.ndarray[Any, Any]:
    """`tensor.numpy()`, as an array and without a copy."""
    return np.asarray(tensor._numpy())


@functools.cache
def binary_op(op_type: str, dtype: Any) -> Callable[..., list[Any]]:
    """Without the dispatch of `tf.add` and its like, which costs more than a small op."""
    return op_runner(op_type, {"T": dtype.as_datatype_enum}, 1)


def identity(tensor: Any) -> Any:
    """`tf.identity` of numbers, at a third of the cost if they are eager."""
    if isinstance(tensor, ops.EagerTensor) and context.executing_eagerly():
        return binary_op("Identity", tensor.dtype)(tensor)[0]
    return tf.identity(tensor)


def around_custom_gradients(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes each eager `tf.custom_gradient` call through `around(run, f, args, kwargs)`."""
    return patched(custom_gradient, "_eager_mode_decorator", around)


def around_concrete_functions(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes each call of a graph through `around(run, function, inputs, captured_inputs)`."""
    return patched(concrete_function.ConcreteFunction, "_call_flat", around)


def call_graph(function: Any, inputs: Sequence[Any], captured: Sequence[Any]) -> Any:
    """A concrete function on flat tensors, with others in place of those that it captured."""
    return function._call_flat(list(inputs), list(captured))


def called_graph(call: Any, attr: str) -> Any:
    """The graph of the function that an op names in `attr`."""
    return call.graph._get_function(call.get_attr(attr).name).graph


def a_tape_is_active() -> bool:
    return bool(record.could_possibly_record())


def with_autograph(fn: Any) -> Callable[..., Any]:
    """`fn` as `tf.function` would convert it, but without a graph of its own."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted: Callable[..., Any] = autograph.tf_convert(fn, enabled)
    return converted


@contextmanager
def keeping_op_seeds() -> Iterator[None]:
    """Puts back the stream from which eager ops get their seeds after `tf.random.set_seed`."""
    stream = getattr(context.context(), "_rng", None)
    before = stream and stream.getstate()
    try:
        yield
    finally:
        if stream:
            stream.setstate(before)


def keras_global_seed() -> list[Any]:
    """The state of the generator behind `keras.random` calls with no seed, if it exists yet."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def optimized_variables(optimizer: Any) -> list[Any]:
    """Those that a built Keras optimizer updates when it is handed gradients alone."""
    return list(optimizer._trainable_variables)


def unused_keys(table: Any) -> list[Any]:
    """The keys that mark a dense hash table's empty and deleted buckets."""
    return [
        tf.convert_to_tensor(k, table.key_dtype) for k in (table._empty_key, table._deleted_key)
    ]


def keras_mask(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def set_keras_mask(tensor: Any, mask: Any) -> None:
    if mask is not None:
        tensor._keras_mask = mask


def custom_gradient_body(fn: Any) -> Any:
    """The function that `tf.custom_gradient` was applied to, or None if `fn` is something else."""
    return fn._f if isinstance(fn, custom_gradient.Bind) else None


def is_jit_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def onednn_is_on() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def op_determinism_is_on() -> bool:
    return bool(config.is_op_determinism_enabled())


def registered_gradients() -> dict[str, Any]:
    """Each op type that has a gradient function, with that function."""
    registry = ops.gradient_registry
    entries = {name: registry._registry[name]["type"] for name in registry.list()}
    return {name: function for name, function in entries.items() if function is not None}


def rule_module(op_type: str) -> str | None:
    """Where the op's gradient function was written. With no function, none of a user's runs."""
    rule = ops.gradient_registry._registry.get(op_type, {}).get("type")
    return "tensorflow" if rule is None else getattr(rule, "__globals__", {}).get("__name__")


@contextmanager
def listening_to_gradients(listener: Callable[[str], None]) -> Iterator[None]:
    """Reports the op type each time a registered gradient function has run."""
    kind: Any = type(ops.gradient_registry)
    original = kind.lookup

    def lookup(registry: Any, name: Any) -> Any:
        function = original(registry, name)

        def reporting(*args: Any) -> Any:
            gradients = function(*args)
            listener(name.decode() if isinstance(name, bytes) else name)
            return gradients

        return reporting if function and registry is ops.gradient_registry else function

    kind.lookup = lookup
    try:
        yield
    finally:
        kind.lookup = original


def sublayers(layer: Any) -> list[Any]:
    """The layer itself and every layer inside it."""
    return list(layer._flatten_layers())


@contextmanager
def keras_2_in_float32(layer: Any) -> Iterator[None]:
    """Makes a mixed-precision `tf_keras` layer compute in float32, for a while."""
    narrow = [
        (part, part.dtype_policy) for part in sublayers(layer) if part.compute_dtype in NARROW
    ]
    try:
        for part, _ in narrow:
            part._set_dtype_policy("float32")
        yield
    finally:
        for part, policy in narrow:
            part._set_dtype_policy(policy)


def copy_layer(layer: Any, widen: bool = False) -> Any:
    """The same layer with variables of its own; with `widen`, computing in float32.

    Keras's own cloning goes through `get_config`, which many custom layers cannot answer.
    """
    layers = sublayers(layer)
    parts, pending = {}, list(layers)
    while pending:
        part = pending.pop()
        if isinstance(part, keras.Operation | keras.random.SeedGenerator) and id(part) not in parts:
            parts[id(part)] = part
            pending += vars(part).values()
            pending += [p for v in vars(part).values() if isinstance(v, list | tuple) for p in v]
    memo: dict[int, Any] = {key: object.__new__(type(part)) for key, part in parts.items()}
    for variable in (v for part in layers for v in part.variables):
        if id(variable) not in memo:
            memo[id(variable)] = _copy_variable(variable, widen)
    for part in parts.values():
        for name, value in vars(part).items():
            for_training = name in ("optimizer", "history") or name.endswith("_function")
            vars(memo[id(part)])[name] = value if for_training else _copied(value, memo)
    for item in list(memo.values()) if widen else ():
        if isinstance(item, keras.Layer) and item.compute_dtype in NARROW:
            vars(item)["_dtype_policy"] = keras.DTypePolicy("float32")
        elif isinstance(item, keras.KerasTensor) and item.dtype in NARROW:
            item._dtype = "float32"
    return memo[id(layer)]


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a module or a resource, is shared."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, AttributeError, ValueError, RuntimeError, tf.errors.OpError):
        while len(memo) > known:
            memo.popitem()
    # Keras's tracking containers do not survive copying, though their contents do.
    if isinstance(value, Mapping):
        return {key: _copied(item, memo) for key, item in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        items = [_copied(item, memo) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _copy_variable(variable: Any, widen: bool) -> Any:
    value = variable.value.numpy()
    dtype = "float32" if widen and variable.dtype in NARROW else variable.dtype
    twin = keras.Variable(
        lambda shape, dtype: tf.constant(value.astype(tf.as_dtype(dtype).as_numpy_dtype)),
        value.shape,
        dtype,
        trainable=variable.trainable,
        autocast=variable._autocast,
        aggregation=variable.aggregation,
        synchronization=variable.synchronization,
        name=variable.name,
    )
    twin._path, twin.regularizer = variable.path, variable.regularizer
    return twin
