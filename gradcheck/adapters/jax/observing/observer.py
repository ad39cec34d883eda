"""Observes a JAX loop. Once armed, it runs with `jit` off, so that each array has its values."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradcheck.adapters.jax import private
from gradcheck.adapters.jax.binding.tensors import full_float32, is_inexact
from gradcheck.adapters.jax.observing.by_hand import new_weights
from gradcheck.adapters.jax.observing.counting import CompiledSteps
from gradcheck.adapters.jax.observing.gradients import Pullback, Repeatable, total
from gradcheck.adapters.jax.observing.keras_hooks import JaxHooks, train_once
from gradcheck.frameworks import nests
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.state import State
from gradcheck.numerics.layout import Array
from gradcheck.observing.events import Clip, Clipping, Loss, Update, Weight
from gradcheck.observing.nodes import users_line
from gradcheck.observing.observer import Observer
from gradcheck.observing.step_sizes import is_narrow

_MAPPED = "pmap, shard_map or vmap around the optimizer, which then runs once for each device"
_BATCHED = "the gradient is taken under vmap, pmap or shard_map, where its loss cannot be seen"


def _is_traced(nest: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(nest))


class JaxObserver(Observer):
    """A loss is whatever function is differentiated, and an optimizer one of optax or Keras."""

    def __init__(self, framework: Framework, on_pause: Callable[[Observer], None]) -> None:
        super().__init__(framework, on_pause)
        self.pullbacks: list[Pullback] = []
        self._compiled, self._is_attached, self._is_inside = CompiledSteps(), False, False
        self._hooks = JaxHooks(self, self._update_for, self._compiled.note_trace)
        self._next: dict[Hashable, int] = {}  # the first pullback since an optimizer's update
        self._was_batched = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._is_attached = True
        try:
            with private.around_jitted_calls(self._around_jitted):
                yield
        finally:
            self._is_attached = False

    def attached_to(self, package: str) -> AbstractContextManager[Any]:
        if package == "keras":
            return self._hooks.attached()
        optax = sys.modules["optax"]

        def field(read: Any, transformation: Any) -> Any:
            update = read(transformation)
            routed = functools.partial(self._around_update, id(update), update)
            return functools.update_wrapper(routed, update)

        def method(update: Any, steps: Any, *args: Any, **kwargs: Any) -> Any:
            return self._around_update(id(steps), functools.partial(update, steps), *args, **kwargs)

        hooks: dict[Any, Any] = {optax.GradientTransformation: field, optax.MultiSteps: method}
        return all_of(patched(kind, "update", hook) for kind, hook in hooks.items())

    def _observing(self) -> AbstractContextManager[Any]:
        self.pullbacks, self._next = [], {}
        hooks = [
            jax.disable_jit(),
            full_float32(),
            private.around_vjp(self._around_vjp),
            patched(jnp, "clip", self._around_clip),
            *([self._hooks.observing()] if keras_backend() == "jax" else []),
        ]
        return all_of(hooks)

    @property
    def has_differentiated(self) -> bool:
        return bool(self.pullbacks)

    def value_of(self, weight: Weight) -> Array:
        return nests.to_numpy(weight.variable)

    # The updates that are let through

    def _around_jitted(self, jaxpr: Any, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Returns the call's result, and whether later calls like it may bypass this hook."""
        if not private.is_outside_traces() or self._is_inside or self.is_armed:
            return run(), True
        inside, result = self._compiled.optimizers_in(jaxpr), run()
        for optimizer in inside:
            self.let_through(optimizer, count=int(optimizer == inside[0]))
        if inside:
            self.pause()
        return result, not inside

    def _around_update(self, key: int, update: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One transformation may hold others, and only the outermost counts."""
        if self._is_inside or not self._is_attached:
            return update(*args, **kwargs)
        with self.under_way():
            self._is_inside = True
            try:
                if self.is_armed:
                    with self.paused():
                        return self._held_back(key, update, args, kwargs)
                result = update(*args, **kwargs)
            finally:
                self._is_inside = False
            if private.is_outside_traces():
                self.let_through(key)
            else:
                self._compiled.note_trace(key)
            return result

    def pause(self) -> None:
        if private.is_outside_traces() or self.refusal:
            super().pause()

    # The updates that are held back

    def _around_vjp(
        self, vjp: Any, fun: Any, *primals: Any, has_aux: bool = False, **options: Any
    ) -> Any:
        if not self.is_observing:
            return vjp(fun, *primals, has_aux=has_aux, **options)
        step = self._hooks.running_step()
        with self.paused(), jax.disable_jit(False):
            function = Repeatable(fun, primals)
            outputs, pullback, *aux = vjp(function.once, *primals, has_aux=has_aux, **options)

        def noted(cotangent: Any) -> Any:
            if _is_traced((outputs, cotangent, primals)):
                self._was_batched = True
            elif self.is_observing:
                leaves, structure = jax.tree.flatten(primals)
                value = float(total(outputs, cotangent, self.scale))
                seen = Loss(fun, value, users_line(), self.scale, step=step, backend="jit")
                self.pullbacks.append(
                    Pullback(function, leaves, structure, has_aux, cotangent, seen)
                )
                self.unscaled = self.scale == 1
            with self.paused(), jax.disable_jit(False):
                return pullback(cotangent)

        return outputs, noted, *aux

    def _around_clip(
        self, clip: Any, array: Any = None, /, min: Any = None, max: Any = None
    ) -> Any:
        ends = [-np.inf if min is None else min, np.inf if max is None else max]
        if self.is_observing and self.pullbacks and all(isinstance(e, int | float) for e in ends):
            self.add_clip(Clip("clip", users_line(), Clipping.VALUE, tuple(ends), self.scale_left))
        return clip(array, min, max)

    def _held_back(self, key: int, update: Any, args: Any, kwargs: Any) -> Any:
        given = {**dict(zip(("updates", "state", "params"), args, strict=False)), **kwargs}
        gradients = given.get("updates", next(iter(given.values())))
        paths, leaves = zip(*jax.tree.leaves_with_path(gradients), strict=True)
        names = [_name_of(path) for path in paths]
        taken = self._update_for(key, leaves, jax.tree.leaves(given.get("params")), names)
        if taken is None:  # it transforms what another has, or averages the weights
            return update(*args, **kwargs)
        if any(map(is_narrow, taken.gradients)):
            steps = jax.tree.leaves(update(*args, **kwargs)[0])
            pairs = zip(taken.gradients, steps, strict=False)
            taken.sizes = {w: np.abs(np.asarray(s, np.float32)) for w, s in pairs if is_narrow(w)}
        self.add_update(taken)
        return jax.tree.map(jnp.zeros_like, gradients), given.get("state")

    def _update_for(
        self, key: Hashable, gradients: Any, parameters: Any, names: list[str]
    ) -> Update | None:
        """None if these are no gradients, or if another optimizer has had them already."""
        if _is_traced(gradients):
            self.refusal = _MAPPED
            return None
        recent = self.pullbacks[self._next.get(key, 0) :]
        self._next[key] = len(self.pullbacks)
        parameters = list(parameters) if len(parameters) == len(gradients) else []
        own = {p: at for p in recent if (at := p.places_of(gradients, parameters)) is not None}
        if not own and any(each.is_matched for each in recent):
            self.optimizers.discard(key)
            return None
        same = [each for each, places in own.items() if each.holds(parameters, places)]
        for each, places in own.items():
            each.is_matched = True
            each.taken.update(places if each in same or not same else ())
        first = next(([each.primals[k] for k in places] for each, places in own.items()), gradients)
        weights = [self._weight_at(key, k, x, names[k]) for k, x in enumerate(parameters or first)]
        losses = [each.as_loss(weights, places) for each, places in own.items()]
        handed = [nests.to_numpy(g) if is_inexact(g) else None for g in gradients]
        update = Update(key, dict(zip(weights, handed, strict=True)), losses, self.new_for(key)[1])
        if not losses and self._was_batched:
            update.unseen = _BATCHED
        return update

    def _weight_at(self, key: Hashable, position: int, value: Any, name: str) -> Weight:
        """An array is another one after each step, so a weight goes by its place."""
        weight = self._weights.setdefault(hash((key, position)), Weight(value, name))
        weight.variable = value
        return weight

    def awaits_another_optimizer(self, updates: Any) -> bool:
        unused = any(not each.is_matched for each in self.pullbacks[-1:])
        return unused or super().awaits_another_optimizer(updates)

    def train(self, model: Any, batch: Any) -> None:
        __tracebackhide__ = True
        train_once(model, batch)

    def by_hand(self, returned: Any, state: State) -> Update | None:
        if not self.pullbacks:
            return None
        old, structure = self.pullbacks[0].primals, self.pullbacks[0].structure
        if (new := new_weights(old, returned, state)) is None:
            return None
        names = [_name_of(p[1:]) for p, _ in jax.tree.leaves_with_path(structure.unflatten(old))]
        update = self._update_for("by hand", list(map(operator.sub, old, new)), old, names)
        return update and replace(update, by_hand=True)


def _name_of(path: Any) -> str:
    name: str = jax.tree_util.keystr(path, simple=True, separator=".")
    return name.removesuffix(".value") or "params"  # nnx wraps each array in a variable


OBSERVER = JaxObserver
