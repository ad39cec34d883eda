"""The hooks on PyTorch's optimizers and on its `GradScaler`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradcheck.adapters.torch import private
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.observing.observer import Observer

_LEAST_SCALE = 1.0  # a gradient that is not finite with no loss scale left is simply wrong


@contextmanager
def around_optimizers(
    before: Callable[..., Any], after: Callable[..., Any] = lambda *_: None
) -> Iterator[None]:
    """Each is handed the optimizer and its arguments. A scheduler bypasses a patch of `step`."""
    thread = threading.get_ident()

    def here(hook: Callable[..., Any]) -> Callable[..., Any]:
        def in_this_thread(*call: Any) -> Any:
            return hook(*call) if threading.get_ident() == thread else None

        return private.hidden_from_the_compiler(in_this_thread)

    with (
        register_optimizer_step_pre_hook(here(before)),
        register_optimizer_step_post_hook(here(after)),
    ):
        yield


def parameters_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Scalers:
    """Tells an observer of the loss scale, and of the steps that a scaler skips."""

    def __init__(self, observer: Observer, take: Callable[[Any, bool], None]) -> None:
        """`take` is called with an optimizer that has overflowed, as no scale may cure that."""
        self._observer, self._take = observer, take
        self.was_read = False  # the loop has asked for the scale since the latest backward pass
        self.steps = 0  # that optimizers have begun
        self._unscaled: set[int] = set()  # the ids of weights

    def observing(self) -> AbstractContextManager[None]:
        hooks: dict[str, Callable[..., Any]] = {"scale": self._scale, "get_scale": self._read}
        hooks |= {"unscale_": self._unscale, "step": self._step}
        return all_of(patched(torch.amp.GradScaler, name, hook) for name, hook in hooks.items())

    def scale_of(self, weight: Any) -> float:
        """The one that its gradient still has."""
        return 1.0 if id(weight) in self._unscaled else self._observer.scale

    @property
    def can_back_off(self) -> bool:
        return self._observer.scale > _LEAST_SCALE

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        with self._observer.paused():
            self._observer.scale = float(scaler.get_scale())
        self.was_read, self._unscaled = False, set()
        return scale(scaler, outputs)

    def _read(self, get_scale: Any, scaler: Any) -> Any:
        self.was_read |= self._observer.is_observing
        return get_scale(scaler)

    def _unscale(self, unscale: Any, scaler: Any, optimizer: Any) -> Any:
        self._unscaled.update(map(id, parameters_of(optimizer)))
        with self._observer.paused():
            return unscale(scaler, optimizer)

    def _step(self, step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with self._observer.under_way():
            steps = self.steps
            result = step(scaler, optimizer, *args, **kwargs)
            if self.steps == steps and scaler.is_enabled():
                self._take(optimizer, True)
        return result
