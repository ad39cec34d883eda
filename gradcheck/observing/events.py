"""What an observer has seen of a training loop, as plain data for `gradcheck.training`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from gradcheck.numerics.layout import Array


@dataclass(eq=False)
class Weight:
    """One trainable tensor. There is one such object for each."""

    variable: Any  # the framework's own; in JAX, an array
    name: str = ""


@dataclass(eq=False)
class Step:
    """One call of a step function or of a Keras model's `train_step`, on one replica."""

    model: Any = None  # of Keras
    data: Any = None  # that the model was handed
    returned: Any = None
    replicas: int = 1


@dataclass(eq=False)
class Loss:
    """A scalar that can be computed again: one that was differentiated, or one declared."""

    function: Callable[..., Any]  # gives it without its loss scale
    value: float | None = None  # as it was observed, without its loss scale
    source: str | None = None  # "file:line" of the backward pass
    scale: float = 1.0
    reached: set[Weight] = field(default_factory=set)  # by its gradient
    sample: dict[Weight, Array] = field(default_factory=dict)  # of that, thinned, if it was seen
    # In JAX the function is handed its weights. Elsewhere it takes no arguments, and reads them.
    arguments: dict[Weight, Any] = field(default_factory=dict)
    # Around its runs: the weights as they were when it was computed.
    circumstances: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Around a run of another function, which then meets the same state and random numbers. It
    # yields a function that says whether that run drew as many of them.
    in_its_place: Callable[[], AbstractContextManager[Callable[[], bool]]] = lambda: nullcontext(
        lambda: True
    )
    gap: str = ""  # why it cannot be computed again, if it cannot
    doubt: str = ""  # why `function` may not be all that it depends on
    step: Step | None = None
    model: Any = None  # that a culprit lies within
    backend: str = "eager"  # as the loop runs it

    def times(self, factor: float) -> Loss:
        function = self.function
        return self if factor == 1 else replace(self, function=lambda *a: function(*a) * factor)


class Clipping(Enum):
    """How a clip changes a gradient."""

    GLOBAL_NORM = auto()  # by one factor, which the observer has seen
    NORM = auto()  # each tensor to a largest norm
    VALUE = auto()  # each entry into an interval


@dataclass(frozen=True)
class Clip:
    """One call of a framework's own clipping."""

    name: str
    source: str | None
    kind: Clipping
    numbers: tuple[float, ...]  # the factor, the norm, or the ends of the interval
    scale: float = 1.0  # the loss scale that the gradients still had
    weights: frozenset[Weight] | None = None  # None if it is not known which it was given
    minds_the_scale: bool = False  # the loop has read the scale, so its limit may allow for that


@dataclass(eq=False)
class Update:
    """What one optimizer was handed for one update, which it was kept from making."""

    optimizer: Hashable
    gradients: dict[Weight, Array | None]  # with the loss scale undone, if the optimizer does that
    losses: list[Loss]  # that may have a part in them
    clips: list[Clip] = field(default_factory=list)
    scale: float = 1.0  # that the optimizer has undone
    earlier: dict[Weight, Array] = field(default_factory=dict)  # was in a sum before these losses
    previous: dict[Weight, Array | None] | None = None  # the optimizer's last gradients, if known
    overflowed: bool = False  # so a dynamic loss scale would back off, and skip it
    is_averaged: bool = False  # the optimizer gathers several calls, and takes their mean
    parts: int = 1  # how many such calls `gradients` is the sum of
    by_hand: bool = False  # `gradients` holds by how much the code itself lowered each weight
    # The size of the update of each 16-bit weight, entry by entry, where that can be told.
    sizes: dict[Weight, Array] = field(default_factory=dict)
    dropped: list[Loss] = field(default_factory=list)  # their gradients were cleared, unused
    compiled: dict[Weight, Array] = field(default_factory=dict)  # what a compiled step gave
    unseen: str = ""  # why it has no losses, if that is known
    doubt: str = ""  # what else may rightly have changed the gradients
    notes: list[str] = field(default_factory=list)

    def release(self) -> None:
        """Lets go of its arrays."""
        self.gradients, self.previous = dict.fromkeys(self.gradients), None
        self.earlier, self.sizes, self.compiled = {}, {}, {}

    def divide(self, divisor: float) -> None:
        by = np.float32(divisor)
        self.gradients = {w: g if g is None else g / by for w, g in self.gradients.items()}

    @property
    def gap(self) -> str:
        """Why it cannot be judged, though the next one may be."""
        if not self.losses:
            return self.unseen or "no backward pass was seen before the optimizer's step"
        return next(filter(None, (loss.gap for loss in self.losses)), "")
