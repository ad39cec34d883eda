"""Hypotheses about a training step's mistake, each with the gradient that it would apply."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Block, distance, dot, norm
from gradcheck.numerics.vectors import Vector

Hypothesis = tuple[str, str, Vector]  # a cause, its explanation, and the gradient that it gives

_DECLARE = "If that is meant, pass the same clipping as `clip=`, or leave it to the optimizer"


def gives(
    predicted: Vector, applied: Vector, right: Vector, blocks: Sequence[Block], share: float
) -> bool:
    """Whether a gradient is the applied one within `share`, and far nearer to it than the right."""

    def fits(block: Block) -> bool:
        found, true = applied[block], right[block]
        gap, fault = distance(found, predicted[block]), distance(found, true)
        return fault > 0 and gap <= min(
            share * max(norm(found), norm(true)), fault / limits.DECISIVE
        )

    return all(map(fits, blocks))


def up_to_a_factor(applied: Vector, predicted: Vector) -> Vector:
    """An update by hand, at the size of a gradient."""
    overlap = sum(dot(applied[block], part) for block, part in predicted.parts())
    return applied * (math.hypot(*_norms(predicted)) ** 2 / overlap) if overlap > 0 else applied


def _norms(gradient: Vector) -> list[float]:
    return [norm(part) for _, part in gradient.parts()]


def factors(right: Vector, scales: dict[str, float], replicas: int) -> Iterator[Hypothesis]:
    """`scales` has the factor that each misuse of a loss scale leaves."""
    yield from (("loss_scale", why, right * factor) for why, factor in scales.items())
    if replicas > 1:
        why = f"the loss is not divided by the {replicas} replicas: use tf.nn.compute_average_loss"
        yield "replicas", why, right * replicas
        yield (
            "replicas",
            f"the loss is divided by the {replicas} replicas twice",
            right * (1 / replicas),
        )


def clippings(
    right: Vector, applied: Vector, nearby: Callable[[], Vector], share: float
) -> Iterator[Hypothesis]:
    """A constant factor looks like a clipped norm, but at a nearby point the norm would change."""
    why = f"the step clips the gradients by hand, to values within {applied.peak:.3g}. {_DECLARE}"
    yield "clipped", why, right.map(lambda _, part: np.clip(part, -applied.peak, applied.peak))
    here, elsewhere, own = _norms(applied), _norms(nearby()), _norms(right)
    globally = math.hypot(*here), math.hypot(*elsewhere), [math.hypot(*own)] * len(own)
    kinds = {"a global norm": globally, "a norm": (max(here), max(elsewhere), own)}
    for kind, (limit, there, sizes) in kinds.items():
        if abs(there - limit) <= share * limit:
            why = f"the step clips the gradients by hand, to {kind} of {limit:.3g}. {_DECLARE}"
            yield "clipped", why, _clipped(right, sizes, limit)


def _clipped(gradient: Vector, sizes: list[float], limit: float) -> Vector:
    factors = [min(limit / (size or limit or 1.0), 1) for size in sizes]
    return gradient.map(lambda block, part: part * factors[block.position])
