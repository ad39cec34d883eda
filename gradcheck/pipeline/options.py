"""What the pipeline is asked to do, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradcheck.calls.call import BoundFunction
from gradcheck.calls.engine import Engine
from gradcheck.frameworks.engine import Keep
from gradcheck.judge.outcome import Outcome
from gradcheck.numerics.compare import Slack
from gradcheck.results.result import Result
from gradcheck.twin.traced import TracedFunction


@dataclass(frozen=True)
class Options:
    """The user's options, once they are known to be valid."""

    order: int = 1
    modes: tuple[str, ...] = ("reverse",)
    backend: str = "eager"
    exhaustive: bool | None = None
    slack: Slack = field(default_factory=Slack)
    seed: int = 0
    compare_values: bool = True  # with those of a reference
    keep: Keep = Keep.VALUES  # what a recording is to hold; `blame` needs more

    @property
    def plain(self) -> Options:
        """First order, in reverse mode and eagerly, with the same tolerances and seed."""
        return Options(slack=self.slack, seed=self.seed)


class Reference(NamedTuple):
    """Another function, whose gradient is the standard in the place of the slope."""

    engine: Engine
    by_slope: bool = False  # it has no gradient that can be trusted, so its values are differenced


@dataclass(frozen=True, eq=False)
class Judgement:
    """The result for one derivative, with what `blame` and the next order need to go on from it."""

    result: Result
    engine: Engine
    outcomes: tuple[Outcome, ...] = ()
    traced: TracedFunction | None = None
    by_slope: bool = True  # the standard was a slope, and not the gradient of a reference
    eps: float = 0.0  # of the narrowest arithmetic in the function and its reference
    has_a_reference: bool = False  # the user's
    cut: BoundFunction | None = None  # beside a reference: the call without what `intended` lists
