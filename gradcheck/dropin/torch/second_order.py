"""The gradient of a function as a function of its own, which is what `gradgradcheck` checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradcheck.adapters.torch.binding.tensors import tensors_in
from gradcheck.dropin.torch.inputs import as_tuple, bound, drawn, needing, outputs_of
from gradcheck.frameworks.op_names import op_name


def drawn_upstream(func: Any, inputs: tuple[Any, ...], with_gaps: bool) -> list[Any]:
    with bound(func, inputs) as call:
        return [u.requires_grad_() for u in drawn(needing(outputs_of(call, inputs)), with_gaps)]


def gradient_of(func: Any, given: tuple[Any, ...], count: int) -> Callable[..., Any]:
    """A function of the `count` inputs of `func`, and then of its upstream gradients."""
    needs = [tensor.requires_grad for tensor in tensors_in(given)]

    def gradient(*args: Any) -> tuple[Any, ...]:
        for tensor, needs_gradient in zip(tensors_in(args), needs, strict=True):
            if needs_gradient:
                tensor.requires_grad_()  # forward mode hands it over detached
        pairs = zip(tensors_in(args[:count]), needs, strict=False)
        sources = [tensor for tensor, needs_gradient in pairs if needs_gradient]
        outputs = needing(as_tuple(func(*args[:count])))
        found = torch.autograd.grad(
            outputs, sources, args[count:], create_graph=True, allow_unused=True
        )
        return tuple(each for each in found if each is not None)

    gradient.__name__ = op_name(func)
    return gradient
