"""A stand-in for the fused attention kernels of a GPU, none of which takes float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from gradcheck.adapters.torch.binding.draws import Streams

KERNELS = frozenset(f"_scaled_dot_product_{k}_attention" for k in ("efficient", "flash", "cudnn"))

# The dropout masks that forward kernels drew, by the memory and the offset of their queries.
_masks = WeakKeyDictionary[Any, dict[int, Any]]()


class _Options(NamedTuple):
    diagonal: int | None  # of a causal mask: the last key that the first query sees
    scale: float | None
    rate: float  # of dropout


def _attention(options: _Options, kept: Any, q: Any, k: Any, v: Any, *bias: Any) -> Any:
    """Like the kernels, it sums in 32 bits at least, and gives zeros for a row of masks."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(wide).repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.to(wide) @ k.mT * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    scores = sum(bias, scores)
    if options.diagonal is not None:
        is_seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores = scores.masked_fill(~is_seen.tril(options.diagonal), -torch.inf)
    is_masked = scores.isneginf().all(-1, keepdim=True)
    shares = scores.masked_fill(is_masked, 0).softmax(-1).masked_fill(is_masked, 0)
    if kept is not None:
        shares = shares * kept / (1 - options.rate)
    return (shares @ v).to(dtype)


def _attention_backward(options: _Options, count: int, kept: Any, *tensors: Any) -> Any:
    *inputs, cotangent = tensors
    pullback = torch.func.vjp(functools.partial(_attention, options, kept), *inputs)[1]
    return pullback(cotangent)[:count]


def _dropout_mask(op: Any, given: dict[str, Any]) -> Any:
    """The kernel never stores its mask. With equal scores and one-hot values, it returns it."""
    value, streams, columns = given["value"], Streams(), []
    equal = {name: torch.zeros_like(given[name]) for name in ("query", "key")}
    equal |= dict.fromkeys(given.keys() & {"attn_bias"})
    keys, width = value.shape[-2:]
    for start in range(0, keys, width):
        one_hot = torch.zeros_like(value)
        one_hot[..., start : start + width, :].diagonal(0, -2, -1).fill_(1)
        with streams.resumed():
            columns.append(op(**(given | equal | {"value": one_hot}))[0] != 0)
    return torch.cat(columns, -1)[..., :keys]


def stand_in(op: Any, name: str, given: dict[str, Any]) -> tuple[Callable[..., Any], Any] | None:
    """With its arguments, from the op's by name. None for nested tensors, or an unknown mask."""
    query, key, rate = given["query"], given["key"], given.get("dropout_p", 0.0)
    if query.is_nested or rate >= 1:
        return None
    masks = _masks.setdefault(query.untyped_storage(), {}) if rate else {}
    if rate and name in KERNELS:
        masks[query.storage_offset()] = _dropout_mask(op, given)
    if (kept := masks.get(query.storage_offset())) is None and rate:
        return None
    # Flash attention aligns a causal mask with the last key, and the others with the first.
    diagonal = key.shape[-2] - query.shape[-2] if "flash" in name else 0
    options = _Options(diagonal if given.get("is_causal") else None, given.get("scale"), rate)
    names = ("query", "key", "value", "attn_bias")
    inputs = [given[each] for each in names if given.get(each) is not None]
    if name in KERNELS:
        return _attention, [options, kept, *inputs]
    count = 4 if given.get("grad_input_mask", [False])[-1] else 3
    return _attention_backward, [options, count, kept, *inputs, next(iter(given.values()))]
