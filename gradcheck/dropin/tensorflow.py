"""What `--gradcheck-replace` puts in the place of `tf.test.compute_gradient`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradcheck.checks import jacobian
from gradcheck.checks.gradients import check
from gradcheck.dropin.namesakes import original


def compute_gradient(f: Callable[..., Any], x: Sequence[Any], delta: float | None = None) -> Any:
    """The two Jacobians, unless a check of `f` fails. The suite's own tolerance may be too wide."""
    __tracebackhide__ = True
    if not tf.executing_eagerly():  # a check cannot run inside a graph
        return original(tf.test.compute_gradient)(f, x, delta)
    jacobians = jacobian.compute_gradient(f, x)
    result = check(f, [tf.convert_to_tensor(item) for item in x], wrt=list(range(len(x))))
    if result.findings:
        result.raise_for_verdict()
    return jacobians
