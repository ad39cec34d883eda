"""Observes a PyTorch loop through a torch function mode, and hooks on modules and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding import settings
from gradcheck.adapters.torch.binding.state import TorchState
from gradcheck.adapters.torch.binding.tensors import tensors_in
from gradcheck.adapters.torch.observing import calls, clipping, parallel
from gradcheck.adapters.torch.observing.accumulation import Accumulation, gradient_of
from gradcheck.adapters.torch.observing.optimizers import Scalers, around_optimizers, parameters_of
from gradcheck.adapters.torch.observing.ranks import TorchRanks
from gradcheck.adapters.torch.observing.trace import TorchTrace
from gradcheck.adapters.torch.observing.whole_steps import WholeSteps
from gradcheck.frameworks.keras.layers import around_layers, is_layer
from gradcheck.frameworks.keras.optimizers import optimizer_classes
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import Framework
from gradcheck.observing import keras
from gradcheck.observing.events import Clip, Loss, Update, Weight
from gradcheck.observing.nodes import Role, users_line
from gradcheck.observing.observer import Observer
from gradcheck.observing.ranks import Ranks
from gradcheck.observing.step_sizes import usual_sizes
from gradcheck.observing.trace import first_of
from gradcheck.observing.tracing import TracingObserver


class _Mode(torch.overrides.TorchFunctionMode):
    def __init__(self, around: Callable[..., Any]) -> None:
        super().__init__()
        self._around = around

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(func, args, kwargs or {})


class TorchObserver(TracingObserver):
    """Its hooks are lifted while a module runs, so what is compiled runs as it always does."""

    clearing_advice = ": call optimizer.zero_grad() before backward(), as `.grad` was not empty"

    def __init__(self, framework: Framework, on_pause: Callable[[Observer], None]) -> None:
        super().__init__(framework, on_pause)
        self._keras, self._scalers = keras.KerasHooks(self), Scalers(self, self._take)
        self._mode, self._patches = _Mode(self._around_function), ExitStack()
        self._attached, self._steps_in_backward = ExitStack(), False
        self._listening, self._is_listening = ExitStack(), False
        self._is_skipping = False  # the step of an optimizer
        self._wrapper: Any = None  # DistributedDataParallel

    def attached(self) -> AbstractContextManager[Any]:
        self._attached.enter_context(around_optimizers(self._before_step, self._after_step))
        return self._attached

    def attached_to(self, package: str) -> AbstractContextManager[Any]:
        return self._keras.attached() if package == "keras" else nullcontext()

    @contextmanager
    def _observing(self) -> Iterator[None]:
        self.begin(TorchTrace(self.framework))
        self._accumulation, self._whole_steps = Accumulation(), WholeSteps(self)
        hooks = [
            settings.full_float32(),
            self._scalers.observing(),
            private.around_compiled_functions(self._around_compiled),
            *([self._keras.observing()] if keras_backend() == "torch" else []),
        ]
        with all_of(hooks), self._listening, self._patches:
            if not private.is_in_compiled_code():  # else the next compiled call will do it
                self._listen()
            yield

    def _listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            self._listening.callback(setattr, self, "_is_listening", False)
            self._listening.enter_context(private.function_mode(self._mode))
            self._patch()

    def _patch(self) -> None:
        hooks = [
            patched(torch.nn.Module, "__call__", self._around_module),
            around_layers(self._around_module),
            private.around_functions(self._around_custom_function),
            private.around_transforms(self._around_transform),
            patched(torch.jit.ScriptFunction, "__call__", self._around_transform),
            patched(
                torch, "from_numpy", lambda run, array: self._around_function(run, [array], {})
            ),
        ]
        self._patches.enter_context(all_of(hooks))

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """The compiler would trace these hooks, and compile another graph than training runs."""
        self._patches.close()
        try:
            with self.paused(), private.without_function_mode(self._mode):
                yield
        finally:
            if self._is_listening:
                self._patch()

    # The forward pass

    def _around_module(self, call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_observing:
            return call(module, *args, **kwargs)
        self.refusal = self.refusal or parallel.kind_of_module(module)
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            self._wrapper = module
            return call(module, *args, **kwargs)  # its part is in the backward pass
        return self._users_code(module, args, kwargs, lambda: module(*args, **kwargs))

    def _around_custom_function(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_observing:
            return apply(function, *args, **kwargs)
        again = parallel.outside_the_wrapper(function)
        return self._users_code(again, args, kwargs, lambda: apply(function, *args, **kwargs))

    def _around_transform(self, transform: Any, *args: Any, **kwargs: Any) -> Any:
        """The ops of a function under `vmap`, or in TorchScript, cannot be seen one by one."""
        if not self.is_observing:
            return transform(*args, **kwargs)
        return self._users_code(transform, args, kwargs, lambda: transform(*args, **kwargs))

    def _around_compiled(self, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_observing or self._whole_steps.is_opened:
            return compiled(*args, **kwargs)
        self._listen()
        return self._users_code(compiled, args, kwargs, lambda: compiled(*args, **kwargs))

    def _users_code(self, function: Any, args: Any, kwargs: Any, proceed: Callable[[], Any]) -> Any:
        return self._whole_steps.call(function, (args, kwargs), proceed)

    def _around_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        proceed = functools.partial(func, *args, **kwargs)
        if not self.is_observing:
            return proceed()
        name = calls.name_of_call(func)
        if func in calls.BACKWARD:
            return self._backward(calls.roots_of(func, args, kwargs), proceed)
        with self.paused():
            if name in parallel.POINT_TO_POINT and func.__module__.startswith("torch.distributed"):
                self.refusal = parallel.PIPELINES
            role = calls.role_of(func, name, kwargs)
            writes = role == Role.WRITES or name == "data="
            if writes and self._writes_to_weights(name, tensors_in(first_of((args, kwargs)))):
                return proceed()
            if calls.is_about_no_values(func, name):
                return proceed()
            if name in calls.LEAVING:
                function = float if name == "__float__" else calls.by_its_name(func, name)
                return self.trace.leave(function, args[0], proceed())
            if name in clipping.NAMES and self.losses:
                self._note_clip(name, args, kwargs)
            again = calls.by_its_name(func, name)
            arguments = args, kwargs
            if role == Role.WRITES and args and not self.trace.depends_on_weights(args[:1]):
                again, arguments = calls.on_its_base(again, arguments)
            result = self.trace.call(again, arguments, proceed, role)
            if func is torch.autograd.grad:
                self._note_gradient(args, kwargs)
            return result

    def _writes_to_weights(self, name: str, written: list[Any]) -> bool:
        """An update by hand may also go through `.data`, or through a view."""
        if name == "requires_grad_" or not written:
            return False
        known = {private.storage_of(v): v for v in self.trace.variables.values()}
        own = [t if self.trace.is_weight(t) else known.get(private.storage_of(t)) for t in written]
        weights = [weight for weight in own if weight is not None]
        for weight in weights if self.trace.nodes or self.count else ():  # else they are being made
            self.trace.before_write(weight)
        return bool(weights) or all(isinstance(t, torch.nn.Parameter) for t in written)

    # The backward pass

    def _backward(self, roots: tuple[list[Any], list[Any]], proceed: Callable[[], Any]) -> Any:
        with self.under_way(), self.lifted():
            loss = self.differentiated(*roots)
            loss.reached.update(map(self.weight, private.leaves_behind(roots[0], 0)))
            with self._accumulation.adding(
                loss, list(dict.fromkeys([*self.read(), *loss.reached]))
            ):
                return proceed()

    def _note_gradient(self, args: Any, kwargs: dict[str, Any]) -> None:
        """`autograd.grad` by the weights is a loss too. By an input it is a part of one."""
        sources = [t for t in tensors_in(list(args[1])) if t.is_leaf]
        is_inner = kwargs.get("create_graph") and not any(map(self.framework.is_variable, sources))
        if sources and not is_inner:
            loss = self.differentiated(*calls.roots_of(torch.autograd.grad, args, kwargs))
            loss.reached.update(map(self.weight, sources))

    def _note_clip(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if (found := clipping.clipping_by(name, args, kwargs)) is None:
            return
        title, kind, numbers, tensors = found
        given = {t.data_ptr() for t in tensors if private.has_memory(t)}
        held = (w for w in self.read() if w.variable.grad is not None)
        held = (w for w in held if private.has_memory(w.variable.grad))
        if weights := frozenset(w for w in held if w.variable.grad.data_ptr() in given):
            scale = max(self._scalers.scale_of(weight.variable) for weight in weights)
            minds = self._scalers.was_read
            self.add_clip(Clip(title, users_line(), kind, numbers, scale, weights, minds))

    # The optimizers

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._scalers.steps += 1
        if not self.is_armed:
            return
        closure, returned = kwargs.get("closure", (*args, None)[1]), None
        with self.under_way():
            if callable(closure):  # Lightning runs all of its step in there
                with torch.enable_grad():
                    returned = closure()
            self._take(optimizer, bool(getattr(optimizer, "found_inf", False)))
        self._is_skipping = True
        private.skip_step(optimizer, returned)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """An optimizer may run another, and only the outermost counts."""
        was_skipped, self._is_skipping = self._is_skipping, False
        if not (
            was_skipped or private.is_within_a_step() or getattr(optimizer, "found_inf", False)
        ):
            self.let_through(id(optimizer))
            if not private.in_backward():
                self.pause()
            elif not self._steps_in_backward:  # autograd would undo a mode that is set in here
                self._steps_in_backward = True
                self._attached.enter_context(private.around_backward_passes(self._around_engine))

    def _around_engine(self, run: Any, *args: Any, **kwargs: Any) -> Any:
        with self.under_way():
            return run(*args, **kwargs)

    def _take(self, optimizer: Any, overflowed: bool) -> None:
        with self.paused():
            variables = [weight for weight in parameters_of(optimizer) if weight.requires_grad]
            self.refusal = self.refusal or parallel.kind_of_weights(variables)
            if self.refusal:
                return
            gradients = {weight: gradient_of(weight) for weight in map(self.weight, variables)}
            if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # it is a fused one
                gradients = {w: g if g is None else g / float(scale) for w, g in gradients.items()}
            overflowed = overflowed and self._scalers.can_back_off
            update = self.update_of(id(optimizer), gradients, overflowed=overflowed)
            rates = {id(w): g.get("lr") for g in optimizer.param_groups for w in g["params"]}
            kind = type(optimizer).__name__
            update.sizes = usual_sizes(gradients, kind, lambda w: rates[id(w.variable)])
            if not self._whole_steps.takes(update):
                self.add_update(update)

    def update_of(self, optimizer: Any, gradients: dict[Weight, Any], **facts: Any) -> Update:
        """With only those of its losses that have not been cleared out of `.grad`."""
        update = super().update_of(optimizer, gradients, **facts)
        added, earlier, cleared = self._accumulation.take(gradients)
        direct: list[Loss] = [loss for loss in update.losses if loss not in self._accumulation.seen]
        losses = [loss for loss in self.losses if loss in (*added, *direct)] or update.losses
        doubt = parallel.why_gradients_may_differ(self._wrapper)
        return replace(update, losses=losses, earlier=earlier, dropped=cleared, doubt=doubt)

    def optimizer_classes(self) -> tuple[type, ...]:
        return torch.optim.Optimizer, *(optimizer_classes() if keras_backend() == "torch" else ())

    def weights_of(self, optimizer: Any) -> list[Any] | None:
        if issubclass(type(optimizer), torch.optim.Optimizer):
            return parameters_of(optimizer) if vars(optimizer).get("param_groups") else []
        return keras.weights_of(optimizer)

    def without_compiler(self) -> AbstractContextManager[Any]:
        return private.uncompiled()

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """`.grad` is set aside too, or a check would copy it, and put it back before each run."""
        gradients = [(weight.variable, weight.variable.grad) for weight in self.weights]
        try:
            for variable, _ in gradients:
                variable.grad = None
            with around_optimizers(lambda optimizer, *_: private.skip_step(optimizer, None)):
                yield
        finally:
            for variable, gradient in gradients:
                variable.grad = gradient

    @functools.cached_property
    def ranks(self) -> Ranks:
        return TorchRanks.of(self._wrapper)

    def name_weights(self) -> None:
        modules, state = list(self.trace.modules.values()), TorchState()
        state.add(module for module in modules if not is_layer(module))
        for variable in (v for layer in filter(is_layer, modules) for v in layer.variables):
            self.weight(variable)
        for weight in self.weights:
            weight.name = weight.name or state.name(weight.variable)
        super().name_weights()


OBSERVER = TorchObserver
