"""Reads a twin's ledger for the steps at which a gradient and its slope part ways."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import power_of_two
from gradcheck.numerics.layout import Array, norm
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.program import Kind, Program, Step, Trait, flatten, upstream, walk
from gradcheck.twin.ledger import Jump, Ledger
from gradcheck.twin.twin import Twin


def units_of(program: Program) -> list[tuple[Step, Step]]:
    """The steps that have a rule of their own, in order, each with the step to blame for it.

    An op in the body of a custom gradient is one only if its result goes past that gradient, as
    what a rule saves does in a higher derivative. It then goes by the custom gradient's name, and
    so does an op in a rule that is itself differentiated.
    """
    forward, found = set(program.forward), list[tuple[Step, Step]]()
    owners = {
        k: s for s in walk(program.steps) if s.kind == Kind.CUSTOM_GRADIENT for k in s.outputs
    }
    readers: dict[int, list[Step]] = {}
    for op in program.forward:
        for k in op.inputs:
            readers.setdefault(k, []).append(op)

    def visit(steps: tuple[Step, ...], owner: Step | None) -> None:
        for step in steps:
            inside = [op for op in flatten([step]) if op in forward]
            if inside and step.kind == Kind.RULE and step.body:
                visit(step.body, owners.get(step.of or -1, owner))
            elif inside:
                found.append((step, owner or step if step.kind == Kind.OP else step))
            if inside and step.kind == Kind.CUSTOM_GRADIENT and step.body:
                made = (k for op in inside for k in op.outputs if k not in step.outputs)
                own = set(inside)
                saved = [k for k in made if not own.issuperset(readers.get(k, ()))]
                found.extend((op, step) for op in upstream(inside, saved))

    visit(program.steps, None)
    return found


class Audit:
    """The jump at each unit of a twin, along one direction and under one upstream gradient."""

    def __init__(
        self,
        twin: Twin,
        upstream: Array,
        rng: np.random.Generator,
        measured: bool = True,
        still: Array | None = None,
    ) -> None:
        """Unless `measured`, it shows only where the gradient stops being finite.

        The entries that `still` flags do not move.
        """
        program = twin.widened.program
        standing = twin.standing
        assert standing is not None
        self.units = units_of(program)
        vector = _direction(twin, upstream, rng) if measured else twin.x
        vector = vector if still is None else np.where(still, 0, vector)
        ledger = Ledger(twin.moving, vector, 2.0**limits.GLANCE_STEP * measured)
        self.jumps = ledger.sweep(upstream)
        self.flow = max((jump.scale for jump in self.jumps.values()), default=0.0)
        self._harmless = self._cancelling_stops(ledger, upstream)
        self.idle = {step for step, _ in self.units if step.kind != Kind.OP}  # got no gradient
        forward, seeds = set(program.forward), twin.seeds(upstream)
        rules = [s for s in walk(program.steps) if s.received and forward.isdisjoint(flatten([s]))]
        wanted = (k for rule in rules for _, k in rule.received + rule.handed_on)
        varying = [op for op in program.ops if op.outputs[0] in twin.widened.seeded]
        if rules:
            counting.count_runs()
        try:
            found = Interpreter(varying, wanted).run(
                lambda k: seeds[k] if k in seeds else standing.anew(k), twin.widened.run
            )
        except twin.widened.kernels.cannot_run:
            return
        owners = {k: step for step in self.idle for k in step.outputs}
        for rule in rules:
            if rule.of is None or (owner := owners.get(rule.of)) is None:
                continue
            received, handed_on = (
                [(k, found[g]) for k, g in side if k in program.varying]
                for side in (rule.received, rule.handed_on)
            )
            eps = max(twin.widened.eps_of(op) for op in flatten([rule, owner]))
            self.jumps[owner] = jump = ledger.jump(received, handed_on, eps)
            if jump.scale or jump.not_finite:
                self.idle.discard(owner)

    def suspects(self) -> list[tuple[Step, Step]]:
        """Those that own a jump; and behind a step that hands nothing on, every custom rule."""
        units = ((step, name) for step, name in self.units if step not in self._harmless)
        return [(step, name) for step, name in units if step in self.idle or self._owns(step)]

    def _cancelling_stops(self, ledger: Ledger, upstream: Array) -> set[Step]:
        """Those that undo each other, as around a maximum that is taken out and put back."""
        stops = [step for step, _ in self.units if step.has(Trait.STOPS)]
        if sum(map(self._owns, stops)) < 2:
            return set()
        jumps = ledger.sweep(upstream, through_stops=False)
        reached = sorted((s for s in stops if s in jumps), key=lambda s: abs(jumps[s].size))

        def cancel(group: Sequence[Step]) -> bool:
            return not sum((jumps[step] for step in group), Jump()).is_owned

        if cancel(reached):
            return set(stops)
        pairs = itertools.pairwise(step for step in reached if jumps[step].is_owned)
        return set().union(*filter(cancel, pairs))

    def _owns(self, step: Step) -> bool:
        jump = self.jumps.get(step, Jump())
        if step.has(Trait.STOPS):  # it has no products before it to go by
            jump = replace(jump, noise=jump.noise + limits.FAINT * self.flow)
        return jump.is_owned

    def built_up(self) -> list[tuple[Step, float]]:
        """For each unit from the first, the disagreement that has built up on the way back."""
        total, rows = 0.0, []
        for step, blamed in reversed(self.units):
            total += self.jumps[step].size if step in self.jumps else 0.0
            rows.append(
                (blamed, abs(total) / self.flow if self.flow and math.isfinite(total) else 0.0)
            )
        return rows[::-1]


def _direction(twin: Twin, upstream: Array, rng: np.random.Generator) -> Array:
    """A random one, in which the tensors have like shares as far as float64 allows."""
    scales = twin.scales
    gradient = np.nan_to_num(twin.pull(upstream), posinf=0.0, neginf=0.0)
    strengths = {b: norm(gradient[b.span] * s.units()) for b, s in scales.of.items()}
    least = max(strengths.values()) / limits.GROUP_SPREAD_64**0.5
    factors = {b: power_of_two(least / s) if s > least else 1.0 for b, s in strengths.items()}
    return scales.along((b, scales.random(rng, b), f) for b, f in factors.items()).vector
