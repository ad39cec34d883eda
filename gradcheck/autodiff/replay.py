"""Replays a proved recording in float64, pinned to the activations that were recorded.

Each op is run on the moved inputs, and a constant is added: its recorded output, less its float64
output at the recorded inputs. The replay so passes exactly through the real run, on the same side
of every kink, and is free of float32 rounding around it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck import clock
from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.failures import OUTSIDE_DOMAIN, lacks_kernel
from gradcheck.autodiff.holding import Holder
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.private import binary_op, eager_tensor
from gradcheck.autodiff.proof import Proof
from gradcheck.autodiff.rerun import Rerun
from gradcheck.autodiff.sealed import magnified
from gradcheck.autodiff.stacking import Moved, Stack, run_stacked
from gradcheck.autodiff.trace import Step
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array, Layout, epsilon, extreme, peak, widen
from gradcheck.numerics.problem import Side

WIDER = {
    tf.float16: tf.float64,
    tf.bfloat16: tf.float64,
    tf.float32: tf.float64,
    tf.complex64: tf.complex128,
}


def wide(tensor: Any) -> Any:
    if tensor.dtype not in WIDER:
        return tensor
    if (values := to_numpy(tensor)).size > limits.OP_OVERHEAD:  # a kernel spares two copies
        return tf.cast(tensor, WIDER[tensor.dtype])
    return eager_tensor(widen(values))


class Node:
    """One step of the replay."""

    def __init__(
        self, step: Step, in_custom_rule: bool, copies: dict[int, Any], keep: bool
    ) -> None:
        """All nodes share the float64 `copies`. With `keep`, those and the pins outlast a run."""
        self.step, self.in_custom_rule = step, in_custom_rule
        self._copies, self._keep = copies, keep
        self.run = step.retyped(WIDER) if step.repeatable else None  # None once it proves sealed
        narrow = any(t.dtype in WIDER for t in (*step.inputs, *step.outputs))
        # Some pooling has no float64 kernel, which a small replay can afford to find out first.
        tried = keep and step.name in op_kinds.KINKED
        self._exact = not narrow or (step.name in op_kinds.EXACT and not tried)
        if self.run is None and not narrow:  # it is in float64 already
            self.run = step.body or step.run
        self._pins: list[Any] | None = None

    def _wide(self, tensor: Any) -> Any:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = wide(tensor)
        return self._copies[id(tensor)]

    def recorded(self, position: int) -> Any:
        return self._wide(self.step.inputs[position])

    def pins(self) -> list[Any] | None:
        """What to add to each output, or None if the op has no float64 arithmetic."""
        if self.run is None or self._exact or self._pins is not None:
            return self.run and (self._pins or [None] * len(self.step.outputs))
        try:
            exact = self.run(*map(self.recorded, range(len(self.step.inputs))))
        except tf.errors.OpError:  # no kernel
            exact = []
        pairs = zip(self.step.outputs, exact, strict=False)
        pins = [_pin(y, self._wide(y), found, self.step.inputs) for y, found in pairs]
        if not pins or any(pin is False for pin in pins):
            self.run = None
            return None
        self._exact, self._pins = all(pin is None for pin in pins), pins if self._keep else None
        return pins

    def replay(
        self, given: list[Moved | None], count: int, rng: np.random.Generator
    ) -> list[Moved]:
        """The outputs at each step. `given` has None for the inputs that stay."""
        if (pins := self.pins()) is not None and self.run is not None:
            if self._keep and count > 2:
                stack = run_stacked(self.step, self.run, given, self.recorded)
                if stack is not None:
                    return [stack]
            columns = [moved or [self.recorded(k)] * count for k, moved in enumerate(given)]
            try:
                rows = [self.run(*inputs) for inputs in zip(*columns, strict=True)]
            except tf.errors.OpError as error:
                if not lacks_kernel(error):
                    raise
                self.run = None
            else:
                return list(map(_pinned, zip(*rows, strict=True), pins))
        pairs = [[m and m[k : k + 2] for m in given] for k in range(0, count, 2)]
        rows = [magnified(self.step, pair, rng) for pair in pairs]
        return [list(itertools.chain(*values))[:count] for values in zip(*rows, strict=True)]


def _pinned(values: Sequence[Any], pin: Any) -> Moved:
    if pin is None:
        return list(values)
    add = binary_op("AddV2", pin.dtype)
    return [add(value, pin)[0] for value in values]


def _pin(recorded: Any, values: Any, exact: Any, inputs: list[Any]) -> Any:
    """None where there is nothing to add, and False where the op computes something else."""
    if exact.dtype != WIDER.get(recorded.dtype, recorded.dtype) or exact.shape != recorded.shape:
        return False
    if not is_differentiable(recorded.dtype):
        return None if np.array_equal(recorded, exact) else False
    (pin,) = binary_op("Sub", exact.dtype)(values, exact)
    if not (largest := extreme(to_numpy(pin))):
        return None
    if not np.isfinite(largest):  # an overflow stays one, whatever is added to it
        pin, values, exact = map(to_numpy, (pin, values, exact))
        pin = np.where(np.isfinite(pin), pin, np.where(np.isfinite(exact), values, 0))
        pin, largest = eager_tensor(pin), peak(pin)
    rounding = min(limits.OTHER_ARITHMETIC * epsilon(recorded.dtype.as_numpy_dtype), 1 / 4)
    # After a cancellation, as in the mean of centred values, it rounds at the scale of its inputs.
    scales = (peak(to_numpy(t)) for t in (recorded, *inputs) if is_differentiable(t.dtype))
    return pin if any(largest <= rounding * scale for scale in scales) else False


def flatten(steps: Sequence[Step], in_rule: bool = False) -> Iterator[tuple[Step, bool]]:
    """The steps to run, each with whether it lies in a body that has its own gradient."""
    for step in steps:
        yield from flatten(step.children, True) if step.children else [(step, in_rule)]


class Replay:
    eps = EPS64

    def __init__(
        self,
        proof: Proof,
        inputs: Layout,
        outputs: Layout,
        largest_rounding: float,
        compiled: bool = False,
    ) -> None:
        """`compiled` says that the function under test runs under XLA, unlike its recording."""
        self.recording, self.inputs = proof.recording, inputs
        self.largest_rounding = largest_rounding
        steps = list(flatten(proof.steps))
        sizes = [t.shape.num_elements() for step, _ in steps for t in step.outputs]
        self._largest = max([*sizes, *(block.size for block in inputs.blocks), 1])
        self.costly = sum(sizes) + limits.OP_OVERHEAD * len(steps) > limits.COSTLY_WORK
        self._copies, self._keep = dict[int, Any](), sum(sizes) + inputs.size <= limits.LARGEST_KEPT
        self.nodes = [Node(step, in_rule, self._copies, self._keep) for step, in_rule in steps]
        for node in self.nodes if compiled else ():  # XLA ranks ties otherwise: -0 below 0
            node.in_custom_rule |= node.step.name == op_kinds.SORT
        for node in self.nodes if self._keep else ():
            node.pins()
        self._last_use = {id(t): n for n in self.nodes for t in n.step.inputs}
        self._last_use |= dict.fromkeys(map(id, self.recording.outputs))  # type: ignore[arg-type]
        self._outputs = Layout(
            (b.name, b.shape, np.complex128 if b.width == 2 else np.float64) for b in outputs.blocks
        )
        self._recorded = self._outputs.pack([widen(to_numpy(t)) for t in self.recording.outputs])
        self.level, self._rng = self._outputs.magnitudes(self._recorded), np.random.default_rng(0)
        for block, tensor in zip(outputs.blocks, self.recording.outputs, strict=True):
            self.level[block.span] *= id(tensor) in self.recording.varying  # a constant is exact

    @property
    def blurred(self) -> bool:
        """Known for certain only once each op has been tried in float64, as a first run does."""
        return any(node.run is None for node in self.nodes)

    def held(self, side: Side) -> HeldReplay:
        return HeldReplay(self, side)

    def changes(self, vector: Array, steps: Sequence[float], holder: Holder | None = None) -> Array:
        rows = np.zeros((len(steps), self.level.size))
        batch = 2 * max(limits.LARGEST_KEPT // self._largest, 1)  # a step stays with its mirror
        for start in range(0, len(steps), batch):
            span = slice(start, start + batch)
            self._fill(rows[span], vector[span] if vector.ndim > 1 else vector, steps[span], holder)
        return rows

    def _fill(
        self, rows: Array, vector: Array, steps: Sequence[float], holder: Holder | None
    ) -> None:
        try:
            moved = self.follow(vector, steps, holder)
        except OUTSIDE_DOMAIN:  # at one step at least
            rows[...] = np.nan
            for k in range(len(steps)) if len(steps) > 1 else ():
                rows[k] = 0
                own = vector[k] if vector.ndim > 1 else vector
                self._fill(rows[k : k + 1], own, steps[k : k + 1], holder)
            return
        for block, tensor in zip(self._outputs.blocks, self.recording.outputs, strict=True):
            if isinstance(values := moved(tensor), Stack):
                table = np.ascontiguousarray(values.array).reshape(len(rows), -1).view(np.float64)
                rows[:, block.span] = table - self._recorded[block.span]
                continue
            for row, value in zip(rows, values or (), strict=False):
                flat = np.ravel(to_numpy(value)).view(np.float64)
                fits = flat.size == block.size
                row[block.span] = flat - self._recorded[block.span] if fits else np.nan

    def follow(
        self,
        vector: Array,
        steps: Sequence[float],
        holder: Holder | None = None,
        seen: Callable[[Any, Moved], None] | None = None,
    ) -> Callable[[Any], Moved | None]:
        """Runs all `steps` side by side. Returns how to look up an output's values at them.

        Any other tensor is dropped after its last use, so `seen` is shown each as it is made.
        """
        values: dict[int, Moved | None] = {}

        def moved(tensor: Any) -> Moved | None:
            if id(tensor) not in values and (origin := self.recording.origins.get(id(tensor))):
                values[id(tensor)] = self._moved_leaf(*origin, vector, steps)
            return values.get(id(tensor))

        for node in self.nodes:
            given = [moved(tensor) for tensor in node.step.inputs]
            if any(given):
                clock.tick()
                found = node.replay(given, len(steps), self._rng)
                found = holder.hold(node, given, found) if holder else found
                for tensor, each in zip(node.step.outputs, found, strict=True):
                    values[id(tensor)] = each if id(tensor) in self._last_use else None
                    if seen is not None:
                        seen(tensor, each)
            for tensor in node.step.inputs:
                if self._last_use[id(tensor)] is node:
                    values.pop(id(tensor), None)
                    if not self._keep:
                        self._copies.pop(id(tensor), None)
        return moved

    def _moved_leaf(
        self, position: int, tensor: Any, vector: Array, steps: Sequence[float]
    ) -> Moved | None:
        block = self.inputs.blocks[position]
        if not (part := vector[..., block.span]).any():
            return None
        base, change = to_numpy(tensor), part.astype(np.float64)
        change = change.view(np.complex128) if block.width == 2 else change
        changes = np.broadcast_to(change, (len(steps), base.size)).reshape(-1, *block.shape)
        moved = changes * np.reshape(steps, (-1, *[1] * base.ndim))
        moved += base
        return Stack(moved)

    @cached_property
    def _rerun(self) -> Rerun:
        sources = [tensor for _, tensor in self.recording.origins.values()]
        return Rerun([node.step for node in self.nodes], sources, self.recording.outputs)

    def in_own_types(self, point: Sequence[Array]) -> list[Any]:
        """The outputs as the function itself would compute them, with no float64 and no pins."""
        clock.tick()
        leaves = list(map(eager_tensor, point))
        return self._rerun([leaves[k] for k, _ in self.recording.origins.values()])

    def gradients(self, upstream: Sequence[Any], point: Sequence[Array] | None = None) -> list[Any]:
        """A second opinion: TensorFlow's rules for the recorded ops, and no other rule or stop."""
        origins = list(self.recording.origins.values())
        sources = [tensor if point is None else eager_tensor(point[k]) for k, tensor in origins]
        values = dict(zip(self.recording.origins, sources, strict=True))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            for step in (node.step for node in self.nodes):
                given = [values.get(id(tensor), tensor) for tensor in step.inputs]
                found = given if step.name in op_kinds.STOP_GRADIENTS else step.run(*given)
                values.update(zip(map(id, step.outputs), found, strict=True))
            outputs = [tf.identity(values.get(id(t), t)) for t in self.recording.outputs]
        totals: list[Any] = [None] * len(self.inputs.blocks)
        for (k, _), part in zip(
            origins, tape.gradient(outputs, sources, list(upstream)), strict=True
        ):
            if part is not None:
                part = tf.convert_to_tensor(part)
                totals[k] = part if totals[k] is None else totals[k] + part
        return totals


class HeldReplay(Holder):
    def __init__(self, replay: Replay, side: Side) -> None:
        super().__init__(side)
        self._replay, self.level, self.eps = replay, replay.level, replay.eps
        self.largest_rounding, self.costly = replay.largest_rounding, replay.costly
        self.has_kinks = any(self.can_hold(node.step) for node in replay.nodes)

    @property
    def blurred(self) -> bool:
        return self._replay.blurred

    def changes(self, vector: Array, steps: Sequence[float]) -> Array:
        if len(steps) > 1:  # a lone step only looks between those of a ladder
            self.start()
        return self._replay.changes(vector, steps, self)
