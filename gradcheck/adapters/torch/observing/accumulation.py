"""Follows what each weight's `.grad` is made of, as a loop adds to it and clears it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.tensors import dense, numbers_of
from gradcheck.numerics.layout import Array
from gradcheck.observing.events import Loss, Weight


def gradient_of(weight: Weight) -> Array | None:
    """A copy of its `.grad`."""
    gradient = weight.variable.grad
    return None if gradient is None else numbers_of(dense(gradient)).copy()


def stamp_of(variable: Any) -> tuple[int, int] | None:
    """It changes as a backward pass adds to the variable's `.grad`."""
    gradient = variable.grad
    return None if gradient is None else (id(gradient), private.version_of(gradient))


def _is_cleared(weight: Weight) -> bool:
    gradient = weight.variable.grad
    return gradient is None or not dense(gradient).any()


class Accumulation:
    """The losses in each `.grad`, and what was there before the first of them."""

    def __init__(self) -> None:
        self._losses: dict[Weight, list[Loss]] = {}
        self._earlier: dict[Weight, Array] = {}
        self._spent: set[Loss] = set()  # some optimizer has been handed their gradients
        self._cleared: list[Loss] = []
        self._running: list[Loss] = []
        self.seen: set[Loss] = set()

    @contextmanager
    def adding(self, loss: Loss, weights: list[Weight]) -> Iterator[None]:
        """Around a backward pass, which may reach these weights."""
        self.seen.add(loss)
        for weight in weights:
            self._before(weight, loss)
        stamps = {weight: stamp_of(weight.variable) for weight in weights}
        held = [weight.variable.grad for weight in weights]  # so that their ids stay their own
        self._running.append(loss)
        try:
            yield
        finally:
            self._running.pop()
        for weight, stamp in stamps.items():
            if stamp_of(weight.variable) not in (stamp, None):
                loss.reached.add(weight)
                self._losses.setdefault(weight, []).append(loss)
        del held

    def _before(self, weight: Weight, loss: Loss) -> None:
        losses = self._losses.get(weight, [])
        if _is_cleared(weight):
            self._cleared += self._losses.pop(weight, [])
            self._earlier.pop(weight, None)
            return
        # In a GAN, the generator's loss leaves a gradient on the critic that is not meant for it.
        is_stale = all(each in self._spent and each.reached != loss.reached for each in losses)
        if is_stale and weight in loss.reached and (gradient := gradient_of(weight)) is not None:
            self._earlier[weight] = gradient / loss.scale
            self._losses.pop(weight, None)

    def take(self, weights: Iterable[Weight]) -> tuple[list[Loss], dict[Weight, Array], list[Loss]]:
        """The losses in these gradients, what was there before them, and the losses that were
        cleared before any optimizer had them. Whatever then stays in `.grad` is left over."""
        weights = list(weights)
        losses = [loss for weight in weights for loss in self._losses.pop(weight, [])]
        losses = list(dict.fromkeys([*losses, *self._running]))
        self._spent.update(losses)
        earlier = {w: self._earlier.pop(w) for w in weights if w in self._earlier}
        cleared, self._cleared = dict.fromkeys(self._cleared), []
        return losses, earlier, [loss for loss in cleared if loss not in self._spent]
