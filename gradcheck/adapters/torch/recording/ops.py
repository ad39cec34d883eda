"""Turns each op, as it runs, into an op that writes nothing in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradcheck import clock
from gradcheck.adapters.recording import GroupRecorder
from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding import op_kinds
from gradcheck.adapters.torch.binding.draws import Streams, draws
from gradcheck.adapters.torch.binding.memory import Gathering, Region, own_view, whole
from gradcheck.adapters.torch.binding.state import TorchState
from gradcheck.adapters.torch.binding.tensors import numbers_of, refilled, tensors_in
from gradcheck.adapters.torch.recording.hooks import TorchListener
from gradcheck.adapters.torch.recording.kernels import INPUT, Layouts, Out
from gradcheck.adapters.torch.recording.rewritten import Kernel, rewritten
from gradcheck.adapters.torch.recording.values import Buffer, Piece, Values
from gradcheck.calls.source_lines import calling_line
from gradcheck.frameworks.engine import Keep
from gradcheck.frameworks.protocol import CHECKPOINT
from gradcheck.program.program import Kind, Op, Trait

_COPY = (Trait.EXACT | Trait.COPIES).value
_STOP = _COPY | (Trait.STOPS | Trait.CUSTOM_RULE).value


class _Origin(NamedTuple):
    name: str
    source: str | None
    layers: tuple[Any, ...]


class OpRecorder(GroupRecorder, TorchListener):
    """The half of the recorder that deals with single ops, stops and random draws."""

    def __init__(self, keep: Keep, state: TorchState) -> None:
        self.values = Values(Keep.VALUES in keep, state, self._gather)
        super().__init__(self.values, Keep.SOURCES in keep)
        self.exposed: list[list[Buffer]] = [[]]  # by each open group
        self.attached: set[int] = set()  # the values that a gradient could flow back from
        self._cuts = WeakIdKeyDictionary()  # where a tensor may have been cut
        self._state, self.has_hooked_leaves = state, False

    def phase(self) -> int:
        if not private.in_backward():
            return 0
        return (Trait.REPLAYS if torch.is_grad_enabled() else Trait.BACKWARD).value

    def _here(self, name: str) -> _Origin:
        return _Origin(name, calling_line() if self.with_sources else None, self.layers)

    def around_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        clock.tick()
        signature, values = private.signature_of(op), self.values
        name, given = signature.name, tensors_in((args, kwargs))
        if name in op_kinds.READ_NO_VALUES:
            return self._constant(op, args, op(*args, **kwargs))
        if name in op_kinds.ALIASES and private.has_memory(given[0]):
            return self._alias(name, given[0], op(*args, **kwargs))
        unread = name in op_kinds.BY_ADDRESS or torch.Tag.inplace_view in op.tags
        if unread or signature.is_view and values.is_overwritten(given[0]):
            return op(*args, **kwargs)  # it is gathered from memory if it is ever read
        if any(tensor.is_meta for tensor in given) or op_kinds.copies_onto_itself(op, args):
            return op(*args, **kwargs)
        return self._record_op(op, args, kwargs)

    def _constant(self, op: Any, args: Any, result: Any) -> Any:
        """It is numbered at its first use, as a kernel may fill it before that."""
        name = private.signature_of(op).name
        if self.values.buffer(result, made=True) is None:
            return result
        if name in op_kinds.UNWRITTEN:
            whole(result, torch.uint8).zero_()  # or else it would differ from run to run
        if name in op_kinds.FILLED or draws(op):
            number = self._made(result, keep=True)
            if draws(op):
                self._note_draw([result], [number])
            elif isinstance(fill := args[op_kinds.FILLED[name]], float):
                self.values.write(number, fill)
        return result

    def _alias(self, name: str, tensor: Any, result: Any) -> Any:
        self.values.buffer(tensor, made=name == "lift_fresh")
        if (number := self.values.find(tensor)) is not None:
            self.values.name(result, number)
            if tensor.requires_grad and number in self.values.varying:
                self.attached.add(number)
                self._cuts[result] = self._here("detach")
        return result

    def input(self, tensor: Any, keep: bool = False) -> int:
        """Its value, behind a stop if autograd will hand it no gradient."""
        number = self.values.of(tensor)
        if tensor.requires_grad and number in self.values.varying:
            self.attached.add(number)
        tracked = tensor.requires_grad and torch.is_grad_enabled()
        if (
            number in self.attached
            and not tracked
            and not self.in_custom_function
            and not self.phase()
        ):
            origin = self._here("detach" if torch.is_grad_enabled() else "no_grad")
            origin = origin if tensor.requires_grad else self._cuts.get(tensor, origin)
            number = self._plain(origin, private.alias, [number], tensor, _STOP)
        if keep:
            self.values.keep(tensor, number)
        return number

    def after_checkpoint(self, result: Any) -> Any:
        """If none of its inputs needs a gradient, its results are cut from the weights inside."""
        for tensor in tensors_in(result):
            self._cuts[tensor] = self._here(CHECKPOINT)
        return result

    def copy(self, tensor: Any, number: int) -> int:
        return self._plain(self._here("alias"), own_view, [number], tensor, _COPY)

    def _gather(self, tensor: Any, region: Region, pieces: list[Piece]) -> int:
        regions, inputs = [piece[0] for piece in pieces], [piece[1] for piece in pieces]
        retyped = len({each.dtype.to_real() for each in (region, *regions)}) > 1
        traits = Trait.ESCAPES if retyped or any(each.is_lazy for each in regions) else Trait.EXACT
        kernel, origin = Gathering(region, tuple(regions)), self._here("as_strided")
        self.values.name(
            tensor, number := self._plain(origin, kernel, inputs, tensor, traits.value)
        )
        return number

    def _plain(
        self, origin: _Origin, kernel: Any, inputs: list[int], tensor: Any, traits: int
    ) -> int:
        """An op that stands for no op of its own. The tensor keeps the name that it has."""
        output = self.values.new(private.untracked(tensor))
        attrs = {"op": kernel, "args": [INPUT] * len(inputs), "kwargs": {}}
        self._add(origin, inputs, [output], attrs, traits)
        return output

    def _add(
        self, origin: _Origin, inputs: list[int], outputs: list[int], attrs: Any, traits: int
    ) -> None:
        if not self.values.varying.isdisjoint(inputs):
            self.values.varying.update(outputs)
        if not self.attached.isdisjoint(inputs) and not traits & Trait.STOPS.value:
            self.attached.update(k for k in outputs if not self.values.described[k].is_choice)
        ends, traits = (tuple(inputs), tuple(outputs)), traits | self.phase()
        if traits & Trait.BACKWARD.value and (self.has_hooked_leaves or calling_line()):
            traits |= Trait.CUSTOM_RULE.value  # a hook from before the check may have run it
        self.open[-1].append(
            Op(
                origin.name,
                *ends,
                Kind.OP,
                attrs,
                traits,
                source=origin.source,
                layers=origin.layers,
            )
        )

    def _made(self, tensor: Any, keep: bool = False, is_view: bool = False) -> int:
        if len(self.open) > 1 and not is_view:
            self.values.buffer(tensor, made=True)
            self.exposed[-1] += filter(None, [self.values.expose(tensor)])
        return self.values.new(tensor, keep, made=not is_view)

    def _note_draw(self, tensors: Sequence[Any], numbers: Sequence[int]) -> None:
        self.values.data.update(numbers)
        hashes = (hash(numbers_of(tensor).tobytes()) for tensor in tensors)
        self.drawn[private.in_backward()].update(hashes)

    def _cut_and_written(
        self, read: list[Any], inputs: list[int], written: list[Any]
    ) -> list[tuple[int, int, Any]]:
        """Autograd passes over a write such as `y.data.clamp_(0)`, and `y` keeps its gradient.

        Gives each such input's position, its value before the stop, and a copy of its entries.
        """
        places = (k for k, t in enumerate(read) if any(t is w for w in written))
        found = ((k, self.values.of(read[k])) for k in places if private.has_memory(read[k]))
        return [(k, own, read[k].clone()) for k, own in found if own != inputs[k]]

    def _record_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        signature, values, traits = private.signature_of(op), self.values, op_kinds.traits(op)
        written = op_kinds.written_by(op, args, kwargs)
        kernel, own_args, own_kwargs, results = self._without_unread(op, args, kwargs)
        read, opaque = tensors_in((own_args, own_kwargs)), bool(traits & Trait.OPAQUE.value)
        inputs = [self.input(tensor, opaque) for tensor in read]
        varies = not values.varying.isdisjoint(inputs)
        streams = Streams((*args, *kwargs.values())) if draws(op) else None
        cut = self._cut_and_written(read, inputs, written) if self.with_sources else []
        for tensor in written:
            if private.in_backward() and values.is_unsaved(tensor):
                self._state.save_before_write(tensor)
            values.before_write(tensor)
        result = op(*args, **kwargs)
        for position, uncut, before in cut:  # a guard that changes nothing cuts nothing
            if torch.equal(read[position], before):
                inputs[position] = uncut
        for tensor in written:
            values.after_write(tensor)
        outputs = [*written, *(t for t in tensors_in(result) if not any(t is w for w in written))]
        if results is not None:
            del outputs[len(written) + results :]
        drew = streams is not None and streams.key != Streams(streams.generators).key
        constant = not varies and (drew or opaque)
        # A view of a sparse tensor has memory of its own.
        is_view = signature.is_view and private.has_memory(read[0])
        made = [self._made(tensor, opaque or constant, is_view) for tensor in outputs]
        for tensor in written:
            values.forget_if_weight(tensor)
        if constant:
            self._note_draw(outputs if drew else [], made)
        elif made:
            reads_floats = any(values.described[k].eps for k in inputs)
            attrs = {
                "op": kernel,
                "args": refilled(own_args, lambda _: INPUT),
                "kwargs": refilled(own_kwargs or {}, lambda _: INPUT),
                "devices": [] if all(t.is_cpu for t in read) else [t.device for t in read],
                "layouts": Layouts(read) if op_kinds.may_go_by_strides(op) else None,
                "streams": streams if drew else None,
                "types": [] if reads_floats else [t.dtype for t in outputs],
            }
            as_bits = op is torch.ops.aten.view.dtype and outputs[0].dtype != read[0].dtype
            if as_bits and not varies:
                values.data.update(values.kept(outputs))
                return result
            origin = self._here(signature.name)
            self._add(origin, inputs, made, attrs, Trait.ESCAPES.value if as_bits else traits)
            if self.with_sources and self.phase():  # without `create_graph`, its results are cut
                for tensor in outputs:
                    self._cuts[tensor] = origin._replace(name="grad")
        return result

    def _without_unread(self, op: Any, args: Any, kwargs: Any) -> Kernel:
        """The kernel to run again, and its arguments, without the tensors that it only fills."""
        signature = private.signature_of(op)
        outs = {name: refilled(kwargs[name], Out.like) for name in signature.outs if name in kwargs}
        if signature.name in op_kinds.OVERWRITE and private.has_memory(args[0]):
            args = Out.like(args[0], shaped=True), *args[1:]
        return rewritten(op, args, {**kwargs, **outs})
