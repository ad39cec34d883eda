"""Finds the tensor behind a loss that a training step returns as a number, or detached."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from gradcheck.adapters.torch.binding.tensors import refilled, tensors_in

_CUTS = frozenset(["detach", "__get__"])
_NUMBERS = frozenset(["item", "tolist"])
_CARRY = frozenset([
    "add", "sub", "mul", "div", "true_divide", "__radd__", "__rmul__", "neg", "stack", "cat", "sum",
    "mean", "clone", "cpu", "to", "float", "double", "reshape", "view", "squeeze", "unsqueeze",
])  # fmt: skip
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def _arithmetic(operation: Callable[[Any, Any], Any], swapped: bool) -> Any:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        tensor = operation(getattr(left, "tensor", left), getattr(right, "tensor", right))
        return Number(operation(float(left), float(right)), tensor)

    return method


class Number(float):
    """What `.item()` gave, with the tensor that the same arithmetic gives."""

    tensor: Any

    def __new__(cls, value: float, tensor: Any) -> Number:
        number = super().__new__(cls, value)
        number.tensor = tensor
        return number

    def __reduce__(self) -> Any:
        return float, (float(self),)

    __add__, __radd__ = _arithmetic(operator.add, False), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub, False), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul, False), _arithmetic(operator.mul, True)
    __truediv__ = _arithmetic(operator.truediv, False)


class Losses(torch.overrides.TorchFunctionMode):
    """Repeats the arithmetic on detached scalars with their attached originals."""

    def __init__(self) -> None:
        super().__init__()
        self.after_backward = False
        self._attached: dict[int, tuple[Any, Any]] = {}  # by the id of the detached one
        self._floats: list[Number] = []  # `float()` allows no subclass

    def behind(self, value: Any) -> Any:
        if type(value) is float:
            value = next((number for number in reversed(self._floats) if number == value), value)
        if isinstance(value, Number):
            return value.tensor
        return self._attached.get(id(value), (value, value))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _BACKWARD:  # the loss's own gradient is asked for later
            result = func(*args, **{**kwargs, "retain_graph": True})
            self.after_backward = True
            return result
        attached = self._repeated(name, func, args, kwargs)
        result = func(*args, **kwargs)
        if attached is None:
            return result
        if name == "__float__":
            self._floats.append(Number(result, attached.sum()))
        elif name in _NUMBERS and isinstance(result, float):
            return Number(result, attached.sum())
        elif isinstance(result, torch.Tensor) and not result.requires_grad:
            self._attached[id(result)] = result, attached
        return result

    def _repeated(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name in _CUTS | _NUMBERS | {"__float__"}:
            is_cut = name != "__get__" or func.__self__.__name__ == "data"
            tensor = self.behind(args[0])
            return tensor if is_cut and tensor.requires_grad and tensor.numel() == 1 else None
        if (plain := name if name.startswith("_") else name.removesuffix("_")) not in _CARRY:
            return None
        given = tensors_in(args)
        unrecorded = not torch.is_grad_enabled() and all(t.numel() == 1 for t in given)
        if not any(id(t) in self._attached or unrecorded and t.requires_grad for t in given):
            return None
        with torch.enable_grad():
            own = refilled(args, lambda tensor: self.behind(tensor).clone())
            return (func if plain == name else getattr(torch.Tensor, plain))(*own, **kwargs)
