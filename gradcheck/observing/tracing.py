"""An observer of a framework whose loops run eagerly, and so need a trace."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from gradcheck.frameworks import nests
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.state import State
from gradcheck.numerics.layout import Array, widen
from gradcheck.observing.events import Loss, Step, Update, Weight
from gradcheck.observing.nodes import Node, Role, users_line
from gradcheck.observing.observer import Observer
from gradcheck.observing.replay import Replay
from gradcheck.observing.trace import Trace


class TracingObserver(Observer):
    """PyTorch's and TensorFlow's. In JAX a loss is a function to begin with."""

    trace: Trace
    _traces: Sequence[Trace] = ()
    _computing: dict[int, Node]  # the nodes that some loss depends on, each with that loss
    _start: Any  # where the random streams stood before the coming loss

    def begin(self, trace: Trace) -> None:
        # A replay holds its trace weakly, and may still run after the observer is armed again.
        self._traces = [*self._traces[-1:], trace]
        self.trace, self._computing, self._start = trace, {}, trace.draws()
        self._armed.callback(setattr, trace, "is_open", False)

    def stepping(self, step: Step) -> Any:
        self._start = self.trace.draws()
        return super().stepping(step)

    def differentiated(self, targets: list[Any], cotangents: list[Any]) -> Loss:
        """Notes the loss of a backward pass that is about to begin. A cotangent may be None."""
        trace, total = self.trace, functools.partial(_total, self.framework, self.scale)
        held = [u if u is None else self.framework.tensor(nests.to_numpy(u), u) for u in cotangents]
        trace.add(trace.node(total, ((targets, held), {}), Role.COMPUTES), [])
        replay, end = Replay(trace, len(trace.nodes) - 1), trace.draws()
        loss = Loss(
            replay,
            float(nests.to_numpy(total(targets, held)).real),
            users_line(),
            self.scale,
            circumstances=replay.circumstances,
            in_its_place=functools.partial(replay.in_its_place, self._start, end),
            model=replay.model,
            gap=replay.gap,
            doubt=replay.doubt,
        )
        self._computing |= dict.fromkeys(replay.nodes, trace.nodes[-1])
        self._start = end
        trace.end_loss()
        self.add_loss(loss)
        return loss

    def reporting(self, returned: Any) -> Loss | None:
        if (trace := self.trace).value_of(returned) is None:
            return None
        total = functools.partial(_total, self.framework, 1.0)
        trace.add(trace.node(total, (([returned], [None]), {}), Role.COMPUTES), [])
        replay = Replay(trace, len(trace.nodes) - 1, self._computing)
        value = float(nests.to_numpy(returned).real.sum())
        return None if replay.gap else Loss(replay, value, circumstances=replay.circumstances)

    def at_the_start(self) -> Any:
        return self.trace.writes.rewound(-1)

    def by_hand(self, returned: Any, state: State) -> Update | None:
        """A moving average of the weights is assigned by hand too, but no loss reads it."""
        read = set(self.in_losses())
        own = [(w, old) for w, old in self.overwritten().items() if w in read or not self.losses]
        lowered: dict[Weight, Array | None] = {
            w: widen(old) - widen(self.value_of(w)) for w, old in own
        }
        return self.update_of("by hand", lowered, by_hand=True) if lowered else None

    def in_losses(self) -> list[Weight]:
        read = (v for node in self._computing for v in self.trace.nodes[node].variables)
        reached = (weight for loss in self.losses for weight in loss.reached)
        return list(dict.fromkeys([*map(self.weight, read), *reached]))

    def read(self) -> list[Weight]:
        """The trainable weights that the loop has used at all."""
        return list(map(self.weight, self.trace.variables.values()))

    def value_of(self, weight: Weight) -> Array:
        return nests.to_numpy(self.trace.held(weight.variable))

    def overwritten(self) -> dict[Weight, Array]:
        written = self.trace.writes.by_the_loop()
        return {self.weight(variable): nests.to_numpy(old) for variable, old in written}


def _total(framework: Framework, scale: float, targets: list[Any], cotangents: list[Any]) -> Any:
    """The scalar whose gradient a backward pass takes, without its loss scale."""
    pairs = zip(targets, cotangents, strict=True)
    first, *rest = (framework.total(y if u is None else y * u) for y, u in pairs)
    total = sum((framework.cast(term, first) for term in rest), first)
    return total if scale == 1 else total / scale
