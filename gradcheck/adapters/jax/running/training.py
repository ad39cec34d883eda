"""Keras's training step on JAX, which is handed its state and returns the next."""

from __future__ import annotations

from typing import Any

import jax

from gradcheck.errors import UsageError
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.models import Batch
from gradcheck.frameworks.keras.optimizers import Updates
from gradcheck.frameworks.keras.private import seed_states
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.training import Training


class JaxUpdates(Updates):
    def __init__(self, framework: Framework, shrink: float) -> None:
        super().__init__(framework, shrink)
        self.holders: dict[int, Any] = {}  # by the id of the value that the step was handed

    def _weights_of(self, optimizer: Any, values: Any) -> list[Any]:
        known = [self.holders.get(id(value)) for value in values]
        return (
            known if all(v is not None for v in known) else super()._weights_of(optimizer, values)
        )

    def _scale_of(self, optimizer: Any) -> float:
        with jax.ensure_compile_time_eval():
            return super()._scale_of(optimizer)


class JaxTraining(Training):
    latest: JaxUpdates

    def __init__(self, framework: Framework, step: Any, batch: Batch, loss: Any) -> None:
        __tracebackhide__ = True
        if not models.is_model(step):
            raise UsageError(
                "a step that is a function has no meaning in JAX, where it updates nothing in "
                "place: pass its loss to `check`, or pass a compiled Keras model"
            )
        super().__init__(framework, step, batch, loss)

    def _new_updates(self) -> JaxUpdates:
        return JaxUpdates(self.framework, self.shrink)

    def _train_step(self) -> None:
        __tracebackhide__ = True
        model = self.step
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables, model.metrics_variables]
        state = tuple([variable.value for variable in group] for group in groups)
        self.latest.holders = dict(zip(map(id, state[0]), groups[0], strict=True))
        after = model.train_step(state, models.packed(self.batch))[1]
        seeds = set(map(id, seed_states(model)))  # they stay, so that the next step draws the same
        for variable, value in zip(groups[1], after[1], strict=True):
            if id(variable) not in seeds:
                variable.assign(value)
