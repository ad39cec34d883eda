"""`check_train_step`: `watch` on one step, which gradcheck calls itself and then undoes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gradcheck import clock
from gradcheck.calls import batches
from gradcheck.calls.choice import framework_of
from gradcheck.checks.announcing import announced
from gradcheck.errors import UsageError, require_callable, require_count
from gradcheck.frameworks.discovery import reach_of
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.loading import load
from gradcheck.frameworks.modules import is_module
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.signatures import as_call, name_of
from gradcheck.frameworks.state import State
from gradcheck.observing.attaching import attached_to
from gradcheck.observing.events import Step, Update
from gradcheck.observing.observer import Observer
from gradcheck.results.result import Result, amended
from gradcheck.training.choosing import Chooser
from gradcheck.training.request import Request
from gradcheck.training.verdict import Judge, refusal

_MOST_CALLS = 256  # of a step that accumulates, before it must have updated
_IDLE_CALLS = 2  # of one that has not even differentiated anything


@announced
def check_train_step(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    args: Any = None,
    sample_weight: Any = None,
    loss: Callable[[], Any] | None = None,
    wrt: Any = None,
    clip: Callable[[list[Any]], Any] | None = None,
    intended: Any = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Calls a training step until its optimizers update, and judges what they are handed.

    `model` is a compiled Keras model, or a function that is called as `step(x, y)`, `step(x)` or
    `step(*args)`. A loader in the place of a batch gives one for each call. Each gradient must be
    the slope of its loss, and reach the optimizer. That loss must be `loss()`, or else the model's
    compiled loss, or the one that the function returns, if there is such. `wrt` narrows the
    weights. `clip` declares clipping that the step does by hand: it takes the list of gradients,
    and returns them clipped. Weights, optimizers and counters are left as they were.
    """
    __tracebackhide__ = True
    require_count("seed", seed, 0)
    for name, given in (("loss", loss), ("clip", clip)):
        if given is not None:
            require_callable(name, given)
    step = _Step(model, (x, y, sample_weight), args, framework)
    state = step.framework.state_class()
    step.framework.require_eager()
    state.add_reach(reach := reach_of(step.framework, model, step.arguments, loss))
    state.hold_streams()
    try:
        with attached_to(step.framework.name) as observer, observer.outside_the_loop():
            observer.surroundings = reach.objects
            updates = _observed(step, observer, state)
            request = Request(intended, seed, loss, wrt, clip, holds_to_its_loss=True)
            judge = Judge(observer, updates, request)
            judge.keep_books()
            result = judge.verdict()
    finally:
        state.restore()
    return amended(result, name=name_of(model), check="train_step")


class _Step:
    """A Keras model or a function, with the batches to call it on."""

    def __init__(self, step: Any, batch: models.Batch, args: Any, framework: str | None) -> None:
        __tracebackhide__ = True
        self._step, self._batch, self.name = step, batch, name_of(step)
        if is_module(step) and not is_layer(step):
            raise UsageError(
                f"model is a {type(step).__name__}, which has no training step: pass the function "
                "that runs one, with its backward pass and its optimizer, or use `check`"
            )
        self._is_model = models.is_model(step)
        if args is not None and (self._is_model or batch[0] is not None or batch[1] is not None):
            raise UsageError("args is for a step function, in the place of x and y: pass only one")
        if batch[2] is not None and not self._is_model:
            raise UsageError("sample_weight is for a Keras model: put it into x or y")
        if self._is_model and batch[0] is None:
            raise UsageError("x is missing: pass a batch or a dataset, as `fit` takes it")
        own = [part for part in batch[:2] if part is not None]
        positional, keywords = as_call(own if args is None else args, None)
        self.arguments = list(positional), keywords
        hints = () if self._is_model else self.arguments
        self.framework: Framework = load(framework_of(framework, step, hints))

    def calls(self, observer: Observer) -> Iterator[Any]:
        """Calls it, from the first batch on, and gives what it returns each time."""
        __tracebackhide__ = True
        if self._is_model:
            for batch in batches.for_a_model(self._step, self._batch, self.framework):
                with (
                    models.without_new_metrics(self._step),
                    models.naming_a_lack(self._step, batch),
                ):
                    observer.train(self._step, batch)
                yield None
        for args, kwargs in batches.for_a_function(self._step, self.arguments, self.framework):
            with observer.stepping(Step()) as step:
                step.returned = self._step(*args, **kwargs)
            yield step.returned


def _observed(step: _Step, observer: Observer, state: State) -> list[Update]:
    """The second update of each optimizer, on the weights and the batches of the first.

    The first builds the model, ends an accumulation that was under way, and leaves in any sum of
    gradients what is never cleared.
    """
    __tracebackhide__ = True
    first, second = Chooser(), Chooser()
    with state.watching_creation():
        _until_it_updates(step, observer, state, first)
    _put_weights_back(observer, state)
    for update in first.chosen.values():
        second.pass_over(update)
    del first
    _until_it_updates(step, observer, state, second)
    if step.framework.passes_weights:  # its losses hold the arrays that they were computed from
        _put_weights_back(observer, state)
    return second.updates


def _put_weights_back(observer: Observer, state: State) -> None:
    """A counter or a sum of gradients may be marked as trainable too, but no loss reads it."""
    read = {id(weight.variable) for weight in observer.in_losses()}
    for key, variable in list(state.variables.items()):
        if state.trainable(variable) and (key in read or observer.framework.passes_weights):
            state.assign(variable, state.saved_tensor(variable))


def _until_it_updates(step: _Step, observer: Observer, state: State, chooser: Chooser) -> None:
    __tracebackhide__ = True
    observer.arm()
    try:
        for count, returned in enumerate(itertools.islice(step.calls(observer), _MOST_CALLS), 1):
            clock.tick()
            if observer.refusal:
                raise refusal(observer.refusal)
            with observer.paused():
                updates = observer.take_updates()
                if not updates and not chooser.seen:
                    updates = list(filter(None, [observer.by_hand(returned, state)]))
                for update in updates:
                    chooser.offer(update)
                if chooser.is_done(observer):
                    return
            if count >= _IDLE_CALLS and not chooser.seen and not observer.has_differentiated:
                break
    finally:
        observer.disarm()
    if not chooser.updates:
        raise UsageError(
            f"the step of '{step.name}' hands no gradient to an optimizer in {count} calls, and "
            "assigns to no trainable weight"
        )
