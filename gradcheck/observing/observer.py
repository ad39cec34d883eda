"""Counts the updates of a training loop and, once it is armed, takes them in the optimizers' place.

Until then the loop runs untouched. From then on no optimizer changes a weight, and the observer
keeps each loss that is differentiated, each clip, and what each optimizer is handed.
"""

from __future__ import annotations

import functools
import gc
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from gradcheck.frameworks.keras import models
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.state import State
from gradcheck.numerics.layout import Array
from gradcheck.observing.events import Clip, Loss, Step, Update, Weight
from gradcheck.observing.ranks import Ranks

# Stands for the optimizers inside a compiled call, which cannot be told apart.
COMPILED = "compiled"


class Observer(ABC):
    """Of one framework. `on_pause` is called whenever no update or backward pass is under way."""

    clearing_advice = ""

    def __init__(self, framework: Framework, on_pause: Callable[[Observer], None]) -> None:
        self.framework, self._on_pause = framework, on_pause
        self.count = 0  # of the updates that were let through
        self.optimizers: set[Hashable] = set()  # that made those
        self.is_armed = False
        self.losses: list[Loss] = []
        self.steps: list[Step] = []
        self.scale = 1.0  # the latest loss scale
        self.unscaled = True  # whether the gradients are free of it
        self.refusal = ""  # a kind of training that was met, and is not followed
        self.surroundings: list[Any] = []  # where other optimizers may be; by default, anywhere
        self._candidates: list[Any] | None = None  # the optimizers among those
        self._gap = ""
        self._clips: list[Clip] = []
        self._weights: dict[int, Weight] = {}
        self._updates: dict[Hashable, Update] = {}
        self._used: dict[Hashable, tuple[int, int]] = {}  # the losses and clips before its update
        self._armed, self._under_way = ExitStack(), 0
        # Each replica of a strategy has a thread, and so its own of these.
        self._is_paused = ContextVar("gradcheck_observer_paused", default=False)
        self._step = ContextVar[Step | None]("gradcheck_step", default=None)

    # What an adapter supplies

    @abstractmethod
    def attached(self) -> AbstractContextManager[Any]:
        """The hooks on optimizers, which are all that an update meets if it is let through."""

    @abstractmethod
    def _observing(self) -> AbstractContextManager[Any]:
        """The further hooks, for as long as it is armed."""

    @abstractmethod
    def value_of(self, weight: Weight) -> Array: ...

    @abstractmethod
    def attached_to(self, package: str) -> AbstractContextManager[Any]:
        """The hooks on the optimizers of a package, such as Keras, once that is imported."""

    def holding_back(self) -> AbstractContextManager[Any]:
        """Around the runs of a check, whose backward passes may call optimizers too."""
        return nullcontext()

    def outside_the_loop(self) -> AbstractContextManager[Any]:
        """Around a check that is made in the middle of the loop, whose modes it must leave."""
        return nullcontext()

    def without_compiler(self) -> AbstractContextManager[Any]:
        """In here what the user has compiled runs op by op."""
        return nullcontext()

    def at_the_start(self) -> AbstractContextManager[Any]:
        """In here the weights are as they were when it was armed."""
        return nullcontext()

    def as_the_step_runs(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """A declared loss, in a graph if the step can run in no other way."""
        return function

    def joined(self, batches: list[Any]) -> Any:
        """Those of several replicas, as one."""
        return batches[0]

    def train(self, model: Any, batch: Any) -> None:
        """Runs one `train_step` of a Keras model, as `fit` would."""
        model.train_step(models.packed(batch))

    def by_hand(self, returned: Any, state: State) -> Update | None:
        """The update of a step that has called no optimizer, if it has made one itself."""
        return None

    @functools.cached_property
    def ranks(self) -> Ranks:
        return Ranks()

    def optimizer_classes(self) -> tuple[type, ...]:
        """Of the optimizers that know their weights."""
        return ()

    def weights_of(self, optimizer: Any) -> list[Any] | None:
        """The variables that it would update. None if it has not been told of any yet."""
        return None

    def in_losses(self) -> list[Weight]:
        """The trainable weights that the losses have read."""
        return []

    def overwritten(self) -> dict[Weight, Array]:
        """The weights that the loop itself has written to, with what they held before."""
        return {}

    def reporting(self, returned: Any) -> Loss | None:
        """A scalar that the loop has computed from its losses, as a loss with its gradient."""
        return None

    def name_weights(self) -> None:
        """Gives each weight a name of its own."""
        taken = Counter[str]()
        for weight in self._weights.values():
            taken[name := weight.name.partition("#")[0]] += 1
            weight.name = name if taken[name] == 1 else f"{name}#{taken[name]}"

    # Arming

    def arm(self) -> None:
        """Begins anew, with no losses."""
        self.losses, self._clips, self._used, self.is_armed = [], [], {}, True
        self._armed.enter_context(self._observing())

    def disarm(self) -> None:
        self.is_armed = False
        self._armed.close()

    @property
    def is_observing(self) -> bool:
        return self.is_armed and not self._is_paused.get()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around a call that is kept as a whole, and around the observer's own work."""
        token = self._is_paused.set(True)
        try:
            yield
        finally:
            self._is_paused.reset(token)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Around work in the middle of which the loop must not be armed, judged or left."""
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
        self.pause()

    def pause(self) -> None:
        if not self._under_way:
            self._on_pause(self)

    def let_through(self, optimizer: Hashable, count: int = 1) -> None:
        self.count += count
        self.optimizers.add(optimizer)

    # What an adapter reports

    def weight(self, variable: Any) -> Weight:
        own = self.framework.unwrap(variable)
        weight = self._weights.setdefault(id(own), Weight(own))
        if own is not variable:  # one of Keras
            weight.name = weight.name or str(variable.path)
        return weight

    @property
    def weights(self) -> list[Weight]:
        return list(self._weights.values())

    @property
    def scale_left(self) -> float:
        """The loss scale that the gradients still have."""
        return 1.0 if self.unscaled else self.scale

    @property
    def has_differentiated(self) -> bool:
        return bool(self.losses)

    @property
    def pending(self) -> list[Update]:
        """The updates that nobody has asked for yet."""
        return list(self._updates.values())

    def spoil(self, why: str) -> None:
        """The next loss cannot be judged."""
        self._gap = why

    @property
    def step(self) -> Step | None:
        return self._step.get()

    @contextmanager
    def stepping(self, step: Step) -> Iterator[Step]:
        self.steps.append(step)
        token = self._step.set(step)
        try:
            with self.under_way():
                yield step
        finally:
            self._step.reset(token)

    def add_loss(self, loss: Loss) -> None:
        loss.step, self.unscaled = self.step, self.scale == 1
        loss.gap, self._gap = loss.gap or self._gap, ""
        self.losses.append(loss)

    def add_clip(self, clip: Clip) -> None:
        if clip not in self._clips[-1:]:
            self._clips.append(clip)

    def new_for(self, optimizer: Hashable) -> tuple[list[Loss], list[Clip]]:
        """The losses and the clips since its previous update."""
        losses, clips = self._used.get(optimizer, (0, 0))
        return self.losses[losses:], self._clips[clips:]

    def update_of(
        self, optimizer: Hashable, gradients: dict[Weight, Array | None], **facts: Any
    ) -> Update:
        """With the losses whose gradients were taken with respect to these weights."""
        losses, clips = self.new_for(optimizer)
        own = [loss for loss in losses if not loss.reached.isdisjoint(gradients)]
        return Update(optimizer, gradients, own or losses, clips, **facts)

    def add_update(self, update: Update, adds_up: bool = False) -> None:
        """One optimizer may be called several times before the next pause.

        Calls for other weights are parts of one update. So are those of several replicas, and those
        that the optimizer gathers, whose gradients `add_up`.
        """
        first = self._updates.setdefault(update.optimizer, update)
        if first is update:
            return
        if not adds_up and not first.gradients.keys().isdisjoint(update.gradients):
            if all(loss.step is self.step for loss in first.losses):
                first.notes.append("of several updates of one weight, the first was compared")
            return
        for weight, gradient in update.gradients.items():
            parts = [each for each in (first.gradients.get(weight), gradient) if each is not None]
            first.gradients[weight] = sum(parts[1:], parts[0]) if parts else None
        first.losses = list(dict.fromkeys([*first.losses, *update.losses]))
        first.clips, first.overflowed = update.clips, first.overflowed or update.overflowed
        first.sizes |= update.sizes
        first.parts += update.is_averaged

    # What a check asks

    def take_updates(self) -> list[Update]:
        """Those since it was last asked."""
        updates, self._updates = list(self._updates.values()), {}
        for update in updates:
            self._used[update.optimizer] = len(self.losses), len(self._clips)
            if update.parts > 1:
                update.divide(update.parts)
        return updates

    def awaits_another_optimizer(self, updates: Iterable[Update]) -> bool:
        """Whether one that has not come yet has weights that the loop uses, as in a GAN."""
        updates = list(updates)
        if self.optimizers - {COMPILED} - {update.optimizer for update in updates}:
            return True
        others = set(self.in_losses()).difference(*(update.gradients for update in updates))
        if not others:
            return False
        ids = {id(weight.variable) for weight in others}
        if self._candidates is None:
            items, classes = self.surroundings or gc.get_objects(), self.optimizer_classes()
            kinds = {kind for kind in set(map(type, items)) if issubclass(kind, classes)}
            self._candidates = [item for item in items if type(item) in kinds]
        owned = map(self.weights_of, self._candidates)
        return any(own is None or not ids.isdisjoint(map(id, own)) for own in owned)
