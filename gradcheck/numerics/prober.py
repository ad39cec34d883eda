"""Judges a large Jacobian along a few directions, in linear time and memory.

Tensors of like strength move together, each with an equal share of the slope. More is spent only
on those that disagree, or whose share was too small to judge.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gradcheck import clock
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.confirm import Inquiry
from gradcheck.numerics.directions import Direction, Effort, power_of_two, signed_weights
from gradcheck.numerics.layout import EPS32, Array, Block, dot, norm
from gradcheck.numerics.locate import trace
from gradcheck.numerics.opinion import SecondOpinion
from gradcheck.numerics.outcome import Obstacle, Outcome
from gradcheck.numerics.probe import Probe, Trial
from gradcheck.numerics.problem import Side

Postponed = list[tuple[list[Outcome], Trial]]


class Prober:
    def __init__(
        self, inquiry: Inquiry, free: Array, excluded: Array, one_look: bool = False
    ) -> None:
        """`free` flags the input entries that may move, `excluded` the outputs to ignore."""
        self.inquiry, self.claims, self.efforts = inquiry, inquiry.claims, inquiry.oracle.efforts
        self.free, self.excluded = free, excluded
        self.limit = inquiry.limit
        self.in_a_model = len(self.claims.problem.inputs.blocks) > limits.MOST_TRACED
        self.to_trace = limits.MOST_TRACED_IN_A_MODEL if self.in_a_model else limits.MOST_TRACED
        # No pass is possible any more, so each further tensor gets one look and no second.
        self.decided = one_look
        self.damped = False  # saturated outputs have proved to be rounding, and weigh little
        self.tried_sides = False
        self.opinion = SecondOpinion(inquiry, self.in_a_model)
        self._upstreams: tuple[Array, Array] | None = None

    def examine(self, outcomes: list[Outcome]) -> None:
        single = self.inquiry.oracle.function.eps >= EPS32
        spread = limits.GROUP_SPREAD_32 if single else limits.GROUP_SPREAD_64
        silent = [o for o in outcomes if self.claims.is_only_noise(o.block)]
        rest = sorted((o for o in outcomes if o not in silent), key=self._strength, reverse=True)
        groups = []
        while rest:
            groups.append(
                [o for o in rest if self._strength(o) * spread >= self._strength(rest[0])]
            )
            rest = rest[len(groups[-1]) :]
        postponed: Postponed = []
        for group in reversed(groups):  # if the faintest is out of reach, the rest get one look
            # A fault spoils faint and strong tensors alike, and is far cheaper to trace in these.
            later = postponed if self.in_a_model and group is not groups[0] else None
            self._examine(sorted(group, key=lambda o: o.block.start), self.efforts[0], later=later)
        for group, failed in reversed(postponed):
            if not self._pursue(group, failed, 0):
                self._examine(group, self.efforts[0])
        self._examine(silent, self.efforts[0])

    def examine_columns(self, outcome: Outcome) -> None:
        """Every entry on its own, where the outputs are too many for a table."""
        block, kinks = outcome.block, np.zeros(outcome.block.size, bool)
        slopes = []
        for entry in (block.start + np.flatnonzero(self.free[block.span])).tolist():
            for effort in self.efforts:
                probe = self._probe([block], self.claims.scales.along_entry(entry), effort)
                trials = self._trials(probe)
                still = effort > Effort.GLANCE and not probe.slope.swing
                sharp = trials[0].bound <= self.inquiry.goal * trials[0].scale
                if probe.usable.all() and (sharp or still):
                    break
            if trial := _first_failed(trials):
                trace(self.inquiry, outcome, trial.upstream, probe.direction, probe.slope, effort)
            if outcome.fault is not None:
                return
            kinks[entry - block.start] = not probe.slope.smooth.all()
            slopes.append(
                norm(np.abs(probe.slope.value) + probe.slope.bound) * probe.direction.unit
            )
            self._credit([outcome], trials)
        outcome.largest_slope = math.inf if kinks.all() else math.hypot(*slopes)
        outcome.leave_out(kinks, Obstacle.KINK)

    def _strength(self, outcome: Outcome) -> float:
        return self.claims.strength(outcome.block)

    def _examine(
        self, group: list[Outcome], effort: Effort, attempt: int = 0, later: Postponed | None = None
    ) -> None:
        """A disagreement is put into `later`, if that is given, and is pursued otherwise."""
        group = [outcome for outcome in group if outcome.fault is None and not outcome.suspect]
        if not group:
            return
        clock.doing(f"probing {len(group)} of {len(self.claims.scales.of)} tensors")
        trials, lost = self._measure([outcome.block for outcome in group], effort)
        if _first_failed(trials) and (better := self._on_the_other_side(group, effort)):
            trials, lost = better
        failed = _first_failed(trials)
        if failed is not None and (damped := self._damped_trial(failed.probe)):
            if damped.comparison().disagrees:
                failed = damped  # the same fault, with less rounding around it
            elif self._is_rounding(failed):
                self.damped, self._upstreams = True, None
                self._examine(group, effort, attempt, later)
                return
        if failed is not None and later is not None:
            later.append((group, failed))
            return
        if failed is not None and self._pursue(group, failed, attempt):
            return
        self._credit(group, trials)
        self._count_left_out(group, trials, lost)
        steps_help = not trials[-1].mostly_rounding
        del trials, failed
        if lost.any() and all(is_zero(self.inquiry, outcome) for outcome in group):
            group[0].left_out = 0  # even the noisiest output has no slope to speak of
        elif not self.decided:
            self._follow_up(group, effort, lost, steps_help)

    def _on_the_other_side(
        self, group: list[Outcome], effort: Effort
    ) -> tuple[list[Trial], Array] | None:
        """A custom rule may take the other side of its kink, and then does so throughout."""
        oracle = self.inquiry.oracle
        if self.tried_sides or not oracle.has_a_choice:
            return None
        self.tried_sides, oracle.side = True, Side.OTHER
        trials, lost = self._measure([outcome.block for outcome in group], effort)
        if _first_failed(trials):
            oracle.side = Side.TENSORFLOWS
            return None
        return trials, lost

    def _probe(self, blocks: list[Block], direction: Direction, effort: Effort) -> Probe:
        probe = Probe(self.inquiry, blocks, direction, effort)
        probe.exclude(self.excluded)
        return probe

    def _trials(self, probe: Probe) -> list[Trial]:
        # Backward passes are reused for as long as every output is sharp at a first glance.
        plain = probe.effort == self.efforts[0] == Effort.GLANCE and probe.usable.all()
        upstreams = self._upstreams if plain else None
        upstreams = upstreams or self.claims.upstreams(self.inquiry.rng, probe.weights(self.damped))
        self._upstreams = upstreams if plain else None
        small, large = map(probe.trial, upstreams)
        return [small, large] if math.isfinite(large.claim) else [small]  # it may overflow

    def _random(self, blocks: list[Block], effort: Effort) -> Probe:
        scales, rng = self.claims.scales, self.inquiry.rng
        silent = self.claims.is_only_noise(blocks[0])
        factors = self._equalisers([1.0 if silent else self.claims.strength(b) for b in blocks])
        parts = (
            (block, scales.random(rng, block, self.free[block.span]), factor)
            for block, factor in zip(blocks, factors, strict=True)
        )
        return self._probe(blocks, scales.along(parts), effort)

    def _equalisers(self, shares: list[float]) -> list[float]:
        """Factors that bring each share down to the faintest. Many of them add up, so less."""
        least = min((share for share in shares if share > 0), default=1.0)
        crowd = math.sqrt(len(shares)) if self.efforts[0] > Effort.GLANCE else 1.0
        return [power_of_two((least / share if share > 0 else 1.0) / crowd) for share in shares]

    def _along_gradient(self, agreed: Trial) -> Direction:
        """Along the gradient's signs all shares add up, which resolves a common factor.

        It is as large as a model's weights, so it overwrites the direction that has agreed.
        """
        scales, rng, shares = self.claims.scales, self.inquiry.rng, []
        blocks, vector = agreed.probe.blocks, agreed.probe.direction.vector
        guide = self.claims.gradient(agreed.upstream)
        for block in blocks:
            values = scales.of[block].units(relative=True)  # such steps stay inside the domain
            values *= signed_weights(rng, block.size)
            gradient = guide[block.span]
            np.copysign(values, gradient, out=values, where=gradient != 0, casting="same_kind")
            part = np.multiply(values, self.free[block.span], out=vector[block.span])
            shares.append(abs(dot(part, np.nan_to_num(gradient, posinf=0.0, neginf=0.0))))
        # With unequal shares of both signs, two faults are unlikely to cancel.
        factors = (rng.choice([-1, 1], len(shares)) * self._equalisers(shares)).tolist()
        parts = (vector[block.span] for block in blocks)
        return scales.along(zip(blocks, parts, factors, strict=True), vector)

    def _measure(self, blocks: list[Block], effort: Effort) -> tuple[list[Trial], Array]:
        """A random direction and one that follows the gradient, and the outputs that both lost."""
        first = self._random(blocks, effort)
        trials = self._trials(first)
        if _first_failed(trials) or self.claims.is_only_noise(blocks[0]):
            return trials, ~first.usable
        close = first.usable.all() and all(trial.agrees_closely for trial in trials)
        if close and any(trial.leaves_no_doubt for trial in trials):
            return trials, ~first.usable
        second = self._probe(blocks, self._along_gradient(trials[0]), effort)
        # Where the random direction is blunt, this one must show a bent upstream gradient too.
        upstreams = [trial.upstream for trial in (trials[-1:] if trials[0].is_sharp else trials)]
        if (second.usable & ~first.usable).any():
            trials += self._trials(second)
        trials += [second.trial(upstream * second.usable) for upstream in upstreams]
        last = trials[-1]
        faintest = min(map(abs, last.shares.values()))
        if last.mostly_rounding and limits.DECISIVE * last.bound > self.limit * faintest:
            trials += second.lined_up(last)
        # Zeros stay still in the second direction, so alone it sees only outputs that moved.
        moved = first.usable | (second.slope.value != 0)
        seen = {first: first.usable, second: second.usable & moved}
        # A sharp probe gives the resolution, so a blunt one must not vouch for what that left out.
        vouching = {trial.probe for trial in trials if trial.is_sharp} or {first, second}
        return trials, ~np.any([seen[probe] for probe in vouching], axis=0)

    def _pursue(self, group: list[Outcome], failed: Trial, attempt: int) -> bool:
        """Follows up a disagreement. False if it comes to nothing, and the trials stand."""
        effort, probe = failed.probe.effort, failed.probe
        if self.opinion.convicts(group, failed):
            self.decided = True
            self._examine(group, effort)
            return True
        if not self.to_trace:
            for outcome in group:
                outcome.suspect = True
            return True
        if len(group) > 1:
            for half in _halves(group):
                self._examine(half, effort)
            return True
        (outcome,) = group
        obstacle = None
        # `confirm` asks this last, after ladders that cost a deep model a hundred passes.
        early = failed.mostly_rounding and self.inquiry.oracle.function.costly
        if not (early and self._is_rounding(failed)):
            clock.doing(f"tracing a disagreement in '{outcome.block.name}'")
            obstacle, entry = trace(
                self.inquiry, outcome, failed.upstream, probe.direction, probe.slope, effort
            )
        if outcome.fault is not None:
            self.to_trace, self.decided = self.to_trace - 1, self.in_a_model
        elif obstacle and attempt < limits.ATTEMPTS:
            self.free[entry] = False
            if self.inquiry.oracle.has_a_choice:  # the rule breaks ties in a way of its own
                self.inquiry.oracle.side = None
            self._examine(group, effort, attempt + 1)
        elif not obstacle and effort < self.efforts[-1] and not failed.mostly_rounding:
            self._examine(group, Effort(effort + 1), attempt)
        elif not obstacle and failed.mostly_rounding and not attempt:
            self._examine(group, effort, attempt + 1)  # another direction rounds otherwise
        else:
            outcome.obstacle = obstacle
            return False
        return True

    def _damped_trial(self, probe: Probe) -> Trial | None:
        """With little weight on saturated outputs, if that changes anything."""
        if self.damped or np.array_equal(weights := probe.weights(damped=True), probe.weights()):
            return None
        return probe.trial(self.claims.upstreams(self.inquiry.rng, weights)[0])

    def _is_rounding(self, failed: Trial) -> bool:
        rounding = self.claims.rounding(failed.upstream, failed.probe.direction.vector)
        return not replace(failed, bound=failed.bound + float(rounding)).comparison().disagrees

    def _credit(self, group: list[Outcome], trials: list[Trial]) -> None:
        # What `confirm` would excuse, and any disagreement that it did excuse, costs resolution.
        doubts = [t.comparison().error for t in trials if t.comparison().disagrees]
        floor = 2 * self.inquiry.allowance + max(doubts, default=0.0)
        for trial in trials:
            # A gap above the rounding of such a trial calls for the second direction.
            bound = trial.rounding if trial.leaves_no_doubt else trial.bound
            closest, doubled = trial.comparison(), replace(trial, bound=2 * bound)
            for outcome in group:
                own = doubled.comparison(abs(trial.shares[outcome.block]))
                shown = replace(own, error=closest.error, tolerance=closest.tolerance)
                outcome.credit(
                    replace(shown, scale=self._strength(outcome), largest_error=closest.error),
                    floor,
                )

    def _count_left_out(self, group: list[Outcome], trials: list[Trial], lost: Array) -> None:
        probe = trials[0].probe
        slope, count = probe.slope, int(np.count_nonzero(lost))
        inputs = slope.ties or self._zeros_passed_over(trials)
        kinked = bool(slope.ties) or not slope.smooth.all() or self.excluded.any()
        for outcome in group:
            outcome.swing = max(outcome.swing, slope.swing)
            outcome.left_out = (count + inputs) * (outcome is group[0])
            if kinked or count:
                outcome.obstacle = Obstacle.KINK if kinked else Obstacle.NOISE
            # Where kinks hide a part, the rest being zero says nothing.
            if len(group) == 1 or self.claims.is_only_noise(outcome.block):
                shrunk = probe.direction.own * self.claims.scales.of[outcome.block].shrink / 16
                reach = norm(np.abs(slope.value) + slope.bound) + (probe.unseen if count else 0.0)
                outcome.largest_slope = min(outcome.largest_slope, reach * shrunk)

    def _zeros_passed_over(self, trials: list[Trial]) -> int:
        """Only the random direction moves them, so only it can vouch for them."""
        random, last = trials[0], trials[-1].probe
        if random.probe is last or (random.is_sharp and random.probe.usable[last.usable].all()):
            return 0
        spans = (block.span for block in last.blocks)
        return sum(int((self.free[s] & (last.direction.vector[s] == 0)).sum()) for s in spans)

    def _follow_up(
        self, group: list[Outcome], effort: Effort, lost: Array, steps_help: bool
    ) -> None:
        last = effort == self.efforts[-1]
        if lost.mean() > limits.LOST_OUTPUTS and effort < Effort.SPARSE:
            self._examine(group, Effort(effort + 1))
            return
        if (lost & ~self.excluded).any():
            self._revisit(group, effort, lost & ~self.excluded)
        enough = self.inquiry.goal if effort <= Effort.QUICK and steps_help else self.limit
        if self.efforts[0] > Effort.GLANCE and self.in_a_model:  # float32 has little to gain
            enough = self.limit
        weak = [o for o in group if o.own_resolution > enough and not is_zero(self.inquiry, o)]
        sharpest = min((outcome.own_resolution for outcome in weak), default=0.0)
        last |= self.inquiry.oracle.function.costly and effort > Effort.GLANCE and sharpest > 1
        if len(weak) < limits.PROGRESS * len(group):
            self._examine(weak, effort)
        elif not last and steps_help:
            self._examine(weak, Effort(effort + 1))
        elif len(weak) > 1 and sharpest <= min(self.limit * len(weak), 1):
            for half in _halves(sorted(weak, key=lambda outcome: outcome.own_resolution)):
                self._examine(
                    half * (not self.decided), effort if self.in_a_model else self.efforts[0]
                )
        elif self.in_a_model:  # not even alone would one of them be resolved
            self.decided |= any(outcome.own_resolution > self.limit for outcome in weak)
        elif len(weak) > 1:
            for outcome in weak:
                self._examine([outcome], self.efforts[0])

    def _revisit(self, group: list[Outcome], effort: Effort, lost: Array) -> None:
        """One entry on a kink spoils a whole output, so parts of the input move without it."""
        x, rng = self.claims.problem.x, self.inquiry.rng
        _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
        plain = (x != 0) & (counts[inverse] == 1)
        number = rng.integers(limits.KINK_PARTS, size=x.size)
        parts = [number == k for k in range(limits.KINK_PARTS)]
        for among in parts if plain.all() or not plain.any() else [plain, *parts]:
            alone = [Outcome(outcome.block, obstacle=Obstacle.KINK) for outcome in group]
            Prober(self.inquiry, self.free & among, ~lost, one_look=True)._examine(alone, effort)
            recovered = among is plain and alone[0].left_out <= int(np.count_nonzero(~lost))
            stands_in = among is plain and bool(lost.all())
            alone[0].left_out += int(np.count_nonzero(~plain)) * stands_in
            for outcome, part in zip(group, alone, strict=True):
                if part.fault or (stands_in and part.resolution < outcome.resolution):
                    outcome.adopt(part)
            if recovered or any(outcome.fault for outcome in group):
                return


def is_zero(inquiry: Inquiry, outcome: Outcome) -> bool:
    """Whether autodiff and the slope are both zero, at a scale that is small beside the rest."""
    claims, block = inquiry.claims, outcome.block
    others = max(
        (claims.strength(b) for b in claims.scales.of if not claims.is_only_noise(b)), default=0.0
    )
    # Differences in 16 bits cannot tell a flat point from a steep slope that soon levels off.
    swing = 0.0 if limits.is_half(inquiry.oracle.function.eps) else outcome.swing
    beside = max(others / float(np.abs(claims.opening).max()), swing)
    alone = limits.ZERO_ALONE * claims.scales.of[block].typical
    negligible = limits.places_of_a_run(claims.problem.eps) * max(others, alone)
    silent = claims.is_only_noise(block) or claims.strength(block) <= negligible
    if outcome.surely_moves and claims.problem.eps < EPS32:  # in float32 the pins have slopes too
        alone = 0.0
    small = max(inquiry.limit * beside, alone)
    return silent and outcome.largest_slope <= small


def _first_failed(trials: list[Trial]) -> Trial | None:
    """Under an upstream gradient of zero, as where no output is usable, nothing can be traced."""
    return next((t for t in trials if t.comparison().disagrees and t.upstream.any()), None)


def _halves(group: list[Outcome]) -> list[list[Outcome]]:
    middle = len(group) // 2
    return [half for half in (group[:middle], group[middle:]) if half]
