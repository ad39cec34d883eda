"""The `compare` stage: has the judge take each route in turn, and keeps the best outcomes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck import counting
from gradcheck.clock import OutOfTime
from gradcheck.counting import Stage
from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.by_size import judge_by_size
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.judge import judge
from gradcheck.judge.outcome import Obstacle, Outcome, Outcomes
from gradcheck.judge.reference import judge_against
from gradcheck.numerics.compare import Ruling
from gradcheck.numerics.layout import Array, Block
from gradcheck.numerics.sampling import signed_weights
from gradcheck.pipeline.options import Options
from gradcheck.pipeline.routes import Route
from gradcheck.twin.traced import TracedFunction


@dataclass(frozen=True, eq=False)
class Compared:
    """An outcome for each input tensor that is not empty."""

    outcomes: tuple[Outcome, ...]
    exhaustive: bool  # whether each input entry was moved alone


@counting.stage(Stage.COMPARE)
def compare(traced: TracedFunction, routes: Sequence[Route], options: Options) -> Compared:
    """If time runs out, what was found until then stands."""
    real, rng = traced.real, np.random.default_rng([options.seed, 1])
    if real.forward_mode:
        cotangent = signed_weights(rng, real.outputs.size, 7)
    else:
        cotangent = traced.vector.joined()
    best = Outcomes.blank(block for block in real.inputs.blocks if block.size)
    pending, exhaustive, is_first = list(best), True, True
    try:
        for route in routes:
            comparator = _comparator(traced, route, cotangent, options, rng)
            found = Outcomes.blank(pending)
            try:
                _take(route, comparator, found)
            finally:
                for block, outcome in found.items():
                    best.put(outcome if is_first else _better(best[block], outcome))
                exhaustive &= route.exhaustive or not (is_first and found)
            if route.is_a_shortcut:
                pending = [block for block in pending if block not in found]
            else:
                pending, is_first = _worth_another_route(best, route), False
            if not pending or best.faults:
                break
    except OutOfTime:
        return Compared(_cut_short(list(best.values())), exhaustive)
    return Compared(tuple(map(_zero_if_negligible, best.values())), exhaustive)


def _take(route: Route, comparator: Comparator, outcomes: Outcomes) -> None:
    if route.is_a_shortcut:
        judge_by_size(comparator, outcomes)
    elif route.standard is None:
        judge(comparator, outcomes, route.exhaustive)
    else:
        judge_against(comparator, route.standard, outcomes)


def _comparator(
    traced: TracedFunction,
    route: Route,
    cotangent: Array,
    options: Options,
    rng: np.random.Generator,
) -> Comparator:
    if traced.analytic is not None and traced.analytic.problem is route.problem:
        return Comparator(traced.analytic, options.slack, rng)  # it has made its first run already
    analytic = AnalyticDerivative(route.problem, cotangent.astype(route.problem.outputs.dtype))
    return Comparator(analytic, options.slack, rng)


def _better(earlier: Outcome, later: Outcome) -> Outcome:
    """A later route wins if it resolves the tensor, or finds the kink that kept it unresolved."""
    finds_a_kink = later.left_out.obstacle == Obstacle.KINK and not earlier.negligible
    if later.ruling != Ruling.UNRESOLVED or finds_a_kink:
        return later
    return replace(earlier, negligible=earlier.negligible or later.negligible)


def _worth_another_route(outcomes: Outcomes, route: Route) -> list[Block]:
    """A kink is a kink on every route, unless this one may have mistaken its own noise for one."""

    def is_worth_it(outcome: Outcome) -> bool:
        if outcome.ruling != Ruling.UNRESOLVED or outcome.left_out.non_finite:
            return False
        on_a_kink = outcome.left_out.obstacle == Obstacle.KINK
        return not on_a_kink or route.problem.function.has_inner_differences

    return [block for block, outcome in outcomes.items() if is_worth_it(outcome)]


def _zero_if_negligible(outcome: Outcome) -> Outcome:
    unresolved = outcome.ruling == Ruling.UNRESOLVED
    return replace(outcome, zero=True) if outcome.negligible and unresolved else outcome


def _cut_short(outcomes: list[Outcome]) -> tuple[Outcome, ...]:
    """Marks the unresolved tensors as out of time. A check that was cut short must never pass."""
    late = [
        o.with_obstacle(Obstacle.TIME) if o.ruling == Ruling.UNRESOLVED else o for o in outcomes
    ]
    if late and not any(o.fault or o.left_out.obstacle == Obstacle.TIME for o in late):
        unresolved = replace(late[-1].agreement, own_resolution=math.inf)
        late[-1] = replace(late[-1], agreement=unresolved, zero=False).with_obstacle(Obstacle.TIME)
    return tuple(late)
