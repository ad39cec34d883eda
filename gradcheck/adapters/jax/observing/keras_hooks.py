"""Keras on JAX, whose `train_step` is handed its state and returns the next."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradcheck.adapters.jax import private
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.keras.private import (
    held_value,
    optimized_variables,
    seed_states,
    set_held_value,
)
from gradcheck.observing.events import Step, Update
from gradcheck.observing.keras import KerasHooks, takes_a_slope
from gradcheck.observing.observer import Observer


class JaxHooks(KerasHooks):
    def __init__(
        self,
        observer: Observer,
        update_for: Callable[..., Update | None],
        on_trace: Callable[[int], None],
    ) -> None:
        """`on_trace` is told of each optimizer that is traced, by its id."""
        super().__init__(observer)
        self._update_for, self._on_trace = update_for, on_trace
        self._latest: tuple[FrameType, Step] | None = None

    def running_step(self) -> Step | None:
        """`fit` has compiled the model's method before any hook was on it, so the stack tells."""
        observer, frames = self._observer, (frame for frame, _ in traceback.walk_stack(None))
        own = (f for f in frames if f.f_code.co_name == "train_step" and f.f_code.co_argcount == 3)
        if observer.step is not None or (frame := next(own, None)) is None:
            return observer.step
        model, *args = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[:3])
        if not is_layer(model):
            return None
        if self._latest is None or self._latest[0] is not frame:
            self.before_step(model, args)
            self._latest = frame, Step(model, args[1])
            observer.steps.append(self._latest[1])
        return self._latest[1]

    def before_step(self, model: Any, args: Any) -> None:
        """`fit` takes the values out of the variables until an epoch ends. They are put back."""
        for variables, values in zip(_state_of(model)[:3], args[0], strict=False):
            for variable, value in zip(variables, values, strict=False):
                set_held_value(variable, value)

    def is_symbolic(self) -> bool:
        return not self._observer.is_armed and not private.is_outside_traces()

    def traced(self, run: Any, take: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._on_trace(id(optimizer))
        with self.inside_an_optimizer():
            return run(optimizer, *args, **kwargs)

    def stateless_apply(self, optimizer: Any, state: Any, grads: Any, weights: Any) -> Any:
        variables = self._variables_of(optimizer, weights)
        names = [variable.path for variable in variables] or ["weight"] * len(weights)
        if (update := self._update_for(id(optimizer), grads, weights, names)) is not None:
            for weight, variable in zip(list(update.gradients), variables, strict=False):
                if not takes_a_slope(variable):
                    del update.gradients[weight]
            self.take(optimizer, update, variables)
        return weights, state

    def _variables_of(self, optimizer: Any, values: Any) -> list[Any]:
        """Those that hold these values, or else those that the optimizer was built for."""
        step = self.running_step()
        variables = step.model.variables if step and step.model is not None else []
        holders = {id(held_value(variable)): variable for variable in variables}
        if all(id(value) in holders for value in values):
            return [holders[id(value)] for value in values]
        own = optimized_variables(optimizer) if optimizer.built else []
        return own if len(own) == len(values) else []


def _state_of(model: Any) -> list[list[Any]]:
    own = [model.trainable_variables, model.non_trainable_variables]
    return [*own, model.optimizer.variables, model.metrics_variables]


def train_once(model: Any, batch: models.Batch) -> None:
    __tracebackhide__ = True
    state = tuple([variable.value for variable in group] for group in _state_of(model))
    after = model.train_step(state, models.packed(batch))[1]
    seeds = set(map(id, seed_states(model)))  # they stay, so that a declared loss draws the same
    for variable, value in zip(model.non_trainable_variables, after[1], strict=True):
        if id(variable) not in seeds:
            variable.assign(value)
