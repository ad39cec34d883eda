"""What a PyTorch step hands to its optimizers, or assigns by hand."""

from __future__ import annotations

import functools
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
from gradcheck.adapters.torch.binding.memory import region_of
from gradcheck.adapters.torch.binding.op_kinds import written_by
from gradcheck.adapters.torch.binding.tensors import refilled
from gradcheck.adapters.torch.running.losses import Losses
from gradcheck.frameworks.keras.optimizers import Updates
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import Framework

_ADDITIVE = ("add_", "sub_", "addcmul_", "addcdiv_")
_UNSCALED = "the gradients are still scaled: call scaler.step(optimizer), not optimizer.step()"


@contextmanager
def around_optimizers(
    before: Callable[..., Any], after: Callable[..., Any] = lambda *_: None
) -> Iterator[None]:
    """Each is handed the optimizer and its arguments. A scheduler bypasses a patch of `step`."""
    thread = threading.get_ident()

    def here(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *call: hook(*call) if threading.get_ident() == thread else None

    with (
        register_optimizer_step_pre_hook(here(before)),
        register_optimizer_step_post_hook(here(after)),
    ):
        yield


class TorchUpdates(Updates):
    clearing_advice = ": call optimizer.zero_grad() before backward()"

    def __init__(self, framework: Framework, shrink: float) -> None:
        super().__init__(framework, shrink)
        self._losses, self._scalers = Losses(), list[Any]()
        self._hidden: list[list[tuple[Any, Any]]] = []  # the gradients of each running optimizer
        self._steps_taken = 0

    @contextmanager
    def taken(self, weights: list[Any] | None) -> Iterator[None]:
        hooks: list[AbstractContextManager[Any]] = [
            super().taken(weights),
            around_optimizers(self._before_step, self._after_step),
            patched(torch.amp.GradScaler, "scale", self._scale),
            patched(torch.amp.GradScaler, "step", self._scaled_step),
            private.uncompiled(),
            self._losses,
        ]
        if own := [w for w in weights or () if w.requires_grad and w.is_leaf]:
            by_storage = {id(weight.untyped_storage()): weight for weight in own}
            hooks.append(private.around_ops(functools.partial(self._op, by_storage)))
            hooks.append(private.keeping_versions(own))
        before = list(map(private.untracked, own))
        with all_of(hooks):
            yield
        for weight, memory in zip(own, before, strict=True):
            if weight.data_ptr() != memory.data_ptr():  # as after `weight.data = weight - step`
                self._lower(weight, memory - private.untracked(weight))
                weight.data = memory

    def tensor_behind(self, returned: Any) -> Any:
        return self._losses.behind(returned)

    def wrong_scales(self) -> dict[str, float]:
        if not self._scalers:
            return super().wrong_scales()
        return {_UNSCALED: self.loss_scale}

    def _scale(self, scale: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled() and scaler not in self._scalers:
            self._scalers.append(scaler)
            self.loss_scale, self.is_dynamic = scaler.get_scale() * self._shrink, True
            if self._shrink != 1:
                scaler.load_state_dict({**scaler.state_dict(), "scale": self.loss_scale})
        return scale(scaler, outputs)

    def _scaled_step(self, step: Any, scaler: Any, optimizer: Any, *a: Any, **k: Any) -> Any:
        """What a skipped optimizer would have got is taken too, as no scale may cure it."""
        taken = self._steps_taken
        result = step(scaler, optimizer, *a, **k)
        if self._steps_taken == taken and scaler.is_enabled():
            self.skipped = True
            self._before_step(optimizer, (optimizer,), {})
            self._after_step()
        return result

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """An optimizer leaves alone the weights that have no gradient."""
        if callable(closure := kwargs.get("closure", (*args, None)[1])):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        self._hidden.append([(w, w.grad) for w in weights if w.grad is not None])
        self.ran_empty |= not self._hidden[-1]
        scale = getattr(optimizer, "grad_scale", None)  # a fused one divides by this itself
        self.skipped |= bool(getattr(optimizer, "found_inf", False))  # and skips by this
        for weight, gradient in self._hidden[-1]:
            gradient, weight.grad = gradient.to_dense().clone(), None
            self._receive(optimizer, weight, gradient if scale is None else gradient / scale)
        return args, kwargs

    def _after_step(self, *_: Any) -> None:
        self._steps_taken += 1
        for weight, gradient in self._hidden.pop():
            weight.grad = gradient

    def _op(self, weights: dict[int, Any], op: Any, args: Any, kwargs: Any) -> Any:
        """Has an op write to a stand-in. A layer may set its weight before it reads it."""
        written = written_by(op, args, kwargs) if self._losses.after_backward else []
        owners = {
            id(t): weights.get(id(t.untyped_storage())) for t in written if private.has_memory(t)
        }
        if all(weight is None for weight in owners.values()):
            return op(*args, **kwargs)
        # From zero, an addition gives the update with all its digits.
        additive = private.signature_of(op).name.endswith(_ADDITIVE)
        stand_ins: list[tuple[Any, Any]] = []

        def replaced(tensor: Any) -> Any:
            if (weight := owners.pop(id(tensor), None)) is None:
                return tensor
            start = torch.zeros_like(weight) if additive else weight.clone()
            stand_ins.append((weight, start))
            if region_of(tensor) == region_of(weight):
                return start
            return region_of(tensor).of(start, weight.storage_offset())

        result = op(*refilled(args, replaced), **refilled(kwargs, replaced))
        for weight, end in stand_ins:
            self._lower(weight, -end if additive else weight - end)
        return result if result is None else written[0]
