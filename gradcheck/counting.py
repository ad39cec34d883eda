"""Counts how many times each stage of a check runs the function or its twin.

The counts become `Result.runs`. Unlike a time, they are the same on every machine, so the tests of
cost are written against them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum


class Stage(StrEnum):
    """What a run is for. The values are the keys of `Result.runs`, in their order."""

    BIND = "bind"
    RECORD = "record"
    PROVE = "prove"
    VALIDATE = "validate"
    TWIN = "twin"
    COMPARE = "compare"
    LOCALISE = "localise"
    DIAGNOSE = "diagnose"
    AS_GIVEN = "as_given"
    UPDATE = "update"  # the gradients that are compared with what an optimizer gets
    BLAME = "blame"
    OP_ALONE = "op_alone"  # all the runs of single ops, which cost far less than the function's


_counts: ContextVar[Counter[str] | None] = ContextVar("gradcheck_counts", default=None)
_stage: ContextVar[Stage] = ContextVar("gradcheck_stage", default=Stage.COMPARE)


@contextmanager
def counted() -> Iterator[Counter[str]]:
    """Counts the runs of one check. Those of a check inside another count for both."""
    counts = Counter[str]()
    token = _counts.set(counts)
    try:
        yield counts
    finally:
        _counts.reset(token)
        add(counts)


@contextmanager
def stage(current: Stage) -> Iterator[None]:
    """Books the runs made inside to a stage. It also serves as a decorator."""
    token = _stage.set(Stage.OP_ALONE if _stage.get() == Stage.OP_ALONE else current)
    try:
        yield
    finally:
        _stage.reset(token)


def count_runs(number: int = 1) -> None:
    """A run is a forward pass, a backward pass, or the two in one call, at one point."""
    add({_stage.get().value: number})


def add(runs: Mapping[str, int]) -> None:
    """Adds counts by stage, such as those that another process made."""
    if (counts := _counts.get()) is not None:
        counts.update(runs)


def in_order(counts: Counter[str]) -> dict[str, int]:
    """The stages that made a run, from first to last."""
    return {each.value: counts[each.value] for each in Stage if counts[each.value]}
