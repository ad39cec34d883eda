"""Runs one op at many points in one call, since a launch costs more than a small op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradcheck.adapters.torch import failures
from gradcheck.adapters.torch.binding.tensors import numbers_of, sharing
from gradcheck.program.kernels import Run, Stack
from gradcheck.program.program import Kind, Op
from gradcheck.program.stacking import entry_by_entry


def run_stacked(
    op: Op, run: Run, moved: Sequence[Sequence[Any] | None], still: list[Any]
) -> Stack | None:
    tags = getattr(op.attrs.get("op"), "tags", ())
    if op.kind != Kind.OP or torch.Tag.pointwise not in tags or len(op.outputs) > 1:
        return None
    if any(tensor.layout != torch.strided for tensor in still) or op.attrs["streams"]:
        return None

    def on_arrays(*arrays: Any) -> Any:
        return numbers_of(run(*map(sharing, arrays))[0])

    try:
        found = entry_by_entry(on_arrays, moved, list(map(numbers_of, still)), numbers_of)
    except failures.outside_domain():  # the run for each point says which one it was, and why
        return None
    return None if found is None else Stack(np.asarray(found), sharing)
