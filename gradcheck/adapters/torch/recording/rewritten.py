"""Stand-ins for the ops that work on one layout alone, or have no float64 kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding import op_kinds
from gradcheck.adapters.torch.recording import attention, cudnn

aten = torch.ops.aten


class Kernel(NamedTuple):
    """What gives an op's results in a replay."""

    run: Callable[..., Any]
    args: Any
    kwargs: Any = None
    results: int | None = None  # it gives only the first so many. The others are scratch space.


def _lstm(
    x: Any, w_x: Any, w_h: Any, b_x: Any, b_h: Any, h: Any, c: Any, reverse: bool, biased: bool
) -> tuple[Any, Any, Any]:
    """One layer, in one direction, with time on the first axis."""
    gates, states = x @ w_x.T + (b_x + b_h if biased else 0), []
    for row in gates.unbind()[:: -1 if reverse else 1]:
        admit, keep, new, show = (row + h @ w_h.T).chunk(4, -1)
        c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
        states.append(h := show.sigmoid() * c.tanh())
    return torch.stack(states[:: -1 if reverse else 1]), h, c


def _lstm_backward(given: list[Any], cotangents: list[Any], reverse: bool, biased: bool) -> Any:
    outputs, pullback = torch.func.vjp(
        functools.partial(_lstm, reverse=reverse, biased=biased), *given
    )[:2]
    pairs = zip(cotangents, outputs, strict=True)
    found = pullback(
        tuple(torch.zeros_like(y) if u is None else u.reshape(y.shape) for u, y in pairs)
    )
    if biased:
        return found
    return *found[:3], *[found[1].new_zeros(len(found[1]))] * 2, *found[5:]


def _unscale(gradients: list[Any], found_infinite: Any, factor: Any) -> list[Any]:
    broken = any(not gradient.isfinite().all() for gradient in gradients)
    return [*(g * factor.reshape(()) for g in gradients), found_infinite.clamp(min=broken)]


def _softmax(op: Any, x: Any, axis: int) -> Any:
    return op(x.to(torch.promote_types(x.dtype, torch.float32)), axis, False)


def _dropout(dtype: torch.dtype, x: Any, rate: float) -> tuple[Any, Any]:
    """A GPU draws another mask for another type, so this draws it for the real one."""
    mask = torch.native_dropout(private.alias(x).to(dtype), rate, True)[1]
    return x * mask / (1 - rate if rate < 1 else 1), mask


def _reshape(x: Any, shape: list[int]) -> Any:
    return x.reshape(shape)


def _contiguous(op: Any, *args: Any) -> Any:
    return op(*(a.contiguous() if isinstance(a, torch.Tensor) else a for a in args))


def _of_cudnn(name: str, args: Any, given: dict[str, Any]) -> Kernel | None:
    if name == "cudnn_batch_norm" and given["training"]:
        return Kernel(aten.native_batch_norm.default, args, results=3)
    if name == "cudnn_batch_norm":
        return Kernel(cudnn.batch_norm_in_inference, args, results=1)
    if name == "cudnn_batch_norm_backward":
        return Kernel(cudnn.batch_norm_backward, args[:8])
    if name.removesuffix("_backward") != "_cudnn_rnn":
        return None
    if given["train"] and given["dropout"] and given["num_layers"] > 1:  # its masks stay hidden
        return None
    network, x, weights = cudnn.Network.of(given), given["input"], list(given["weight"])
    states = [given[key] for key in ("hx", "cx") if given[key] is not None]
    if name == "_cudnn_rnn":
        return Kernel(cudnn.recurrent, (network, x, states, weights), results=1 + len(states))
    cotangents = [given[key] for key in ("grad_output", "grad_hy", "grad_cy")][: 1 + len(states)]
    own = network, [x, *states, *weights], cotangents, given["output_mask"][3]
    return Kernel(cudnn.recurrent_backward, own)


def rewritten(op: Any, args: Any, kwargs: Any) -> Kernel:
    signature = private.signature_of(op)
    if (name := signature.name) in op_kinds.RESHAPES and op is not aten.view.dtype:
        return Kernel(_reshape, args[:2])
    if name.startswith("native_group_norm"):  # it takes all its tensors to have one layout
        return Kernel(_contiguous, (op, *args))
    if name == "mkldnn_rnn_layer":
        return Kernel(_lstm, (*args[:8], args[12]), results=3)
    if name == "mkldnn_rnn_layer_backward":
        return Kernel(_lstm_backward, (list(args[:7]), list(args[10:13]), args[13], args[17]))
    if name == "native_dropout" and args[2] is not False:
        return Kernel(functools.partial(_dropout, args[0].dtype), args[:2])
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return Kernel(_unscale, args)
    if name in ("_softmax", "_log_softmax") and args[2]:  # from 16 bits to 32, on a GPU
        return Kernel(_softmax, (op, *args[:2]))
    is_attention = name.removesuffix("_backward") in attention.KERNELS
    if not is_attention and "cudnn" not in name:
        return Kernel(op, args, kwargs)
    given = dict(zip(signature.arguments, args, strict=False)) | kwargs
    if is_attention and (found := attention.stand_in(op, name, given)) is not None:
        return Kernel(*found, results=1 if name in attention.KERNELS else None)
    return _of_cudnn(name, args, given) or Kernel(op, args, kwargs)
