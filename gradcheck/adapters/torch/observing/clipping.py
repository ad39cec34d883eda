"""Recognises PyTorch's own clipping by the ops that it runs on `.grad`, however it was imported."""

from __future__ import annotations

import math
import sys
import traceback
from typing import Any

import torch
from torch.nn.utils import clip_grad

from gradcheck.adapters.torch.binding.tensors import tensors_in
from gradcheck.observing.events import Clipping

_MULTIPLYING = ("_foreach_mul_", "mul_")
_BOUNDS = {
    **dict.fromkeys(("clamp_", "clamp", "clip_", "clip"), ("min", "max")),
    **dict.fromkeys(("_foreach_clamp_min_", "clamp_min_"), ("min",)),
    **dict.fromkeys(("_foreach_clamp_max_", "clamp_max_"), ("max",)),
}
NAMES = frozenset([*_MULTIPLYING, *_BOUNDS])


def _running_utility() -> str | None:
    """The outermost function of `torch.nn.utils.clip_grad` on the stack."""
    name = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(clip_grad) and "clip" in frame.f_code.co_name:
            name = frame.f_code.co_name.lstrip("_")
    return name


def clipping_by(
    name: str, args: Any, kwargs: dict[str, Any]
) -> tuple[str, Clipping, tuple[float, ...], list[Any]] | None:
    """The name, kind and numbers of the clip that this call may be, and the tensors it is given."""
    utility = _running_utility()
    if name in _MULTIPLYING:
        if utility is None:
            return None
        return utility, Clipping.GLOBAL_NORM, (float(args[1]),), tensors_in(args[0])
    given = {**dict(zip(_BOUNDS[name], args[1:], strict=False)), **kwargs}
    ends = [given.get("min"), given.get("max")]
    if any(isinstance(end, torch.Tensor | list) for end in ends) or not args:
        return None
    low, high = (
        d if e is None else float(e) for e, d in zip(ends, (-math.inf, math.inf), strict=True)
    )
    return utility or name, Clipping.VALUE, (low, high), tensors_in(args[0])
