"""Proves that a recording is all there is to a function and its backward pass.

NumPy, Python control flow and variables that are written can all carry a value past the recorder.
That is a leak. A twin with a leak would share the tape's blind spot, and pass a wrong gradient.

So the function is recorded again, at another point and under another cotangent. It must run the
same ops on the same constants. A custom gradient or a rule that does not is made opaque, if its
results follow from its arguments alone.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import peak, widen
from gradcheck.program.kernels import Kernels, Width
from gradcheck.program.program import Kind, Op, Recording, Tensor, Trait, flatten, walk

_RANK = 8  # an integer constant with no more entries may be a shape
_LONGEST_AXIS = 1 << 23  # and the bits of a normal float32 are a larger number


@dataclass(frozen=True)
class Proof:
    """What comparing two recordings has shown."""

    opaque: frozenset[Op] = frozenset()  # the groups that are to run as a whole
    leak: Op | None = None  # the first op that takes in a value which went past the recorder
    same_path: bool = True  # the same ops ran; if not, a smaller move may take the same branches
    iterates: bool = False  # a rule ran the same ops another number of times, as a solver does

    @property
    def complete(self) -> bool:
        return self.same_path and self.leak is None

    def merged(self, other: Proof) -> Proof:
        same_path = self.same_path and other.same_path
        leak, iterates = self.leak or other.leak, self.iterates or other.iterates
        return Proof(self.opaque | other.opaque, leak, same_path, iterates)


OTHER_PATH = Proof(same_path=False)


class _OtherPathError(Exception):
    """The two recordings ran different ops."""


def compare_recordings(first: Recording, other: Recording, kernels: Kernels) -> Proof:
    """`other` need only hold its constants, and what goes in and out of groups and opaque ops."""
    matcher, programs = _Matcher(first, other, kernels), (first.program, other.program)
    results = [[*program.outputs, *program.derivatives] for program in programs]
    try:
        matcher.match(*(program.body for program in programs))
        if [k is None for k in results[0]] != [k is None for k in results[1]]:
            raise _OtherPathError
        pairs = zip(*(program.results for program in programs), strict=True)
        leaks = [matcher.leak_in(one, two, Op("output", (), ())) for one, two in pairs]
    except _OtherPathError:
        return replace(OTHER_PATH, iterates=matcher.iterates)
    return Proof(
        frozenset(matcher.opaque), next(filter(None, leaks), None), iterates=matcher.iterates
    )


class _Matcher:
    """Goes through two recordings side by side, and pairs the values of one with the other's."""

    def __init__(self, first: Recording, other: Recording, kernels: Kernels) -> None:
        self._first, self._other, self._kernels = first, other, kernels
        self._partners = dict(zip(first.program.vectors, other.program.vectors, strict=True))
        self._leaks: dict[int, Op] = {}  # by value: where the leak that it stems from came in
        self._live = _live_ops(first) | _live_ops(other)
        self.opaque: set[Op] = set()
        self.iterates = False

    def match(self, ops: Sequence[Op], others: Sequence[Op]) -> None:
        live = [[op for op in each if op in self._live] for each in (ops, others)]
        outlines = [[(s.name, len(s.inputs), len(s.outputs)) for s in each] for each in live]
        if outlines[0] != outlines[1]:
            raise _OtherPathError
        for op, other in zip(*live, strict=True):
            if op.kind == Kind.OP or not self._opens(op, other):
                self._match_whole(op, other)

    def _opens(self, op: Op, other: Op) -> bool:
        """Whether a group is to keep its body: the body matches, or the group cannot be opaque."""
        try:
            self.match(op.body, other.body)
        except _OtherPathError:
            self.iterates |= op.kind == Kind.RULE and _differ_in_repeats(op, other)
            if not op.can_be_opaque:
                raise
        else:
            inside, floats = set(walk(op.body)), self._first.program.floats
            # A result that NumPy computed looks like a constant, if both points round it alike.
            constant = (
                op.kind == Kind.CUSTOM_GRADIENT and floats(op.inputs) and not floats(op.outputs)
            )
            leaks = any(self._leaks.get(k) in inside for k in op.outputs)
            if not op.can_be_opaque or not (leaks or constant):
                return True
        for inner in walk(op.body):  # what its body saved is no longer accounted for
            for value in inner.outputs:
                self._partners.pop(value, None)
        return False

    def _match_whole(self, op: Op, other: Op) -> None:
        """Pairs the outputs of one kernel or opaque group, and hands on any leak behind it."""
        pairs = zip(op.inputs, other.inputs, strict=True)
        leak = next(filter(None, [self.leak_in(*pair, op) for pair in pairs]), None)
        if op.kind != Kind.OP:
            self.opaque.add(op)
        alike = repr(op.attrs) == repr(other.attrs)
        if not alike and repr(_without_sizes(op.attrs)) == repr(_without_sizes(other.attrs)):
            raise _OtherPathError  # a size or an index differs, which a smaller move may avoid
        opaque = op.kind != Kind.OP or op.has(Trait.OPAQUE)
        if leak is None and (
            op.has(Trait.ESCAPES) or not alike or (opaque and not self._is_pure(op, other))
        ):
            leak = op
        for value, partner in zip(op.outputs, other.outputs, strict=True):
            self._partners[value] = partner
            self._leaks.pop(value, None)
            if leak is not None:
                self._leaks[value] = leak

    def leak_in(self, value: int, partner: int, user: Op) -> Op | None:
        """Where something that this value depends on came in unrecorded, if anything did."""
        first, other = self._first.program, self._other.program
        if value in first.leaves or partner in other.leaves:
            if first.leaves.get(value) != other.leaves.get(partner):
                raise _OtherPathError
        elif value in self._partners:
            if self._partners[value] != partner:
                raise _OtherPathError
            return self._leaks.get(value)
        elif partner not in self._other.tensors or partner in other.varying:
            raise _OtherPathError
        elif not self._same(self._first.tensors[value], self._other.tensors[partner], value):
            if self._follows_a_shape(value, partner):
                return None
            one, two = first.values[value], other.values[partner]
            if not one.eps or one.shape != two.shape:
                raise _OtherPathError  # the same for an index or a mask
            return user
        return None

    def _follows_a_shape(self, value: int, partner: int) -> bool:
        """Whether a constant differs only because a shape does.

        In a mixture of experts, any move that 16 bits can make gives an expert another number of
        rows.
        """
        if self._first.program.values[value].dtype is None:
            return False
        one, two = (
            self._kernels.numbers(recording.tensors[k])
            for recording, k in ((self._first, value), (self._other, partner))
        )
        if one.shape != two.shape:
            return np.unique(np.concatenate([one.ravel(), two.ravel()])).size == 1
        sizes = np.array([one, two])
        fits = one.dtype.kind == "i" and one.size <= _RANK and (abs(sizes) < _LONGEST_AXIS).all()
        shapes = zip(self._first.program.values, self._other.program.values, strict=False)
        return bool(fits) and any(a.shape != b.shape for a, b in shapes)

    def _same(self, a: Tensor, b: Tensor, value: int) -> bool:
        if a is b:
            return True
        try:
            one, two = map(self._kernels.numbers, (a, b))
        except self._kernels.cannot_run():  # a list or a handle
            return False
        if self._first.program.values[value].dtype is None:
            return np.array_equal(one, two)
        if one.__array_interface__ == two.__array_interface__:  # both look at one frozen weight
            return True
        return one.shape == two.shape and one.tobytes() == two.tobytes()

    def _is_pure(self, op: Op, other: Op) -> bool:
        """Whether the op, run on either recording's inputs, gives that recording's outputs.

        Then it reads nothing else that moved, and can be differenced as an opaque op.
        """
        if not any(self._first.program.values[k].eps for k in op.outputs):
            return False
        run = self._kernels.prepare(op, Width.OWN)
        for recorded, tensors in ((other, self._other.tensors), (op, self._first.tensors)):
            wanted = [tensors[k] for k in recorded.outputs]
            try:
                again = functools.partial(run, *(tensors[k] for k in recorded.inputs))
                if len(found := again()) != len(wanted):
                    return False
                is_equal = all(map(self._same, found, wanted, op.outputs))
                if not is_equal and not self._differ_as_reruns_do(op, found, wanted, again):
                    return False
            except self._kernels.cannot_run():
                return False
        return True

    def _differ_as_reruns_do(
        self, op: Op, found: list[Tensor], wanted: list[Tensor], again: Callable[[], list[Tensor]]
    ) -> bool:
        """Threads that add to one entry do so in any order, and so round otherwise in each run.

        A gap counts as that only if reruns on the same inputs show it too, and it is rounding.
        """
        numbers, reruns = self._kernels.numbers, [again() for _ in range(limits.REPEATS)]
        for j, k in enumerate(op.outputs):
            if self._same(found[j], wanted[j], k):
                continue
            if not (eps := self._first.program.values[k].eps):
                return False
            first, *others = (widen(numbers(each[j])) for each in (found, wanted, *reruns))
            if any(other.shape != first.shape for other in others):
                return False
            gap, *scatter = (np.abs(other - first).max() for other in others)
            allowed = limits.DECISIVE * max(scatter)
            if not gap <= min(allowed, limits.rounding_of_a_run(eps) * peak(first)):
                return False
        return True


def _differ_in_repeats(op: Op, other: Op) -> bool:
    """Whether two runs of a rule make the same comparison a different number of times.

    Nested branches may add a test or two.
    """
    tests = [
        Counter(each.name for each in flatten(group.body) if each.has(Trait.CHOOSES))
        for group in (op, other)
    ]
    return any(abs(tests[0][name] - tests[1][name]) > 2 for name in tests[0] & tests[1])


def _without_sizes(attr: object) -> object:
    if isinstance(attr, list | tuple | dict):
        return list(map(_without_sizes, attr.values() if isinstance(attr, dict) else attr))
    return None if isinstance(attr, int) else attr


def _live_ops(recording: Recording) -> set[Op]:
    """The ops that lead to a result. A group does so through its arguments too."""
    program, live = recording.program, set[Op]()
    needed = set(program.results)

    def visit(ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            wanted = not needed.isdisjoint(op.outputs)
            count = len(live)
            visit(op.body)
            if wanted or len(live) > count:
                live.add(op)
            if wanted:
                needed.update(op.inputs)

    visit(program.body)
    return live
