"""Observes a TensorFlow loop. Once armed, it runs the body of each `tf.function` eagerly."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding import users_code
from gradcheck.adapters.tensorflow.binding.draws import sparing_the_users_streams
from gradcheck.adapters.tensorflow.binding.state import copies_of
from gradcheck.adapters.tensorflow.binding.tape import unwrap
from gradcheck.adapters.tensorflow.observing import clipping, trace
from gradcheck.adapters.tensorflow.observing.fitting import train_once
from gradcheck.adapters.tensorflow.observing.graphs import Graphs
from gradcheck.adapters.tensorflow.observing.optimizers import StepCounters, TensorFlowHooks
from gradcheck.adapters.tensorflow.observing.tapes import TapeHooks
from gradcheck.adapters.tensorflow.observing.trace import TensorFlowTrace
from gradcheck.adapters.tensorflow.recording.ops import read_if_variable
from gradcheck.adapters.tensorflow.running import devices
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras.layers import around_layers, is_layer
from gradcheck.frameworks.keras.optimizers import optimizer_classes
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import Framework
from gradcheck.numerics.layout import thinned, widen
from gradcheck.observing import keras
from gradcheck.observing.events import Weight
from gradcheck.observing.nodes import Node, Role
from gradcheck.observing.observer import COMPILED, Observer
from gradcheck.observing.tracing import TracingObserver

_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_OTHER_PROCESSES = ("CollectiveAllReduceStrategy", "ParameterServerStrategyV2", "TPUStrategyV2")


class TensorFlowObserver(TracingObserver):
    """A layer is one call of its trace, and so is a compiled function under a tape."""

    trace: TensorFlowTrace

    def __init__(self, framework: Framework, on_pause: Callable[[Observer], None]) -> None:
        super().__init__(framework, on_pause)
        self._hooks = TensorFlowHooks(self)
        self._graphs = Graphs(self, self._hooks)
        self._tapes, self._counters = TapeHooks(self, self._differentiated), StepCounters()
        self._handles: dict[int, Any] = {}  # the trainable variables, by their handles

    def attached(self) -> AbstractContextManager[Any]:
        kinds = [tf.compat.v1.train.Optimizer]
        hooks = [
            self._hooks.attached(kinds),
            private.around_concrete_functions(self._around_graph),
            patched(tf.distribute.Strategy, "run", self._around_replicas),
        ]
        return all_of(hooks)

    def attached_to(self, package: str) -> AbstractContextManager[Any]:
        return self._hooks.attached()

    @contextmanager
    def _observing(self) -> Iterator[None]:
        self.begin(TensorFlowTrace(self.framework, self._tapes.now))
        hooks = [
            devices.full_float32(),
            self._hooks.observing(),
            clipping.observing(self),
            around_layers(self._around_layer),
            private.around_custom_gradients(self._around_custom_gradient),
            private.around_python_ops(self._around_python_op),
            private.around_tf_functions(self._around_function),
            private.around_ops(self._around_op),
            private.listening_to_ops(self._on_op),
            private.around_variable_reads(self._on_read),
            self._tapes.observing(),
            private.around_leaving(self._around_leaving),
        ]
        with all_of(hooks):
            yield

    def outside_the_loop(self) -> AbstractContextManager[Any]:
        return all_of([private.on_one_device(), sparing_the_users_streams()])

    @property
    def is_observing(self) -> bool:
        return super().is_observing and tf.executing_eagerly()

    # Compiled functions and replicas

    def _around_graph(self, run: Any, function: Any, inputs: Any, captured_inputs: Any) -> Any:
        if self.is_observing:
            if self._counters.of(function):
                self.spoil("the step is a concrete function, whose Python cannot be run again")
            again = functools.partial(private.call_graph, function)
            arguments = (list(inputs), list(captured_inputs))
            return self._users_code(again, arguments, {}, lambda: run(function, *arguments))
        if self.is_armed or not tf.executing_eagerly():
            return run(function, inputs, captured_inputs)
        result, count = self._counters.counted(
            function, lambda: run(function, inputs, captured_inputs)
        )
        if count > 0:
            self.let_through(COMPILED, count)
            self.pause()
        return result

    def _around_function(self, call: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or users_code.stays_compiled(function):
            return call(function, *args, **kwargs)
        args, kwargs = nests.map_leaves(_as_tensor, (args, kwargs), "")
        opened = functools.partial(function.python_function, *args, **kwargs)
        if not self.is_observing:
            return opened()
        if self._tapes.now().open:
            return self._users_code(function, args, kwargs, opened)
        with self.under_way():
            return self._graphs.run(function, args, kwargs)

    def _around_replicas(self, run: Any, strategy: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Each replica has a thread, which gets the hooks of this one."""
        if (kind := type(strategy).__name__) in _OTHER_PROCESSES:
            self.refusal = f"{kind}, whose replicas run in other processes"
        if (
            self.is_observing
            and getattr(fn, "__name__", "") == "train_step"
            and is_layer(model := getattr(fn, "__self__", None))
        ):
            # `fit` holds the method from before the hook, so it is looked up again.
            fn = functools.partial(_train_step, model)
        if not tf.executing_eagerly() or strategy.num_replicas_in_sync == 1:
            return run(strategy, fn, *args, **kwargs)

        @tf.autograph.experimental.do_not_convert
        def in_context(*args: Any, **kwargs: Any) -> Any:
            return context.copy().run(fn, *args, **kwargs)

        with self.under_way():
            context = contextvars.copy_context()
            return run(strategy, in_context, *args, **kwargs)

    # The forward pass

    def _users_code(self, function: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        def noting_draws(node: Node | None) -> Any:
            result = proceed()
            if node is not None:
                node.last_draws = self.trace.draws()
            return result

        with self.paused():
            return self.trace.call_of_users_code(function, (args, kwargs), noting_draws)

    def _around_layer(self, call: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_observing:
            return call(layer, *args, **kwargs)
        return self._users_code(layer, args, kwargs, lambda: call(layer, *args, **kwargs))

    def _around_custom_gradient(self, run: Any, f: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_observing:
            return run(f, args, kwargs)
        return self._users_code(tf.custom_gradient(f), args, kwargs, lambda: run(f, args, kwargs))

    def _around_python_op(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_observing:
            return run(*args, **kwargs)
        return self._users_code(run, args, kwargs, lambda: run(*args, **kwargs))

    def _on_read(self, accessed: Any, variable: Any) -> None:
        if variable.trainable and tf.executing_eagerly():
            whole = private.whole_variable(variable)
            self._handles.update((private.serial(c.handle), whole) for c in copies_of(whole))
        accessed(variable)

    def _around_op(self, run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
        if op_type.startswith(_WRITES) and isinstance(arguments[0], tf.Tensor):
            self._before_write(arguments[0])
        if self.is_observing:  # TensorFlow would read a variable among them unreported
            arguments = tuple(map(read_if_variable, arguments))
        result = run(context, op_type, name, *arguments)
        self.trace.note_op(op_type, result)
        return result

    def _before_write(self, handle: Any) -> None:
        known = (
            v for v in self.trace.variables.values() for c in copies_of(v) if c.handle is handle
        )
        if (variable := self._handles.get(private.serial(handle), next(known, None))) is not None:
            is_within_a_node = not self.is_observing
            with self.paused():
                self.trace.before_write(variable, is_within_a_node)

    def _on_op(self, name: str, inputs: list[Any], attrs: Any, outputs: list[Any]) -> None:
        if not self.is_observing:
            return
        with self.paused():
            given = [self._handles.get(private.serial(t), t) for t in inputs]
            writes = name.startswith(_WRITES)
            if writes and nests.is_variable(given[0]):
                return
            by_the_user = name == "StopGradient" and users_code.user_stops_gradient()
            again = trace.op_again(name, attrs, len(outputs), by_the_user)
            role = Role.WRITES if writes else Role.CUTS if by_the_user else Role.COMPUTES
            self.trace.call(again, (given, {}), lambda: outputs, role)

    def _around_leaving(self, convert: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_observing:
            return convert(tensor, *args, **kwargs)
        with self.paused():
            result = convert(tensor, *args, **kwargs)
            return self.trace.leave(float if type(result) is float else _numpy, tensor, result)

    # The backward pass

    def _differentiated(
        self, targets: list[Any], cotangents: list[Any], reached: list[Any]
    ) -> None:
        loss, backend = self.differentiated(targets, cotangents), self._graphs.backend
        for variable, gradient in reached:
            loss.reached.add(weight := self.weight(variable))
            if isinstance(gradient, tf.Tensor) and gradient.dtype.is_floating:
                entries = thinned(self.framework.kernels.numbers(gradient).reshape(-1))
                loss.sample[weight] = widen(entries) / loss.scale
        loss.backend = "eager" if self.trace.draws_in_layers(backend) else backend

    # What a check asks

    def as_the_step_runs(self, function: Callable[[], Any]) -> Callable[[], Any]:
        return self._graphs.as_the_step_runs(function)

    def joined(self, batches: list[Any]) -> Any:
        return tf.nest.map_structure(lambda *t: t[0] if t[0] is None else tf.concat(t, 0), *batches)

    def train(self, model: Any, batch: Any) -> None:
        __tracebackhide__ = True
        train_once(model, batch)

    def weight(self, variable: Any) -> Weight:
        is_keras = unwrap(variable) is not variable
        return super().weight(variable if is_keras else private.whole_variable(variable))

    def optimizer_classes(self) -> tuple[type, ...]:
        return optimizer_classes()

    def weights_of(self, optimizer: Any) -> list[Any] | None:
        return keras.weights_of(optimizer)

    def name_weights(self) -> None:
        for module in self.trace.modules.values():
            for variable in getattr(module, "trainable_variables", ()):
                self.weight(variable)
        for weight in self.weights:
            weight.name = weight.name or weight.variable.name.removesuffix(":0")
        super().name_weights()


def _as_tensor(_: str, leaf: Any) -> Any:
    """As a `tf.function` takes its arguments."""
    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _train_step(model: Any, data: Any) -> Any:
    return model.train_step(data)


def _numpy(tensor: Any) -> Any:
    return tensor.numpy()


OBSERVER = TensorFlowObserver
