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
from gradcheck.program.program import Kind, Op, Program, Trait, ancestors, flatten, walk
from gradcheck.twin.ledger import Imbalance, Ledger
from gradcheck.twin.twin import Twin


def units_of(program: Program) -> list[tuple[Op, Op]]:
    """The ops that have a rule of their own, in order, each with the op to blame for it.

    An op inside a custom gradient counts only if its result is used outside it. That happens in a
    higher derivative, to what the rule saves. The custom gradient is then blamed for that op, and
    also for the ops of a rule that is itself differentiated.
    """
    forward, found = set(program.forward), list[tuple[Op, Op]]()
    owners = {k: s for s in walk(program.body) if s.kind == Kind.CUSTOM_GRADIENT for k in s.outputs}
    readers: dict[int, list[Op]] = {}
    for op in program.forward:
        for k in op.inputs:
            readers.setdefault(k, []).append(op)

    def visit(ops: tuple[Op, ...], owner: Op | None) -> None:
        for op in ops:
            inside = [inner for inner in flatten([op]) if inner in forward]
            if inside and op.kind == Kind.RULE and op.body:
                visit(op.body, owners.get(op.rule_of or -1, owner))
            elif inside:
                found.append((op, owner or op if op.kind == Kind.OP else op))
            if inside and op.kind == Kind.CUSTOM_GRADIENT and op.body:
                made = (k for inner in inside for k in inner.outputs if k not in op.outputs)
                own = set(inside)
                saved = [k for k in made if not own.issuperset(readers.get(k, ()))]
                found.extend((inner, op) for inner in ancestors(inside, saved))

    visit(program.body, None)
    return found


class Audit:
    """The jump at each unit of a twin, along one direction and under one upstream gradient."""

    def __init__(
        self,
        twin: Twin,
        cotangent: Array,
        rng: np.random.Generator,
        measured: bool = True,
        still: Array | None = None,
    ) -> None:
        """Unless `measured`, it shows only where the gradient stops being finite.

        The entries that `still` flags do not move.
        """
        program = twin.wide.program
        primals = twin.primals
        assert primals is not None
        self.units = units_of(program)
        vector = _direction(twin, cotangent, rng) if measured else twin.x
        vector = vector if still is None else np.where(still, 0, vector)
        ledger = Ledger(twin.moving, vector, 2.0**limits.SINGLE_EXPONENT * measured)
        self.jumps = ledger.sweep(cotangent)
        self.flow = max((jump.scale for jump in self.jumps.values()), default=0.0)
        self._harmless = self._cancelling_stops(ledger, cotangent)
        self.idle = {op for op, _ in self.units if op.kind != Kind.OP}  # got no gradient
        forward, vectors = set(program.forward), twin.vectors(cotangent)
        rules = [
            s
            for s in walk(program.body)
            if s.output_cotangents and forward.isdisjoint(flatten([s]))
        ]
        wanted = (k for rule in rules for _, k in rule.output_cotangents + rule.input_cotangents)
        varying = [op for op in program.ops if op.outputs[0] in twin.wide.derivative_values]
        if rules:
            counting.count_runs()
        try:
            found = Interpreter(varying, wanted).run(
                lambda k: vectors[k] if k in vectors else primals.anew(k), twin.wide.run
            )
        except twin.wide.kernels.cannot_run:
            return
        owners = {k: op for op in self.idle for k in op.outputs}
        for rule in rules:
            if rule.rule_of is None or (owner := owners.get(rule.rule_of)) is None:
                continue
            output_cotangents, input_cotangents = (
                [(k, found[g]) for k, g in side if k in program.varying]
                for side in (rule.output_cotangents, rule.input_cotangents)
            )
            eps = max(twin.wide.eps_of(op) for op in flatten([rule, owner]))
            self.jumps[owner] = jump = ledger.jump(output_cotangents, input_cotangents, eps)
            if jump.scale or jump.not_finite:
                self.idle.discard(owner)

    def suspects(self) -> list[tuple[Op, Op]]:
        """Those that own a jump; and behind a step that hands nothing on, every custom rule."""
        units = ((op, name) for op, name in self.units if op not in self._harmless)
        return [(op, name) for op, name in units if op in self.idle or self._owns(op)]

    def _cancelling_stops(self, ledger: Ledger, cotangent: Array) -> set[Op]:
        """Those that undo each other, as around a maximum that is taken out and put back."""
        stops = [op for op, _ in self.units if op.has(Trait.STOPS)]
        if sum(map(self._owns, stops)) < 2:
            return set()
        jumps = ledger.sweep(cotangent, through_stops=False)
        reached = sorted((s for s in stops if s in jumps), key=lambda s: abs(jumps[s].size))

        def cancel(group: Sequence[Op]) -> bool:
            return not sum((jumps[op] for op in group), Imbalance()).is_owned

        if cancel(reached):
            return set(stops)
        pairs = itertools.pairwise(op for op in reached if jumps[op].is_owned)
        return set().union(*filter(cancel, pairs))

    def _owns(self, op: Op) -> bool:
        jump = self.jumps.get(op, Imbalance())
        if op.has(Trait.STOPS):  # it has no products before it to go by
            jump = replace(jump, noise=jump.noise + limits.FAINT * self.flow)
        return jump.is_owned

    def built_up(self) -> list[tuple[Op, float]]:
        """For each unit from the first, the disagreement that has built up on the way back."""
        total, rows = 0.0, []
        for op, blamed in reversed(self.units):
            total += self.jumps[op].size if op in self.jumps else 0.0
            rows.append(
                (blamed, abs(total) / self.flow if self.flow and math.isfinite(total) else 0.0)
            )
        return rows[::-1]


def _direction(twin: Twin, cotangent: Array, rng: np.random.Generator) -> Array:
    """A random one, in which the tensors have like shares as far as float64 allows."""
    scales = twin.scales
    gradient = np.nan_to_num(twin.vjp(cotangent), posinf=0.0, neginf=0.0)
    strengths = {b: norm(gradient[b.span] * s.units()) for b, s in scales.of.items()}
    least = max(strengths.values()) / limits.LEDGER_SPREAD
    factors = {b: power_of_two(least / s) if s > least else 1.0 for b, s in strengths.items()}
    return scales.along((b, scales.random(rng, b), f) for b, f in factors.items()).tangent
