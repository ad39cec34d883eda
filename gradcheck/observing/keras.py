"""The hooks on Keras's optimizers and on `train_step`, for any back end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradcheck.frameworks import nests
from gradcheck.frameworks.keras import private
from gradcheck.frameworks.keras.optimizers import handled_by, optimizer_classes
from gradcheck.numerics.layout import Array
from gradcheck.observing.events import Step, Update
from gradcheck.observing.observer import Observer
from gradcheck.observing.step_sizes import usual_sizes

_LEAST_SCALE = 2.0**-4  # a gradient that is not finite under so low a loss scale is simply wrong
_is_inside = ContextVar("gradcheck_inside_an_optimizer", default=False)


class KerasHooks:
    """An optimizer may call another, or its own other methods. Only the outermost call counts."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._framework = observer, observer.framework
        self._lowered: dict[int, float] = {}  # factors on the scales of optimizers that overflowed

    def is_symbolic(self) -> bool:
        """Whether a compiler is tracing the code that runs."""
        return False

    def replica(self) -> tuple[Hashable, int]:
        """The one that is running, and how many there are."""
        return 0, 1

    def attached(self, kinds: list[type[Any]] | None = None) -> AbstractContextManager[None]:
        names = "apply", "apply_gradients", "stateless_apply"
        return handled_by({name: self._outermost(getattr(self, name)) for name in names}, kinds)

    def observing(self) -> AbstractContextManager[None]:
        scaling = dict.fromkeys(("scale_loss", "get_scaled_loss"), self._scale_loss)
        models = [
            sys.modules[name].Model for name in ("keras", "tf_keras") if sys.modules.get(name)
        ]
        handlers: dict[str, Callable[..., Any]] = {
            **scaling,
            "get_unscaled_gradients": self._unscale,
            "train_step": self._step,
        }
        return handled_by(handlers, [*optimizer_classes(), *models])

    @contextmanager
    def inside_an_optimizer(self) -> Iterator[None]:
        token = _is_inside.set(True)
        try:
            yield
        finally:
            _is_inside.reset(token)

    def _outermost(self, take: Callable[..., Any]) -> Callable[..., Any]:
        def around(run: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            observer = self._observer
            if _is_inside.get():
                return run(optimizer, *args, **kwargs)
            if self.is_symbolic():
                return self.traced(run, take, optimizer, *args, **kwargs)
            with observer.under_way():
                with self.inside_an_optimizer():
                    if observer.is_armed:
                        with observer.paused():
                            return take(optimizer, *args, **kwargs)
                    result = run(optimizer, *args, **kwargs)
                observer.let_through(id(optimizer), count=int(not self.replica()[0]))
                return result

        return around

    def traced(self, run: Any, take: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return run(optimizer, *args, **kwargs)

    def apply(self, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
        if trainable_variables is None:
            trainable_variables = private.optimized_variables(optimizer)
        self.apply_gradients(optimizer, zip(grads, trainable_variables, strict=True))

    def stateless_apply(self, optimizer: Any, state: Any, grads: Any, weights: Any) -> Any:
        self.apply(optimizer, grads)
        return weights, state

    def apply_gradients(self, optimizer: Any, grads_and_vars: Any, *_: Any, **__: Any) -> Any:
        pairs = [(g, v) for g, v in grads_and_vars if takes_a_slope(v)]
        gradients = {self._observer.weight(v): self._numbers(g) for g, v in pairs}
        self.take(optimizer, self._observer.update_of(id(optimizer), gradients), pairs[0][1:])
        return getattr(optimizer, "iterations", None)

    def _numbers(self, gradient: Any) -> Array | None:
        if gradient is None:
            return None
        return nests.to_numpy(self._framework.values_of(self._framework.dense(gradient)))

    def take(self, optimizer: Any, update: Update, variables: Any = ()) -> None:
        """Completes an update with what the optimizer would do to its gradients first."""
        observer, inner = self._observer, getattr(optimizer, "inner_optimizer", optimizer)
        inner = private.optimizer_for(inner, variables[0]) if variables else inner
        gathered = getattr(inner, "gradient_accumulation_steps", None) or 1
        update.scale = self._scale_of(optimizer)
        given = [gradient for gradient in update.gradients.values() if gradient is not None]
        is_dynamic = hasattr(optimizer, "inner_optimizer") and observer.scale > _LEAST_SCALE
        if is_dynamic and not all(np.isfinite(gradient).all() for gradient in given):
            update.overflowed = True
            self._lowered[id(optimizer)] = self._lowered.get(id(optimizer), 1.0) * _LEAST_SCALE
        replica, replicas = self.replica()
        update.is_averaged = gathered > 1 and not replica
        if update.scale != 1:
            update.divide(update.scale)
        rate = getattr(inner, "learning_rate", None)
        update.sizes = usual_sizes(update.gradients, type(inner).__name__, lambda _: rate)
        observer.add_update(update, adds_up=gathered > 1 or replicas > 1 and bool(replica))

    def _scale_of(self, optimizer: Any) -> float:
        if not hasattr(optimizer, "scale_loss"):  # in Keras 2 the step undoes the scale itself
            return 1.0
        return self._factor(type(optimizer).scale_loss, optimizer)

    def _factor(self, scale: Any, optimizer: Any) -> float:
        with self.inside_an_optimizer():
            one = self._framework.tensor(np.ones((), np.float32))
            own = float(self._framework.numbers(scale(optimizer, one)))
        return own * self._lowered.get(id(optimizer), 1.0)

    def _scale_loss(self, scale: Any, optimizer: Any, loss: Any) -> Any:
        """An optimizer that never runs cannot lower its scale, so that is done here."""
        if _is_inside.get() or self.is_symbolic():
            return scale(optimizer, loss)
        with self._observer.paused():
            self._observer.scale = self._factor(scale, optimizer)
        scaled, lowered = scale(optimizer, loss), self._lowered.get(id(optimizer))
        return scaled if lowered is None else scaled * lowered

    def _unscale(self, unscale: Any, optimizer: Any, grads: Any) -> Any:
        self._observer.unscaled, lowered = True, self._lowered.get(id(optimizer), 1.0)
        return [g if g is None or lowered == 1 else g / lowered for g in unscale(optimizer, grads)]

    def _step(self, run: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        if observer.step is not None and observer.step.model is not None or self.is_symbolic():
            return run(model, *args, **kwargs)
        self.before_step(model, args)
        data = args[-1] if args else kwargs.get("data")
        with observer.stepping(Step(model, data, replicas=self.replica()[1])):
            return run(model, *args, **kwargs)

    def before_step(self, model: Any, args: Any) -> None:
        for variable in model.variables:
            self._observer.weight(variable)  # for its name


def takes_a_slope(variable: Any) -> bool:
    """What a weight with `overwrite_with_gradient` is handed is its new value."""
    return not getattr(variable, "overwrite_with_gradient", False)


def weights_of(optimizer: Any) -> list[Any] | None:
    """`Observer.weights_of`, for Keras's optimizers."""
    if not getattr(optimizer, "built", False):
        return None
    return list(map(nests.unwrap, private.optimized_variables(optimizer)))
