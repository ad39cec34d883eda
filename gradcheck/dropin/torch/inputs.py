"""The inputs and outputs of a function, as PyTorch's checker reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradcheck.adapters.torch.binding.tensors import tensors_in
from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.errors import UsageError


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def needing(nest: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(nest) if tensor.requires_grad]


def positions(inputs: Sequence[Any]) -> list[int]:
    return [k for k, item in enumerate(inputs) if needing(item)]


def bound(func: Any, inputs: tuple[Any, ...]) -> Any:
    """Whatever runs inside leaves the function's state and the random streams as they were."""
    if not (wrt := positions(inputs)):
        raise UsageError("no tensor in `inputs` needs a gradient: set requires_grad on one")
    return bind(func, inputs, wrt=wrt, own_stream=True, framework="torch")


def outputs_of(call: Call, inputs: Sequence[Any]) -> list[Any]:
    with call.calling():
        outputs = tensors_in(as_tuple(call.fn(*inputs)))
    call.state.restore()
    return outputs


def drawn(outputs: Sequence[Any], with_gaps: bool = False) -> list[Any]:
    """An upstream gradient for each output, the same in every call."""
    generator, found = torch.Generator().manual_seed(0), []
    for y in outputs:
        pairs = torch.randn(*y.shape, 2, generator=generator, dtype=y.dtype, device="cpu")
        pairs = pairs.to(y.device)
        found.append(pairs[..., 0].detach() if with_gaps else pairs[..., 0].contiguous().clone())
    return found
