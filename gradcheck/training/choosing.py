"""Chooses, among the updates that an armed observer takes, the ones to judge."""

from __future__ import annotations

from collections.abc import Hashable

from gradcheck.numerics.layout import Array
from gradcheck.observing.events import Update, Weight
from gradcheck.observing.observer import Observer

_MOST_WAITED = 12  # further updates, for another optimizer or for one whose losses are all seen
_MOST_OVERFLOWS = 40  # a loss scale halves with each


class Chooser:
    """Takes the first update of each optimizer that can be judged."""

    def __init__(self) -> None:
        self.chosen: dict[Hashable, Update] = {}
        self.seen = 0
        self._stand_ins: dict[Hashable, Update] = {}  # the latest, where none is chosen yet
        self._previous: dict[Hashable, dict[Weight, Array | None]] = {}
        self._overflowed: set[Hashable] = set()
        self._waited = self._overflows = 0

    def pass_over(self, update: Update) -> None:
        """Its gradients will show whether the next ones still hold them."""
        self._stand_ins[update.optimizer], self._previous[update.optimizer] = (
            update,
            update.gradients,
        )

    def offer(self, update: Update, is_early: bool = False) -> None:
        """An update `is_early` if its optimizer is to have one more before it is judged."""
        self.seen += 1
        if update.overflowed and self._overflows < _MOST_OVERFLOWS:
            self._overflows += 1
            self._overflowed.add(update.optimizer)
        elif update.optimizer in self.chosen:
            self._waited += 1
        elif update.optimizer not in self._previous and (is_early or update.gap):
            self.pass_over(update)
        else:
            update.previous = self._previous.get(update.optimizer)
            self.chosen[update.optimizer] = update

    def is_done(self, observer: Observer) -> bool:
        if not self.chosen:
            return False
        if self._waited >= _MOST_WAITED:
            return True
        if {*self._stand_ins, *self._overflowed} - self.chosen.keys():
            return False
        return not observer.awaits_another_optimizer(self.chosen.values())

    @property
    def updates(self) -> list[Update]:
        """Those that are chosen, and for each other optimizer the best that there is."""
        return list({**self._stand_ins, **self.chosen}.values())

    def begin_again(self) -> None:
        for update in self.chosen.values():
            self.pass_over(update)
        self.chosen, self._waited = {}, 0
