"""TensorFlow behind the protocol."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from gradcheck.calls.call import Call, Function
from gradcheck.calls.discovery import is_library
from gradcheck.calls.engine import Engine, sources_of
from gradcheck.errors import UsageError
from gradcheck.frameworks.moved import if_possible
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.protocol import STOP, Framework, Interceptor, Keep, Pass, Watch
from gradcheck.frameworks.tensorflow import failures, private
from gradcheck.frameworks.tensorflow.binding.draws import HeldDraws, sparing_the_users_streams
from gradcheck.frameworks.tensorflow.binding.intercepting import interceptor
from gradcheck.frameworks.tensorflow.binding.state import TABLES, TensorFlowState
from gradcheck.frameworks.tensorflow.binding.tensors import TensorFlowTensors
from gradcheck.frameworks.tensorflow.recording.kernels import KERNELS
from gradcheck.frameworks.tensorflow.recording.op_kinds import GLOBAL_DRAWS, SEEDED_DRAWS
from gradcheck.frameworks.tensorflow.recording.recorder import record
from gradcheck.frameworks.tensorflow.recording.users_code import functions_opened
from gradcheck.frameworks.tensorflow.running import autodiff, devices
from gradcheck.frameworks.tensorflow.running.tape import dense
from gradcheck.frameworks.tensorflow.running.training import TensorFlowTraining
from gradcheck.frameworks.tensorflow.running.updates import around_v1_optimizers
from gradcheck.frameworks.tensorflow.scripts.emitter import TensorFlowEmitter
from gradcheck.frameworks.tensorflow.scripts.structures import project
from gradcheck.numerics.layout import Array
from gradcheck.program.program import Op, Recording

_SHARE_THEIR_INPUT = frozenset({"ReadVariableOp", "Identity", "Reshape", "StopGradient"})


class TensorFlow(TensorFlowTensors, Framework):
    name, title, kernels = "tensorflow", "TensorFlow", KERNELS
    out_of_memory = failures.OUT_OF_MEMORY
    samplers = ("StatelessRandomGammaV2", "StatelessRandomGammaV3")
    holders = (tf.Variable, *TABLES)
    atoms = (*holders, tf.Tensor, tf.Operation, tf.TensorShape, tf.DType)
    project = staticmethod(project)

    def is_module(self, value: Any) -> bool:
        return isinstance(value, tf.Module)

    def new_state(self) -> TensorFlowState:
        return TensorFlowState()

    def new_draws(self, seeded_too: bool = False) -> HeldDraws:
        return HeldDraws(GLOBAL_DRAWS | SEEDED_DRAWS if seeded_too else GLOBAL_DRAWS)

    def require_eager(self) -> None:
        if not tf.executing_eagerly():
            raise UsageError(
                "gradcheck must be called eagerly: call it outside tf.function, and choose a "
                "compiled gradient with backend='function', 'graph' or 'xla'"
            )

    def session(self, call: Call) -> AbstractContextManager[Any]:
        hooks = [
            private.keeping_written_values,
            *[sparing_the_users_streams] * bool(call.state.streams),
        ]
        return all_of([devices.full_float32(), *map(if_possible, hooks)])

    def watched(self, call: Call, run: Callable[[], Any]) -> tuple[Any, Watch]:
        try:
            return self._watched(call.state, run)
        except LookupError as error:  # under a tape, a tf.function builds its gradient at once
            if not failures.lacks_rule(error):
                raise
        with functions_opened():
            return self._watched(call.state, run)

    def _watched(self, state: Any, run: Callable[[], Any]) -> tuple[Any, Watch]:
        watch = Watch()

        def count(name: str, inputs: Any, attrs: Any, outputs: list[Any]) -> None:
            for tensor in () if name in _SHARE_THEIR_INPUT else outputs:
                watch.count(math.prod(private.shape_of(tensor)))

        counting = if_possible(lambda: private.listening_to_ops(count))
        with state.watching_creation() as watch.created, tf.GradientTape() as tape, counting:
            returned = run()
        state.add(tape.watched_variables())
        watch.read = list(map(state.whole, tape.watched_variables()))
        return returned, watch

    def refusing_optimizers(self, refuse: Callable[..., None]) -> AbstractContextManager[Any]:
        return around_v1_optimizers(refuse)

    def of_this_run(self) -> Callable[[Any], bool]:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        return lambda t: isinstance(t, tf.Tensor) and getattr(t, "graph", None) is graph

    def running(self) -> AbstractContextManager[Any]:
        return if_possible(private.ticking_between_ops)

    def source(self, array: Array, like: Any) -> Any:
        return private.eager_tensor(array)

    def vjp(
        self,
        function: Function,
        sources: Sequence[Any],
        cotangents: Sequence[Any],
        backend: str = "eager",
        wanted: Sequence[int] | None = None,
        inner: bool = False,
    ) -> Pass:
        use_tape = backend != "graph" or tf.executing_eagerly()
        densify = dense if inner else lambda gradient: gradient
        return autodiff.vjp(function, sources, cotangents, use_tape, wanted, densify)

    def jvp(self, function: Function, sources: Sequence[Any], tangents: Sequence[Any]) -> Pass:
        return autodiff.jvp(function, sources, tangents)

    def dense(self, gradient: Any) -> Any:
        return dense(gradient)

    def compiled(self, engine: Engine, tensors: list[Any], vectors: list[Any]) -> Any:
        call, jit = engine.function.root, engine.backend == "xla"
        return autodiff.trace(call, engine.differentiate, [tensors, vectors], jit)

    def record(
        self, engine: Engine, tensors: list[Any], vectors: list[Any], keep: Keep
    ) -> Recording:
        run, sources = engine.runner(tensors, vectors), sources_of(engine.leaves, tensors)
        return record(lambda: run(tensors, vectors), sources, vectors, keep)

    def lacks_kernel(self, error: BaseException) -> bool:
        return failures.lacks_kernel(error)

    def lacks_rule(self, error: BaseException) -> bool:
        return failures.lacks_rule(error)

    def refuses_gradient_shape(self, error: BaseException) -> bool:
        return failures.refuses_gradient_shape(error)

    def interceptor(self, call: Call, items: Sequence[Any]) -> Interceptor:
        return interceptor(call, items)

    def identity_of(self, item: Any) -> Any:
        if item is tf.stop_gradient or item is keras.ops.stop_gradient:
            return STOP
        bodies = map(private.custom_gradient_body, (item, getattr(item, "fun", None)))
        return next(filter(None, bodies), item)

    def rule_of(self, op: Op) -> Any:
        rule = private.registered_gradients().get(op.name)
        return None if rule is None or is_library(rule.__module__) else rule

    def training(self, step: Any, batch: Any, loss: Any) -> TensorFlowTraining:
        __tracebackhide__ = True
        return TensorFlowTraining(self, step, batch, loss)

    def emitter(self, state: Any, prefer_imports: bool = False, reserved: str = "") -> Any:
        return TensorFlowEmitter(state, prefer_imports, reserved)

    def environment(self) -> dict[str, Any]:
        return {
            "tensorflow": tf.__version__,
            "device": "GPU" if devices.has_gpu() else "CPU",
            "onednn": private.onednn_is_on(),
            "op_determinism": private.op_determinism_is_on(),
        }

    def makes_room_for_a_process(self) -> bool:
        return devices.leaves_room_on_the_gpu()


FRAMEWORK = TensorFlow()
