"""TensorFlow behind the protocol."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from gradcheck.adapters.recording import nested_rules
from gradcheck.adapters.tensorflow import failures, private
from gradcheck.adapters.tensorflow.binding import op_kinds
from gradcheck.adapters.tensorflow.binding.draws import HeldDraws, sparing_the_users_streams
from gradcheck.adapters.tensorflow.binding.state import TABLES, TensorFlowState
from gradcheck.adapters.tensorflow.binding.tensors import TensorFlowTensors
from gradcheck.adapters.tensorflow.observing.optimizers import around_v1_optimizers
from gradcheck.adapters.tensorflow.recording import graphs, recorder
from gradcheck.adapters.tensorflow.recording.intercepting import TensorFlowInterceptor
from gradcheck.adapters.tensorflow.recording.kernels import KERNELS
from gradcheck.adapters.tensorflow.running import autodiff, devices
from gradcheck.adapters.tensorflow.running.contexts import CONTEXTS
from gradcheck.adapters.tensorflow.scripts import structures
from gradcheck.adapters.tensorflow.scripts.emitter import TensorFlowEmitter
from gradcheck.errors import UsageError
from gradcheck.frameworks.engine import BoundCall
from gradcheck.frameworks.modules import Modules
from gradcheck.frameworks.moved import if_possible
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.protocol import STOP, Framework
from gradcheck.numerics.layout import Array


class TensorFlow(TensorFlowTensors, Framework):
    """TensorFlow's facts and parts."""

    name, title = "tensorflow", "TensorFlow"
    out_of_memory = failures.OUT_OF_MEMORY
    checkpoints = op_kinds.CHECKPOINTS
    samplers = ("StatelessRandomGammaV2", "StatelessRandomGammaV3")
    atoms = (tf.Variable, *TABLES, tf.Tensor, tf.Operation, tf.TensorShape, tf.DType)

    kernels, modules = KERNELS, Modules(tf.Module)
    state_class, draws_class = TensorFlowState, HeldDraws
    emitter_class, interceptor_class = TensorFlowEmitter, TensorFlowInterceptor
    contexts = CONTEXTS
    vjp = staticmethod(autodiff.vjp)
    jvp = staticmethod(autodiff.jvp)
    compiled = staticmethod(autodiff.compiled)
    for_probes = staticmethod(graphs.interruptible)
    record = staticmethod(recorder.record)
    hidden_rules = staticmethod(functools.partial(nested_rules, recorder.record))
    failure_of = staticmethod(failures.failure_of)
    project = staticmethod(structures.project)

    @property
    def holders(self) -> tuple[type, ...]:
        return tf.Variable, *TABLES

    def require_eager(self) -> None:
        if not tf.executing_eagerly():
            raise UsageError(
                "gradcheck must be called eagerly: call it outside tf.function, and choose a "
                "compiled gradient with backend='function', 'graph' or 'xla'"
            )

    def session(self, call: BoundCall) -> AbstractContextManager[Any]:
        hooks = [devices.full_float32(), if_possible(private.keeping_written_values)]
        if call.state.streams:
            hooks.append(if_possible(sparing_the_users_streams))
        return all_of(hooks)

    def refusing_optimizers(self, refuse: Callable[..., None]) -> AbstractContextManager[Any]:
        return around_v1_optimizers(refuse)

    def of_this_run(self) -> Callable[[Any], bool]:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        return lambda t: isinstance(t, tf.Tensor) and getattr(t, "graph", None) is graph

    def running(self) -> AbstractContextManager[Any]:
        return if_possible(private.ticking_between_ops)

    def source(self, array: Array, like: Any) -> Any:
        return private.eager_tensor(array)

    def identity_of(self, item: Any) -> Any:
        if item is tf.stop_gradient or item is keras.ops.stop_gradient:
            return STOP
        bodies = map(private.custom_gradient_body, (item, getattr(item, "fun", None)))
        return next(filter(None, bodies), item)

    def environment(self) -> dict[str, Any]:
        return {
            "tensorflow": tf.__version__,
            "device": "GPU" if devices.has_gpu() else "CPU",
            "onednn": private.onednn_is_on(),
            "op_determinism": private.op_determinism_is_on(),
        }


FRAMEWORK = TensorFlow()
