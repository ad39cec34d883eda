"""`watch`: a verdict on training code that is only observed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from gradcheck import clock
from gradcheck.checks.announcing import announced
from gradcheck.errors import UsageError, require_count, require_time_limit
from gradcheck.observing.attaching import attached_on_import
from gradcheck.observing.events import Update
from gradcheck.observing.observer import COMPILED, Observer
from gradcheck.results.result import Result, amended
from gradcheck.training.choosing import Chooser
from gradcheck.training.request import Request
from gradcheck.training.verdict import Judge, refusal


class _Leave(BaseException):
    """Ends the block. Not an Exception, so that no handler in a loop takes it for its own."""

    def __str__(self) -> str:
        return "gradcheck has its verdict, and ends the run"


class _AnotherUpdateError(Exception):
    """What the optimizer got is unusual, and the next update will show why."""


class Watch:
    """What `with watch() as seen` gives. After the block, `result` holds the verdict."""

    def __init__(self, skip: int, intended: Any, time_limit: float | None) -> None:
        require_count("skip", skip, 0)
        self._skip, self._request = skip, Request(intended)
        self._time_limit = require_time_limit(time_limit)
        self.name = "training"
        self.on_result: Callable[[Result, int], None] = lambda result, rank: None
        self._observers: list[Observer] = []
        self._active: Observer | None = None  # whose optimizers are being judged
        self._chooser, self._stack = Chooser(), ExitStack()
        self._result: Result | None = None
        self._error: BaseException | None = None  # of gradcheck's own work, inside the loop
        self._is_over = self._is_judging = self._was_entered = False

    @property
    def result(self) -> Result:
        if self._result is None:
            raise UsageError("this watch has no result: read it after its block has ended well")
        return self._result

    def __enter__(self) -> Watch:
        if self._was_entered:
            raise UsageError("a watch serves one block: call gradcheck.watch() again")
        self._was_entered = True
        with ExitStack() as stack:
            stack.enter_context(attached_on_import(self._on_pause, self._on_attached))
            stack.callback(self._disarm)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        __tracebackhide__ = True
        self._stack.close()
        has_ended = error is None or isinstance(error, SystemExit) and not error.code
        if has_ended and not self._is_over and self._active is not None and self._chooser.updates:
            self._conclude(self._active, is_last=True)
        if self._error is not None:
            raise self._error from self._error.__cause__
        if self._is_over:
            return not isinstance(error, KeyboardInterrupt)  # a library may wrap what ended it
        if has_ended:
            raise UsageError(self._why_no_verdict()) from None
        return False

    def _why_no_verdict(self) -> str:
        count = sum(observer.count for observer in self._observers)
        text = f"the training code ended after {count} update{'s' * (count != 1)}"
        if self._chooser.seen:
            return f"{text}, and each later one overflowed under its loss scale: train for longer"
        if count:
            return (
                f"{text}, and with skip={self._skip} update {self._skip + 1} is the one to be "
                "judged: train for longer, or skip fewer"
            )
        return (
            f"{text}: no optimizer of PyTorch, Keras or optax took a step in this thread. Pass a "
            "step that updates its weights by hand to check_train_step"
        )

    def _on_attached(self, observer: Observer) -> None:
        self._observers.append(observer)
        if not self._skip and not self._is_over and self._active is None:
            observer.arm()

    def _disarm(self) -> None:
        for observer in reversed(self._observers):
            observer.disarm()

    def _on_pause(self, observer: Observer) -> None:
        __tracebackhide__ = True
        if self._is_judging:  # the check's own runs are no part of the loop
            return
        if self._is_over:
            raise _Leave  # the loop has caught the first one
        if not observer.is_armed:
            if self._active is None and 0 < self._skip <= observer.count:
                self._active = observer
                clock.say(f"gradcheck: observing update {observer.count + 1}")
                observer.arm()
            elif self._active is None and observer.count:
                clock.say(f"gradcheck: update {observer.count} of {self._skip} to skip")
            return
        for update in observer.take_updates():
            self._active = observer
            known = {update.optimizer, COMPILED} & observer.optimizers
            self._chooser.offer(update, is_early=bool(self._skip) and not known)
        if observer.refusal or self._active is observer and self._chooser.is_done(observer):
            self._disarm()
            self._conclude(observer, is_last=False)
            observer.arm()  # so that nothing is applied, even if the loop goes on
            if self._is_over:
                raise _Leave

    def _conclude(self, observer: Observer, is_last: bool) -> None:
        __tracebackhide__ = True
        self._is_judging = True
        try:
            if observer.refusal:
                raise refusal(observer.refusal)
            with observer.outside_the_loop():
                updates, limit = self._chooser.updates, self._time_limit
                self._result = check_watch(
                    self, observer, updates, self._request, is_last, time_limit=limit
                )
            ranks = observer.ranks
            self.on_result(self._result, ranks.rank)
            ranks.gather(None)  # a launcher ends all ranks once the first has failed
        except _AnotherUpdateError:
            self._chooser.begin_again()
            return
        except Exception as error:
            self._error = error
        finally:
            self._is_judging = False
        self._is_over = True


@announced
def check_watch(
    subject: Watch,
    observer: Observer,
    updates: list[Update],
    request: Request,
    is_last: bool,
    *,
    time_limit: float | None,
) -> Result:
    __tracebackhide__ = True
    judge = Judge(observer, updates, request)
    if not judge.keep_books() and not is_last:
        raise _AnotherUpdateError
    return amended(judge.verdict(), name=subject.name, check="watch")


def watch(skip: int = 1, intended: Any = None, time_limit: float | None = None) -> Watch:
    """Runs the training code in a `with` block unchanged, and judges one update of each optimizer.

    The first `skip` updates go by as they always do. The next is judged, and the block is then left
    without applying it. `intended` is as in `check`, and `time_limit` bounds the judging.
    """
    return Watch(skip, intended, time_limit)
