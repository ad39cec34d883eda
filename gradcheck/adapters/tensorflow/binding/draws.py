"""TensorFlow's random ops, whose kernels keep their own place in a stream."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding.op_kinds import GLOBAL_DRAWS
from gradcheck.adapters.tensorflow.binding.tensors import is_differentiable
from gradcheck.frameworks.draws import Draw, Draws
from gradcheck.frameworks.moved import if_possible
from gradcheck.frameworks.patching import all_of

_OWN_SEED = 0x67726164


def what_is_drawn(op_type: str, result: Any) -> tuple[Any, ...] | None:
    """For a random op: its type, and the shape and type of its result. None for a shuffle of
    floats, whose result is no constant."""
    drawn = result[0] if isinstance(result, list | tuple) else result
    if op_type == "RandomShuffle" and is_differentiable(drawn.dtype):
        return None
    return op_type, tuple(drawn.shape), drawn.dtype


class HeldDraws(Draws):
    """Two draws are equal where TensorFlow's are."""

    @contextmanager
    def held(self) -> Iterator[None]:
        counts = Counter[tuple[Any, ...]]()

        def around(run: Any, context: Any, op_type: str, *arguments: Any) -> Any:
            result = run(context, op_type, *arguments)
            if op_type not in GLOBAL_DRAWS or (what := what_is_drawn(op_type, result)) is None:
                return result
            seeds = tuple(arguments[k] for k in _places_of_seeds(arguments) if arguments[k])
            counts[seeds] += 1
            return self.first.setdefault(Draw(seeds, counts[seeds], what), result)

        def set_seed(proceed: Any, seed: Any) -> None:
            proceed(seed)
            for seeds in filter(None, counts):  # with no seeds, a draw never repeats
                counts[seeds] = 0

        with if_possible(
            lambda: all_of([private.around_ops(around), private.around_set_seed(set_seed)])
        ):
            yield


def _places_of_seeds(arguments: tuple[Any, ...]) -> list[int]:
    return [k + 1 for k, a in enumerate(arguments) if isinstance(a, str) and a in ("seed", "seed2")]


@contextmanager
def sparing_the_users_streams() -> Iterator[None]:
    """Eager ops draw from kernels of ours, so that the user's go on as if nothing had run."""

    def around(run: Any, context: Any, op_type: str, *arguments: Any) -> Any:
        if op_type in GLOBAL_DRAWS:  # a kernel, and so its counter, goes by its seeds
            places = _places_of_seeds(arguments)
            arguments = tuple(
                (a or 0) ^ _OWN_SEED if k in places else a for k, a in enumerate(arguments)
            )
        return run(context, op_type, *arguments)

    quietly = private.around_set_seed(lambda _, seed: private.set_op_seeds(seed))
    with private.around_ops(around), quietly:
        yield
