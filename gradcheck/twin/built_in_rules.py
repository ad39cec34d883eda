"""Differentiates a twin's forward ops with the framework's own rules, and passes over stops.

A tape holds every weight that it has seen, in float64, and gives all their gradients at once. So
the forward pass is cut into segments that read a few weights each, and is differentiated from the
last segment back, as under gradient checkpointing. A small program is one segment.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from gradcheck.numerics import thresholds as limits
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.program import Op, Tensor, Trait, descendants
from gradcheck.twin.primals import Plan, Primals


def built_in_gradients(
    primals: Primals, cotangents: Sequence[Tensor], positions: Collection[int]
) -> Iterator[tuple[int, Tensor | None]]:
    """The gradients of the leaves at these positions, each as soon as it is complete."""
    plan, program, kernels = primals.plan, primals.plan.wide.program, primals.plan.wide.kernels
    leaves = {k: position for k, position in program.leaves.items() if position in positions}
    moving = descendants(plan.forward.ops, leaves)
    segments = _segments([op for op in plan.forward.ops if op.outputs[0] in moving], plan)
    read = [_read_by(segment) for segment in segments]
    entering = primals.values(k for values in read for k in values if k not in plan.transient)
    # A variable that is read several times may have several values, which share its gradient.
    first_read = {leaves[k]: n for n in reversed(range(len(read))) for k in read[n] if k in leaves}
    pending, totals = dict[int, Tensor](), dict[int, Tensor]()

    def hand_on(value: int, more: Tensor | None) -> None:
        table, key = (totals, leaves[value]) if value in leaves else (pending, value)
        if more is not None and value in moving:
            table[key] = kernels.add(table[key], more) if key in table else more

    def lookup(value: int) -> Tensor:
        return entering[value] if value in entering else primals.value(value)

    for value, cotangent in zip(program.outputs, cotangents, strict=True):
        hand_on(value, cotangent)
    for position in set(positions) - first_read.keys():
        yield position, totals.pop(position, None)
    for number, segment in reversed(list(enumerate(segments))):
        ends = {k: pending.pop(k) for op in segment for k in op.outputs if k in pending}
        sources = [k for k in read[number] if k in moving and not program.values[k].is_choice]
        found = _pulled_back(plan, segment, sources, ends, lookup) if ends and sources else []
        while found:
            hand_on(*found.pop())
        for position in (position for position, first in first_read.items() if first == number):
            yield position, totals.pop(position, None)


def _segments(ops: list[Op], plan: Plan) -> list[list[Op]]:
    segments, weights, values = [list[Op]()], set[int](), plan.wide.program.values
    for op in ops:
        segments[-1].append(op)
        if op.outputs[0] in plan.transient:  # a view stays with the op that reads it
            continue
        weights.update(k for k in op.inputs if k in plan.transient)
        if sum(values[k].size for k in weights) > limits.LARGEST_KEPT_WEIGHTS:
            segments.append([])
            weights.clear()
    return list(filter(None, segments))


def _read_by(segment: list[Op]) -> list[int]:
    made = {k for op in segment for k in op.outputs}
    return list(dict.fromkeys(k for op in segment for k in op.inputs if k not in made))


def _pulled_back(
    plan: Plan,
    segment: list[Op],
    sources: list[int],
    ends: dict[int, Tensor],
    lookup: Callable[[int], Tensor],
) -> list[tuple[int, Tensor | None]]:
    """The cotangents of a segment's `sources`, from those of its `ends`."""
    interpreter = Interpreter(segment, ends)

    def apply(op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        return inputs if op.has(Trait.STOPS) else plan.wide.run(op, inputs)

    def forward(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(sources, tensors, strict=True))
        found = interpreter.run(lambda k: given[k] if k in given else lookup(k), apply)
        return [found[k] for k in ends]

    found = plan.wide.kernels.vjp(forward, list(map(lookup, sources)), list(ends.values()))
    return list(zip(sources, found, strict=True))
