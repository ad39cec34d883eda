"""Reads a twin's ledger for the ops that `blame` should suspect.

An op is a suspect if its imbalance is beyond noise. A suspect is not yet a culprit: it is named
only if it then fails a check of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import power_of_two
from gradcheck.numerics.layout import Array
from gradcheck.numerics.vectors import Flags, Vector
from gradcheck.program.program import Kind, Op, Program, Trait, ancestors, flatten, walk
from gradcheck.twin.ledger import Imbalance, Ledger
from gradcheck.twin.twin import Twin


@dataclass(frozen=True, eq=False)
class Imbalances:
    """The imbalance of each op of a twin, along one tangent and under one cotangent."""

    units: list[tuple[Op, Op]]  # as `units_of` gives them
    of: dict[Op, Imbalance]
    largest_term: float  # of any op's ⟨cotangent, tangent⟩; 0 if nothing flowed at all
    idle: frozenset[Op]  # custom gradients and graphs on which this reading is silent
    harmless: frozenset[Op] = frozenset()  # stops whose imbalances cancel each other

    def suspects(self) -> list[tuple[Op, Op]]:
        """The units with an imbalance, and the idle ones, which another fault may be hiding."""
        units = ((op, blamed) for op, blamed in self.units if op not in self.harmless)
        return [(op, blamed) for op, blamed in units if op in self.idle or self.is_significant(op)]

    def is_significant(self, op: Op) -> bool:
        imbalance = self.of.get(op, Imbalance())
        if op.has(Trait.STOPS):  # all that reaches a stop is imbalance, even if it is only noise
            imbalance = replace(imbalance, noise=imbalance.noise + limits.FAINT * self.largest_term)
        return imbalance.is_significant

    def accumulated(self) -> list[tuple[Op, float]]:
        """For each unit, the relative error that has built up from the outputs back to it."""
        total, rows = 0.0, []
        for op, blamed in reversed(self.units):
            total += self.of[op].size if op in self.of else 0.0
            known = self.largest_term and math.isfinite(total)
            rows.append((blamed, abs(total) / self.largest_term if known else 0.0))
        return rows[::-1]


def measure_imbalances(twin: Twin, cotangent: Array, tangent: Vector | None) -> Imbalances:
    """With no `tangent`, they show only where the gradient stops being finite."""
    units = units_of(twin.wide.program)
    if tangent is None:
        ledger = Ledger(twin.perturbed_run(), twin.x, 0.0)
    else:
        ledger = Ledger(twin.perturbed_run(), tangent, 2.0**limits.SINGLE_EXPONENT)
    of_ops = ledger.backward_pass(cotangent)
    largest = max((imbalance.scale for imbalance in of_ops.values()), default=0.0)
    groups = frozenset(op for op, _ in units if op.kind != Kind.OP)
    found = Imbalances(units, of_ops, largest, groups)
    harmless = _cancelling_stops(found, ledger, cotangent)
    of_groups, reached = dict[Op, Imbalance](), set[Op]()
    for group, imbalance in _of_recorded_rules(twin, ledger, cotangent, groups):
        of_groups[group] = imbalance
        if imbalance.scale or imbalance.not_finite:
            reached.add(group)
    idle = groups - reached | _with_inputs_off_the_path(twin.wide.program, groups)
    return replace(found, of=of_ops | of_groups, idle=idle, harmless=harmless)


def _with_inputs_off_the_path(program: Program, groups: frozenset[Op]) -> set[Op]:
    """An input that leads to no output has no tangent, so a gradient for it shows no imbalance.

    That is how a rule injects the gradient of a side loss.
    """
    on_the_path = {k for op in program.forward for k in op.outputs}.union(program.leaves)
    rules = (op for op in walk(program.body) if op.input_cotangents)
    injecting = {
        rule.rule_of
        for rule in rules
        if not on_the_path.issuperset(program.floats(k for k, _ in rule.input_cotangents))
    }
    return {group for group in groups if not injecting.isdisjoint(group.outputs)}


def _of_recorded_rules(
    twin: Twin, ledger: Ledger, cotangent: Array, groups: frozenset[Op]
) -> list[tuple[Op, Imbalance]]:
    """The ledger runs only built-in rules. A custom rule's cotangents come from its recording."""
    program, wide = twin.wide.program, twin.wide
    forward = set(program.forward)
    rules = [op for op in walk(program.body) if op.output_cotangents]
    if not (rules := [rule for rule in rules if forward.isdisjoint(flatten([rule]))]):
        return []
    wanted = (k for rule in rules for _, k in rule.output_cotangents + rule.input_cotangents)
    try:
        values = twin.backward_values(cotangent, wanted)
    except wide.kernels.cannot_run():
        return []
    owners, found = {k: group for group in groups for k in group.outputs}, []
    for rule in rules:
        if rule.rule_of is not None and (owner := owners.get(rule.rule_of)) is not None:
            of_outputs, of_inputs = (
                [(k, values[c]) for k, c in side if k in program.varying]
                for side in (rule.output_cotangents, rule.input_cotangents)
            )
            eps = max(map(wide.eps_of, flatten([rule, owner])))
            found.append((owner, ledger.imbalance(of_outputs, of_inputs, eps)))
    return found


def _cancelling_stops(found: Imbalances, ledger: Ledger, cotangent: Array) -> frozenset[Op]:
    """Stops that undo each other, as around a maximum that is subtracted and added back."""
    stops = [op for op, _ in found.units if op.has(Trait.STOPS)]
    if sum(map(found.is_significant, stops)) < 2:
        return frozenset()
    of = ledger.backward_pass(cotangent, through_stops=False)
    reached = sorted((stop for stop in stops if stop in of), key=lambda stop: abs(of[stop].size))

    def cancel(some: Sequence[Op]) -> bool:
        return not sum((of[stop] for stop in some), Imbalance()).is_significant

    if cancel(reached):
        return frozenset(stops)
    pairs = itertools.pairwise(stop for stop in reached if of[stop].is_significant)
    return frozenset().union(*filter(cancel, pairs))


def balanced_tangent(
    analytic: AnalyticDerivative, still: Flags, rng: np.random.Generator
) -> Vector:
    """A random tangent in which the tensors have similar shares, as far as float64 allows."""
    sizes, scales = analytic.sensitivities, analytic.scales
    least = max(sizes.values()) / limits.LEDGER_SPREAD
    factors = {b: power_of_two(least / size) if size > least else 1.0 for b, size in sizes.items()}
    return scales.along(scales.random(rng, still=still), factors).tangent


def units_of(program: Program) -> list[tuple[Op, Op]]:
    """The ops that have a rule of their own, in order, each with the op to blame for it.

    An op inside a custom gradient counts only if its result is used outside it. That happens in a
    higher derivative, to what the rule saves. The custom gradient is then blamed for that op, and
    also for the ops of a rule that is itself differentiated.
    """
    forward, found = set(program.forward), list[tuple[Op, Op]]()
    readers: dict[int, list[Op]] = {}
    for op in program.forward:
        for k in op.inputs:
            readers.setdefault(k, []).append(op)

    def visit(ops: tuple[Op, ...], owner: Op | None) -> None:
        for op in ops:
            inside = [inner for inner in flatten([op]) if inner in forward]
            if inside and op.kind == Kind.RULE and op.body:
                visit(op.body, program.owners.get(op.rule_of, owner))
            elif inside:
                found.append((op, owner or op if op.kind == Kind.OP else op))
            if inside and op.kind == Kind.CUSTOM_GRADIENT and op.body:
                made = (k for inner in inside for k in inner.outputs if k not in op.outputs)
                own = set(inside)
                saved = [k for k in made if not own.issuperset(readers.get(k, ()))]
                found.extend((inner, op) for inner in ancestors(inside, saved))

    visit(program.body, None)
    return found
