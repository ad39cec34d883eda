"""Saves parameters, buffers, gradients, optimizers and random streams, and puts them back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding import new_memory
from gradcheck.adapters.torch.binding.copies import of_class, overlaps, plain, with_hooks
from gradcheck.adapters.torch.binding.memory import Region, free_on, region_of, whole
from gradcheck.adapters.torch.binding.settings import Autocast, guarding_group_norm
from gradcheck.adapters.torch.binding.surroundings import TRAINERS, Surroundings
from gradcheck.adapters.torch.binding.tensors import numbers_of, unwrap
from gradcheck.adapters.torch.binding.watching import Watcher
from gradcheck.frameworks.engine import Function
from gradcheck.frameworks.keras.layers import is_keras_variable, is_layer, watching_variables
from gradcheck.frameworks.loading import keras_backend
from gradcheck.frameworks.modules import names_of_variables
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.state import State, Watch, Weights
from gradcheck.numerics.layout import Array

HOLDERS = (torch.Tensor, torch.nn.Module, torch.Generator, *TRAINERS)
# A plain tensor with more entries than this, and than all the variables together, is a data set.
# It is saved only once an op is about to write to it. Frozen matrices are saved up to this many
# entries in all, and the others only once an op or a kernel may write to them.
_LARGEST_SAVED = 1 << 24


def _outline(module: Any) -> list[Any]:
    """It changes as a lazy module is built."""
    weights = ((id(weight), type(weight)) for weight in module.parameters(False))
    return [type(module), *weights, *map(id, module.children())]


class TorchState(State):
    """A plain tensor is a variable only if it needs a gradient, or an op of a run writes to it.

    The bytes of the others are saved too, since a kernel or a backward pass may write to them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.autocast = Autocast()  # that the user called the check under
        self.has_drawn = self._normalises_channels_last = False
        self.output_strides: dict[int, tuple[int, ...]] = {}  # of those that are not contiguous
        self._activations: dict[int, Any] = {}  # read from a graph that the user built earlier
        self._holders: dict[int, Any] = {}
        self._outlines: dict[int, list[Any]] = {}
        self._plain: dict[int, Any] = {}  # the tensors whose bytes are saved
        self._unfrozen: set[int] = set()  # the variables that needed a gradient as they were read
        self._saved_whole = WeakSet[Any]()  # the storages of which all bytes are saved
        self._by_storage = WeakKeyDictionary[Any, list[Any]]()  # the variables that lie in each
        self._unsaved: set[int] = set()  # the frozen variables that stand for their own saved value
        self._frozen_entries = 0
        self._names: dict[int, str] = {}
        self.around = Surroundings()

    def add(self, holders: Iterable[Any]) -> None:
        holders = list(holders)
        with private.tracing_paused(), torch.no_grad():
            for given in holders:
                self._add(given)
            largest = max(_LARGEST_SAVED, sum(v.numel() for v in self.variables.values()))
            for tensor in filter(_is_built_tensor, holders):
                self._hold(tensor)
                if _has_bytes(tensor) and region_of(tensor).span <= largest:
                    self._add_bytes(tensor)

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
                self.objects.add_owned([holder])

    def _add_tensor(self, tensor: Any, is_written: bool = False) -> None:
        if tensor is None or id(tensor) in self.variables or not _has_bytes(tensor):
            return
        is_frozen = not tensor.requires_grad and tensor.ndim > 1
        self._frozen_entries += tensor.numel() if is_frozen else 0
        if is_frozen and self._frozen_entries > _LARGEST_SAVED and not is_written:
            self.variables[id(tensor)], self._saved[id(tensor)] = tensor, private.untracked(tensor)
            self._unsaved.add(id(tensor))
        else:
            self._keep(tensor)
        self._by_storage.setdefault(tensor.untyped_storage(), []).append(tensor)
        self._hold(tensor)

    def save_frozen(self, tensor: Any) -> None:
        """Saves the frozen variables that share this tensor's memory, before it may be written."""
        if self._unsaved and private.has_memory(tensor):
            for variable in self._by_storage.get(tensor.untyped_storage(), ()):
                self._save(variable)

    def _save(self, variable: Any) -> None:
        if id(variable) in self._unsaved:
            self._unsaved.remove(id(variable))
            with private.tracing_paused():
                self._saved[id(variable)] = self._saved[id(variable)].clone()

    def lasting_views(self, storage: Any, regions: list[Region]) -> list[Any | None]:
        """For each region of a variable that still has its saved value, a view of that value.

        A recording can hold these, where it would otherwise need a copy of every weight.
        """
        views: list[Any | None] = [None] * len(regions)
        for variable in self._by_storage.get(storage, ()):
            own, saved = region_of(variable), self._saved[id(variable)]
            inside = [k for k, region in enumerate(regions) if own.contains(region)]
            alike = variable.untyped_storage() is storage and saved.stride() == own.strides
            if inside and alike and torch.equal(saved, private.untracked(variable)):
                for k in inside:
                    views[k] = regions[k].of(saved, own.offset - saved.storage_offset())
        return views

    def _add_bytes(self, tensor: Any) -> None:
        if id(tensor) not in self.variables and id(tensor) not in self._plain:
            self._plain[id(tensor)] = tensor
            self.around.add_memory(tensor)

    def save_before_write(self, tensor: Any) -> None:
        """For a tensor that outlives the run, and that an op is about to write to."""
        storage = tensor.untyped_storage()
        if storage not in self._saved_whole:
            self._saved_whole.add(storage)
            self._add_bytes(whole(tensor))

    def storages(self) -> WeakSet[Any]:
        return WeakSet(tensor.untyped_storage() for tensor in self.variables.values())

    def keep_what_was_built(self) -> list[Any]:
        """Takes the modules that a run has built as they are now. Returns their new parameters."""
        modules = (self._holders[key] for key in self._outlines)
        grown = [m for m in modules if _outline(m) != self._outlines[id(m)]]
        created = [p for m in grown for p in m.parameters() if id(p) not in self.variables]
        for module in grown:
            del self._holders[id(module)]
            self.around.forget(module)
            self.objects.keep(module)
            self.add([*module.modules(), *module.parameters()])
        return created

    def watched(self, run: Callable[[], Any]) -> tuple[Any, Watch]:
        __tracebackhide__ = True
        with self._watcher() as watcher:
            result = run()
            watcher.follow_graph(tensor for _, tensor in result[0])
        outputs = ((k, y) for k, (_, y) in enumerate(result[0]) if private.has_memory(y))
        self.output_strides = {
            k: y.stride() for k, y in outputs if not y.is_contiguous() and not overlaps(y)
        }
        return result, watcher.watch

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        with self._watcher() as watcher:
            yield watcher.watch

    @contextmanager
    def _watcher(self) -> Iterator[Watcher]:
        """Saves each tensor from outside before it is first written to."""
        kept = self.storages()

        def on_read(tensor: Any) -> None:
            self._unfrozen.add(id(tensor))
            self.add([tensor])

        def on_write(tensor: Any) -> None:
            self.save_frozen(tensor)
            if tensor.untyped_storage() not in kept:
                self._add_written(tensor)
                kept.add(tensor.untyped_storage())

        def touched(variable: Any) -> None:
            if keras_backend() == "torch" and id(unwrap(variable)) not in self.variables:
                self.add([variable])
                watcher.watch.created.append(unwrap(variable))

        watcher = Watcher(self.variables, on_read, on_write, self.save_frozen)
        with watching_variables(touched, []), watcher.hooks():
            yield watcher
        watcher.watch.created += self.keep_what_was_built()
        self.has_drawn |= watcher.has_drawn
        self._normalises_channels_last |= watcher.normalises_channels_last
        self._activations |= watcher.activations

    def _add_written(self, tensor: Any) -> None:
        """All of its memory, as later writes may go to other parts of that."""
        is_all = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
        self._add_tensor(tensor if is_all else whole(tensor), is_written=True)

    def calling(self, weights: Weights | None) -> Any:
        guards = [guarding_group_norm()] if self._normalises_channels_last else []
        return all_of([self.autocast.resumed(), *guards])

    @contextmanager
    def without_history(self) -> Iterator[bool]:
        """Keeps a backward pass out of the user's earlier graphs. Yields whether it could."""
        with ExitStack() as stack:
            cut = map(private.detached_in_place, self._activations.values())
            yield False not in list(map(stack.enter_context, cut))

    def as_given(self, tensor: Any, needs_gradient: bool) -> Any:
        """The tensor itself, unless its history or its flag is in the way. Then its memory."""
        if tensor.is_leaf and tensor.requires_grad == needs_gradient:
            return tensor
        shared = plain(private.untracked(tensor)).detach().requires_grad_(needs_gradient)
        return of_class(with_hooks(shared, tensor) if needs_gradient else shared, tensor)

    def loses_in_copying(self, tensors: list[Any]) -> bool:
        held = [tensor for tensor in tensors if private.has_memory(tensor)]
        storages = {tensor.untyped_storage() for tensor in held}
        return len(storages) < len(held) or any(map(overlaps, held))

    def free_on_device(self, tensors: list[Any]) -> int | None:
        return free_on({tensor.device for tensor in tensors if tensor is not None})

    def version(self, tensor: Any) -> int:
        return private.version_of(tensor)

    def filling(self, filler: float) -> Any:
        return new_memory.filling(filler)

    def watching_creation(self) -> Any:
        return self.watching()

    def _read(self, variable: Any) -> Any:
        return private.untracked(variable).clone()

    def _write(self, variable: Any, saved: Any) -> None:
        if id(variable) not in self._unsaved:
            self.assign(variable, saved)

    def saved_tensor(self, variable: Any) -> Any:
        self._save(variable)
        return self._saved[id(variable)]

    def saved_value(self, variable: Any) -> Array:
        return numbers_of(self.saved_tensor(variable))

    def size(self, variable: Any) -> int:
        return int(variable.numel())

    def held(self, variable: Any) -> Any:
        return self._read(variable)

    def assign(self, variable: Any, tensor: Any) -> None:
        self._save(variable)
        target = private.untracked(variable)
        for axis in (
            k for k, stride in enumerate(target.stride()) if not stride and target.numel()
        ):
            target, tensor = target.narrow(axis, 0, 1), tensor.narrow(axis, 0, 1)  # it is expanded
        target.copy_(tensor)

    def restore(self, but: Iterable[Any] = ()) -> None:
        with private.tracing_paused():
            self.around.restore(with_streams=not self.only_variables)
        super().restore(but)
        torch.clear_autocast_cache()  # it holds narrow copies of the weights

    def name(self, variable: Any) -> str:
        if id(variable) in self._wrappers:
            return super().name(variable)
        self._names = self._names or self._all_names()
        return self._names.get(id(variable), type(variable).__name__.lower())

    def _all_names(self) -> dict[int, str]:
        """As in a `state_dict`."""
        modules = [self._holders[key] for key in self._outlines]
        inner = {id(part) for module in modules for part in module.children()}
        roots = (module for module in modules if id(module) not in inner)
        return names_of_variables((m, [*m.named_parameters(), *m.named_buffers()]) for m in roots)

    def trainable(self, variable: Any) -> bool:
        wrapped = id(variable) in self._wrappers
        if wrapped:
            return super().trainable(variable)
        return bool(variable.requires_grad) or id(variable) in self._unfrozen


def _is_built_tensor(item: Any) -> bool:
    is_tensor = isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item)
    return is_tensor and not item.is_inference()


def _has_bytes(tensor: Any) -> bool:
    return _is_built_tensor(tensor) and private.has_memory(tensor) and not tensor.is_quantized


def state_of(function: Function) -> TorchState:
    state = function.root.state
    assert isinstance(state, TorchState)
    return state
