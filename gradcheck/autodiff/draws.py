"""Makes the random numbers that a function draws the same in each run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from gradcheck.autodiff.nests import is_differentiable
from gradcheck.autodiff.op_kinds import GLOBAL_DRAWS
from gradcheck.autodiff.private import around_ops, keeping_op_seeds

_OWN_SEED = 0x67726164


class Draws:
    """Each run is handed the numbers of the first, by their order, op and shape."""

    def __init__(self, op_types: frozenset[str] = GLOBAL_DRAWS) -> None:
        self.op_types, self.first = op_types, dict[tuple[Any, ...], Any]()

    def held(self) -> AbstractContextManager[None]:
        count = itertools.count()

        def around(run: Any, context: Any, op_type: str, *arguments: Any) -> Any:
            result = run(context, op_type, *arguments)
            if op_type not in self.op_types:
                return result
            drawn = result[0] if isinstance(result, list | tuple) else result
            if op_type == "RandomShuffle" and is_differentiable(drawn.dtype):
                return result
            key = next(count), op_type, tuple(drawn.shape), drawn.dtype
            return self.first.setdefault(key, result)

        return around_ops(around)

    def stretches_of(self, longer: Draws) -> list[Draws]:
        """Each run of consecutive draws in `longer` that could stand in for these."""
        own, others, found = list(self.first), list(longer.first.items()), []
        for start in range(len(others) - len(own) + 1):
            stretch = others[start : start + len(own)]
            if [key[1:] for key in own] == [key[1:] for key, _ in stretch]:
                found.append(Draws(self.op_types))
                found[-1].first = dict(zip(own, (drawn for _, drawn in stretch), strict=True))
        return found


@contextmanager
def sparing_global_stream() -> Iterator[None]:
    """Eager ops draw from a stream of ours, so that the user's goes on as if nothing had run."""

    def around(run: Any, context: Any, op_type: str, *arguments: Any) -> Any:
        if op_type in GLOBAL_DRAWS:  # a kernel, and so its counter, goes by its seeds
            follows = [isinstance(a, str) and a in ("seed", "seed2") for a in (None, *arguments)]
            arguments = tuple(
                _OWN_SEED if f else a for f, a in zip(follows, arguments, strict=False)
            )
        return run(context, op_type, *arguments)

    with keeping_op_seeds(), around_ops(around):
        yield
