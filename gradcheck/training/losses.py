"""Binds a loss as an ordinary call, and takes its gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradcheck import counting
from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.counting import Stage
from gradcheck.frameworks import nests
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.signatures import name_of
from gradcheck.numerics.layout import Array, epsilon
from gradcheck.observing.events import Loss, Weight
from gradcheck.observing.observer import Observer
from gradcheck.observing.ranks import Exchange
from gradcheck.pipeline.baseline import inner_eps
from gradcheck.training.gradients import Gradient, flat


@dataclass(frozen=True)
class Run:
    """One forward and backward pass of a loss, without its loss scale."""

    value: float
    gradient: Gradient


class Losses:
    """Runs the losses of one observer, on this rank."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.ranks = observer, observer.ranks
        self.evaluations = 0

    @contextmanager
    def bound(self, loss: Loss, way: Exchange) -> Iterator[tuple[Call, dict[Weight, Leaf]]]:
        """With a leaf for each weight that it reads."""
        __tracebackhide__ = True

        def function(*weights: Any) -> Any:
            __tracebackhide__ = True
            with self.ranks.exchanging(loss, way):
                return loss.function(*weights)

        arguments, framework = list(loss.arguments.values()), self.observer.framework.name
        options: dict[str, Any] = {"own_stream": True, "framework": framework}
        # An optimizer may run in a hook of the backward pass. It is held back there too.
        options["runs_optimizers"] = True
        with (
            loss.circumstances(),
            self.observer.holding_back(),
            bind(function, arguments, **options) as call,
        ):
            call.drop_losses("")
            call.notes.clear()
            call.output_names, call.name = ["loss"], name_of(loss.function)
            call.model = loss.function if loss.model is None else loss.model
            try:
                yield call, self._leaves(call, loss)
            finally:
                self.evaluations += call.evaluations

    def _leaves(self, call: Call, loss: Loss) -> dict[Weight, Leaf]:
        if loss.arguments:
            leaves = dict(zip(loss.arguments, map(call.given.leaf_at, call.names), strict=True))
        elif call.framework.passes_weights:
            held = {id(weight.variable): weight for weight in self.observer.weights}
            leaves = {
                held.get(id(call.state.held(leaf.variable)), Weight(leaf.variable, leaf.name)): leaf
                for leaf in call.weights
            }
        else:
            leaves = {self.observer.weight(leaf.variable): leaf for leaf in call.weights}
            # A GAN may have frozen one half by now.
            frozen = [w for w in self.observer.weights if w in loss.reached and w not in leaves]
            call.state.add(weight.variable for weight in frozen)
            leaves |= {weight: call.new_weight(weight.variable) for weight in frozen}
        found = {weight: leaf for weight, leaf in leaves.items() if leaf is not None}
        for weight, leaf in found.items():
            weight.name = leaf.name = weight.name or leaf.name
        call.leaves, call.skipped = list(found.values()), []
        return found

    def run(self, loss: Loss, way: Exchange = Exchange.AS_WRITTEN) -> Run:
        """Under its loss scale, so that it rounds as it did in the loop."""
        __tracebackhide__ = True
        with self.bound(loss, way) as (call, leaves), counting.stage(Stage.UPDATE):
            value = float(np.real(call.outputs[0]).sum())
            if not leaves:
                return Run(value, {})
            engine, scale = Engine(call), np.asarray(loss.scale, call.outputs[0].dtype)
            found = engine.derivatives(engine.point, [scale])[1]
        gradient = {w: flat(g) for w, g in zip(leaves, found, strict=True) if g is not None}
        if loss.scale != 1:
            gradient = {weight: part / loss.scale for weight, part in gradient.items()}
        return Run(value, gradient)

    def part_of(self, gradient: Gradient, weight: Weight) -> Array:
        """Zeros if it has none for this weight, as another rank's gradient may have one."""
        if weight in gradient:
            return gradient[weight]
        return flat(np.zeros_like(self.observer.value_of(weight)))

    def eps(self, losses: Sequence[Loss]) -> float:
        """That of the narrowest type that they compute in. Only a recording shows it."""
        if not losses:
            return 0.0
        with self.ranks.alone(), self.bound(losses[0], Exchange.FROZEN) as (call, leaves):
            return inner_eps(Engine(call)) if leaves else 0.0


def eps_of(weights: Sequence[Weight]) -> float:
    dtypes = (nests.dtype_of(weight.variable) for weight in weights)
    return max((epsilon(dtype) for dtype in dtypes if dtype is not None), default=math.ulp(1))
