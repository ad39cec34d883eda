"""Judges a large Jacobian with a few probes, in time and memory that grow linearly with its size.

Tensors of similar sensitivity form a group, and move together in one probe. If the probe agrees
with autodiff finely enough, the whole group is done. If it disagrees, the group is halved until one
tensor is left, and that is narrowed down to one entry. If it is too noisy to tell, the group is
probed again with more step sizes, or in smaller parts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck import clock
from gradcheck.judge import built_in
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.kinks import entries_on_kinks
from gradcheck.judge.narrowing import narrow_to_entry
from gradcheck.judge.outcome import Obstacle, Outcomes, SlopeSize
from gradcheck.judge.probe import Probe, Trial, along_gradient, at_random
from gradcheck.judge.reference import Difference
from gradcheck.judge.zero import is_zero
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Direction, Effort
from gradcheck.numerics.layout import EPS32, Array, Block, norm
from gradcheck.numerics.vectors import Flags


@dataclass(frozen=True)
class Task:
    """A group of tensors that is waiting to be probed."""

    group: list[Block]
    effort: Effort
    retries: int = 0  # how often a disagreement in this group has ended on a kink
    # Tensors with a gradient of zero that move in the group's probe, and so need none.
    zeros: tuple[Block, ...] = ()


class Probing:
    """Works through a queue of tasks. Each ends in outcomes, or in further tasks."""

    def __init__(
        self, comparator: Comparator, outcomes: Outcomes, still: Flags, ignored: Array
    ) -> None:
        """`still` flags the entries that may not move, and `ignored` the outputs to ignore."""
        self.comparator, self.analytic = comparator, comparator.analytic
        self.outcomes, self.still, self.ignored = outcomes, still, ignored
        self.efforts = comparator.numeric.efforts
        self.kinks: Flags | None = None  # the entries on kinks, once they were looked for
        self.in_a_model = limits.is_a_model(comparator.problem.inputs)
        self._shared_cotangents: list[Array] = []
        self._compared_with_built_in = False
        self._stretched: set[Block] = set()  # they have had a probe with a longer step size
        self._seen_to_be_zero: set[Block] = set()

    def run(self) -> None:
        queue = [Task(group, self.efforts[0]) for group in self._groups()]
        if self.in_a_model and len(queue) > 1 and self.efforts[0] == Effort.SINGLE:
            # Beside the faintest group, a slope that they should not have shows most clearly.
            queue[-2] = replace(queue[-2], zeros=tuple(queue[-1].group))
        while queue:
            task = queue.pop(0)
            if group := list(filter(self._is_open, task.group)):
                clock.doing(f"probing {len(group)} of {len(self.outcomes)} tensors")
                queue[:0] = self._do(replace(task, group=group))

    def _is_open(self, block: Block) -> bool:
        is_decided = self.outcomes[block].is_wrong or block in self._seen_to_be_zero
        return not is_decided and not self.still.cover(block)

    def _groups(self) -> list[list[Block]]:
        """The most sensitive tensors come first, as a fault is cheapest to confirm there."""
        sizes, zeros = self.analytic.sensitivities, self.analytic.zero_gradients
        in_float32 = self.comparator.numeric.function.eps >= EPS32
        spread = limits.GROUP_SPREAD_32 if in_float32 else limits.GROUP_SPREAD_64
        rest = sorted(self.outcomes.keys() - zeros, key=lambda b: (-sizes[b], b.start))
        groups = []
        while rest:
            count = sum(sizes[block] * spread >= sizes[rest[0]] for block in rest)
            groups.append(sorted(rest[:count], key=lambda block: block.start))
            rest = rest[count:]
        return [*groups, [block for block in self.outcomes if block in zeros]]

    def _do(self, task: Task) -> list[Task]:
        """Probes one group, and returns the tasks that follow from that."""
        zeros = [block for block in task.zeros if self._is_open(block) and block not in self.still]
        first = self._probe(task, at_random(self.comparator, task.group, self.still), zeros)
        without_zeros = replace(task, zeros=())
        if zeros and (first.crosses_a_kink or not first.usable.all()):
            return [without_zeros]
        zero = task.group[0] in self.analytic.zero_gradients
        if zero and self._nothing_moves(first):
            return []
        if self.kinks is None and first.crosses_a_kink and self._hold_kinks_still():
            return [task]
        cotangents = self._cotangents(first)
        aligned = functools.cache(lambda k: along_gradient(first, cotangents[k], self.still))
        if (tried := self._first_trials(first, cotangents, aligned)) is None:
            return [task]
        trials, failed = tried
        if zeros and failed:
            return [without_zeros]
        self._note_zeros(zeros, trials[0])
        task, compared = without_zeros, first.usable
        settled = compared.all() and any(trial.resolves_each_tensor for trial in trials)
        if not (failed or zero or settled):
            more, compared = self._second_direction(task, trials, aligned(len(trials) - 1))
            more, failed = self._first_failure(more)
            trials += more
        if failed and (further := self._follow_disagreement(task, failed)) is not None:
            return further
        self._credit(task.group, trials, ~compared)
        return self._sharpen(task, ~compared)

    def _first_trials(
        self, probe: Probe, cotangents: list[Array], aligned: Callable[[int], Direction]
    ) -> tuple[list[Trial], Trial | None] | None:
        """As `_first_failure` gives them, or None if the built-in rules have shown faults.

        `aligned` makes the direction along the gradient's signs, for one of the cotangents.
        """
        tried = None
        if self.comparator.problem.has_custom_rules and not self._compared_with_built_in:
            self._compared_with_built_in, tried = True, cotangents[0]  # once in any case
            if self._finds_faults_by_built_in_rules(probe, tried):
                return None
        if len(probe.blocks) > 1 and probe.blocks[0] not in self.analytic.zero_gradients:
            aligned(len(cotangents) - 1)  # several tensors mostly need it, and now it costs no run
        trials, failed = self._first_failure(probe.trials(cotangents))
        if failed is None or failed.cotangent is tried:
            return trials, failed
        has_faults = self._finds_faults_by_built_in_rules(probe, failed.cotangent)
        return None if has_faults else (trials, failed)

    def _probe(self, task: Task, direction: Direction, zeros: Sequence[Block] = ()) -> Probe:
        probe = Probe(self.comparator, task.group, direction, task.effort, zeros)
        probe.exclude(self.ignored)
        return probe

    def _cotangents(self, probe: Probe) -> list[Array]:
        """Probes in which every output is usable share their cotangents, and so their VJPs."""
        shares = probe.effort == Effort.SINGLE and probe.usable.all()
        if shares and self._shared_cotangents:
            cotangents = self._shared_cotangents
        else:
            cotangents = self.analytic.random_cotangents(self.comparator.rng, probe.weights())
        if shares:
            self._shared_cotangents = cotangents
        return cotangents

    def _second_direction(
        self, task: Task, trials: list[Trial], aligned: Direction
    ) -> tuple[list[Trial], Array]:
        """Trials along the gradient's signs, and the outputs that either direction has compared."""
        first = trials[0].probe
        second = self._probe(task, aligned)
        # If the first direction was too noisy, this one must test linearity in the cotangent too.
        reused = trials[-1:] if trials[0].is_sharp else trials
        sees_more = (second.usable & ~first.usable).any()
        more = second.trials(self._cotangents(second)) if sees_more else []
        more += [second.trial(trial.cotangent * second.usable) for trial in reused]
        # Entries that are zero do not move in the second direction. So an output that the first
        # probe left out counts as compared only if it moved in the second.
        seen = {
            first: first.usable,
            second: second.usable & (first.usable | (second.slope.value != 0)),
        }
        # The resolution will be that of a sharp probe, so only its outputs count as compared.
        counting = {trial.probe for trial in trials + more if trial.is_sharp} or set(seen)
        return more, np.asarray(np.any([seen[probe] for probe in counting], axis=0))

    def _first_failure(self, trials: list[Trial]) -> tuple[list[Trial], Trial | None]:
        """The trials, perhaps with wider bounds, and the first one that disagrees.

        One central difference can underestimate its own error. So after a slight gap the slope is
        measured at a second step size, and the difference between the two is added to the bound.
        """
        failed = next((trial for trial in trials if trial.disagrees), None)
        if failed is None or failed.probe.effort > Effort.SINGLE:
            return trials, failed
        if not failed.gap < limits.SLIGHT_GAP * failed.bound:
            return trials, failed
        probe = failed.probe
        longer = replace(probe.direction, unit=probe.direction.unit * limits.SECOND_STEP_SIZE)
        again = Probe(self.comparator, probe.blocks, longer, Effort.SINGLE)
        again.exclude(~probe.usable)
        noise = limits.NOISE_MARGIN * abs(again.trial(failed.cotangent).measured - failed.measured)
        trials = [
            replace(trial, bound=trial.bound + noise * trial.scale / (failed.scale or 1.0))
            for trial in trials
        ]
        return trials, next((trial for trial in trials if trial.disagrees), None)

    def _nothing_moves(self, probe: Probe) -> bool:
        """Where autodiff says zero, it is enough to see that the outputs stay as they are."""
        self._bound_slopes(probe)
        slope = probe.slope
        if (np.abs(slope.value) > limits.CLEAR_SLOPE * (slope.bound + probe.noisiest)).any():
            return False
        return all(is_zero(self.comparator, self.outcomes[block]) for block in probe.blocks)

    def _note_zeros(self, zeros: list[Block], agreed: Trial) -> None:
        """Their slope can be no larger than what the trial leaves unexplained."""
        for block in zeros:
            at_most = (agreed.gap + agreed.bound) / float(np.abs(agreed.cotangent).min())
            if is_zero(
                self.comparator, outcome := self.outcomes[block].with_slope_at_most(at_most)
            ):
                self.outcomes.put(outcome)
                self._seen_to_be_zero.add(block)

    def _bound_slopes(self, probe: Probe) -> None:
        """Notes how large each tensor's slope can be, with that of the outputs left out."""
        total = norm(np.abs(probe.slope.value) + probe.slope.bound) + probe.unseen
        for outcome in (self.outcomes[block] for block in probe.blocks):
            # This undoes the factor by which the direction was scaled down.
            gain = probe.direction.own * self.analytic.scales.of(outcome.block).shrink / 16
            at_most = min(outcome.slope.at_most, total * gain)
            swing = max(outcome.slope.swing, probe.slope.swing)
            slope = SlopeSize(at_most, swing, outcome.slope.surely_not_zero)
            self.outcomes.put(replace(outcome, slope=slope))

    def _hold_kinks_still(self) -> Flags:
        """Looks for the entries on kinks, once, and keeps them out of all later directions."""
        if self.kinks is None:
            self.kinks = Flags()
            for block, flags in entries_on_kinks(self.comparator).items():
                self.kinks.add(block, flags & ~self.still.of(block))
            self.still = self.still.union(self.kinks)
        return self.kinks

    def _hold_tie_still(self, entry: int) -> None:
        """The same for an entry that was found on a tie, and the others that share its value."""
        kinks, problem = self._hold_kinks_still(), self.comparator.problem
        block = problem.inputs.find(entry)
        kinks.add(block, (problem.x[block] == problem.x.entry(entry)) & ~self.still.of(block))
        self.still = self.still.union(kinks)

    def _finds_faults_by_built_in_rules(self, probe: Probe, cotangent: Array) -> bool:
        """Those rules count only if they give the slope that the probe measured."""
        if not cotangent.any():
            return False
        blocks = [block for block, outcome in self.outcomes.items() if not outcome.fault]
        differing = self._differences(blocks, probe, cotangent)
        if not differing or not built_in.matches_probe(self.comparator, probe.trial(cotangent)):
            return False
        return built_in.record_faults(self.comparator, self.outcomes, differing)

    def _differences(self, blocks: list[Block], probe: Probe, cotangent: Array) -> list[Difference]:
        tangent = probe.direction.tangent
        return built_in.differences(self.comparator, blocks, cotangent, self.still, tangent)

    def _follow_disagreement(self, task: Task, failed: Trial) -> list[Task] | None:
        """The tasks that follow from a failed trial. None if it turns out to be no fault."""
        comparator, group = self.comparator, task.group
        slight = failed.gap <= comparator.allowance * sum(map(abs, failed.shares.values()))
        if (
            slight
            and not self._differences(group, failed.probe, failed.cotangent)
            and built_in.matches_probe(comparator, failed)
        ):
            return None  # every entry is within its allowance
        most = limits.MOST_BISECTED_IN_A_MODEL if self.in_a_model else limits.MOST_BISECTED
        if not slight and sum(fault.was_measured for fault in self.outcomes.faults) >= most:
            for block in group:
                self.outcomes.put(replace(self.outcomes[block], suspect=True))
            return []
        if len(group) > 1:
            return [replace(task, group=half) for half in _halves(group)]
        return self._follow_in_one_tensor(task, failed, slight)

    def _follow_in_one_tensor(self, task: Task, failed: Trial, slight: bool) -> list[Task] | None:
        outcome = self.outcomes[task.group[0]]
        clock.doing(f"tracing a disagreement in '{outcome.block.name}'")
        found = narrow_to_entry(failed)
        if found.fault is not None:
            self.outcomes.put(outcome.with_fault(found.fault))
            return []
        if found.on_a_kink and task.retries < limits.KINK_RETRIES:
            self._hold_tie_still(found.entry)
            return [replace(task, retries=task.retries + 1)]
        if not found.on_a_kink and not slight and task.effort < self.efforts[-1]:
            return [replace(task, effort=Effort(task.effort + 1))]
        self.outcomes.put(outcome.with_obstacle(Obstacle.KINK if found.on_a_kink else None))
        return None

    def _credit(self, group: list[Block], trials: list[Trial], lost: Array) -> None:
        """Notes the resolution that the trials reached. `lost` flags the outputs left out."""
        # What a second measurement would excuse, or did excuse, could not have been seen.
        excused = max((t.comparison().error for t in trials if t.disagrees), default=0.0)
        floor = max(2 * self.comparator.allowance, self.comparator.allowance + excused)
        for trial in trials:
            whole, doubled = trial.comparison(), replace(trial, bound=2 * trial.bound)
            for block in group:
                # The resolution is that of this tensor's share. The error is that of the sum.
                comparison = replace(
                    doubled.comparison(abs(trial.shares[block])),
                    error=whole.error,
                    largest_error=whole.error,
                    tolerance=whole.tolerance,
                    scale=self.analytic.sensitivities[block],
                )
                self.outcomes.put(self.outcomes[block].credited(comparison, floor))
            self._credit_single_entries(trial)
        probe, count = trials[0].probe, int(np.count_nonzero(lost))
        if len(group) == 1 or group[0] in self.analytic.zero_gradients:
            self._bound_slopes(probe)
        for outcome in (self.outcomes[block] for block in group):
            left_out = replace(outcome.left_out, outputs=count)
            if count:
                kinked = self.ignored.any() or probe.crosses_a_kink
                left_out = replace(left_out, obstacle=Obstacle.KINK if kinked else Obstacle.NOISE)
            self.outcomes.put(replace(outcome, left_out=left_out))

    def _credit_single_entries(self, trial: Trial) -> None:
        """With no built-in rules to compare with, a wrong entry shows only through the sum."""
        if not (closed := self.comparator.problem.closed_entries):
            return
        tangent = trial.probe.direction.tangent
        products = self.analytic.gradients.products(trial.cotangent, tangent)
        hidden = limits.DECISIVE * trial.bound + trial.gap + trial.slack
        for block in (block for block in trial.probe.blocks if products[block].scatter):
            term = products[block].scatter / math.sqrt(min(block.size, closed))
            self.outcomes.put(self.outcomes[block].resolving_one_entry(hidden / term))

    def _probe_further_away(self, group: list[Block]) -> None:
        """Tries a longer step size on tensors whose slope the usual one has lost in rounding.

        A bias that starts at zero is such a tensor after its first update: it is tiny, and so are
        its steps. A longer step may cross a kink, so here only an agreement counts.
        """
        self._stretched.update(group)
        stretch = 2.0 ** (limits.PAIR_EXPONENTS[0] - limits.SINGLE_EXPONENT)
        task = Task(group, Effort.SINGLE)

        def probe(direction: Direction) -> Probe:
            return self._probe(task, replace(direction, unit=direction.unit * stretch))

        first = probe(at_random(self.comparator, group, self.still))
        cotangents = self._cotangents(first)
        second = probe(along_gradient(first, cotangents[-1], self.still))
        trials = [*first.trials(cotangents), second.trial(cotangents[-1])]
        if first.usable.all() and second.usable.all() and not any(t.disagrees for t in trials):
            self._credit(group, trials, ~first.usable)

    def _sharpen(self, task: Task, lost: Array) -> list[Task]:
        """Further tasks for the tensors that agree, but not yet at a fine enough resolution."""
        group, effort, efforts = task.group, task.effort, self.efforts
        if self.in_a_model and self.outcomes.faults:
            return []  # the verdict is settled, so one probe is enough for each further group
        can_do_more = effort < efforts[-1]
        if (lost & ~self.ignored).any() and can_do_more and effort < Effort.SPARSE:
            return [replace(task, effort=Effort(effort + 1))]
        # While probes are cheap, aim for the goal. After that, a pass is enough.
        cheap = effort <= Effort.QUICK and not (self.in_a_model and efforts[0] > Effort.SINGLE)
        enough = self.comparator.goal if cheap else limits.WORST_RESOLUTION
        reached = {block: self.outcomes[block].agreement.own_resolution for block in group}
        weak = [block for block in group if reached[block] > enough]
        weak = [block for block in weak if not is_zero(self.comparator, self.outcomes[block])]
        sharpest = min((reached[block] for block in weak), default=0.0)
        if not weak:
            return []
        if len(weak) < limits.PROGRESS * len(group):
            return [replace(task, group=weak)]
        if can_do_more and not (self.comparator.numeric.function.costly and sharpest > 1):
            return [replace(task, group=weak, effort=Effort(effort + 1))]
        # More step sizes will not help. A smaller group gives each tensor a larger share.
        weak = [block for block in weak if reached[block] > limits.WORST_RESOLUTION]
        if effort == efforts[-1] == Effort.SINGLE and not self._stretched.issuperset(weak):
            self._probe_further_away(weak)
            return self._sharpen(replace(task, group=weak), lost)
        if len(weak) > 1 and sharpest <= min(limits.WORST_RESOLUTION * len(weak), 1):
            halves = _halves(sorted(weak, key=reached.__getitem__))
            return [Task(half, effort if self.in_a_model else efforts[0]) for half in halves]
        if len(group) == 1 or self.in_a_model:  # in a model, even alone they would stay unresolved
            return []
        return [Task([block], efforts[0]) for block in weak]


def _halves(group: list[Block]) -> list[list[Block]]:
    middle = len(group) // 2
    return [group[:middle], group[middle:]]
