"""Hands a function its inputs, or its upstream gradients, in the layouts that programs make.

A transpose, a slice or a `cat` leaves a tensor with other strides, and the gradient of a sum is one
number with strides of zero. A kernel that takes such a tensor for contiguous reads other entries.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.copies import overlaps, plain
from gradcheck.adapters.torch.binding.memory import whole
from gradcheck.adapters.torch.binding.state import state_of
from gradcheck.adapters.torch.binding.tensors import is_inexact, numbers_of
from gradcheck.calls.situations import NotApplicableError, OverwrittenError, Setup, Situation
from gradcheck.frameworks.engine import Leaf, Pass
from gradcheck.numerics.layout import Array
from gradcheck.numerics.thresholds import MODEL_TENSORS

_OFFSET = 64  # entries. It keeps the alignment, without which a GPU's kernel may crash.


class Layout(NamedTuple):
    strides: tuple[int, ...]
    offset: int = 0

    def of(self, values: Any) -> Any:
        """A copy in this layout, amid other values: a wrong kernel must not leave its memory."""
        steps = sum((n - 1) * stride for n, stride in zip(values.shape, self.strides, strict=True))
        others = values.flatten().flip(0)
        if is_inexact(values.dtype):  # integers may be indices, and so stay in their range
            others = others + 1 + 2 * others.abs().max()
        memory = others.repeat(math.ceil((self.offset + steps + 1) / len(others)) + 1)
        copy = memory.new_empty(0).set_(
            memory.untyped_storage(), self.offset, values.shape, self.strides
        )
        copy[self._once].copy_(values[self._once])
        return copy

    @property
    def _once(self) -> tuple[slice, ...]:
        return tuple(slice(None if stride else 1) for stride in self.strides)

    def fitting(self, array: Array) -> Array:
        """The array itself, unless entries of this layout share memory, and so their value."""
        return (
            array if all(self.strides) else np.broadcast_to(array[self._once], array.shape).copy()
        )


def layouts_of(shape: Sequence[int]) -> dict[str, Layout]:
    """By name, those that differ for a tensor of this shape."""
    axes, last = list(range(len(shape))), len(shape) - 1

    def stored(order: Sequence[int], width: int = 1, step: int = 1) -> Layout:
        """`order` lists the axes from the outermost. Rows take `width` times their own room."""
        strides = dict[int, int]()
        for axis in reversed(order):
            strides[axis], step = step, step * shape[axis] * (width if axis == last else 1)
        return Layout(tuple(strides[axis] for axis in axes))

    def expanded(along: Sequence[int]) -> Layout:
        single = [1 if axis in along else n for axis, n in enumerate(shape)]
        shares = (axis in along and shape[axis] > 1 for axis in axes)
        return Layout(tuple(0 if s else math.prod(single[k + 1 :]) for k, s in enumerate(shares)))

    named = {
        "contiguous": stored(axes),
        "at an offset": stored(axes)._replace(offset=_OFFSET),
        "transposed": stored([*axes[:-2], *axes[-2:][::-1]]),
        "transposed in its heads": stored([*axes[:-3], *axes[-3:-1][::-1], *axes[-1:]]),
        "channels-last": stored([*axes[:1], *axes[2:], *axes[1:2]]),
        "sliced from wider rows": stored(axes, width=2),
        "sliced with a step": stored(axes, step=2),
        "expanded along its first axis": expanded([0]),
        "expanded along its last axis": expanded([last]),
        "expanded from one number": expanded(axes),
    }
    distinct = dict[Any, str]()
    for name, (strides, offset) in named.items() if math.prod(shape) else ():
        distinct.setdefault(
            (offset, *(s for s, n in zip(strides, shape, strict=True) if n > 1)), name
        )
    return {name: named[name] for name in distinct.values()}


def _in_turn(shapes: dict[Any, Sequence[int]]) -> Iterator[tuple[str, dict[Any, Layout]]]:
    """Each layout for each tensor alone, as two tensors in one layout may hide a mistake.

    Of many tensors, every other one gets it at a time.
    """
    layouts = {key: layouts_of(shape) for key, shape in shapes.items()}
    keys = list(layouts)
    for group in [keys[::2], keys[1::2]] if len(keys) > MODEL_TENSORS else [[key] for key in keys]:
        for name in dict.fromkeys(name for key in group for name in layouts[key]):
            yield name, {key: layouts[key][name] for key in group if name in layouts[key]}


class _LaidOut(torch.autograd.Function):
    """Each entry keeps a gradient of its own, even where they share memory."""

    @staticmethod
    def forward(ctx: Any, values: Any, layout: Layout) -> Any:
        return layout.of(values)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None


def of_inputs(setup: Setup) -> Iterator[Situation]:
    call = setup.call
    if state_of(call).has_drawn:
        raise NotApplicableError("which entry gets which random number depends on the strides")
    held = {path: item for path, item in call.given.tensors.items() if private.has_memory(item[1])}
    for name, chosen in _in_turn({path: tensor.shape for path, (_, tensor) in held.items()}):
        leaves = {leaf: chosen[p] for p in chosen if (leaf := held[p][0]) in call.leaves and leaf}
        fixed = {
            p: own for p, own in chosen.items() if held[p][0] not in leaves and all(own.strides)
        }
        if name == "contiguous" and all(held[path][1].is_contiguous() for path in chosen):
            continue
        if leaves or fixed:
            yield _with_inputs(setup, leaves, fixed, f"'{next(iter(chosen))}' {name}")


def _with_inputs(
    setup: Setup, leaves: dict[Leaf, Layout], fixed: dict[str, Layout], how: str
) -> Situation:
    call = setup.call

    def forward(sources: Sequence[Any]) -> list[Any]:
        own = dict(zip(call.leaves, sources, strict=True))
        handed = {leaf: _LaidOut.apply(own[leaf], layout) for leaf, layout in leaves.items()}
        others = {p: each.of(plain(call.given.tensors[p][1]).detach()) for p, each in fixed.items()}
        shared = [tensor for tensor in handed.values() if overlaps(tensor)]
        before = _contents(shared)
        with call.given.replaced(others), setup.unless_refused(f"it refuses {how}"):
            outputs = call.handing(handed)(sources)
        if _contents(shared) != before:
            raise NotApplicableError("it writes to an input, so that input cannot be expanded")
        return outputs

    pairs = zip(call.leaves, setup.point, strict=True)
    point = [leaves[leaf].fitting(x) if leaf in leaves else x for leaf, x in pairs]
    return _situation(setup, partial(setup.vjp, forward), point, setup.cotangents, how)


def of_upstream(setup: Setup) -> Iterator[Situation]:
    for name, chosen in _in_turn(dict(enumerate(y.shape for y in setup.call.outputs))):
        if name != "contiguous":
            yield _with_upstream(setup, chosen, name)


def like_the_outputs(setup: Setup) -> Iterator[Situation]:
    """That is how most ops hand a gradient back. A kernel then finds it needs no copy."""
    if chosen := {k: Layout(own) for k, own in state_of(setup.call).output_strides.items()}:
        yield _with_upstream(setup, chosen, "in the strides of that output")


def _with_upstream(setup: Setup, chosen: dict[int, Layout], name: str) -> Situation:
    def differentiate(sources: list[Any], vectors: list[Any]) -> Pass:
        handed = list[tuple[Any, list[bytes]]]()

        def lay_out(layout: Layout, gradient: Any) -> Any:
            handed.append((tensor := layout.of(gradient), _contents([tensor])))
            return tensor

        def forward(own: Sequence[Any]) -> list[Any]:
            outputs = [plain(y).clone() for y in setup.call(own)]
            for k, layout in chosen.items():
                if outputs[k].requires_grad:
                    outputs[k].register_hook(partial(lay_out, layout))
            return outputs

        found = setup.vjp(forward, sources, vectors)
        if any(_contents([tensor]) != before for tensor, before in handed):
            raise OverwrittenError
        return found

    cotangents = [
        chosen[k].fitting(u) if k in chosen else u for k, u in enumerate(setup.cotangents)
    ]
    how = f"the upstream gradient of '{setup.call.output_names[next(iter(chosen))]}' {name}"
    return _situation(setup, differentiate, setup.point, cotangents, how)


def _situation(
    setup: Setup, differentiate: Any, point: Sequence[Array], cotangents: Sequence[Array], how: str
) -> Situation:
    pairs = zip([*point, *cotangents], [*setup.point, *setup.cotangents], strict=True)
    if all(own is usual for own, usual in pairs):
        return setup.like_plain(differentiate, f"with {how}")
    situation = setup.like_plain_at(differentiate, point, cotangents, f"with {how}")
    return replace(situation, is_contrived=True)


def _contents(tensors: list[Any]) -> list[bytes]:
    return [numbers_of(whole(private.untracked(tensor))).tobytes() for tensor in tensors]
