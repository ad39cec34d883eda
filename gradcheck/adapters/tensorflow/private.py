"""The only uses of TensorFlow's private API. A test guards each one."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import clock
from gradcheck.frameworks.moved import Private, or_else
from gradcheck.frameworks.patching import all_of, patched

pywrap_tfe = Private("tensorflow.python.pywrap_tfe")
ag_ctx = Private("tensorflow.python.autograph.core.ag_ctx")
autograph = Private("tensorflow.python.autograph.impl.api")
distribute_lib = Private("tensorflow.python.distribute.distribute_lib")
context = Private("tensorflow.python.eager.context")
core = Private("tensorflow.python.eager.core")
execute = Private("tensorflow.python.eager.execute")
record = Private("tensorflow.python.eager.record")
atomic_function = Private("tensorflow.python.eager.polymorphic_function.atomic_function")
concrete_function = Private("tensorflow.python.eager.polymorphic_function.concrete_function")
polymorphic_function = Private("tensorflow.python.eager.polymorphic_function.polymorphic_function")
config = Private("tensorflow.python.framework.config")
constant_op = Private("tensorflow.python.framework.constant_op")
op_callbacks = Private("tensorflow.python.framework.op_callbacks")
op_def_registry = Private("tensorflow.python.framework.op_def_registry")
ops = Private("tensorflow.python.framework.ops")
resource_variable_ops = Private("tensorflow.python.ops.resource_variable_ops")
script_ops = Private("tensorflow.python.ops.script_ops")
distribute_utils = Private("tensorflow.python.distribute.distribute_utils")
custom_gradient = Private("tensorflow.python.ops.custom_gradient")
stateful_random_ops = Private("tensorflow.python.ops.stateful_random_ops")
util_port = Private("tensorflow.python.util._pywrap_util_port")

OpListener = Callable[[str, list[Any], dict[str, Any], list[Any]], None]
Around = Callable[..., Any]  # takes the original function, and then its arguments
_MOST_WRITTEN = 1 << 12  # entries: a larger array is data, and no constant of a formula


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

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def around_ops(around: Around) -> AbstractContextManager[None]:
    """Routes each eager op through `around(run, context, op_type, name, *arguments)`."""
    return patched(pywrap_tfe.module, "TFE_Py_FastPathExecute", around)


def by_the_slow_path(op_type: str, arguments: Sequence[Any]) -> Any:
    """Runs an op that the fast path has refused, as it does when 1 stands for 1.0."""
    names = [argument.name for argument in op_def_registry.get(op_type).input_arg]
    inputs, attrs = arguments[: len(names)], arguments[len(names) :]
    given = zip([*names, *attrs[::2]], [*inputs, *attrs[1::2]], strict=True)
    return getattr(tf.raw_ops, op_type)(**dict(given))


def is_a_refusal(error: Exception) -> bool:
    return isinstance(error, core._FallbackException)


def ticking_between_ops() -> AbstractContextManager[None]:
    """Lets the time limit end a loop in the user's function."""

    def around(run: Any, *call: Any) -> Any:
        clock.tick()
        return run(*call)

    return around_ops(around) if clock.is_watching() else nullcontext()


@contextmanager
def unoptimised() -> Iterator[None]:
    """This thread's graphs run the very kernels that an eager call does, and so round alike."""
    eager = context.context()
    before, settings = eager.function_call_options, eager.config
    settings.graph_options.rewrite_options.disable_meta_optimizer = True
    settings.allow_soft_placement = True
    eager.function_call_options = context.FunctionCallOptions(before.executor_type, settings)
    try:
        yield
    finally:
        eager.function_call_options = before


def keeping_written_values() -> AbstractContextManager[None]:
    """Leaves on each constant the numbers that it was made from, if its type rounded them."""

    def around(make: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = make(value, *args, **kwargs)
        if isinstance(value, float | complex | int | list | tuple | np.ndarray | np.generic):
            dtype = tensor.dtype
            narrow = dtype.size < 8 if dtype.is_floating else dtype == tf.complex64
            if narrow and tensor.shape.num_elements() <= _MOST_WRITTEN:
                tensor._gradcheck_written = copy.copy(value)
        return tensor

    return patched(constant_op.module, "_constant_impl", around)


def written_value(tensor: Any) -> Any:
    return getattr(tensor, "_gradcheck_written", None)


def set_written_value(tensor: Any, value: Any) -> None:
    tensor._gradcheck_written = value


def identify(tensor: Any) -> tuple[int, tuple[int, ...], int]:
    """An eager tensor's serial number, which outlives it, its shape and its type's number."""
    return tensor._id, tensor._shape_tuple(), tensor._datatype_enum()


@or_else(lambda tensor: tuple(tensor.shape))
def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor._shape_tuple())


def serial(tensor: Any) -> int:
    return int(tensor._id)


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


def arguments_of(op_type: str) -> tuple[list[str], set[str]]:
    """The names under which `tf.raw_ops` takes an op's inputs, and those of its options."""
    names = [argument.name for argument in op_def_registry.get(op_type).input_arg]
    return names, set(inspect.signature(getattr(tf.raw_ops, op_type)).parameters) - set(names)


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


@or_else(lambda: tf.constant(0))
def start_runtime() -> None:
    """Public functions do this themselves, and `eager_tensor` does not."""
    context.ensure_initialized()


@or_else(tf.constant)
def eager_tensor(values: Any) -> Any:
    """`tf.constant` of a NumPy array, at a fifth of the cost."""
    return ops.EagerTensor(values, context.context().device_name, None)


@or_else(lambda tensor: np.asarray(tensor.numpy()))
def numbers_of(tensor: Any) -> np.ndarray[Any, Any]:
    """`tensor.numpy()`, as an array and without a copy."""
    return np.asarray(tensor._numpy())


@functools.cache
def simple_op(op_type: str, **types: Any) -> Callable[..., list[Any]]:
    """Without the dispatch of `tf.cast` and its like, which costs more than a small op."""
    return op_runner(op_type, {key: dtype.as_datatype_enum for key, dtype in types.items()}, 1)


@or_else(tf.identity)
def identity(tensor: Any) -> Any:
    """`tf.identity` of numbers, at a third of the cost if they are eager."""
    if isinstance(tensor, ops.EagerTensor) and context.executing_eagerly():
        return simple_op("Identity", T=tensor.dtype)(tensor)[0]
    return tf.identity(tensor)


def around_custom_gradients(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes each eager `tf.custom_gradient` call through `around(run, f, args, kwargs)`."""
    return patched(custom_gradient.module, "_eager_mode_decorator", around)


def around_concrete_functions(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes each call of a graph through `around(run, function, inputs, captured_inputs)`."""
    return patched(concrete_function.ConcreteFunction, "_call_flat", around)


def call_graph(function: Any, inputs: Sequence[Any], captured: Sequence[Any]) -> Any:
    """A concrete function on flat tensors, with others in place of those that it captured."""
    return function._call_flat(list(inputs), list(captured))


def around_graph_runs(around: Around) -> AbstractContextManager[None]:
    """Routes each run of a graph, forward or backward, through `around(run, function, *inputs)`."""
    return patched(atomic_function.AtomicFunction, "call_flat", around)


def around_tf_functions(around: Around) -> AbstractContextManager[None]:
    """Routes each call of a `tf.function` through `around(call, function, *args, **kwargs)`."""
    return patched(polymorphic_function.Function, "__call__", around)


def called_function(call: Any, attr: str) -> list[Any]:
    """The functions that an op names in `attr`."""
    named = call.get_attr(attr)
    return [
        call.graph._get_function(f.name) for f in (named if isinstance(named, list) else [named])
    ]


def signature_of(function: Any) -> tuple[Any, int, bool]:
    """A function's graph, how many of that graph's outputs are its own, and whether XLA runs it."""
    attrs = function.cached_definition.attr
    compiled = "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b
    return function.graph, len(function.function_type.flat_outputs), compiled


def tapes_paused() -> AbstractContextManager[None]:
    paused: AbstractContextManager[None] = record.stop_recording()
    return paused


def around_taped_calls(around: Around) -> AbstractContextManager[None]:
    """Routes what Python puts on a tape through `around(put, name, outputs, inputs, backward)`."""

    def named(put: Any, op_type: Any, output_tensors: Any, input_tensors: Any,
              backward_function: Any, forward_function: Any = None) -> Any:  # fmt: skip
        put = functools.partial(put, forward_function=forward_function)
        return around(put, op_type, output_tensors, input_tensors, backward_function)

    return patched(record.module, "record_operation", named)


def around_rules(around: Callable[[Any, str], Any]) -> AbstractContextManager[None]:
    """Puts `around(rule, op_type)` in the place of each registered gradient that is looked up."""

    def lookup(find: Any, registry: Any, name: Any) -> Any:
        rule = find(registry, name)
        own = rule and registry is ops.gradient_registry
        return around(rule, tf.compat.as_str(name)) if own else rule

    return patched(type(ops.gradient_registry), "lookup", lookup)


def with_autograph(fn: Any) -> Callable[..., Any]:
    """`fn` as `tf.function` would convert it, but without a graph of its own."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted: Callable[..., Any] = autograph.tf_convert(fn, enabled)
    return converted


def op_seeds() -> tuple[Any, Any]:
    """The global seed, and the state of the stream from which eager ops get their own."""
    eager = context.context()
    return eager._seed, None if eager._seed is None else eager._rng.getstate()


def set_op_seeds(seed: Any, state: Any = None) -> None:
    """`tf.random.set_seed`, without restarting the kernels that have drawn already."""
    eager = context.context()
    eager._seed = seed
    if seed is not None:
        eager._rng = random.Random(int(seed))
        if state is not None:
            eager._rng.setstate(state)


def around_set_seed(around: Around) -> AbstractContextManager[None]:
    return patched(context.module, "set_global_seed", around)


def global_generator() -> list[Any]:
    """The state of `tf.random.get_global_generator()`, if it exists yet."""
    generator = getattr(stateful_random_ops.module, "global_generator", None)
    return [] if generator is None else [generator.state]


def build_for_training(model: Any, data: Any) -> None:
    """Makes the variables that a first training step would: of the model, its metrics and
    optimizer."""
    local = model.distribute_strategy.experimental_local_results(data)[0]
    with model.distribute_strategy.scope():
        model._symbolic_build(data_batch=local)


@contextmanager
def on_one_device() -> Iterator[None]:
    """Leaves the scope of a strategy, for a while."""
    distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
    graph = ops.get_default_graph()
    creators, graph._variable_creator_stack = graph._variable_creator_stack, []
    try:
        yield
    finally:
        graph._variable_creator_stack = creators
        distribute_lib._pop_per_thread_mode()


def unused_keys(table: Any) -> list[Any]:
    """The keys that mark a dense hash table's empty and deleted buckets."""
    return [
        tf.convert_to_tensor(k, table.key_dtype) for k in (table._empty_key, table._deleted_key)
    ]


def custom_gradient_body(fn: Any) -> Any:
    """The function that `tf.custom_gradient` was applied to, or None if `fn` is something else."""
    return fn._f if isinstance(fn, custom_gradient.Bind) else None


def is_jit_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


@or_else(lambda: None)
def onednn_is_on() -> bool | None:
    return bool(util_port.IsMklEnabled())


@or_else(lambda: None)
def op_determinism_is_on() -> bool | None:
    return bool(config.is_op_determinism_enabled())


def registered_gradients() -> dict[str, Any]:
    """Each op type that has a gradient function, with that function."""
    registry = ops.gradient_registry
    entries = {name: registry._registry[name]["type"] for name in registry.list()}
    return {name: function for name, function in entries.items() if function is not None}


def registered_rule(op_type: str) -> Any:
    """The op's gradient function, or None."""
    return ops.gradient_registry._registry.get(op_type, {}).get("type")


def rule_module(op_type: str) -> str | None:
    """Where the op's gradient function was written. With no function, none of a user's runs."""
    rule = registered_rule(op_type)
    return "tensorflow" if rule is None else getattr(rule, "__globals__", {}).get("__name__")


def raw_op(op_type: str, attrs: dict[str, Any], outputs: int) -> Callable[..., Any]:
    """A reported op as a function of its flat inputs, called as Python's own functions call it."""
    if not hasattr(tf.raw_ops, op_type):  # it comes from a shared library
        return op_runner(op_type, attrs, outputs)

    def run(*inputs: Any) -> Any:
        rest, given = iter(inputs), {}
        parameters = iter(inspect.signature(getattr(tf.raw_ops, op_type)).parameters)
        for argument in op_def_registry.get(op_type).input_arg:
            count = attrs.get(argument.number_attr) or len(attrs.get(argument.type_list_attr, ()))
            is_list = argument.number_attr or argument.type_list_attr
            given[next(parameters)] = list(itertools.islice(rest, count)) if is_list else next(rest)
        options = {name: attrs[name] for name in parameters if attrs.get(name) is not None}
        return getattr(tf.raw_ops, op_type)(**given, **options)

    return run


def around_variable_reads(around: Around) -> AbstractContextManager[None]:
    """Routes the note that a variable is about to be read through `around(note, variable)`."""
    return patched(resource_variable_ops.module, "variable_accessed", around)


def handle_of(variable: Any) -> Any:
    """For an op that reads it. Tapes then watch it, as they do after any other read."""
    own = variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable
    resource_variable_ops.variable_accessed(own)
    return own.handle


def whole_variable(variable: Any) -> Any:
    """The distributed variable that this is one replica's copy of, or else itself."""
    return distribute_utils.value_container(variable)


def around_recording(
    start: Callable[[Any], None], end: Callable[[Any], None]
) -> AbstractContextManager[None]:
    """Reports each tape as it starts and stops recording, by `with` or by `stop_recording`."""

    def around(report: Callable[[Any], None], switch: Any, tape: Any) -> None:
        switch(tape)
        report(tape)

    hooks = {"_push_tape": start, "_pop_tape": end}.items()
    return all_of(patched(tf.GradientTape, n, functools.partial(around, r)) for n, r in hooks)


def is_recording() -> bool:
    """Whether a tape is."""
    return bool(record.could_possibly_record())


def around_leaving(around: Around) -> AbstractContextManager[None]:
    """Routes each way in which Python gets a tensor's floats through `around(convert, tensor)`."""
    names = "numpy", "__float__", "__array__"
    return all_of(patched(ops._EagerTensorBase, name, around) for name in names)


def around_python_ops(around: Around) -> AbstractContextManager[None]:
    """Routes `tf.py_function` and `tf.numpy_function` through `around(run, *args, **kwargs)`."""
    names = "_internal_py_func", "py_func_common"
    return all_of(patched(script_ops.module, name, around) for name in names)
