"""The loss that a compiled model descends, and those that a step descends by mistake."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from gradcheck.errors import UsageError
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.keras.private import sublayers
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.tensors import Tensors

Batch = tuple[Any, Any, Any]  # x, y and the sample weights


def is_model(step: Any) -> bool:
    """Raises unless it is a compiled model or a function."""
    if not is_layer(step) and callable(step):
        return False
    if not is_layer(step) or not hasattr(step, "train_step"):
        raise UsageError(
            f"model is a {type(step).__name__}: pass a compiled Keras model, or a function that "
            "runs one training step"
        )
    if not getattr(step, "compiled", False) and getattr(step, "optimizer", None) is None:
        raise UsageError(f"the model '{step.name}' is not compiled: call its compile() first")
    return True


def is_dataset(value: Any) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, keras.utils.PyDataset)


def unpacked(data: Any) -> Batch:
    if not isinstance(data, list | tuple):
        return data, None, None
    if not 0 < len(data) <= 3:
        raise UsageError(f"a batch has {len(data)} parts: give x, (x, y) or (x, y, sample_weight)")
    x, y, weights = [*data, None, None][:3]
    return x, y, weights


def _is_kerass_own(model: Any, method: str) -> bool:
    owner = next(kind for kind in type(model).__mro__ if method in vars(kind))
    return method not in vars(model) and owner.__module__.partition(".")[0] in ("keras", "tf_keras")


def has_the_stock_step(model: Any) -> bool:
    return _is_kerass_own(model, "train_step")


def has_a_loss(model: Any) -> bool:
    """A model with a `train_step` of its own may have been compiled with none."""
    is_declared = getattr(model, "loss", None) is not None or has_the_stock_step(model)
    return is_declared or not _is_kerass_own(model, "compute_loss")


def pools_its_replicas(model: Any) -> bool:
    """Whether a layer takes its statistics from the batches of all replicas."""
    return any(getattr(layer, "synchronized", False) for layer in sublayers(model))


def packed(batch: Batch) -> Any:
    return sys.modules["keras"].utils.pack_x_y_sample_weight(*batch)


@contextmanager
def without_new_metrics(model: Any) -> Iterator[None]:
    """Compiled metrics build their variables on first use, which cannot be undone."""
    idle = {"update_state": lambda *_, **__: None, "result": dict}
    unbuilt = [metric for metric in model.metrics if not getattr(metric, "built", True)]
    with all_of(mock.patch.dict(vars(metric), idle) for metric in unbuilt):
        yield


def type_of_data(model: Any) -> str:
    wide = any("64" in str(weight.dtype) for weight in model.trainable_weights)
    return "float64" if wide else str(sys.modules["keras"].config.floatx())


@contextmanager
def naming_a_lack(model: Any, batch: Batch) -> Iterator[None]:
    """Keras's own errors for a missing loss or target are hard to read."""
    __tracebackhide__ = True
    try:
        yield
    except ValueError as error:
        has_both = model.loss is not None and batch[1] is not None
        if has_both or isinstance(error, UsageError) or not has_the_stock_step(model):
            raise
        missing = "has no compiled loss" if model.loss is None else "needs targets, and y is None"
        raise UsageError(f"the model {missing}: give it what `fit` needs") from error


def loss_of(model: Any, x: Any, y: Any, predicted: Any, weights: Any, training: bool = True) -> Any:
    __tracebackhide__ = True
    takes_flag = "training" in inspect.signature(model.compute_loss).parameters
    return model.compute_loss(
        x, y, predicted, weights, **{"training": training} if takes_flag else {}
    )


def compiled_loss(model: Any, x: Any, y: Any, weights: Any, training: bool = True) -> Any:
    __tracebackhide__ = True
    predicted = model(x, training=training)
    return loss_of(model, x, y, predicted, weights)


def other_losses(
    model: Any, framework: Tensors, replicas: int
) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """Mistakes that a step may make, each with the loss of a batch that it then descends."""

    def regularisers() -> list[Any]:
        weights = model.trainable_weights
        return [w.regularizer(w) for w in weights if getattr(w, "regularizer", None)]

    def with_terms(terms: Callable[[], list[Any]], factor: float) -> Callable[..., Any]:
        def loss(*batch: Any) -> Any:
            total = framework.total(compiled_loss(model, *batch))
            return total + factor * sum(framework.cast(framework.total(t), total) for t in terms())

        return loss

    def unmasked(x: Any, y: Any, weights: Any) -> Any:
        predicted = sys.modules["keras"].tree.map_structure(
            lambda t: t * 1, model(x, training=True)
        )
        return loss_of(model, x, y, predicted, weights)

    advice = "are left out of the loss: add model.losses to it, or use model.compute_loss"
    yield "regularizers", f"the regularisers {advice}", with_terms(regularisers, -1)
    added = "the regularisers and the losses that layers add"
    yield "regularizers", f"{added} {advice}", with_terms(lambda: list(model.losses), -1)
    if replicas > 1:
        why = f"{added} are not divided by the {replicas} replicas"
        why += ": use tf.nn.scale_regularization_loss"
        yield "replicas", why, with_terms(lambda: list(model.losses), replicas - 1)
    why = "the sample weights are ignored: pass them to model.compute_loss"
    yield "sample_weight", why, lambda x, y, _: compiled_loss(model, x, y, None)
    why = "the model runs in inference mode: training=True is missing from its call"
    yield "training_flag", why, lambda x, y, weights: compiled_loss(model, x, y, weights, False)
    why = "the loss counts padding: the predictions lost their Keras mask on the way"
    yield "mask", why, unmasked
