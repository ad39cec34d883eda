"""The table in which a recorder numbers the tensors of a run."""

from __future__ import annotations

from collections.abc import Iterable

from gradcheck.numerics.layout import Array
from gradcheck.program.program import Op, Program, Tensor, Value


class Numbering:
    """A value's number is its index in `described`. Each adapter tells its own tensors apart."""

    def __init__(self) -> None:
        self.described: list[Value] = []
        self.tensors: dict[int, Tensor] = {}
        self.written: dict[int, Array] = {}
        self.leaves: dict[int, int] = {}
        self.varying: set[int] = set()
        self.data: set[int] = set()

    def program(
        self,
        ops: Iterable[Op],
        vectors: Iterable[int],
        outputs: Iterable[int],
        derivatives: Iterable[int | None],
    ) -> Program:
        ends = tuple(vectors), tuple(outputs), tuple(derivatives)
        return Program(
            tuple(ops), self.described, self.leaves, *ends, self.written, frozenset(self.data)
        )
