"""The modes that a check runs under, whichever ones its caller has set."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.frameworks.patching import all_of, patched


class Autocast:
    """The autocasting that is on right now."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        kinds = ["cpu", *([accelerator.type] if accelerator else [])]
        self.types = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}

    def resumed(self, enabled: bool = True) -> Any:
        return all_of(torch.autocast(k, dtype, enabled) for k, dtype in self.types.items())


@contextmanager
def full_float32() -> Iterator[None]:
    """TensorFloat-32 keeps ten bits of each factor, on some GPUs."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as stack:
        # PyTorch has an older and a newer setting, and code that reads the older one raises if the
        # two disagree. To write the older one changes the newer one, so that is put back last.
        for part in (matmul, torch.backends.mkldnn.matmul, cudnn.conv, cudnn.rnn):
            stack.callback(setattr, part, "fp32_precision", part.fp32_precision)
        precision = _older_matmul_precision()
        stack.callback(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        stack.callback(private.allow_tf32_in_cudnn, _older_cudnn_setting())
        private.allow_tf32_in_cudnn(False)
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


def _older_matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the user has written only the newer setting
        return "highest"


def _older_cudnn_setting() -> bool:
    """While the newer one says "ieee", it can be read only if it is off."""
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        return True


def guarding_group_norm() -> Any:
    """In channels-last memory, the backward pass of `group_norm` on a CPU ends the process unless
    its input needs a gradient. So the input is given one, which nothing reads."""

    def around(group_norm: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        trains = any(getattr(weight, "requires_grad", False) for weight in args)
        if trains and torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_()
        return group_norm(x, *args, **kwargs)

    return patched(torch, "group_norm", around)


def for_a_check() -> Any:
    """A GPU's backward pass would run in a thread of its own, out of the recorder's sight."""
    return all_of(
        make()
        for make in (
            lambda: Autocast().resumed(enabled=False),
            lambda: torch.inference_mode(False),
            torch.enable_grad,
            lambda: torch.autograd.set_multithreading_enabled(False),
            full_float32,
        )
    )
