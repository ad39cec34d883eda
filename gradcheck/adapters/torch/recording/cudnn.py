"""Stand-ins for cuDNN's batch norm and recurrent layers.

Their forward kernels hand the backward ones a buffer of bytes, which fits only the type that it was
made in. The stand-ins need none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from gradcheck.adapters.torch import private

_CELLS = torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru  # by cuDNN's `mode`


def batch_norm_in_inference(*args: Any) -> Any:
    """cuDNN saves no statistics then, and PyTorch's own kernel may."""
    return torch.native_batch_norm(*args)[0]


def batch_norm_backward(x: Any, cotangent: Any, *rest: Any) -> Any:
    """cuDNN's `save_var` holds the inverse of the deviation, just as PyTorch's own kernel saves."""
    *tensors, epsilon = rest
    backward = torch.ops.aten.native_batch_norm_backward
    return backward(cotangent, x, *tensors, True, epsilon, [True] * 3)


class Network(NamedTuple):
    """The settings of a stack of recurrent layers with no dropout between them."""

    mode: int
    has_biases: bool
    layers: int
    is_bidirectional: bool
    batch_first: bool
    batch_sizes: tuple[int, ...]  # of a packed sequence

    @staticmethod
    def of(given: dict[str, Any]) -> Network:
        # A layer has two matrices, two biases or none, and perhaps a projection.
        sizes = given["mode"], given["weight_stride0"] >= 4, given["num_layers"]
        flags = given["bidirectional"], given["batch_first"]
        return Network(*sizes, *flags, tuple(given["batch_sizes"]))


def recurrent(network: Network, x: Any, states: list[Any], weights: list[Any]) -> Any:
    """The outputs, and the last of each state."""
    start = states if len(states) > 1 else states[0]
    options = network.has_biases, network.layers, 0.0, True, network.is_bidirectional
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
        if network.batch_sizes:
            sizes = torch.tensor(network.batch_sizes, device="cpu")
            return _CELLS[network.mode](x, sizes, start, weights, *options)
        return _CELLS[network.mode](x, start, weights, *options, network.batch_first)


def recurrent_backward(
    network: Network, inputs: list[Any], cotangents: list[Any], with_weights: bool
) -> Any:
    """`inputs` are those of `recurrent`, in a row. There is a cotangent or None for each result."""
    own, count = [private.alias(x).requires_grad_() for x in inputs], len(cotangents)
    with torch.enable_grad():
        outputs = recurrent(network, own[0], own[1:count], own[count:])
    pairs = zip(cotangents, outputs, strict=True)
    filled = [torch.zeros_like(y) if u is None else u for u, y in pairs]
    return torch.autograd.grad(outputs, own if with_weights else own[:count], filled)
