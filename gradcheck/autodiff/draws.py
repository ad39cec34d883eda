"""Makes the numbers that a function draws from TensorFlow's global stream the same in each run."""

from __future__ import annotations

import itertools
from contextlib import AbstractContextManager
from typing import Any

from gradcheck.autodiff.op_kinds import GLOBAL_DRAWS
from gradcheck.autodiff.private import around_ops


class Draws:
    """The stream advances as usual. Each run is handed the first run's numbers instead."""

    def __init__(self) -> None:
        self.first: dict[Any, Any] = {}

    def held(self) -> AbstractContextManager[None]:
        count = itertools.count()

        def around(run: Any, context: Any, op_type: str, *arguments: Any) -> Any:
            result = run(context, op_type, *arguments)
            if op_type not in GLOBAL_DRAWS:
                return result
            key = next(count), op_type, tuple(result.shape), result.dtype
            return self.first.setdefault(key, result)

        return around_ops(around)
