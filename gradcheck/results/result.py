"""What every check returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, StrEnum, auto
from pathlib import Path
from typing import Any

from gradcheck.errors import UsageError
from gradcheck.results.entry import entry_of
from gradcheck.results.message import format_result

# These hold the user's function, so they stay out of the fields and of pickles.
_LIVE = ("_script", "_origin")


class Verdict(StrEnum):
    """How a check ended. Each member equals its text."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class Condition(Flag):
    """Something that a check met, and that the code which called it must act on."""

    NONE = 0
    VALUE_NOT_FINITE = auto()  # so `blame` looks for the op at which that begins
    NOT_FINITE_ON_KINK = auto()  # so no higher order is tried, and `search` gives a notice
    RAISED_BY_LIBRARY = auto()  # every finding is an exception from the framework's own rule
    DRAWS_DIFFER = auto()  # the 16-bit run and the float32 run drew different random numbers


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The worst wrong entry of one tensor.

    Checks that compare two runs put the run under test in `analytic` and the expected value in
    `numeric`, and name the two in `labels`. Their `input` is empty for a wrong forward value.
    """

    input: str
    input_index: tuple[int, ...] = ()
    output: str = ""
    output_index: tuple[int, ...] = ()
    analytic: float | complex
    numeric: float | complex
    uncertainty: float = 0.0
    cause: str = "unknown"
    explanation: str = ""
    kind: str = "input"  # or "weight", "output", "state", "reconstruction"
    shape: tuple[int, ...] = ()
    wrong: int | None = None  # how many entries, if all were examined
    pattern: str = ""
    error: float = 0.0
    tolerance: float = 0.0
    mode: str = ""
    input_part: str = ""  # "real" or "imag", of a complex entry
    output_part: str = ""
    upstream: float = 1.0  # the upstream gradient that shows it
    labels: tuple[str, str] = ("autodiff", "numerical")
    remark: str = ""
    picture: tuple[str, ...] = field(default=(), repr=False)  # rows of "#" (wrong) and "."
    # Each step size of a sweep, with the discrepancy at it.
    steps: tuple[tuple[float, float], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Culprit:
    """A layer, custom gradient or op whose gradient is wrong."""

    name: str
    source: str | None  # "file:line"
    kind: str = "op"  # or "layer", "custom_gradient", "function"
    cause: str = "unknown"
    detail: str = ""
    path: str = ""  # of a layer, through the layers around it
    intended: str = ""  # of a stop or a surrogate: the item of `intended` that takes it at its word


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """Plain data, true only on "pass". docs/interface.md describes every field."""

    verdict: Verdict
    reason: str | None = None
    reason_code: str | None = None
    error: float = 0.0
    tolerance: float = 0.0
    resolution: float = 0.0
    rounding: float | None = None
    left_out: int = 0
    args: tuple[Any, ...] = field(default=(), compare=False)
    kwargs: dict[str, Any] = field(default_factory=dict, compare=False)
    seed: int = 0
    culprits: list[Culprit] = field(default_factory=list)
    evaluations: int = 0
    runs: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    name: str = ""
    check: str = "gradient"
    modes: tuple[str, ...] = ()
    framework: str = ""
    backend: str = "eager"
    dtype: str = ""
    exhaustive: bool = False
    scale: float = 0.0  # what `error` and `tolerance` are relative to
    rtol: float | None = None
    atol: float | None = None
    right: list[str] = field(default_factory=list)
    zero: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    intended: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    seconds: float = field(default=0.0, compare=False)
    _conditions: Condition = Condition.NONE  # for gradcheck itself, and not part of a report

    def __bool__(self) -> bool:
        return self.verdict == Verdict.PASS

    def __str__(self) -> str:
        return format_result(self)

    __repr__ = __str__  # so that `assert check(...)` explains itself

    def _repr_html_(self) -> str:
        from gradcheck.report.html import render_result  # Jinja is slow to import

        return render_result(entry_of(self, "", self.name) | {"message": str(self)})

    def raise_for_verdict(self) -> Result:
        """Raises `GradientError` on "fail" and `InconclusiveError` on "inconclusive"."""
        __tracebackhide__ = True
        if self:
            return self
        failed = self.verdict == Verdict.FAIL
        error = GradientError(str(self)) if failed else InconclusiveError(str(self))
        error.result = self
        raise error

    def script(self) -> str:
        """A program that shows the worst wrong entry with its framework alone."""
        writer: Callable[[], str] | None = self.__dict__.get("_script")
        if writer is None:
            raise UsageError(
                "this result has no script: only a failed check, search or blame of a "
                "derivative has one, and only in the process that ran it"
            )
        return writer()

    def write_script(self, path: str | os.PathLike[str]) -> Path:
        """Writes `script()` to a new file, and returns its path."""
        text = self.script()
        try:
            with open(path, "x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise UsageError(f"path {os.fspath(path)!r} exists: name a new file") from None
        return Path(path)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in _LIVE}


class GradientError(AssertionError):
    """A check ended with the verdict "fail". `result` holds the details."""

    result: Result


class InconclusiveError(AssertionError):
    """A check could not tell right from wrong. `result` holds the reason."""

    result: Result


def met(result: Result, condition: Condition) -> bool:
    """Whether the check behind a result met this condition."""
    return condition in result._conditions


def with_script(result: Result, writer: Callable[[], str] | None) -> Result:
    result.__dict__["_script"] = writer
    return result


def amended(result: Result, **changes: Any) -> Result:
    """`dataclasses.replace`, keeping the script and the origin."""
    other = Result(**{**result.__getstate__(), **changes})
    vars(other).update({key: value for key, value in vars(result).items() if key in _LIVE})
    return other
