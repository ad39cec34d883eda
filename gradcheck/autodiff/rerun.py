"""Runs recorded steps again as they are. The Python around an op costs far more than a small op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.private import eager_tensor
from gradcheck.autodiff.trace import Step, recording

Pull = Callable[[Sequence[Any]], list[Any]]


class Rerun:
    """`results` as a function of `sources`, through `steps`."""

    def __init__(self, steps: list[Step], sources: Sequence[Any], results: Sequence[Any]) -> None:
        self._steps, self._sources, self._results = steps, sources, results
        self._last_use: dict[int, Step | None] = {id(t): s for s in steps for t in s.inputs}
        self._last_use |= dict.fromkeys(map(id, results))

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        values = dict(zip(map(id, self._sources), tensors, strict=True))
        for step in self._steps:
            found = (step.body or step.run)(*[values.get(id(t), t) for t in step.inputs])
            values.update(zip(map(id, step.outputs), found, strict=True))
            for key in map(id, step.inputs):
                if self._last_use[key] is step:
                    values.pop(key, None)
        return [values.get(id(tensor), tensor) for tensor in self._results]


def recorded_pull(pull: Pull, upstream: Sequence[Any]) -> tuple[list[Any], Pull]:
    """Pulls once through TensorFlow's own rules. Also returns the fastest way to pull again."""
    with recording() as everything:
        gradients = pull(upstream)
    varying, steps = set(map(id, upstream)), []
    for step in everything:
        reads = step.name not in op_kinds.READ_NO_VALUES
        if reads and not varying.isdisjoint(map(id, step.inputs)):
            varying.update(map(id, step.outputs))
            steps.append(step)
    # A rule could branch on a flag or an index, and Python's choice would not be recorded.
    if not all(s.repeatable and all(is_differentiable(t.dtype) for t in s.outputs) for s in steps):
        return gradients, pull
    rerun = Rerun(steps, upstream, gradients)
    try:  # whatever went past the recorder stays behind when the upstream gradient is zero
        left = rerun([eager_tensor(np.zeros_like(to_numpy(u))) for u in upstream])
    except tf.errors.OpError:
        return gradients, pull
    return gradients, pull if any(g is not None and to_numpy(g).any() for g in left) else rerun
