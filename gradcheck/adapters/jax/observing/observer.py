"""Observes a JAX loop. Once armed, it runs with `jit` off, so that each array has its values."""

from __future__ import annotations

import functools
import operator
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from gradcheck.adapters.jax import failures, private
from gradcheck.adapters.jax.binding.state import unseen_by_caches
from gradcheck.adapters.jax.binding.tensors import full_float32, is_inexact
from gradcheck.adapters.jax.observing.gradients import Pullback, Repeatable, total
from gradcheck.frameworks import nests
from gradcheck.frameworks.keras import models
from gradcheck.frameworks.keras import private as keras_private
from gradcheck.frameworks.keras.layers import is_layer
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import Framework
from gradcheck.frameworks.state import State
from gradcheck.numerics.layout import Array
from gradcheck.observing.events import Clip, Clipping, Step, Update, Weight
from gradcheck.observing.keras import KerasHooks, takes_a_slope
from gradcheck.observing.nodes import Place
from gradcheck.observing.observer import Observer
from gradcheck.observing.step_sizes import is_narrow

_MAPPED = "pmap, shard_map or vmap around the optimizer, which then runs once for each device"
_BATCHED = "the gradient is taken under vmap, pmap or shard_map, where its loss cannot be seen"


def _is_traced(nest: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(nest))


class _JaxHooks(KerasHooks):
    """Keras hands its optimizer the values of the weights, and takes the new ones back."""

    _observer: JaxObserver
    _latest: tuple[FrameType, Step] | None = None

    def running_step(self) -> Step | None:
        """`fit` has compiled the model's method before any hook was on it, so the stack tells."""
        observer, frames = self._observer, (frame for frame, _ in traceback.walk_stack(None))
        own = (f for f in frames if f.f_code.co_name == "train_step" and f.f_code.co_argcount == 3)
        if observer.step is not None or (frame := next(own, None)) is None:
            return observer.step
        model, *args = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[:3])
        if not is_layer(model):
            return None
        if self._latest is None or self._latest[0] is not frame:
            self.before_step(model, args)
            self._latest = frame, Step(model, args[1])
            observer.steps.append(self._latest[1])
        return self._latest[1]

    def is_symbolic(self) -> bool:
        return not self._observer.is_armed and not private.is_outside_traces()

    def traced(self, run: Any, take: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._observer.traced.setdefault(id(optimizer))
        with self.inside_an_optimizer():
            return run(optimizer, *args, **kwargs)

    def stateless_apply(self, optimizer: Any, state: Any, grads: Any, weights: Any) -> Any:
        step = self.running_step()
        own = keras_private.optimized_variables(optimizer) if optimizer.built else []
        known = {id(keras_private.held_value(v)): v for v in step.model.variables} if step else {}
        variables = [known.get(id(value)) for value in weights]
        variables = own if any(variable is None for variable in variables) else variables
        if len(variables) != len(weights):
            variables = [None] * len(weights)
        names = [getattr(variable, "path", "weight") for variable in variables]
        update = self._observer.update_for(id(optimizer), grads, weights, names)
        if update is not None:
            for weight, variable in zip(list(update.gradients), variables, strict=True):
                if not takes_a_slope(variable):
                    del update.gradients[weight]
            self.take(optimizer, update, [v for v in variables[:1] if v is not None])
        return weights, state

    def _scale_of(self, optimizer: Any) -> float:
        with jax.ensure_compile_time_eval():
            return super()._scale_of(optimizer)

    def before_step(self, model: Any, args: Any) -> None:
        """`fit` takes the values out of the variables until an epoch ends. They are put back."""
        groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
        for variables, values in zip(groups, args[0], strict=False):
            for variable, value in zip(variables, values, strict=False):
                keras_private.set_held_value(variable, value)


class JaxObserver(Observer):
    """A loss is whatever function is differentiated, and an optimizer one of optax or Keras."""

    def __init__(self, framework: Framework, on_pause: Callable[[Observer], None]) -> None:
        super().__init__(framework, on_pause)
        self.traced: dict[Hashable, None] = {}  # the optimizers that the latest trace has met
        self.pullbacks: list[Pullback] = []
        self._hooks, self._is_attached, self._is_inside = _JaxHooks(self), False, False
        self._inside_of = WeakKeyDictionary[Any, tuple[Hashable, ...]]()  # by jaxpr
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
            return functools.wraps(update)(
                functools.partial(self._around_update, id(update), update)
            )

        def method(update: Any, steps: Any, *args: Any, **kwargs: Any) -> Any:
            return self._around_update(id(steps), functools.partial(update, steps), *args, **kwargs)

        return all_of(
            [
                patched(optax.GradientTransformation, "update", field),
                patched(optax.MultiSteps, "update", method),
            ]
        )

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

    def _around_jitted(self, jaxpr: Any, trace: Callable[[], Any], run: Callable[[], Any]) -> Any:
        """Returns the call's result, and whether later calls like it may bypass this hook."""
        if not private.is_outside_traces() or self._is_inside or self.is_armed:
            return run(), True
        if jaxpr not in self._inside_of:
            if not self.traced and trace is not None:  # it may have been traced before
                try:
                    with unseen_by_caches():
                        trace()
                except failures.CANNOT_RUN:
                    pass
            self._inside_of[jaxpr] = tuple(self.traced)
        self.traced = {}
        result = run()
        for optimizer in (inside := self._inside_of[jaxpr]):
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
                self.traced.setdefault(key)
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
                place, value = Place.of_the_user(), float(total(outputs, cotangent, self.scale))
                facts = has_aux, cotangent, value, place and str(place), self.scale, step
                self.pullbacks.append(Pullback(function, *jax.tree.flatten(primals), *facts))
                self.unscaled = self.scale == 1
            with self.paused(), jax.disable_jit(False):
                return pullback(cotangent)

        return outputs, noted, *aux

    def _around_clip(
        self, clip: Any, array: Any = None, /, min: Any = None, max: Any = None
    ) -> Any:
        ends = [-np.inf if min is None else min, np.inf if max is None else max]
        if self.is_observing and self.pullbacks and all(isinstance(e, int | float) for e in ends):
            scale, place = 1.0 if self.unscaled else self.scale, Place.of_the_user()
            self.add_clip(Clip("clip", place and str(place), Clipping.VALUE, tuple(ends), scale))
        return clip(array, min, max)

    def _held_back(self, key: int, update: Any, args: Any, kwargs: Any) -> Any:
        given = {**dict(zip(("updates", "state", "params"), args, strict=False)), **kwargs}
        gradients = given.get("updates", next(iter(given.values())))
        paths, leaves = zip(*jax.tree.leaves_with_path(gradients), strict=True)
        names = [_name_of(path) for path in paths]
        taken = self.update_for(key, leaves, jax.tree.leaves(given.get("params")), names)
        if taken is None:  # it transforms what another has, or averages the weights
            return update(*args, **kwargs)
        if any(map(is_narrow, taken.gradients)):
            steps = jax.tree.leaves(update(*args, **kwargs)[0])
            pairs = zip(taken.gradients, steps, strict=False)
            taken.sizes = {w: np.abs(np.asarray(s, np.float32)) for w, s in pairs if is_narrow(w)}
        self.add_update(taken)
        return jax.tree.map(jnp.zeros_like, gradients), given.get("state")

    def update_for(
        self, key: Hashable, gradients: Any, parameters: Any, names: list[str]
    ) -> Update | None:
        """None if these are no gradients, or if another optimizer has had them already."""
        if _is_traced(gradients):
            self.refusal = _MAPPED
            return None
        recent = self.pullbacks[self._next.get(key, 0) :]
        self._next[key] = len(self.pullbacks)
        parameters = list(parameters) if len(parameters) == len(gradients) else []
        placed = [(each, each.places_of(gradients, parameters)) for each in recent]
        own = [(each, places) for each, places in placed if places is not None]
        own = [(each, places) for each, places in own if each.taken.isdisjoint(places)]
        if not own and any(each.taken for each in recent):
            self.optimizers.discard(key)
            return None
        values = parameters or ([own[0][0].primals[k] for k in own[0][1]] if own else gradients)
        weights = [self._weight_at(key, k, value, names[k]) for k, value in enumerate(values)]
        for each, places in own:
            if (
                not parameters
                or all(each.primals[k] is p for k, p in zip(places, parameters, strict=True))
                or len(own) == 1
            ):
                each.taken.update(places)
        losses = [each.as_loss(weights, places) for each, places in own]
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
        unused = any(not each.taken for each in self.pullbacks[-1:])
        return unused or super().awaits_another_optimizer(updates)

    def train(self, model: Any, batch: Any) -> None:
        __tracebackhide__ = True
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables, model.metrics_variables]
        state = tuple([variable.value for variable in group] for group in groups)
        after = model.train_step(state, models.packed(batch))[1]
        seeds = set(map(id, keras_private.seed_states(model)))  # a declared loss draws the same
        for variable, value in zip(groups[1], after[1], strict=True):
            if id(variable) not in seeds:
                variable.assign(value)

    def by_hand(self, returned: Any, state: State) -> Update | None:
        """Such a step returns its weights, or assigns them to the variables of a module."""
        if not self.pullbacks:
            return None
        changed = {id(state.saved_tensor(v)): state.held(v) for v in state.variables.values()}
        old = self.pullbacks[0].primals
        new = [changed[id(primal)] for primal in old if id(primal) in changed]
        named = jax.tree.leaves_with_path(self.pullbacks[0].structure.unflatten(old))
        if len(new) != len(old) or all(map(operator.is_, new, old)):
            leaves = [leaf for leaf in jax.tree.leaves(returned) if hasattr(leaf, "shape")]
            runs = (leaves[k : k + len(old)] for k in range(len(leaves) - len(old) + 1))
            fitting = [
                run for run in runs if list(map(jnp.shape, run)) == list(map(jnp.shape, old))
            ]
            if not fitting:
                return None
            new = min(
                fitting,
                key=lambda run: sum(
                    float(jnp.abs(a - b).sum()) for a, b in zip(run, old, strict=True)
                ),
            )
        lowered = [a - b for a, b in zip(old, new, strict=True)]
        update = self.update_for("by hand", lowered, old, [_name_of(p[1:]) for p, _ in named])
        if update is not None:
            update.by_hand = True
        return update


def _name_of(path: Any) -> str:
    return (
        str(jax.tree_util.keystr(path, simple=True, separator=".")).removesuffix(".value")
        or "params"
    )


OBSERVER = JaxObserver
