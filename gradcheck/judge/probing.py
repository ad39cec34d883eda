"""Judges a large Jacobian along a few directions, in linear time and memory.

Tensors of like strength move together, each with an equal share of the slope. A task is one such
probe. It ends in a ruling, or in further tasks for the tensors that disagree or were too faint.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradcheck import clock
from gradcheck.judge import built_in
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.kinks import entries_on_kinks
from gradcheck.judge.locate import trace
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.judge.probe import Probe, Trial, along_gradient, at_random
from gradcheck.judge.zero import is_zero
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Direction, Effort
from gradcheck.numerics.layout import EPS32, Array, norm


@dataclass(frozen=True)
class Task:
    group: list[Outcome]
    effort: Effort
    attempt: int = 0  # how often a disagreement in it has ended on a kink


class Probing:
    def __init__(
        self, comparator: Comparator, outcomes: list[Outcome], free: Array, excluded: Array
    ) -> None:
        """`free` flags the input entries that may move, `excluded` the outputs to ignore."""
        self.comparator, self.claims, self.efforts = (
            comparator,
            comparator.claims,
            comparator.oracle.efforts,
        )
        self.outcomes, self.free, self.excluded = outcomes, free.copy(), excluded
        self.kinks: Array | None = None  # flags the entries that were found on one, and stay still
        self.in_a_model = limits.is_a_model(comparator.problem.inputs)
        self._cotangents: list[Array] = []  # that serve every probe in which all outputs are sharp
        self._consulted = False  # whether the second opinion has been compared

    def run(self) -> None:
        work = [Task(group, self.efforts[0]) for group in self._groups()]
        while work:
            task = work.pop(0)
            live = [
                o
                for o in task.group
                if not (o.fault or o.suspect) and self.free[o.block.span].any()
            ]
            if live:
                clock.doing(f"probing {len(live)} of {len(self.outcomes)} tensors")
                work[:0] = self._attend(replace(task, group=live))

    def _groups(self) -> list[list[Outcome]]:
        """The strongest first: a fault spoils faint and strong tensors alike."""
        strengths, single = self.claims.strengths, self.comparator.oracle.function.eps >= EPS32
        spread = limits.GROUP_SPREAD_32 if single else limits.GROUP_SPREAD_64
        silent = [o for o in self.outcomes if o.block in self.claims.silent]
        rest = sorted(
            set(self.outcomes) - set(silent), key=lambda o: (-strengths[o.block], o.block.start)
        )
        groups = []
        while rest:
            count = sum(strengths[o.block] * spread >= strengths[rest[0].block] for o in rest)
            groups.append(sorted(rest[:count], key=lambda o: o.block.start))
            rest = rest[count:]
        return [*groups, silent]

    def _attend(self, task: Task) -> list[Task]:
        group, blocks = task.group, [outcome.block for outcome in task.group]
        first = self._probe(task, at_random(self.comparator, blocks, self.free))
        silent = blocks[0] in self.claims.silent
        if silent and self._settles_as_zero(group, first):
            return []
        if self.kinks is None and first.bends and self._finds_kinks():
            return [task]
        trials = self._trials(first)
        failed = self._first_failed(trials)
        if self._second_opinion_convicts(failed or trials[0], bool(failed)):
            return [task]
        usable = first.usable
        if not (failed or silent or (usable.all() and any(t.leaves_no_doubt for t in trials))):
            more, usable = self._second_direction(task, trials)
            trials, failed = trials + more, self._first_failed(more)
        if failed and (further := self._pursue(task, failed)) is not None:
            return further
        self._credit(group, trials, ~usable)
        return self._follow_up(task, ~usable)

    def _probe(self, task: Task, direction: Direction) -> Probe:
        probe = Probe(self.comparator, [o.block for o in task.group], direction, task.effort)
        probe.exclude(self.excluded)
        return probe

    def _trials(self, probe: Probe) -> list[Trial]:
        plain = probe.effort == Effort.SINGLE and probe.usable.all()
        cotangents = self._cotangents if plain else []
        cotangents = cotangents or self.claims.cotangents(self.comparator.rng, probe.weights())
        self._cotangents = cotangents if plain else self._cotangents
        small, *large = map(probe.trial, cotangents)
        return [small, *(trial for trial in large if math.isfinite(trial.claim))]  # it may overflow

    def _second_direction(self, task: Task, trials: list[Trial]) -> tuple[list[Trial], Array]:
        """Trials along the gradient's signs, and the outputs that either direction has compared."""
        first = trials[0].probe
        second = self._probe(task, along_gradient(trials[0], self.free))
        # Where the random direction is blunt, this one must show a bent upstream gradient too.
        reused = trials[-1:] if trials[0].is_sharp else trials
        more = self._trials(second) if (second.usable & ~first.usable).any() else []
        more += [second.trial(trial.cotangent * second.usable) for trial in reused]
        # Zeros stay still in the second direction, so alone it sees only outputs that moved.
        seen = {
            first: first.usable,
            second: second.usable & (first.usable | (second.slope.value != 0)),
        }
        # A sharp probe gives the resolution, so a blunt one must not vouch for what that left out.
        vouching = {trial.probe for trial in trials + more if trial.is_sharp} or set(seen)
        return more, np.asarray(np.any([seen[probe] for probe in vouching], axis=0))

    def _first_failed(self, trials: list[Trial]) -> Trial | None:
        """One even difference can miss its noise, so a slight gap must recur at another step."""
        failed = next((trial for trial in trials if trial.disagrees), None)
        if failed is None or failed.probe.effort > Effort.SINGLE:
            return failed
        if not failed.gap < limits.DECISIVE**2 * failed.bound:
            return failed
        direction = failed.probe.direction
        longer = replace(
            direction, unit=direction.unit * limits.DECISIVE**2 * limits.OTHER_ROUNDING
        )
        again = Probe(self.comparator, failed.probe.blocks, longer, Effort.SINGLE)
        again.exclude(~failed.probe.usable)
        apart = abs(again.trial(failed.cotangent).measured - failed.measured)
        for trial in (trial for trial in trials if trial.probe is failed.probe):
            trial.bound += limits.NOISE_MARGIN * apart * trial.scale / (failed.scale or 1.0)
        return next((trial for trial in trials if trial.disagrees), None)

    def _settles_as_zero(self, group: list[Outcome], probe: Probe) -> bool:
        """Autodiff says that nothing moves. No backward pass is needed to see that nothing does."""
        self._note_reach(group, probe)
        moves = np.abs(probe.slope.value) > limits.DECISIVE**2 * (
            probe.slope.bound + probe.noisiest
        )
        return not moves.any() and all(is_zero(self.comparator, outcome) for outcome in group)

    def _note_reach(self, group: list[Outcome], probe: Probe) -> None:
        """How large the slopes may be. Where kinks hide a part, a zero rest says nothing."""
        slope = probe.slope
        reach = norm(np.abs(slope.value) + slope.bound) + probe.unseen
        for outcome in group:
            shrunk = probe.direction.own * self.claims.scales.of[outcome.block].shrink / 16
            outcome.swing = max(outcome.swing, slope.swing)
            outcome.largest_slope = min(outcome.largest_slope, reach * shrunk)

    def _finds_kinks(self) -> bool:
        self.kinks = entries_on_kinks(self.comparator) & self.free
        self.free &= ~self.kinks
        return bool(self.kinks.any())

    def _second_opinion_convicts(self, trial: Trial, disagrees: bool) -> bool:
        due = disagrees or (self.comparator.problem.has_custom_rules and not self._consulted)
        self._consulted = True
        if not (due and trial.cotangent.any() and built_in.is_vouched_for(self.comparator, trial)):
            return False
        open_ones = [outcome for outcome in self.outcomes if not outcome.fault]
        wrong = built_in.suspects(self.comparator, open_ones, trial.cotangent, self.free)
        return bool(wrong) and built_in.convict(self.comparator, wrong, trial.cotangent)

    def _pursue(self, task: Task, failed: Trial) -> list[Task] | None:
        """Follows up a disagreement. None if it comes to nothing, and the trials stand."""
        group, probe, comparator = task.group, failed.probe, self.comparator
        allowed = failed.gap <= comparator.allowance * sum(map(abs, failed.shares.values()))
        vouched = allowed and built_in.is_vouched_for(comparator, failed)
        if vouched and not built_in.suspects(comparator, group, failed.cotangent, self.free):
            return None  # every entry is within its allowance
        most = limits.MOST_BISECTED_IN_A_MODEL if self.in_a_model else limits.MOST_BISECTED
        if sum(bool(o.fault and o.fault.curve) for o in self.outcomes) >= most and not allowed:
            for outcome in group:
                outcome.suspect = True
            return []
        if len(group) > 1:
            return [replace(task, group=half) for half in _halves(group)]
        (outcome,) = group
        clock.doing(f"tracing a disagreement in '{outcome.block.name}'")
        obstacle, entry = trace(
            comparator, outcome, failed.cotangent, probe.direction, probe.slope, task.effort
        )
        if outcome.fault is not None:
            return []
        if obstacle and task.attempt < limits.KINK_RETRIES:
            if self.kinks is None:
                self._finds_kinks()
            self._hold_still(entry)
            return [replace(task, attempt=task.attempt + 1)]
        if not obstacle and not allowed and task.effort < self.efforts[-1]:
            return [replace(task, effort=Effort(task.effort + 1))]
        outcome.obstacle = obstacle
        return None

    def _hold_still(self, entry: int) -> None:
        """An entry on a tie, and the others that share its value."""
        assert self.kinks is not None
        x, span = self.comparator.problem.x, self.comparator.problem.inputs.find(entry).span
        self.kinks[span] |= (x[span] == x[entry]) & self.free[span]
        self.free &= ~self.kinks

    def _credit(self, group: list[Outcome], trials: list[Trial], lost: Array) -> None:
        # What `confirm` would excuse, and any disagreement that it did excuse, costs resolution.
        for trial in trials:
            closest, sharpest = trial.comparison(), replace(trial, bound=2 * trial.bound)
            for outcome in group:
                own = sharpest.comparison(abs(trial.shares[outcome.block]))
                errors: dict[str, Any] = {"error": closest.error, "largest_error": closest.error}
                scale = self.claims.strengths[outcome.block]
                shown = replace(own, **errors, tolerance=closest.tolerance, scale=scale)
                outcome.credit(shown, self._floor(trials))
        probe = trials[0].probe
        if len(group) == 1 or group[0].block in self.claims.silent:
            self._note_reach(group, probe)
        for outcome in group:
            outcome.lost_outputs = int(np.count_nonzero(lost))
            if lost.any():
                kinked = not probe.slope.smooth.all() or self.excluded.any() or probe.bends
                outcome.obstacle = Obstacle.KINK if kinked else Obstacle.NOISE

    def _floor(self, trials: list[Trial]) -> float:
        excused = max((t.comparison().error for t in trials if t.disagrees), default=0.0)
        return max(2 * self.comparator.allowance, self.comparator.allowance + excused)

    def _follow_up(self, task: Task, lost: Array) -> list[Task]:
        group, effort = task.group, task.effort
        if self.in_a_model and any(outcome.fault for outcome in self.outcomes):
            return []  # no pass is possible any more, so each further tensor gets one look
        more = effort < self.efforts[-1]
        if (lost & ~self.excluded).any() and more and effort < Effort.SPARSE:
            return [replace(task, effort=Effort(effort + 1))]
        fine = effort <= Effort.QUICK and not (self.in_a_model and self.efforts[0] > Effort.SINGLE)
        enough = self.comparator.goal if fine else limits.WORST_RESOLUTION
        weak = [o for o in group if o.own_resolution > enough and not is_zero(self.comparator, o)]
        sharpest = min((outcome.own_resolution for outcome in weak), default=0.0)
        if len(weak) < limits.PROGRESS * len(group):
            return [replace(task, group=weak)]
        if more and not (self.comparator.oracle.function.costly and sharpest > 1):
            return [replace(task, group=weak, effort=Effort(effort + 1))]
        weak = [outcome for outcome in weak if outcome.own_resolution > limits.WORST_RESOLUTION]
        if len(weak) > 1 and sharpest <= min(limits.WORST_RESOLUTION * len(weak), 1):
            halves = _halves(sorted(weak, key=lambda outcome: outcome.own_resolution))
            return [Task(half, effort if self.in_a_model else self.efforts[0]) for half in halves]
        # In a model, not even alone would one of them be resolved.
        alone = weak if len(group) > 1 and not self.in_a_model else []
        return [Task([outcome], self.efforts[0]) for outcome in alone]


def _halves(group: list[Outcome]) -> list[list[Outcome]]:
    middle = len(group) // 2
    return [group[:middle], group[middle:]]
