"""Compares a large Jacobian along a few directions, in linear time and memory.

All inputs move together at first. More is spent only on those that disagree, or whose share of
the slope was too small to judge.
"""

from __future__ import annotations

import math

import numpy as np

from gradcheck.numerics.confirm import confirm
from gradcheck.numerics.directions import Direction, power_of_two, signed_weights
from gradcheck.numerics.focus import Focus
from gradcheck.numerics.gauge import Effort, Gauge, sparse_dot
from gradcheck.numerics.locate import fault_at, narrow_cotangent, narrow_direction
from gradcheck.numerics.outcome import WORST_RESOLUTION, Outcome
from gradcheck.numerics.probe import Comparison, Probe
from gradcheck.numerics.problem import Array, Block, peak, thinned

# Inputs that are traced to an entry. In a model, one fault spoils every tensor upstream of it.
_MOST_LOCATED, _MOST_LOCATED_IN_A_MODEL = 8, 3
_MOST_STORED = 1 << 27  # outputs times steps that a full ladder may hold in memory
_FEW_TENSORS = 3  # beyond this, the tensors' shares of a probe are balanced
_MANY_TENSORS = 16  # beyond this, float32 settles for the resolution that a pass needs


class Prober:
    def __init__(
        self, gauge: Gauge, free: Array, excluded: Array, opening: tuple[Array, Array] | None
    ) -> None:
        """`free` flags the input entries that may move, `excluded` the outputs to ignore.

        `opening` is a cotangent whose gradient is known already.
        """
        self.opening = opening
        self.gauge, self.free, self.excluded = gauge, free, excluded
        few = len(gauge.problem.inputs.blocks) <= _MOST_LOCATED
        self.to_locate = _MOST_LOCATED if few else _MOST_LOCATED_IN_A_MODEL
        affordable = gauge.y.size * 80 <= _MOST_STORED
        self.most_effort = Effort.FULL if affordable else Effort.SPARSE
        self._focused: set[int] = set()  # tensors, by where they start
        # One of many tensors stayed unresolved even alone. No pass is possible then, and the
        # same effort for each weaker one would take thousands of evaluations.
        self._hopeless = False

    def examine(self, group: list[Outcome], effort: Effort = Effort.QUICK) -> None:
        trials, lost = self._probe(group, effort)
        failed = [trial for trial in trials if not trial[1].agrees]
        if self._hopeless and all(c.rough for _, c in failed or trials):
            self._note(group, trials, lost, doubted=bool(failed))
            return
        if failed and not self.to_locate:
            _suspect(group)
            return
        if failed and len(group) > 1:
            del trials, failed
            for half in _halves(group):
                self.examine(half, effort)
            return
        if failed and self._convict(group[0], *failed[0]):
            return
        if failed and effort < self.most_effort:
            self.examine(group, Effort(effort + 1))
            return
        self._note(group, trials, lost, doubted=bool(failed))
        guide = trials[0][1].cotangent
        del trials, failed
        self._follow_up(group, effort, lost, guide)

    def examine_columns(self, outcome: Outcome) -> None:
        """Every entry on its own, where the outputs are too many for a table."""
        block, kinks = outcome.block, np.zeros(outcome.block.size, bool)
        for entry in (block.start + np.flatnonzero(self.free[block.span])).tolist():
            for effort in sorted({Effort.QUICK, self.most_effort}):
                probe = Probe(self.gauge, self.gauge.entry_direction(entry), effort, self.excluded)
                cotangent = probe.cotangent()
                live = cotangent * probe.slopes.moved * -128
                trials = [(probe, probe.compare(u, [block])) for u in (cotangent, live)]
                failed = [trial for trial in trials if not trial[1].agrees]
                precise = trials[1][1].tolerance < self.gauge.goal * trials[1][1].scale
                if precise and probe.usable.all() and not failed:
                    break
            if failed and self._convict(outcome, *failed[0]):
                return
            kinks[entry - block.start] = probe.slopes.kink.any()
            self._note([outcome], trials, 0, doubted=bool(failed))
        outcome.left_out = int(block.entries(kinks).sum())
        outcome.left_out_entries = (block.start + np.flatnonzero(kinks)).tolist()
        if kinks.any():
            outcome.obstacle = "kink"
            outcome.compared &= not kinks.all() or outcome.resolution < 1

    def _probe(
        self, group: list[Outcome], effort: Effort
    ) -> tuple[list[tuple[Probe, Comparison]], int]:
        """Two directions under several cotangents, and how many outputs neither could use."""
        gauge, blocks = self.gauge, [outcome.block for outcome in group]
        moving = np.zeros(gauge.x.size, bool)
        for block in blocks:
            moving[block.span] = self.free[block.span]
        # The effects of many tensors add up, so each takes a smaller step.
        unit = 1 / power_of_two(math.sqrt(max(len(group) / 3, 1.0)))
        direction = gauge.random_direction(moving, unit)
        first = Probe(gauge, direction, effort, self.excluded)
        # Small here and large below: a backward pass must be linear at any size.
        trials = [(first, first.compare(first.cotangent() * 2.0**-12, blocks))]
        if trials[0][1].agrees and self.opening and first.usable.all():
            trials.append((first, first.compare(self.opening[0], blocks, gradient=self.opening[1])))
        elif trials[0][1].agrees:
            trials.append((first, first.compare(first.cotangent(), blocks)))
        self.opening = None
        if not trials[-1][1].agrees:
            return trials, 0

        # Following the gradient's signs makes every entry's share add up, which resolves a
        # common factor even in a small tensor. Steps relative to each entry stay in the domain.
        guide, gradient = trials[0][1].cotangent, trials[0][1].gradient
        if gradient is None:
            gradient = gauge.problem.pull(guide, gauge.x)
        weights = signed_weights(gauge.rng, moving.size)
        np.copysign(weights, gradient, out=weights, where=gradient != 0, casting="same_kind")
        weights *= moving
        units = gauge.scales.relative
        if len(blocks) > _FEW_TENSORS:
            units = self._balanced(blocks, weights, gradient, most=1 / unit)
        direction = gauge.scales.along(weights, units, unit)
        second = Probe(gauge, direction, effort, self.excluded)
        aligned = np.copysign(second.cotangent(), guide) * -128
        trials.append(
            (second, second.compare(aligned, blocks, aligned=len(blocks) <= _FEW_TENSORS))
        )
        if first.usable.all():
            return trials, 0
        trials.append((second, second.compare(second.cotangent(), blocks)))
        # Zeros stay still in the second direction, so it vouches only for outputs that moved.
        vouched = second.usable & (second.slopes.moved | gauge.x[moving].all())
        return trials, int(np.count_nonzero(~(first.usable | vouched)))

    def _balanced(self, blocks: list[Block], weights: Array, gradient: Array, most: float) -> Array:
        """Units that give every tensor a like share of the slope. Turns half of `weights` round.

        The shares then cancel, so that the steps can stay long.
        """
        units = self.gauge.scales.relative.copy()
        shares = [
            abs(sparse_dot((weights[b.span] * units[b.span]), gradient[b.span])) for b in blocks
        ]
        level = float(np.quantile([share for share in shares if share > 0] or [1.0], 0.25))
        signs = self.gauge.rng.permutation(len(blocks)) % 2 * 2 - 1
        for block, share, sign in zip(blocks, shares, signs.tolist(), strict=True):
            factor = min(max(1.5 * level / share, 2.0**-6), most) if share > 0 else 1.0
            units[block.span] *= power_of_two(factor)
            weights[block.span] *= sign
        return units

    def _note(
        self, group: list[Outcome], trials: list[tuple[Probe, Comparison]], lost: int, doubted: bool
    ) -> None:
        gauge = self.gauge
        kinked = any(probe.slopes.kink.any() for probe, _ in trials) or self.excluded.any()
        unexplained = max(c.gap / (c.scale or 1.0) for _, c in trials) if doubted else 0.0
        usable = [(probe, c) for probe, c in trials if probe.usable.any()]
        limit = 1e-2 * max(peak(thinned(gauge.level)), peak(thinned(gauge.scales.even)))
        silent = all(
            c.scale <= c.tolerance * 4 and peak(probe.slopes.bound) <= limit for probe, c in usable
        )
        for position, outcome in enumerate(group):
            outcome.left_out, outcome.zero = (0 if position else lost), silent and bool(usable)
            outcome.obstacle = "kink" if kinked else "noise" if lost else ""
            for probe, c in usable:
                self._credit(outcome, abs(c.shares[position]), c, probe.direction, unexplained)

    def _credit(
        self, outcome: Outcome, share: float, c: Comparison, along: Direction, unexplained: float
    ) -> None:
        """Notes the error in one input's `share` that a comparison would have shown."""
        floor = 2 * self.gauge.allowance  # `confirm` would excuse anything smaller
        tolerance = 2 * c.tolerance + max(floor, unexplained) * share
        tolerance += float(self.gauge.excusable(share, c.tolerance, along))
        outcome.resolve(share, c.gap, tolerance, c.override)
        outcome.record(c.gap, max(c.tolerance + c.override, c.gap), c.scale)

    def _follow_up(self, group: list[Outcome], effort: Effort, lost: int, guide: Array) -> None:
        gauge, tensors = self.gauge, len(self.gauge.problem.inputs.blocks)
        if effort == Effort.QUICK and lost > 0.005 * gauge.y.size:
            self.examine(group, Effort.SPARSE)
            return
        if not gauge.single and any(o.measured_resolution > 4 * gauge.goal for o in group):
            gauge.look_inside()
        enough = 4 * gauge.goal if effort == Effort.QUICK or not gauge.single else WORST_RESOLUTION
        if gauge.single and tensors > _MANY_TENSORS:
            enough = WORST_RESOLUTION
        if tensors > _FEW_TENSORS:
            fresh = [o for o in _unresolved(group, enough) if o.block.start not in self._focused]
            self._focus(Focus(gauge, self.free, guide), fresh, enough)
            self._focused.update(outcome.block.start for outcome in fresh)
        if not (weak := _unresolved(group, enough)):
            return
        if len(weak) < 0.75 * len(group):
            self.examine(weak, effort)
        elif effort < self.most_effort:
            self.examine(weak, Effort(effort + 1))
        elif len(weak) < 0.9 * len(group):
            self.examine(weak, effort)
        elif len(weak) > 1 and not all(outcome.zero for outcome in weak):
            for part in _halves(sorted(weak, key=lambda outcome: outcome.measured_resolution)):
                if not self._hopeless:
                    self.examine(part, effort)
        elif weak[0].obstacle == "kink" and self._hold_special_entries(weak[0].block):
            held = int(np.count_nonzero(~self.free[weak[0].block.span]))
            self.examine(weak)
            weak[0].left_out, weak[0].obstacle = weak[0].left_out + held, "kink"
        elif tensors > _MANY_TENSORS and not weak[0].zero:
            self._hopeless |= weak[0].measured_resolution > WORST_RESOLUTION

    def _focus(self, focus: Focus, group: list[Outcome], enough: float) -> bool:
        """Aims at weak tensors for as long as that pays. False if one is beyond its reach."""
        while reachable := focus.aim(group):
            self._read_focused(focus, reachable, enough)
            before, group = len(group), _unresolved(group, enough)
            if len(group) > 0.9 * before:
                parts = _halves(_unresolved(reachable, max(enough, WORST_RESOLUTION)))
                alone = len(reachable) == 1 and bool(parts)
                return not alone and all(self._focus(focus, part, enough) for part in parts)
        return True

    def _read_focused(self, focus: Focus, group: list[Outcome], enough: float) -> None:
        direction, comparison = focus.compare([outcome.block for outcome in group], enough)
        if not comparison.agrees and not self.to_locate:
            _suspect(group)
            return
        if not comparison.agrees and len(group) > 1:
            for half in _halves(group):
                self._read_focused(focus, half, enough)
            return
        if not comparison.agrees:
            probe = Probe(self.gauge, direction, self.most_effort, self.excluded)
            if self._convict(group[0], probe, comparison):
                return
        for outcome, share in zip(group, comparison.shares, strict=True):
            self._credit(outcome, abs(share), comparison, direction, 0.0)

    def _hold_special_entries(self, block: Block) -> bool:
        """Holds zeros and ties still, where their kinks spoil every output. False if no use."""
        x = self.gauge.x[block.span]
        _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
        free = self.free[block.span] & (x != 0) & (counts[inverse] == 1)
        if not free.any() or (free == self.free[block.span]).all():
            return False
        self.free[block.span] = free
        return True

    def _convict(self, outcome: Outcome, probe: Probe, comparison: Comparison) -> bool:
        """Traces a disagreement to an entry. False if it does not survive a closer look."""
        gauge, direction = self.gauge, probe.direction
        narrowed = narrow_cotangent(gauge, comparison.cotangent, direction, probe.slopes)
        output = int(np.abs(narrowed).argmax())
        entry = narrow_direction(gauge, narrowed, direction, probe.effort)
        single = gauge.entry_direction(entry)
        one_hot = gauge.problem.outputs.one_hot(output)
        slack = 16 * gauge.eps * abs(float(probe.slopes.value[output] / direction.vector[entry]))
        at_entry = confirm(gauge, one_hot, single, slack)
        if at_entry.kind == "kink":
            self.excluded[output] = gauge.y.size > 1
            self.free[entry] = direction.entry is not None
            outcome.obstacle = "kink"
            return False
        ruling, cotangent, remark = at_entry, one_hot, ""
        # A bent upstream gradient needs its own cotangent; a faint fault needs many entries.
        for wider, along in (
            (narrowed, single),
            (narrowed, direction),
            (comparison.cotangent, direction),
        ):
            if ruling.kind == "fault":
                break
            ruling = confirm(gauge, wider, along)
            if along is single:
                at_entry, cotangent = ruling, wider
            else:
                remark = "each entry alone is within noise, but together they are wrong"
        if ruling.kind != "fault":
            return False
        fault = fault_at(at_entry, cotangent, entry, output)
        fault.remark = remark
        override = float(gauge.override(np.array(fault.numeric)))
        outcome.convict(fault, at_entry.tolerance / abs(float(cotangent[output])) + override)
        if remark:
            scale = max(abs(ruling.numeric), abs(ruling.analytic))
            outcome.error = abs(ruling.analytic - ruling.numeric) / scale
            outcome.tolerance = ruling.tolerance / scale
        self.to_locate = max(self.to_locate - 1, 0)
        return True


def _halves(group: list[Outcome]) -> list[list[Outcome]]:
    middle = len(group) // 2
    return [half for half in (group[:middle], group[middle:]) if half]


def _suspect(group: list[Outcome]) -> None:
    for outcome in group:
        outcome.suspect = outcome.compared = True


def _unresolved(group: list[Outcome], enough: float) -> list[Outcome]:
    open_ones = (outcome for outcome in group if outcome.fault is None and not outcome.suspect)
    return [outcome for outcome in open_ones if outcome.measured_resolution > enough]
