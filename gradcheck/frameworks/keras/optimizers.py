"""Takes what a step hands to its optimizers, or assigns by hand, and applies none of it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from gradcheck.errors import UsageError
from gradcheck.frameworks.keras import private
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.tensors import Tensors


def _keras_optimizers() -> list[type[Any]]:
    found = [sys.modules["keras"].optimizers.Optimizer] if "keras" in sys.modules else []
    if legacy := getattr(sys.modules.get("tf_keras"), "optimizers", None):
        found += [legacy.Optimizer, legacy.legacy.Optimizer]
    return found


def handled_by(
    handlers: dict[str, Callable[..., Any]], kinds: Iterable[type[Any]] | None = None
) -> AbstractContextManager[None]:
    """Routes these methods of Keras's optimizers, or of `kinds`, wherever they are defined."""
    pending = _keras_optimizers() if kinds is None else list(kinds)
    found = {base for kind in pending for base in kind.__mro__}
    while pending:
        found.add(kind := pending.pop())
        pending += kind.__subclasses__()
    methods = ((kind, name) for kind in found for name in handlers.keys() & vars(kind).keys())
    return all_of(patched(kind, name, handlers[name]) for kind, name in methods)


def refuse_a_step(*_: Any, **__: Any) -> None:
    raise UsageError(
        "fn runs an optimizer, and a check of its value would say nothing of what it applies: "
        "pass it to check_train_step(step, x, y)"
    )


def refusing_optimizers() -> AbstractContextManager[None]:
    return handled_by(dict.fromkeys(("apply", "apply_gradients"), refuse_a_step))


def is_a_step_counter(name: str) -> bool:
    return name.rpartition("/")[2] in ("iteration", "iter")


class Updates:
    """Of one run of a step."""

    clearing_advice = ""

    def __init__(self, framework: Tensors, shrink: float) -> None:
        """A dynamic loss scale is multiplied by `shrink`, as the optimizer would lower it."""
        self.variables: dict[int, Any] = {}  # by the id of the framework's own
        self.loss_scale, self.is_dynamic = 1.0, False
        self.skipped = False  # a scaler held an optimizer back, as its gradients overflowed
        self.ran_empty = False  # an optimizer took a step with no gradient, and raised nothing
        self._framework, self._shrink = framework, shrink
        self._received: dict[tuple[int, Any, Any], list[Any]] = defaultdict(list)
        self._by_hand: dict[int, Any] = {}

    @property
    def by_hand(self) -> bool:
        return not self._received and bool(self._by_hand)

    @property
    def repeated(self) -> bool:
        """Whether one optimizer updates a weight several times, without gathering them."""
        return any(
            len(parts) > 1 and not self._gathers(*key[:2]) for key, parts in self._received.items()
        )

    def _gathers(self, key: int, optimizer: Any) -> bool:
        inner = private.optimizer_for(
            getattr(optimizer, "inner_optimizer", optimizer), self.variables[key]
        )
        return bool(getattr(inner, "gradient_accumulation_steps", None))

    def totals(self) -> dict[int, Any]:
        """For each variable, summed over the optimizers and the replicas."""
        totals: dict[int, Any] = {}
        for (key, optimizer, _), parts in self._received.items():
            part = (
                sum(parts[1:], parts[0]) / len(parts) if self._gathers(key, optimizer) else parts[0]
            )
            totals[key] = totals[key] + part if key in totals else part
        return totals or dict(self._by_hand)

    @contextmanager
    def taken(self, weights: list[Any] | None) -> Iterator[None]:
        """With `weights`, what is assigned to them after a backward pass is taken too."""
        handlers: dict[str, Callable[..., Any]] = {
            "apply_gradients": self._apply_gradients,
            "apply": self._apply,
            "stateless_apply": self._stateless_apply,
            "scale_loss": self._scale_loss,
            "get_scaled_loss": self._scale_loss,
        }
        with handled_by(handlers):
            yield

    def wrong_scales(self) -> dict[str, float]:
        """Each misuse of the loss scale, with the factor that it leaves in the gradients."""
        unapplied = (
            "the loss scale was not applied: take the gradient of optimizer.scale_loss(loss)"
        )
        misuses = {
            unapplied: 1 / self.loss_scale,
            "the loss scale was applied twice": self.loss_scale,
        }
        return misuses if self.loss_scale != 1 else {}

    def tensor_behind(self, returned: Any) -> Any:
        """The loss, where the step returns it as a number or without its gradient."""
        return returned

    def _receive(self, optimizer: Any, variable: Any, gradient: Any) -> None:
        self.variables[key := id(self._framework.unwrap(variable))] = variable
        self._received[key, optimizer, self._replica()].append(gradient)

    def _lower(self, weight: Any, step: Any) -> None:
        self.variables[key := id(weight)] = weight
        self._by_hand[key] = self._by_hand[key] + step if key in self._by_hand else step

    def _replica(self) -> Any:
        return None

    def _scale_of(self, optimizer: Any) -> float:
        if not hasattr(optimizer, "scale_loss"):
            return self._shrink
        one = self._framework.tensor(np.ones((), np.float32))
        return float(self._framework.numbers(optimizer.scale_loss(one)))

    def _scale_loss(self, scale: Any, optimizer: Any, loss: Any) -> Any:
        scaled = scale(optimizer, loss)
        return scaled if self._shrink == 1 else scaled * self._shrink

    def _apply(self, _: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
        if trainable_variables is None:
            trainable_variables = private.optimized_variables(optimizer)
        self._apply_gradients(None, optimizer, zip(grads, trainable_variables, strict=True))

    def _stateless_apply(self, _: Any, optimizer: Any, state: Any, grads: Any, weights: Any) -> Any:
        self._apply(None, optimizer, grads, self._weights_of(optimizer, weights))
        return weights, state

    def _weights_of(self, optimizer: Any, values: Any) -> list[Any]:
        """The variables that hold these values."""
        return private.optimized_variables(optimizer)

    def _apply_gradients(
        self, _: Any, optimizer: Any, grads_and_vars: Any, *a: Any, **k: Any
    ) -> Any:
        scale, framework = self._scale_of(optimizer), self._framework
        self.loss_scale = max(self.loss_scale, scale)
        self.is_dynamic |= hasattr(optimizer, "inner_optimizer")
        for gradient, variable in grads_and_vars:
            # What such a weight is handed is its new value, and no slope.
            if gradient is not None and not getattr(variable, "overwrite_with_gradient", False):
                gradient = framework.renewed(framework.values_of(framework.dense(gradient)))
                self._receive(optimizer, variable, gradient if scale == 1 else gradient / scale)
        return getattr(optimizer, "iterations", None)
