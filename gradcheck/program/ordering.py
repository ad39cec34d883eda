"""Reorders a program's ops, so that few values as large as a weight are alive at once.

Code may cast all its weights before it uses the first, and its backward pass then casts all their
gradients after the last. In that order a replay would hold a whole model in float64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradcheck.program.program import Op


def as_late_as_possible(ops: Iterable[Op], chosen: Callable[[Op], bool]) -> list[Op]:
    """Each chosen op waits until one of its results is read."""
    waiting, ordered = dict[int, Op](), list[Op]()

    def release(values: Iterable[int]) -> None:
        for value in values:
            if (maker := waiting.get(value)) is not None:
                for k in maker.outputs:
                    del waiting[k]
                release(maker.inputs)
                ordered.append(maker)

    for op in ops:
        if chosen(op):
            waiting.update(dict.fromkeys(op.outputs, op))
        else:
            release(op.inputs)
            ordered.append(op)
    release(list(waiting))
    return ordered


def as_soon_as_possible(ops: Iterable[Op], chosen: Callable[[Op], bool]) -> list[Op]:
    """Each chosen op runs right after the last op that it reads from."""
    places, made_at = dict[Op, int](), dict[int, int]()
    for number, op in enumerate(ops):
        earlier = [made_at[k] for k in op.inputs if k in made_at]
        places[op] = max(earlier) if earlier and chosen(op) else number
        made_at.update(dict.fromkeys(op.outputs, places[op]))
    return sorted(places, key=places.__getitem__)  # which is stable, so a maker stays first
