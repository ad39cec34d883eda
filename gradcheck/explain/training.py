"""Hypotheses about a training step's mistake, each with the gradient that it would apply."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block, dot, norm, peak

Hypothesis = tuple[str, str, Array]  # a cause, its explanation, and the gradient that it gives

_DECLARE = "If that is meant, pass the same clipping as `clip=`, or leave it to the optimizer"


def gives(
    predicted: Array, applied: Array, right: Array, blocks: Sequence[Block], share: float
) -> bool:
    """Whether a gradient is the applied one within `share`, and far nearer to it than the right."""

    def fits(span: slice) -> bool:
        gap, fault = (norm(applied[span] - each[span]) for each in (predicted, right))
        return (
            gap <= min(share * max(norm(applied[span]), norm(right[span])), fault / limits.DECISIVE)
            and fault > 0
        )

    return all(fits(block.span) for block in blocks)


def up_to_a_factor(applied: Array, predicted: Array) -> Array:
    """An update by hand, at the size of a gradient."""
    overlap = dot(applied, predicted)
    return applied * (dot(predicted, predicted) / overlap) if overlap > 0 else applied


def factors(right: Array, scales: dict[str, float], replicas: int) -> Iterator[Hypothesis]:
    """`scales` has the factor that each misuse of a loss scale leaves."""
    yield from (("loss_scale", why, right * factor) for why, factor in scales.items())
    if replicas > 1:
        why = f"the loss is not divided by the {replicas} replicas: use tf.nn.compute_average_loss"
        yield "replicas", why, right * replicas
        yield "replicas", f"the loss is divided by the {replicas} replicas twice", right / replicas


def clippings(
    right: Array, applied: Array, blocks: Sequence[Block], nearby: Callable[[], Array], share: float
) -> Iterator[Hypothesis]:
    """A constant factor looks like a clipped norm, but at a nearby point the norm would change."""
    limit = peak(applied)
    why = f"the step clips the gradients by hand, to values within {limit:.3g}. {_DECLARE}"
    yield "clipped", why, np.clip(right, -limit, limit)
    elsewhere = nearby()
    for kind, parts in (("a global norm", [slice(None)]), ("a norm", [b.span for b in blocks])):
        limit, there = (max(norm(g[part]) for part in parts) for g in (applied, elsewhere))
        if abs(there - limit) <= share * limit:
            clipped = [right[p] * min(limit / (norm(right[p]) or limit or 1.0), 1) for p in parts]
            why = f"the step clips the gradients by hand, to {kind} of {limit:.3g}. {_DECLARE}"
            yield "clipped", why, np.concatenate(clipped)
