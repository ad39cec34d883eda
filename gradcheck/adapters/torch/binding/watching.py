"""Watches a first run, for the weights that it reads and the tensors that it writes."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding import op_kinds
from gradcheck.adapters.torch.binding.draws import Streams, draws
from gradcheck.adapters.torch.binding.tensors import tensors_in
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import PADDING
from gradcheck.frameworks.state import Watch

OnTensor = Callable[[Any], None]


class Watcher:
    """Sorts the tensors of a run into those that it made and those that came from outside.

    A weight counts as read if an op or a custom function gets it, if its pointer is taken, or if
    autograd's graph leads to it. A kernel of Triton or C++ shows only in the last three ways.
    """

    def __init__(
        self, known: Container[int], on_read: OnTensor, on_write: OnTensor, on_exposure: OnTensor
    ) -> None:
        """`known` has the ids of variables. The others are called with a tensor from outside,
        before the op that uses it runs. A tensor is exposed if a kernel or NumPy may write to it.
        """
        self._known, self._on_read, self._on_write = known, on_read, on_write
        self._on_exposure = on_exposure
        self.watch = Watch()
        self.activations: dict[int, Any] = {}  # read from a graph that the user built earlier
        self.has_drawn = self.normalises_channels_last = False
        self._read: set[int] = set()
        self._made = WeakSet[Any]()  # not ids: that of a freed storage may pass to a user's
        self._views: dict[int, Any] = {}  # that the run has taken of tensors from outside
        self._start = private.next_node_number()

    def hooks(self) -> AbstractContextManager[None]:
        hooks = [
            private.around_functions(self._around_function),
            patched(torch.Tensor, "data_ptr", self._around_pointer),
            patched(torch.Tensor, "numpy", self._around_numpy),
            private.around_ops(self._around_op),
        ]
        return all_of(hooks)

    def follow_graph(self, outputs: Iterable[Any]) -> None:
        self._note_read(private.leaves_behind(outputs, self._start))

    def _is_outside(self, tensor: Any) -> bool:
        return private.has_memory(tensor) and tensor.untyped_storage() not in self._made

    def _is_trained(self, tensor: Any) -> bool:
        """TorchScript that has been optimised hands its ops detached aliases of the weights."""
        return tensor.requires_grad or any(map(tensor.is_set_to, self.watch.read))

    def _note_read(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if not tensor.requires_grad or id(tensor) in self._views or id(tensor) in self._read:
                continue
            if isinstance(tensor, torch.nn.Parameter) and not private.has_memory(tensor):
                self._read.add(id(tensor))
                self.watch.unusable.append(tensor)
            elif id(tensor) in self._known or tensor.is_leaf and self._is_outside(tensor):
                self._read.add(id(tensor))
                self.watch.read.append(tensor)
                self._on_read(tensor)
            elif self._is_outside(tensor):
                self.activations[id(tensor)] = tensor

    def _around_function(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not private.in_func_transform():
            self._note_read(given := tensors_in((args, kwargs)))
            for tensor in given:
                self._on_exposure(tensor)
        result = apply(function, *args, **kwargs)
        # A kernel may hand back memory that no op has made.
        self._views.update(
            (id(t), t) for t in tensors_in(result) if t.grad_fn is not None and self._is_outside(t)
        )
        return result

    def _around_pointer(self, data_ptr: Any, tensor: Any) -> Any:
        if not torch.nn.parameter.is_lazy(tensor):
            self._note_read([tensor])
            self._on_exposure(tensor)
        return data_ptr(tensor)

    def _around_numpy(self, numpy: Any, tensor: Any, force: bool = False) -> Any:
        if not private.in_func_transform():
            self._on_exposure(tensor)
        return numpy(tensor, force=force)

    def _around_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._note_read(tensors_in((args, kwargs)))
        for tensor in filter(self._is_outside, op_kinds.written_by(op, args, kwargs)):
            self._on_write(tensor)
        streams = Streams((*args, *kwargs.values())) if draws(op) and not self.has_drawn else None
        signature = private.signature_of(op)
        if signature.name == "native_group_norm":
            self.normalises_channels_last |= not args[0].is_contiguous()
        if (
            PADDING not in self.watch.on_purpose
            and op_kinds.reads_padding_row(op, args)
            and self._is_trained(args[0])
        ):
            self.watch.on_purpose.append(PADDING)
        result = op(*args, **kwargs)
        if streams is not None:  # attention is tagged as random, whatever its rate of dropout
            self.has_drawn = streams != Streams(streams.generators)
        if signature.name == "lift_fresh" or not (signature.is_view or signature.written):
            for tensor in filter(private.has_memory, tensors_in(result)):
                self._made.add(tensor.untyped_storage())
                self.watch.count(tensor.numel())
        elif signature.is_view:
            self._views.update((id(t), t) for t in tensors_in(result) if self._is_outside(t))
        return result
