"""Records a PyTorch run as a program, with its custom functions, hooks and rules as groups."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from gradcheck.adapters.recording import Owner, Pairs
from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.state import TorchState, state_of
from gradcheck.adapters.torch.binding.tensors import numbers_of, refilled, tensors_in
from gradcheck.adapters.torch.recording import groups
from gradcheck.adapters.torch.recording.ops import OpRecorder
from gradcheck.calls.source_lines import calling_line, source_of
from gradcheck.frameworks.discovery import is_library
from gradcheck.frameworks.engine import Engine, Keep
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.signatures import name_of
from gradcheck.program.kernels import Run
from gradcheck.program.program import Kind, Op, Recording, Trait, flatten


def record(engine: Engine, tensors: list[Any], vectors: list[Any], keep: Keep) -> Recording:
    recorder = _Recorder(keep, state_of(engine.function))
    values, leaves = recorder.values, engine.function.leaves
    for position, (leaf, source) in enumerate(zip(leaves, engine.sources(tensors), strict=True)):
        values.leaf(source, position, is_weight=leaf.variable is not None)
    numbered = tuple(values.new(vector, keep=True, made=True) for vector in vectors)
    values.varying.update(numbered)
    recorder.has_hooked_leaves = any(private.hooks_on(t)[0] for t in engine.sources(tensors))
    for source in engine.sources(tensors) if recorder.with_sources else ():
        private.replace_hooks_on(source, recorder.recorded_hook)
    with recorder.listening():
        outputs, derivatives = engine.differentiate(tensors, vectors)
    # While its ops are listened to, PyTorch compiles nothing and takes other formulas for some.
    recording = recorder.recording(numbered, outputs, derivatives, stands_in=True, saw_graphs=False)
    values.finish()
    return recording


class _Recorder(OpRecorder):
    """The half of the recorder that deals with groups, and with values that bypass the ops."""

    def __init__(self, keep: Keep, state: TorchState) -> None:
        super().__init__(keep, state)
        # By the id of a custom function's context, which is held so that the id stays its own.
        self._owners: dict[int, tuple[Any, Owner]] = {}

    def listening(self) -> AbstractContextManager[None]:
        hooks = [
            private.around_backwards(self._backward),
            patched(torch.Tensor, "numpy", self._numpy),
            *(patched(torch, name, self._literal) for name in ("tensor", "as_tensor")),
        ]
        if self.with_sources:
            hooks.append(private.replacing_module_hooks(self.recorded_hook))
        return all_of([*hooks, self.hooks(with_modules=self.with_sources)])

    def kept(self, nest: Any) -> tuple[int, ...]:
        with private.tracing_paused():
            return self.values.kept(tensors_in(nest))

    def fingerprint(self, nest: Any) -> object:
        """By contents, as a kernel may write with no op to show it, or write what was there."""
        with private.tracing_paused():
            held = filter(private.has_memory, tensors_in(nest))
            return [zlib.crc32(numbers_of(tensor).tobytes()) for tensor in held]

    def paired(self, values: Sequence[int | None], cotangents: Any) -> Pairs:
        cotangents = cotangents if isinstance(cotangents, tuple) else [cotangents]
        pairs = zip(values, cotangents, strict=False)
        live = [(k, c) for k, c in pairs if k is not None and isinstance(c, torch.Tensor)]
        summed = [(k, self._summed(k, cotangent)) for k, cotangent in live]
        return tuple((k, self.kept(cotangent)[0]) for k, cotangent in summed)

    def _summed(self, value: int, cotangent: Any) -> Any:
        """Autograd sums a cotangent over the axes along which its value was broadcast."""
        shape = self.values.described[value].shape
        if not self.with_sources or shape == cotangent.shape:
            return cotangent
        pairs = zip(shape[::-1], cotangent.shape[::-1], strict=False)
        fits = len(shape) <= cotangent.ndim and all(own in (1, other) for own, other in pairs)
        return cotangent.sum_to_size(shape) if fits else cotangent

    def run_group(
        self, op: Op, given: Any, proceed: Callable[[], Any]
    ) -> tuple[Any, Iterable[int]]:
        """NumPy or a kernel of the user's may write to whatever a group is handed, or makes."""
        with private.tracing_paused():
            self.exposed.append(list(filter(None, map(self.values.expose, tensors_in(given)))))
        try:
            with self.setting("in_custom_function", True):
                result = proceed()
            with private.tracing_paused():
                outputs = list(map(self._own_value, tensors_in(result)))
        finally:
            for buffer in self.exposed.pop():
                buffer.witness = None
        if not self.values.varying.isdisjoint(op.inputs):
            self.values.varying.update(outputs)
        if not self.attached.isdisjoint(op.inputs):
            self.attached.update(outputs)
        return result, outputs

    def _own_value(self, tensor: Any) -> int:
        """A result that the group only handed on, or got from elsewhere, is copied inside it."""
        number = self.values.of(tensor)
        if not any(number in op.outputs for op in flatten(reversed(self.open[-1]))):
            number = self.copy(tensor, number)
            self.values.rename(tensor, number)
        self.values.keep(tensor, number)
        return number

    def on_custom_function(
        self,
        function: Any,
        found: groups.Described,
        args: Any,
        kwargs: Any,
        proceed: Callable[..., Any],
    ) -> Any:
        rerun = groups.Rerun(function.apply, args, kwargs)
        is_the_users = not is_library(getattr(found.subject, "__module__", None))
        source = found.source if found.source and is_the_users else calling_line()
        with private.tracing_paused():
            inputs = tuple(self.input(t, keep=True) for t in tensors_in((args, kwargs)))
        op = Op(found.name, inputs, (), Kind.CUSTOM_GRADIENT, rerun=rerun, source=source)
        op = replace(op, traits=_strided((args, kwargs)))
        result, op = self.record_group(op, (args, kwargs), lambda: proceed(*args, **kwargs))
        if (context := groups.context_of(tensors_in(result))) is not None:
            results = result if isinstance(result, tuple) else [result]
            owner = Owner(op, _numbered(results, op.outputs), _numbered(args, op.inputs))
            self._owners[id(context)] = context, owner
        return result

    def _backward(self, run: Any, context: Any, *cotangents: Any) -> Any:
        backward = functools.partial(run, context, *cotangents)
        if id(context) not in self._owners:
            with self.setting("in_custom_function", True):
                return backward()
        owner = self._owners[id(context)][1]
        assert isinstance(owner.op.rerun, groups.Rerun)
        rerun = owner.op.rerun.backward(len(owner.op.inputs), cotangents)
        return self._rule(owner, cotangents, backward, rerun)

    def _rule(self, owner: Owner, cotangents: Any, backward: Callable[[], Any], rerun: Run) -> Any:
        return self.record_rule(
            owner,
            cotangents,
            lambda: refilled(backward(), torch.clone),
            rerun,
            _strided(cotangents),
        )[0]

    def on_hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        """A hook is recorded as the rule of a custom gradient that leaves its tensor as it is."""
        if tensor.is_leaf:
            return register(tensor, self.recorded_hook(hook) if self.with_sources else hook)
        rerun, source = groups.hooked(hook, tensor), source_of(hook)
        op = Op(
            name_of(hook), self.kept(tensor), (), Kind.CUSTOM_GRADIENT, rerun=rerun, source=source
        )
        op = self.record_group(op, (), lambda: tensor)[1]
        owner = Owner(op, op.outputs, op.inputs)

        def changed(gradient: Any) -> Any:
            return gradient if (found := hook(gradient)) is None else found

        def recorded(gradient: Any) -> Any:
            backward = functools.partial(changed, gradient)
            return self._rule(owner, (gradient,), backward, groups.hook_alone(changed, gradient))

        return register(tensor, recorded)

    def recorded_hook(self, hook: Any) -> Any:
        """The hook of a leaf or a module, which has no op in the forward pass to belong to.

        Its ops become a rule of their own, from the gradients that it may replace to its results.
        """
        rule = Op(name_of(hook), (), (), Kind.RULE, source=source_of(hook), layers=self.layers)

        @functools.wraps(hook)
        def recorded(*given: Any) -> Any:
            gradients = given[0] if len(given) == 1 else given[1]  # a module's hook gets it first
            inputs, results = self.kept(gradients), []

            def proceed() -> Any:
                results.append(refilled(hook(*given), torch.clone))
                return gradients if results[0] is None else results[0]

            traits = Trait.HOOK.value
            self.record_group(replace(rule, inputs=inputs, traits=traits), (), proceed)
            return results[0]

        return recorded

    def _numpy(self, numpy: Any, tensor: Any, force: bool = False) -> Any:
        """NumPy shares the tensor's memory, and so may write to it."""
        if not force and not private.in_func_transform():  # gradcheck's own calls force it
            with private.tracing_paused():
                if buffer := self.values.expose(tensor):
                    self.exposed[-1].append(buffer)
        return numpy(tensor, force=force)

    def _literal(self, make: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes the Python float that a constant is made from, which has more digits."""
        tensor = make(data, *args, **kwargs)
        if isinstance(data, float) and not private.in_func_transform():
            with private.tracing_paused():
                self.values.write(self.values.of(tensor), data)
        return tensor


def _strided(nest: Any) -> int:
    held = filter(private.has_memory, tensors_in(nest))
    return Trait.STRIDED.value * any(not t.is_contiguous() or t.storage_offset() for t in held)


def _numbered(items: Sequence[Any], numbers: Sequence[int]) -> list[int | None]:
    """For each item, its value if it is a tensor. `numbers` has those of all the tensors inside."""
    rest, found = iter(numbers), list[int | None]()
    for item in items:
        inside = [next(rest) for _ in tensors_in(item)]
        found.append(inside[0] if isinstance(item, torch.Tensor) else None)
    return found
