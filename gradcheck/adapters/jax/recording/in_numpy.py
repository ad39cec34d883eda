"""The commonest primitives in NumPy, since XLA compiles each one anew for each shape and type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradcheck.numerics.layout import Array

Kernel = Callable[..., Any]  # takes the inputs, and the equation's parameters by name


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda *inputs, **_: function(*inputs)


def _broadcast(x: Array, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(k, 1) for k in range(len(shape))]), shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: Array, *, new_sizes: Any, dimensions: Any, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _integer_pow(x: Array, *, y: int) -> Array:
    """By multiplying, as XLA does it. NumPy's own power of 3 is twenty times slower."""
    if y < 0:
        return np.asarray(1 / _integer_pow(x, y=-y))
    if y <= 2:
        return np.asarray(x**y)
    square = np.square(_integer_pow(x, y=y // 2))
    return np.asarray(square * x if y % 2 else square)


def _dot(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    def matrices(x: Array, summed: Any, batch: Any) -> tuple[Array, list[int]]:
        free = [k for k in range(x.ndim) if k not in (*summed, *batch)]
        sizes = [math.prod(x.shape[k] for k in axes) for axes in (batch, free, summed)]
        return x.transpose([*batch, *free, *summed]).reshape(sizes), [x.shape[k] for k in free]

    (left, rows), (right, columns) = map(matrices, (a, b), *dimension_numbers)
    batch = [a.shape[k] for k in dimension_numbers[1][0]]
    return np.reshape(left @ right.swapaxes(1, 2), [*batch, *rows, *columns])


_COMPARING = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARING |= {"gt": np.greater, "ge": np.greater_equal}
_SAME_NAME = "exp log log1p expm1 sin cos tan sinh cosh tanh sqrt abs square sign floor ceil"
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "max": np.maximum, "min": np.minimum, "pow": np.power},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "is_finite": np.isfinite,
}
# Each entry of the result follows from the same entry of each input.
ENTRYWISE: dict[str, Kernel] = {
    **{name: _plain(function) for name, function in (_ARITHMETIC | _COMPARING).items()},
    **dict.fromkeys(("copy", "stop_gradient", "convert_element_type"), _plain(np.asarray)),
    "integer_pow": _integer_pow,
    "select_n": lambda which, *cases: np.where(which, *cases[::-1]),
}
_MOVING: dict[str, Kernel] = {
    "empty": lambda shape, dtype, **_: np.zeros(shape, dtype),  # a GPU's would differ between runs
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
}
_REDUCING: dict[str, Kernel] = {
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reduce_max": lambda x, axes, **_: x.max(axes, initial=-np.inf),
    "reduce_min": lambda x, axes, **_: x.min(axes, initial=np.inf),
    "dot_general": _dot,
}


@functools.cache
def kernel_for(name: str, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Kernel | None:
    """From the types. Those of 16 bits, and arithmetic on integers, are left to XLA."""
    types = {str(dtype) for dtype in (*inputs, *outputs)}
    if name in _MOVING:
        return None if any(kind.startswith("key") for kind in types) else _MOVING[name]
    if name == "select_n" and (len(inputs) != 3 or inputs[0] != np.bool_):
        return None
    casts_up = name == "convert_element_type" and outputs[0] in (np.float32, np.float64)
    real = types <= {"float32", "float64", "bool"} and (types != {"bool"} or name in _COMPARING)
    return (ENTRYWISE | _REDUCING).get(name) if real or casts_up and inputs[0].kind != "c" else None
