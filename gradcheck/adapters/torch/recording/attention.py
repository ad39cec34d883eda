"""A stand-in for the fused attention kernels of a GPU, none of which takes float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

KERNELS = frozenset(f"_scaled_dot_product_{k}_attention" for k in ("efficient", "flash", "cudnn"))


def _attention(causal: bool, scale: float | None, q: Any, k: Any, v: Any, *bias: Any) -> Any:
    """Like the kernels, it sums in 32 bits at least, and gives zeros for a row of masks."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(wide).repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.to(wide) @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = sum(bias, scores)
    if causal:
        is_seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = scores.masked_fill(~is_seen, -torch.inf)
    is_masked = scores.isneginf().all(-1, keepdim=True)
    shares = scores.masked_fill(is_masked, 0).softmax(-1).masked_fill(is_masked, 0)
    return (shares @ v).to(dtype)


_attention.outputs = 1  # type: ignore[attr-defined]  # the others are for the backward kernel


def _attention_backward(causal: bool, scale: float | None, count: int, *tensors: Any) -> Any:
    *inputs, cotangent = tensors
    pullback = torch.func.vjp(functools.partial(_attention, causal, scale), *inputs)[1]
    return pullback(cotangent)[:count]


def stand_in(name: str, given: dict[str, Any]) -> tuple[Callable[..., Any], list[Any]] | None:
    """With its arguments, from the op's by name. None if the kernel draws a mask of its own."""
    if given.get("dropout_p"):
        return None
    options = [given.get("is_causal", False), given.get("scale")]
    inputs = [
        given[key] for key in ("query", "key", "value", "attn_bias") if given.get(key) is not None
    ]
    if name in KERNELS:
        return _attention, [*options, *inputs]
    count = 4 if given.get("grad_input_mask", [False])[-1] else 3
    return _attention_backward, [*options, count, *inputs, next(iter(given.values()))]
