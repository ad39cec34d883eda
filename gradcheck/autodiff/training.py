"""Runs a Keras model's `train_step`, and takes the gradients that reach its optimizers."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from gradcheck.autodiff import private
from gradcheck.autodiff.backends import Engine, dense
from gradcheck.autodiff.call import Call
from gradcheck.autodiff.discovery import reachable_variables
from gradcheck.autodiff.draws import Draws
from gradcheck.autodiff.flat import FlatProblem
from gradcheck.autodiff.layers import is_layer, require_tensorflow_backend
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.op_kinds import GLOBAL_DRAWS, SEEDED_DRAWS
from gradcheck.autodiff.patching import patched
from gradcheck.autodiff.tape import unwrap
from gradcheck.autodiff.trace import functions_opened
from gradcheck.errors import UsageError
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, norm, widen

ALL_DRAWS = GLOBAL_DRAWS | SEEDED_DRAWS


def require_compiled(model: Any) -> None:
    if not is_layer(model) or not hasattr(model, "train_step"):
        raise UsageError(f"model is a {type(model).__name__}: pass a compiled Keras model")
    if isinstance(model, keras.Layer):
        require_tensorflow_backend()
    if not getattr(model, "compiled", False) and getattr(model, "optimizer", None) is None:
        raise UsageError(f"the model '{model.name}' is not compiled: call its compile() first")


def as_batch(model: Any, data: Any) -> Any:
    """As `fit` hands it over: tensors, with NumPy's floats in the type that the model trains in."""
    wide = any("64" in str(weight.dtype) for weight in model.trainable_weights)
    dtype = "float64" if wide else keras.config.floatx()

    def one(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return tf.constant(value.astype(dtype) if value.dtype.kind == "f" else value.copy())

    return tf.nest.map_structure(one, data)


def _optimizer_classes() -> set[type[Any]]:
    pending = [keras.optimizers.Optimizer]
    if legacy := getattr(sys.modules.get("tf_keras"), "optimizers", None):
        pending += [legacy.Optimizer, legacy.legacy.Optimizer]
    found = {base for kind in pending for base in kind.__mro__}
    while pending:
        found.add(kind := pending.pop())
        pending += kind.__subclasses__()
    return found


class Step:
    """The optimizers never run, so their state and the weights stay as they are."""

    def __init__(self, model: Any, batch: tuple[Any, Any, Any], call: Call) -> None:
        self.model, self.batch, self.call = model, batch, call
        self.draws, self.variables = Draws(ALL_DRAWS), dict[int, Any]()
        self.loss_scale, self.repeated = 1.0, False
        self._shrink, self._dynamic = 1.0, False
        call.state.add(reachable_variables(model.train_step))

    def gradients(self, point: Sequence[Array]) -> dict[int, Array]:
        """By the id of each variable that gets one. A dynamic loss scale backs off on overflow."""
        for self._shrink in limits.LOSS_SCALES_16:  # noqa: B020
            found = self._run(point)
            if not self._dynamic or all(np.isfinite(g).all() for g in found.values()):
                break
        return found

    def _run(self, point: Sequence[Array]) -> dict[int, Array]:
        received: dict[tuple[int, Any], list[Array]] = defaultdict(list)
        self.loss_scale = 1.0

        def apply_gradients(_: Any, optimizer: Any, grads_and_vars: Any, *a: Any, **k: Any) -> Any:
            scale = float(getattr(optimizer, "scale_loss", lambda _: self._shrink)(tf.ones(())))
            self.loss_scale = max(self.loss_scale, scale)
            self._dynamic |= hasattr(optimizer, "inner_optimizer")
            for gradient, variable in grads_and_vars:
                if gradient is not None:
                    values = widen(to_numpy(tf.convert_to_tensor(unwrap(dense(gradient)))))
                    self.variables[id(unwrap(variable))] = variable
                    received[id(unwrap(variable)), optimizer].append(values / scale)
            return optimizer.iterations

        def apply(_: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
            if trainable_variables is None:
                trainable_variables = private.optimized_variables(optimizer)
            apply_gradients(None, optimizer, zip(grads, trainable_variables, strict=True))

        def scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
            scaled = original(optimizer, loss)
            return scaled if self._shrink == 1 else scaled * self._shrink

        handlers: dict[str, Callable[..., Any]] = {
            "apply_gradients": apply_gradients,
            "apply": apply,
        }
        handlers |= dict.fromkeys(("scale_loss", "get_scaled_loss"), scale_loss)
        Engine(self.call).load(point)
        with ExitStack() as stack:
            for kind in _optimizer_classes():
                for name in handlers.keys() & vars(kind).keys():
                    stack.enter_context(patched(kind, name, handlers[name]))
            for context in (functions_opened(), self.draws.held(), self._without_new_metrics()):
                stack.enter_context(context)
            stack.enter_context(self.call.state.watching_creation())
            self.model.train_step(keras.utils.pack_x_y_sample_weight(*self.batch))

        totals: dict[int, Array] = {}
        for (key, optimizer), parts in received.items():
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            averages = getattr(inner, "gradient_accumulation_steps", None)
            self.repeated |= len(parts) > 1 and not averages
            totals[key] = totals.get(key, 0) + (np.mean(parts, axis=0) if averages else parts[0])
        return totals

    @contextmanager
    def _without_new_metrics(self) -> Iterator[None]:
        """Compiled metrics build their variables on first use, which cannot be undone."""
        with ExitStack() as stack:
            for metric in (m for m in self.model.metrics if not getattr(m, "built", True)):
                idle = {"update_state": lambda *_, **__: None, "result": dict}
                stack.enter_context(mock.patch.dict(vars(metric), idle))
            yield


class StepProblem(FlatProblem):
    """The loss as a function of the weights, with the step's gradient in place of its tape's."""

    guides_itself = False

    def __init__(self, step: Step, applied: dict[int, Array], clip: Any) -> None:
        super().__init__(step.call, "eager", "reverse")
        self.step, self._clip = step, clip
        self.applied = self._laid_out(applied)

    def _laid_out(self, gradients: dict[int, Array]) -> Array:
        arrays = []
        for leaf in self.program.leaves:
            found = np.asarray(gradients.get(id(leaf.variable), np.zeros_like(leaf.value)))
            if found.shape != leaf.value.shape:
                raise UsageError(
                    f"train_step hands the optimizer a gradient of shape {found.shape} for "
                    f"'{leaf.name}', which has shape {leaf.value.shape}: pair them in one order"
                )
            arrays.append(found.astype(leaf.value.dtype))
        return self.inputs.pack(arrays)

    def taped(self, weight: float = 1.0, x: Array | None = None) -> Array:
        """The loss's own gradient, under the step's loss scale."""
        upstream = np.full(1, weight * self.step.loss_scale, self.outputs.dtype)
        return super().pull(upstream, self.x if x is None else x) / self.step.loss_scale

    def _unclipped(self, applied: Array, x: Array) -> Array:
        """The tape's gradient, off by the share by which `applied` is off its clipped form."""
        if self._clip is None:
            return applied
        taped = self.inputs.unpack(self.taped(x=x))
        clipped = self._clip(list(map(tf.constant, taped)))
        if [np.shape(g) for g in clipped] != [g.shape for g in taped]:
            raise UsageError("clip must return a list with a tensor like each that it is given")
        parts = zip(taped, map(to_numpy, clipped), self.inputs.unpack(applied), strict=True)
        return self.inputs.pack(
            [
                g + (a - c) * (norm(g.ravel()) / norm(c.ravel()) if c.any() else 1)
                for g, c, a in parts
            ]
        )

    @cached_property
    def claimed(self) -> Array:
        return self._unclipped(self.applied, self.x)

    @cached_property
    def own(self) -> Array:
        return self.taped()

    def pull(self, upstream: Array, x: Array) -> Array:
        if x is self.x:
            return self.claimed * float(upstream[0])
        applied = self._laid_out(self.step.gradients(self.inputs.unpack(x)))
        return self._unclipped(applied, x) * float(upstream[0])

    def keep_tape(self) -> None:
        """Never: the loss is run under several sets of random numbers."""

    def first_derivative(self, seed: Array) -> Array:
        return self.pull(seed, self.x)

    def guide(self, upstream: Array) -> Array:
        """The step takes no upstream gradient, so the tape lends it its changes of rounding."""
        weight = float(upstream[0])
        rounding = np.nan_to_num(self.taped(weight) - weight * self.own, posinf=0.0, neginf=0.0)
        return np.asarray(self.pull(upstream, self.x) + rounding)

    def roundings(self, upstream: Array, opened: bool) -> Iterator[Array]:
        weight, scale = float(upstream[0]), self.step.loss_scale
        for change in super().roundings(np.full_like(upstream, scale), opened):
            yield change * (weight / scale)

    def second_opinion(self, upstream: Array, x: Array | None = None) -> Array:
        weight, scale = float(upstream[0]), self.step.loss_scale
        factor = scale * math.frexp(weight)[0] or scale  # so that weights still round apart
        return super().second_opinion(np.full_like(upstream, factor), x) * (weight / factor)

    def share_draws(self) -> bool:
        """Gives the loss the step's random numbers. False if the step draws, but none that fit."""
        call, own = self.step.call, Draws(ALL_DRAWS)
        call.draws = own
        self.run(self.x)
        fitting = own.stretches_of(self.step.draws) if own.first else [own]

        def distance(draws: Draws) -> float:
            call.draws = draws
            return norm(self.taped() - self.applied)

        # In a GAN, the loss draws only the numbers of its own half of the step.
        call.draws = min(fitting, key=distance) if len(fitting) > 1 else (*fitting, own)[0]
        return bool(fitting) or not self.step.draws.first
