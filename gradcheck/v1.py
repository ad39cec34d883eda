"""Stand-ins for the gradient checkers of `tf.compat.v1.test`, in a graph with a default session."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gradcheck.checks.jacobian import max_error
from gradcheck.errors import UsageError
from gradcheck.frameworks.loading import part_of_tensorflow

__all__ = ["compute_gradient", "compute_gradient_error"]


def compute_gradient(
    x: Any,
    x_shape: Any,
    y: Any,
    y_shape: Any,
    x_init_value: Any = None,
    delta: float = 1e-3,
    init_targets: Sequence[Any] | None = None,
    extra_feed_dict: Mapping[Any, Any] | None = None,
) -> Any:
    """The autodiff and the numerical Jacobian of `y` by `x`; for a list `x`, a list of such pairs.

    Rows are inputs and columns outputs; a complex entry takes two of each. Without
    `x_init_value`, the point is drawn from [0, 1), the same on every call.
    """
    __tracebackhide__ = True
    if not 0 < delta < math.inf:
        raise UsageError(f"delta={delta!r} will not do: pass a positive step size")
    several = isinstance(x, list)
    xs, shapes = (x, x_shape) if several else ([x], [x_shape])
    values = x_init_value if several and x_init_value is not None else [x_init_value] * len(xs)
    if not len(xs) == len(shapes) == len(values):
        raise UsageError(f"x lists {len(xs)} tensors: give x_shape and x_init_value as many items")
    devices, sessions = (
        part_of_tensorflow("v1.compute_gradient", "tensorflow", name)
        for name in ("devices", "sessions")
    )
    with devices.full_float32():
        for target in init_targets or ():
            sessions.default_session().run(target)
        pairs = [
            sessions.jacobians(tensor, shape, y, y_shape, value, delta, extra_feed_dict or {})
            for tensor, shape, value in zip(xs, shapes, values, strict=True)
        ]
    return pairs if several else pairs[0]


def compute_gradient_error(
    x: Any,
    x_shape: Any,
    y: Any,
    y_shape: Any,
    x_init_value: Any = None,
    delta: float = 1e-3,
    init_targets: Sequence[Any] | None = None,
    extra_feed_dict: Mapping[Any, Any] | None = None,
) -> Any:
    """The largest difference between the Jacobians that `compute_gradient` returns."""
    __tracebackhide__ = True
    options = x_init_value, delta, init_targets, extra_feed_dict
    found = compute_gradient(x, x_shape, y, y_shape, *options)
    pairs = found if isinstance(found, list) else [found]
    return max_error([pair[0] for pair in pairs], [pair[1] for pair in pairs])
