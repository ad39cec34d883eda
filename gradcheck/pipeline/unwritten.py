"""Finds the results that come from memory which was allocated, and never written.

Fresh memory often holds zeros, so such a gradient can be right in every test and wrong in training.
The first real run has new memory filled with NaN. Where that gives a NaN, a run with zeros in that
memory shows whether the memory is the reason.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np

from gradcheck import counting
from gradcheck.calls.runs import Slot, gradient_slots, or_zeros
from gradcheck.counting import Stage
from gradcheck.numerics.layout import Array, is_inexact, widen
from gradcheck.pipeline.two_runs import Pair, failure_of, tally
from gradcheck.program.program import Trait
from gradcheck.results.result import Result
from gradcheck.twin.prove import Proved
from gradcheck.twin.record import RealRun

UNWRITTEN = "unwritten"
_CAUSE = UNWRITTEN, (
    "it holds memory that `empty` gave, and that nothing has written. Write every entry, or "
    "allocate zeros"
)  # fmt: skip
_LABELS = "with NaN in new memory", "with zeros there"


@counting.stage(Stage.RECORD)
def unwritten_memory(run: RealRun, proved: Proved) -> Result | None:
    """A failure, if an output or a derivative reads such memory."""
    real, program = run.problem, proved.program
    is_finite = run.derivative_is_finite and np.isfinite(real.y).all()
    is_open = (
        proved.proof.complete and program and not any(o.has(Trait.OPAQUE) for o in program.ops)
    )
    if real.defects or is_finite and is_open:  # NumPy's memory was not filled in the first run
        return None
    try:
        poisoned = _results_with(math.nan, run)
        if not any(np.isnan(widen(array)).any() for array in poisoned):
            return None
        cleared = _results_with(0.0, run)
    except real.engine.kernels.cannot_run():
        return None
    names = real.engine.function.output_names
    slots = [Slot(name, "output") for name in names]
    if real.forward_mode:
        slots += [Slot(f"tangent({name})", "output") for name in names]
    else:
        slots += gradient_slots(real.engine.leaves)
    pairs = [
        Pair(slot, np.where(np.isnan(widen(one)), one, other), other, 0.0, cause=_CAUSE)
        for slot, one, other in zip(slots, poisoned, cleared, strict=True)
        if one.shape == other.shape
    ]
    return failure_of(tally(pairs, _LABELS).findings)


def _results_with(filler: float, run: RealRun) -> list[Array]:
    real, engine = run.problem, run.problem.engine
    with engine.filling(filler), _filling_numpy(filler):
        outputs, found = engine.derivatives(real.point, real.vectors(run.vector))
    return [*outputs, *or_zeros(found, outputs if real.forward_mode else real.point)]


@contextmanager
def _filling_numpy(filler: float) -> Iterator[None]:
    """In every thread, as a callback may run in another.

    It must not be on in the first run of a rule: numba could not compile a call of the stand-in.
    """

    def filled(allocate: Any) -> Any:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            array = allocate(*args, **kwargs)
            if isinstance(array, np.ndarray) and is_inexact(array):
                array.fill(filler)
            return array

        return stand_in

    with mock.patch.multiple(np, empty=filled(np.empty), empty_like=filled(np.empty_like)):
        yield
