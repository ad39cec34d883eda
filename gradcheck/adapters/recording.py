"""What the recorders of all frameworks share: how groups of ops and their rules are recorded.

A group is an op with a body: a custom gradient, a compiled function, or one run of a rule. While it
runs, the ops that the framework reports go into its body. An adapter supplies the hooks that notice
where a group begins, and the methods that number its tensors.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradcheck import clock
from gradcheck.adapters.listening import Listener
from gradcheck.calls.source_lines import is_installed
from gradcheck.frameworks.engine import Engine, Keep
from gradcheck.program.kernels import Run
from gradcheck.program.numbering import Numbering
from gradcheck.program.program import Kind, Op, Recording, RuleCall, Tensor, Trait, walk

Pairs = tuple[tuple[int, int], ...]  # values, each with the value that holds its cotangent


class Owner(NamedTuple):
    """The op that a rule belongs to, with the values that the rule's cotangents are for."""

    op: Op
    outputs: Sequence[int | None] = ()  # one for each cotangent that the rule is handed
    inputs: Sequence[int | None] = ()  # one for each that it returns


class GroupRecorder(Listener, ABC):
    """Collects the ops of a run into a tree, and turns that into a `Recording`."""

    def __init__(self, values: Numbering, with_sources: bool) -> None:
        self._numbering, self.with_sources = values, with_sources
        self.open: list[list[Op]] = [[]]  # the bodies that are being filled, the innermost last
        self.drawn = set[int](), set[int]()  # hashes of the forward and the backward pass's draws
        self.overwriter: Op | None = None
        self.backward_iterates = self.has_compiled_parts = False  # as `Recording` has them

    @abstractmethod
    def phase(self) -> int:
        """The traits that say which pass is running."""

    @abstractmethod
    def kept(self, nest: Any) -> tuple[int, ...]:
        """The values of the tensors in a nest, whose contents the recording is to hold."""

    @abstractmethod
    def paired(self, values: Sequence[int | None], cotangents: Any) -> Pairs:
        """Each of `values` that has a cotangent, with that cotangent's own value."""

    @abstractmethod
    def fingerprint(self, nest: Any) -> object:
        """Something that changes if one of these tensors is written over."""

    def run_group(
        self, op: Op, given: Any, proceed: Callable[[], Any]
    ) -> tuple[Any, Iterable[int]]:
        """Runs a group on the tensors in `given`. Returns its result, and the values in that."""
        result = proceed()
        return result, self.kept(result)

    def record_group(self, op: Op, given: Any, proceed: Callable[[], Any]) -> tuple[Any, Op]:
        """Completes `op` with its body and its outputs, and adds it. Also returns its result."""
        clock.tick()
        self.open.append(body := list[Op]())
        try:
            result, outputs = self.run_group(op, given, proceed)
        finally:
            self.open.pop()
        traits = op.traits | self.phase()
        if op.kind == Kind.CUSTOM_GRADIENT:
            traits |= Trait.CUSTOM_RULE.value
            if any(inner.kind == Kind.CUSTOM_GRADIENT for inner in body):
                traits |= Trait.HOLDS_RULES.value
        op = replace(op, outputs=tuple(outputs), body=tuple(body), traits=traits)
        self.open[-1].append(op := replace(op, layers=op.layers or self.layers))
        return result, op

    def record_rule(
        self,
        owner: Owner,
        cotangents: Any,
        backward: Callable[[], Any],
        rerun: Run | None,
        traits: int = 0,
    ) -> tuple[Any, Op]:
        """Records one run of a rule, as a group of its owner's inputs and these cotangents.

        `backward` must return tensors of its own, even where it just hands a cotangent on.
        """
        inputs = *owner.op.inputs, *self.kept(cotangents)
        rule = Op(
            owner.op.name,
            inputs,
            outputs=(),
            kind=Kind.RULE,
            traits=traits,
            rerun=rerun,
            source=owner.op.source,
            layers=owner.op.layers,
            rule_of=next(iter(owner.op.outputs), None),
            output_cotangents=self.paired(owner.outputs, cotangents),
        )
        fingerprints = [self.fingerprint(cotangents)]

        def proceed() -> Any:
            found = backward()
            fingerprints.append(self.fingerprint(cotangents))
            return found

        with self.setting("layers", owner.op.layers):
            found, rule = self.record_group(rule, cotangents, proceed)
        position = len(self.open[-1]) - 1  # pairing may record ops of its own, after the rule
        rule = replace(rule, input_cotangents=self.paired(owner.inputs, found))
        self.open[-1][position] = rule
        if fingerprints[0] != fingerprints[1]:
            self.overwriter = rule
        return found, rule

    def recording(
        self,
        vectors: Iterable[int],
        outputs: Any,
        derivatives: Iterable[Any],
        stands_in: bool,
        saw_graphs: bool,
    ) -> Recording:
        """The whole run, given its outputs and its derivatives, of which some may be None."""
        ends = self.kept(outputs), [t if t is None else self.kept([t])[0] for t in derivatives]
        program = self._numbering.program(self.open[0], vectors, *ends)
        facts = self.overwriter, self.drawn, self.backward_iterates, self.has_compiled_parts
        return Recording(program, self._numbering.tensors, stands_in, saw_graphs, *facts)


def nested_rules(
    record: Callable[..., Recording], engine: Engine, tensors: list[Tensor]
) -> list[RuleCall]:
    """`Framework.hidden_rules`, for a framework whose `record` sees every custom gradient."""
    recording, lines = (
        record(engine, tensors, [], Keep.SOURCES | Keep.OPENED),
        dict[Any, list[Op]](),
    )
    program = recording.program
    for outer in (op for op in walk(program.body) if op.has(Trait.HOLDS_RULES)):
        for op in outer.body:
            if op.kind == Kind.CUSTOM_GRADIENT and not is_installed(op.source):
                lines.setdefault((op.name, op.source), []).append(op)
    ends = (op for ops in lines.values() for op in dict.fromkeys([ops[-1], ops[0]]))
    return [recording.call_of(op) for op in ends]
