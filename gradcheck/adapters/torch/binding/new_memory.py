"""Fills the memory that a run allocates, so that a result which reads it unwritten shows that."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from gradcheck import clock
from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding import op_kinds
from gradcheck.adapters.torch.binding.memory import whole
from gradcheck.adapters.torch.binding.tensors import is_inexact, tensors_in


def filling(filler: float) -> AbstractContextManager[Any]:
    """Only floats are filled: a wild index could end the process."""

    def around(op: Any, args: Any, kwargs: Any) -> Any:
        clock.tick()
        if not isinstance(op, private.OP_TYPES):
            return op(*args, **kwargs)
        given = tensors_in((args, kwargs))
        if op_kinds.is_foreign(op) and given and all(map(private.has_memory, given)):
            with private.around_uncompiled_ops(around):  # a custom op allocates its own results
                return private.run_kernel(op, given, args, kwargs)
        name = private.signature_of(op).name
        start = len(whole(args[0])) if name == "resize_" and _holds_floats(args[0]) else 0
        result = op(*args, **kwargs)
        if (name in op_kinds.UNWRITTEN or name == "resize_") and _holds_floats(result):
            whole(result)[start:].fill_(filler)
        return result

    return private.around_uncompiled_ops(around)


def _holds_floats(tensor: torch.Tensor) -> bool:
    """Not every type of 8 bits has a NaN."""
    return private.has_memory(tensor) and is_inexact(tensor.dtype) and tensor.element_size() > 1
