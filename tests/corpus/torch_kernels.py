"""Custom functions for the tests of PyTorch, some of which reach memory as a Triton kernel does."""

import ctypes

import numpy as np
import pytest
import torch

from inputs import normal

RIGHT_AND_WRONG = pytest.mark.parametrize(
    "is_right, verdict", [(True, "pass"), (False, "fail")], ids=["right", "wrong"]
)
NEEDS_TORCHSCRIPT = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this release of PyTorch has no TorchScript"
)


def tensor(*shape, dtype="float32", seed=0):
    return torch.tensor(normal(*shape, seed=seed)).to(getattr(torch, dtype))


def at_pointer(tensor):
    """The memory of a contiguous float32 tensor. No op shows that it is read or written."""
    if not tensor.is_cpu:
        pytest.skip("it reads a tensor's memory on the host")
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(memory).reshape(tensor.shape)


def function_of(forward, backward, name="Rule"):
    """`backward` takes the context, the upstream gradient and the inputs."""

    def saving(context, *inputs):
        context.save_for_backward(*inputs)
        return forward(*inputs)

    def rule(context, dy):
        return backward(context, dy, *context.saved_tensors)

    methods = {"forward": staticmethod(saving), "backward": staticmethod(rule)}
    return type(name, (torch.autograd.Function,), methods).apply
