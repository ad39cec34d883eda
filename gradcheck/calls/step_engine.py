"""An engine whose function is a loss, and whose gradient is what a training step applies.

With it, the ordinary check judges a training step: the gradient that reaches the optimizer must be
the slope of the loss.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gradcheck.calls.call import Call
from gradcheck.calls.defects import Defect
from gradcheck.calls.engine import Engine
from gradcheck.errors import UsageError
from gradcheck.frameworks.draws import Draws
from gradcheck.frameworks.engine import Pass
from gradcheck.frameworks.nests import to_numpy, values_of
from gradcheck.frameworks.training import Training
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, dot, norm, widen
from gradcheck.numerics.sampling import random_like


class StepEngine(Engine):
    """Runs the loss for its values, and the training step, with no update, for its gradient."""

    takes_cotangents = False

    def __init__(self, call: Call, training: Training, clip: Callable[..., Any] | None) -> None:
        super().__init__(call)
        self.call, self.training, self._clip = call, training, clip
        self.step_draws: Draws = self.framework.new_draws(seeded_too=True)
        self.loss_draws: Draws = self.framework.new_draws(seeded_too=True)
        self.measuring_leaf: int | None = None  # whose update gives the factor of one by hand

    def _holding_draws(self) -> AbstractContextManager[None]:
        return nullcontext()  # the loss and the step each hold their own

    def eager(self) -> Engine:
        return self

    def defects(self, error: Exception, vectors: Sequence[Array]) -> dict[int, Defect]:
        raise error

    def values(self, point: Sequence[Array]) -> list[Array]:
        with self.loss_draws.held():
            return super().values(point)

    def applied(self, point: Sequence[Array] | None = None) -> dict[int, Array]:
        """By the id of each variable that gets one. A dynamic loss scale backs off on overflow."""
        __tracebackhide__ = True
        for self.training.shrink in limits.LOSS_SCALES_16:  # noqa: B020
            found = self.again(self._sources(point))
            latest = self.training.latest
            finite = bool(found) and all(np.isfinite(widen(g)).all() for g in found.values())
            if not latest.is_dynamic or (finite and not latest.skipped):
                break
        return found

    def _sources(self, point: Sequence[Array] | None = None) -> list[Any]:
        return self.sources(self.load(self.point if point is None else point))

    def again(self, sources: Sequence[Any] = ()) -> dict[int, Array]:
        """The same for one more step, from the state that the last one left."""
        __tracebackhide__ = True
        with self.step_draws.held(), self.call.state.watching_creation(), self.framework.running():
            with self.call.calling(sources):
                totals = self.training.updates()[1]
            return {key: to_numpy(g) for key, g in totals.items()}

    def laid_out(self, gradients: dict[int, Array]) -> list[Array]:
        found = [
            gradients.get(id(leaf.variable), np.zeros_like(leaf.value)) for leaf in self.leaves
        ]
        for leaf, gradient in zip(self.leaves, found, strict=True):
            if gradient.shape != leaf.value.shape:
                raise UsageError(
                    f"the step hands the optimizer a gradient of shape {gradient.shape} for "
                    f"'{leaf.name}', which has shape {leaf.value.shape}: pair them in one order"
                )
        return found

    def taped(self) -> list[Array]:
        """The loss's own gradient, under the step's loss scale."""
        with self.framework.running():
            return list(map(to_numpy, self._own(self._sources())[1]))

    def unread(self, written: Container[int]) -> set[int]:
        """The ids, among `written`, of the weights that the loss does not depend on."""
        with self.framework.running():
            found = self._scaled_tape(self._sources())[1]
        pairs = zip(self.leaves, found, strict=True)
        cut = [leaf for leaf, g in pairs if g is None and id(leaf.variable) in written]
        if not cut:
            return set()
        # A tape says the same of a weight that is read through a stop, so the value decides.
        moves = dict(
            zip(cut, random_like([v.value for v in cut], np.random.default_rng(0)), strict=True)
        )
        moved = [np.asarray(v.value + moves[v]) if v in moves else v.value for v in self.leaves]
        same = np.array_equal(self.values(moved), self.values(self.point))
        return {id(leaf.variable) for leaf in cut} if same else set()

    def _scaled_tape(self, sources: list[Any]) -> tuple[Any, list[Any]]:
        scale = np.asarray(self.training.latest.loss_scale, self.call.outputs[0].dtype)
        with self.loss_draws.held():
            (loss,), found = self.framework.vjp(self.call, sources, [self.framework.tensor(scale)])
        return loss, found

    def _own(self, sources: list[Any]) -> tuple[Any, list[Any]]:
        scale, framework = self.training.latest.loss_scale, self.framework
        loss, found = self._scaled_tape(sources)
        return loss, [
            self._zeros(k) if g is None else framework.dense(g) / scale for k, g in enumerate(found)
        ]

    def _zeros(self, position: int) -> Any:
        leaf = self.leaves[position]
        return self.framework.tensor(np.zeros_like(leaf.value), leaf.like)

    def share_draws(self, applied: Sequence[Array]) -> bool:
        """Gives the loss the step's random numbers. False if the step draws, but none that fit."""
        self.loss_draws = own = self.framework.new_draws(seeded_too=True)
        self.values(self.point)
        fitting = own.stretches_of(self.step_draws) if own.first else [own]

        def distance(draws: Draws) -> float:
            self.loss_draws = draws
            return sum(
                norm(np.abs(widen(g) - a).ravel())
                for g, a in zip(self.taped(), applied, strict=True)
            )

        # In a GAN, the loss draws only the numbers of its own half of the step.
        self.loss_draws = min(fitting, key=distance) if len(fitting) > 1 else (*fitting, own)[0]
        return bool(fitting) or not self.step_draws.first

    def choose_measuring_leaf(self, applied: Sequence[Array]) -> None:
        """Picks the weight that gives the learning rate: the one whose factor is the median."""
        pairs = (
            (np.ravel(widen(a).real), np.ravel(widen(g).real))
            for a, g in zip(applied, self.taped(), strict=True)
        )
        rows = [(k, dot(a, g), dot(g, g)) for k, (a, g) in enumerate(pairs)]
        strongest = max(size for *_, size in rows)
        factors = sorted(
            (abs(both / size), k)
            for k, both, size in rows
            if both and size > limits.FAINTEST_MEASURING_WEIGHT * strongest
        )
        self.measuring_leaf = factors[len(factors) // 2][1] if factors else None

    def differentiate(self, tensors: list[Any], vectors: list[Any]) -> Pass:
        sources, own, state = self.sources(tensors), list[Any](), self.call.state
        framework, variables = self.framework, [leaf.variable for leaf in self.leaves]
        held = list(map(state.held, variables))
        if self._clip is not None or self.measuring_leaf is not None:
            loss, own = self._own(sources)
        elif not self.training.returns_its_loss:
            with self.loss_draws.held():
                (loss,) = self.call(sources)
        state.restore(but=variables)
        for variable, value in zip(variables, held, strict=True):
            state.assign(variable, value)
        with self.step_draws.held(), self.call.calling(sources):
            returned, totals = self.training.updates()
        found = [totals.get(id(variable)) for variable in variables]
        found = self._as_slopes(found, own) if own else found
        scaled = [
            g if g is None or not vectors else g * framework.cast(vectors[0], g) for g in found
        ]
        return [framework.renewed(loss if returned is None else returned)], scaled

    def _as_slopes(self, found: list[Any], own: list[Any]) -> list[Any]:
        """Undoes what the step may rightly do to its gradients, so that they can meet the slope.

        That is the declared clipping, and in an update by hand one positive factor. Whatever else
        differs from the tape's gradient `own` stays in the result.
        """
        framework, total = self.framework, self.framework.total
        meant = own if self._clip is None else self._clip(list(map(framework.renewed, own)))
        meant = [values_of(g, framework) for g in meant]
        if [g.shape for g in meant] != [g.shape for g in own]:
            raise UsageError("clip must return a list with a tensor like each that it is given")
        found = [
            self._zeros(k) if a is None else framework.cast(a, own[k]) for k, a in enumerate(found)
        ]
        if (k := self.measuring_leaf) is not None:
            factor = abs(total(found[k] * meant[k]) / total(meant[k] * meant[k]))
            found = [a / framework.cast(factor, a) for a in found]
        if self._clip is None:
            return found
        sizes = ((total(g * g), total(c * c)) for g, c in zip(own, meant, strict=True))
        gains = [framework.where(part == 0, 1, whole / part) ** 0.5 for whole, part in sizes]
        return [g + (a - c) * gain for g, c, a, gain in zip(own, meant, found, gains, strict=True)]


class LossEngine(Engine):
    """The loss with its tape's gradient, and the random numbers that the step had."""

    def __init__(self, step: StepEngine) -> None:
        super().__init__(step.call)
        self._step = step

    def _holding_draws(self) -> AbstractContextManager[None]:
        return self._step.loss_draws.held()
