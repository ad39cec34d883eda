"""What a TensorFlow step hands to its optimizers, or assigns by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.frameworks.keras.optimizers import Updates, handled_by
from gradcheck.frameworks.patching import all_of, patched


def around_v1_optimizers(around: Callable[..., Any]) -> AbstractContextManager[None]:
    return handled_by({"apply_gradients": around}, [tf.compat.v1.train.Optimizer])


class TensorFlowUpdates(Updates):
    _after_backward = False

    @contextmanager
    def taken(self, weights: list[Any] | None) -> Iterator[None]:
        hooks = [super().taken(weights), around_v1_optimizers(self._apply_gradients)]
        if weights is not None:
            handles = {private.serial(w.handle): w for w in weights}
            hooks.append(patched(tf.GradientTape, "gradient", self._backward))
            hooks.append(private.around_ops(lambda *call: self._op(handles, *call)))
        with all_of(hooks):
            yield

    def _replica(self) -> Any:
        return tf.distribute.get_replica_context()

    def _scale_of(self, optimizer: Any) -> float:
        with tf.init_scope():
            return super()._scale_of(optimizer)

    def _backward(self, gradient: Any, *args: Any, **kwargs: Any) -> Any:
        found = gradient(*args, **kwargs)
        self._after_backward = True
        return found

    def _op(
        self, handles: dict[int, Any], run: Any, context: Any, op_type: str, name: Any, *given: Any
    ) -> Any:
        writes = op_type in _STEPS_DOWN and isinstance(given[0], tf.Tensor)
        if not writes or (weight := handles.get(private.serial(given[0]))) is None:
            return run(context, op_type, name, *given)
        # A layer may set its weight before it reads it, as spectral normalisation does.
        if op_type == "AssignVariableOp" and not self._after_backward:
            return run(context, op_type, name, *given)
        self._lower(weight, _STEPS_DOWN[op_type](weight, *given[1:]))
        return None


def _scattered(weight: Any, indices: Any, updates: Any, *_: Any) -> Any:
    return tf.math.unsorted_segment_sum(updates, indices, weight.shape[0])


# By how much each op lowers the weight.
_STEPS_DOWN: dict[str, Callable[..., Any]] = {
    "AssignSubVariableOp": lambda weight, value, *_: tf.convert_to_tensor(value),
    "AssignAddVariableOp": lambda weight, value, *_: -tf.convert_to_tensor(value),
    "AssignVariableOp": lambda weight, value, *_: weight - value,
    "ResourceScatterSub": _scattered,
    "ResourceScatterAdd": lambda *given: -_scattered(*given),
}
