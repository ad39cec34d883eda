"""Saves parameters, buffers, gradients, optimizers and random streams, and puts them back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.draws import Streams, draws
from gradcheck.adapters.torch.binding.memory import whole
from gradcheck.adapters.torch.binding.op_kinds import written_by
from gradcheck.adapters.torch.binding.settings import Autocast
from gradcheck.adapters.torch.binding.tensors import numbers_of, tensors_in, unwrap
from gradcheck.frameworks.engine import Function
from gradcheck.frameworks.keras.layers import is_keras_variable, is_layer, watching_variables
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.state import State, Watch
from gradcheck.numerics.layout import Array

TRAINERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
HOLDERS = (torch.Tensor, torch.nn.Module, torch.Generator, *TRAINERS)


def _put_back(container: Any, items: Any) -> None:
    if isinstance(container, list):
        container[:] = items
        return
    for key in container.keys() - items.keys():
        del container[key]
    container.update(items)


def _nested(container: Any) -> Iterator[Any]:
    if isinstance(container, list | dict):
        yield container
        for item in container.values() if isinstance(container, dict) else container:
            yield from _nested(item)


def _outline(module: Any) -> list[Any]:
    """It changes as a lazy module is built."""
    return [type(module), *(id(p) for p in module.parameters(False)), *map(id, module.children())]


class _Surroundings:
    """All but the values of tensors."""

    def __init__(self) -> None:
        self.streams = Streams()
        self.generators: list[Streams] = []
        self.attributes: dict[int, tuple[Any, Any]] = {}  # of modules, each with a copy
        self.registries: dict[int, tuple[Any, Any]] = {}  # their tensors, and trainers' contents
        self.gradients: list[tuple[Any, Any, Any]] = []  # a tensor, its `.grad`, and a copy

    def add(self, holder: Any) -> None:
        if isinstance(holder, torch.Generator):
            self.generators.append(Streams([holder]))
        elif isinstance(holder, torch.Tensor):
            gradient = holder.grad if holder.is_leaf else None
            self.gradients.append((holder, gradient, gradient is None or gradient.clone()))
        elif isinstance(holder, TRAINERS):
            self.registries |= {id(c): (c, c.copy()) for c in _nested(vars(holder))}
        else:
            self.attributes[id(holder)] = vars(holder), vars(holder).copy()
            self.registries |= {id(c): (c, c.copy()) for c in private.registries_of(holder)}

    def restore(self, everything: bool) -> None:
        for container, items in self.registries.values():
            _put_back(container, items)
        for streams in self.generators:
            streams.restore()
        if everything:
            for container, items in self.attributes.values():
                _put_back(container, items)
            self.streams.restore()
        for tensor, gradient, values in self.gradients:
            if gradient is not None:
                private.untracked(gradient).copy_(values)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient


class TorchState(State):
    """A plain tensor belongs to it only if it needs a gradient, or a run writes to it."""

    def __init__(self) -> None:
        super().__init__()
        self.autocast = Autocast()  # that the user called the check under
        self.reaches_outside = False  # the function reads a tensor from a graph of the user's
        self.has_drawn = False
        self._holders: dict[int, Any] = {}
        self._outlines: dict[int, list[Any]] = {}
        self._memory: dict[int, Any] = {}  # of each variable, as `tensor.data = ...` may swap it
        self._names: dict[int, str] = {}
        self.around = _Surroundings()

    def add(self, holders: Iterable[Any]) -> None:
        with private.tracing_paused(), torch.no_grad():
            for given in holders:
                self._add(given)

    def _add(self, given: Any) -> None:
        if is_keras_variable(given) and keras_backend() == "torch":
            self._wrappers[id(tensor := unwrap(given))] = given
            self._add_tensor(tensor)
        elif isinstance(given, torch.Tensor):
            if given.is_leaf and given.requires_grad or isinstance(given, torch.nn.Parameter):
                self._add_tensor(given)
        elif isinstance(given, HOLDERS) and not is_layer(given):
            self._hold(given)
            if isinstance(given, torch.nn.Module):
                for tensor in given.buffers(False):
                    self._add_tensor(tensor)

    def _hold(self, holder: Any) -> None:
        if id(holder) not in self._holders:
            self._holders[id(holder)], self._names = holder, {}
            self.around.add(holder)
            if isinstance(holder, torch.nn.Module):
                self._outlines[id(holder)] = _outline(holder)

    def _add_tensor(self, tensor: Any) -> None:
        if tensor is None or id(tensor) in self.variables or torch.nn.parameter.is_lazy(tensor):
            return
        if private.has_memory(tensor) and not tensor.is_inference():
            self._keep(tensor)
            self._memory[id(tensor)] = private.untracked(tensor)
            self._hold(tensor)

    def storages(self) -> WeakSet[Any]:
        return WeakSet(tensor.untyped_storage() for tensor in self.variables.values())

    def keep_what_was_built(self) -> list[Any]:
        """Takes the modules that a run has built as they are now. Returns their new parameters."""
        modules = (self._holders[key] for key in self._outlines)
        grown = [m for m in modules if _outline(m) != self._outlines[id(m)]]
        created = [p for m in grown for p in m.parameters() if id(p) not in self.variables]
        for module in grown:
            del self._holders[id(module)]
            self.add([*module.modules(), *module.parameters()])
        return created

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        """Saves each tensor from outside before it is first written to."""
        watch, read, kept = Watch(), dict[int, Any](), self.storages()
        made = WeakSet[Any]()  # not ids: that of a freed storage may pass to one of the user's
        views: dict[int, Any] = {}  # that the run has taken of tensors from outside

        def outside(tensor: Any) -> bool:
            return private.has_memory(tensor) and tensor.untyped_storage() not in made

        def around(op: Any, args: Any, kwargs: Any) -> Any:
            inputs = tensors_in((args, kwargs))
            for tensor in (t for t in inputs if t.requires_grad and id(t) not in views):
                if id(tensor) in self.variables or tensor.is_leaf and outside(tensor):
                    self._add_tensor(read.setdefault(id(tensor), tensor))
                elif outside(tensor):
                    self.reaches_outside = True
            for tensor in filter(outside, written_by(op, args, kwargs)):
                if tensor.untyped_storage() not in kept:
                    self._add_written(tensor)
                    kept.add(tensor.untyped_storage())
            self.has_drawn |= draws(op)
            result = op(*args, **kwargs)
            signature = private.signature_of(op)
            if signature.name == "lift_fresh" or not (signature.is_view or signature.written):
                for tensor in filter(private.has_memory, tensors_in(result)):
                    made.add(tensor.untyped_storage())
                    watch.count(tensor.numel())
            elif signature.is_view:
                views.update((id(t), t) for t in tensors_in(result) if outside(t))
            return result

        def touched(variable: Any) -> None:
            if keras_backend() == "torch" and id(unwrap(variable)) not in self.variables:
                self.add([variable])
                watch.created.append(unwrap(variable))

        with watching_variables(touched, []), private.around_ops(around):
            yield watch
        watch.created += self.keep_what_was_built()
        watch.read = list(read.values())

    def _add_written(self, tensor: Any) -> None:
        """All of its memory, as later writes may go to other parts of that."""
        is_all = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
        self._add_tensor(tensor if is_all else whole(tensor))

    def calling(self, weights: Sequence[tuple[Any, Any]] | None) -> Any:
        return self.autocast.resumed()

    def watching_creation(self) -> Any:
        return self.watching()

    @contextmanager
    def as_it_is_now(self, but: Iterable[Any]) -> Iterator[None]:
        first, self.around = self.around, _Surroundings()
        known = set(self._holders)
        for holder in self._holders.values():
            self.around.add(holder)
        try:
            with super().as_it_is_now(but):
                yield
        finally:
            self.around = first
            for key in self._holders.keys() - known:
                first.add(self._holders[key])

    def _read(self, variable: Any) -> Any:
        return private.untracked(variable).clone()

    def _write(self, variable: Any, saved: Any) -> None:
        memory = self._memory[id(variable)]
        if variable.data_ptr() != memory.data_ptr() or variable.shape != memory.shape:
            variable.data = memory
        self.assign(variable, saved)

    def saved_tensor(self, variable: Any) -> Any:
        return self._saved[id(variable)]

    def saved_value(self, variable: Any) -> Array:
        return numbers_of(self.saved_tensor(variable))

    def held(self, variable: Any) -> Any:
        return self._read(variable)

    def assign(self, variable: Any, tensor: Any) -> None:
        target = private.untracked(variable)
        for axis in (
            k for k, stride in enumerate(target.stride()) if not stride and target.numel()
        ):
            target, tensor = target.narrow(axis, 0, 1), tensor.narrow(axis, 0, 1)  # it is expanded
        target.copy_(tensor)

    def restore(self, but: Iterable[Any] = ()) -> None:
        super().restore(but)
        self.around.restore(everything=not self.only_variables)
        torch.clear_autocast_cache()  # it holds narrow copies of the weights

    def name(self, variable: Any) -> str:
        if id(variable) in self._wrappers:
            return super().name(variable)
        self._names = self._names or self._all_names()
        return self._names.get(id(variable), type(variable).__name__.lower())

    def _all_names(self) -> dict[int, str]:
        """As in a `state_dict`. Of several models, each one's class goes first."""
        modules = [self._holders[key] for key in self._outlines]
        inner = {id(part) for module in modules for part in module.children()}
        roots = [m for m in modules if id(m) not in inner and (m.state_dict() or not modules[1:])]
        names: dict[int, str] = {}
        for root in reversed(roots):
            prefix = type(root).__name__ if len(roots) > 1 else ""
            named = (*root.named_buffers(prefix), *root.named_parameters(prefix))
            names |= {id(tensor): name for name, tensor in named}
        return names

    def trainable(self, variable: Any) -> bool:
        wrapped = id(variable) in self._wrappers
        return super().trainable(variable) if wrapped else bool(variable.requires_grad)


def state_of(function: Function) -> TorchState:
    state = function.root.state
    assert isinstance(state, TorchState)
    return state
