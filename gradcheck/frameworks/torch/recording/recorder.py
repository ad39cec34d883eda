"""Records the ops, custom functions, hooks and rules that a run goes through, as a Program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch

from gradcheck import clock
from gradcheck.calls.discovery import is_library
from gradcheck.calls.signatures import name_of
from gradcheck.calls.source_lines import calling_line, source_of
from gradcheck.frameworks.patching import all_of, patched
from gradcheck.frameworks.protocol import Keep
from gradcheck.frameworks.torch import private
from gradcheck.frameworks.torch.binding.tensors import refilled, tensors_in
from gradcheck.frameworks.torch.recording import groups
from gradcheck.frameworks.torch.recording.ops import OpRecorder
from gradcheck.program.program import Kind, Op, Recording, Trait, flatten


def record(
    run: Callable[[], tuple[Sequence[Any], Sequence[Any]]],
    sources: Sequence[tuple[Any, bool]],
    vectors: Sequence[Any],
    keep: Keep,
    state: Container[Any],
) -> Recording:
    """`sources` has each leaf's tensor, and whether it is a weight. `state` has storages."""
    recorder = _Recorder(keep, state)
    values = recorder.values
    for position, (source, is_weight) in enumerate(sources):
        values.leaf(source, position, is_weight)
    numbered = tuple(values.new(vector, keep=True, made=True) for vector in vectors)
    values.varying.update(numbered)
    with recorder.listening():
        outputs, derivatives = run()
    results = values.kept(outputs), [t if t is None else values.kept([t])[0] for t in derivatives]
    values.finish()
    program = values.program(recorder.open[0], numbered, *results)
    # PyTorch takes other formulas, and compiles nothing, while its ops are listened to.
    return Recording(program, values.tensors, True, False, recorder.overwriter, recorder.drawn)


class _Recorder(OpRecorder):
    def __init__(self, keep: Keep, state: Container[Any]) -> None:
        super().__init__(keep, state)
        self.overwriter: Op | None = None
        self._owners: dict[int, tuple[Any, Op, list[int | None], list[int | None]]] = {}

    def listening(self) -> AbstractContextManager[None]:
        hooks = [
            private.around_functions(self._function),
            private.around_backwards(self._backward),
            patched(torch.Tensor, "register_hook", self._hook),
            patched(torch.Tensor, "numpy", self._numpy),
            *(patched(torch, name, self._literal) for name in ("tensor", "as_tensor")),
            *([groups.around_modules(self._module)] if self.with_sources else []),
            private.around_ops(self.op),
        ]
        return all_of(hooks)

    def _module(self, call: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        with self._within((*self.layers, module)):
            return call(module, *args, **kwargs)

    @contextmanager
    def _within(self, layers: tuple[Any, ...]) -> Iterator[None]:
        before, self.layers = self.layers, layers
        try:
            yield
        finally:
            self.layers = before

    def _numpy(self, numpy: Any, tensor: Any, force: bool = False) -> Any:
        if not force and not private.in_func_transform():  # gradcheck's own calls force it
            with private.tracing_paused():
                if buffer := self.values.expose(tensor):
                    self.exposed[-1].append(buffer)
        return numpy(tensor, force=force)

    def _literal(self, make: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = make(data, *args, **kwargs)
        if isinstance(data, float) and not private.in_func_transform():
            with private.tracing_paused():
                self.values.write(self.values.of(tensor), data)
        return tensor

    def _function(self, apply: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(apply, function)
        if (found := groups.described(function, args)) is None or private.in_func_transform():
            with self.without_stops():
                return run(*args, **kwargs)
        rerun = groups.Rerun(function.apply, args, kwargs)
        source = found.source if found.source and _is_the_users(found.subject) else calling_line()
        with private.tracing_paused():
            given = [self.input(t, keep=True) for t in tensors_in((args, kwargs))]
        op = Op(found.name, tuple(given), (), Kind.CUSTOM_GRADIENT, rerun=rerun, source=source)
        result, op = self._enclose(op, tensors_in((args, kwargs)), lambda: run(*args, **kwargs))
        if (context := groups.context_of(tensors_in(result))) is not None:
            results = result if isinstance(result, tuple) else [result]
            ends = _numbered(results, op.outputs), _numbered(args, op.inputs)
            self._owners[id(context)] = context, op, *ends
        return result

    def _enclose(self, op: Op, given: list[Any], proceed: Callable[[], Any]) -> tuple[Any, Op]:
        """NumPy or a kernel of its own may write to whatever a group is handed, or makes."""
        clock.tick()
        with private.tracing_paused():
            self.exposed.append(list(filter(None, map(self.values.expose, given))))
        self.open.append(body := list[Op]())
        try:
            with self.without_stops():
                result = proceed()
            with private.tracing_paused():
                outputs = [self._own_value(tensor, body) for tensor in tensors_in(result)]
        finally:
            self.open.pop()
            for buffer in self.exposed.pop():
                buffer.witness = None
        if not self.values.varying.isdisjoint(op.inputs):
            self.values.varying.update(outputs)
        if not self.attached.isdisjoint(op.inputs):
            self.attached.update(outputs)
        traits = self.phase() | Trait.CUSTOM_RULE.value * (op.kind == Kind.CUSTOM_GRADIENT)
        op = replace(op, outputs=tuple(outputs), body=tuple(body), traits=traits)
        self.open[-1].append(op := replace(op, layers=self.layers))
        return result, op

    def _own_value(self, tensor: Any, body: list[Op]) -> int:
        """A result that the group only handed on, or got from elsewhere, is copied inside it."""
        number = self.values.of(tensor)
        if not any(number in op.outputs for op in flatten(reversed(body))):
            number = self.copy(tensor, number)
            self.values.rename(tensor, number)
        self.values.keep(tensor, number)
        return number

    def _backward(self, run: Any, context: Any, *cotangents: Any) -> Any:
        if id(context) not in self._owners:
            with self.without_stops():
                return run(context, *cotangents)
        _, owner, outputs, inputs = self._owners[id(context)]
        assert isinstance(owner.rerun, groups.Rerun)
        rerun = owner.rerun.backward(len(owner.inputs), cotangents)
        proceed = functools.partial(run, context, *cotangents)
        return self._rule(owner, (outputs, inputs), rerun, cotangents, proceed)

    def _rule(self, owner: Op, ends: Any, rerun: Any, cotangents: Any, proceed: Any) -> Any:
        handed = tensors_in(cotangents)
        with private.tracing_paused():
            numbers = self.values.kept(handed)
            output_cotangents = self._paired(ends[0], cotangents)
        op = Op(owner.name, (*owner.inputs, *numbers), (), Kind.RULE, rerun=rerun)
        op = replace(
            op, source=owner.source, rule_of=owner.outputs[0], output_cotangents=output_cotangents
        )
        overwritten = []

        def backward() -> Any:
            found = refilled(proceed(), torch.clone)
            with private.tracing_paused():
                overwritten.append(list(map(self.values.find, handed)) != list(numbers))
            return found

        with self._within(owner.layers):
            found, op = self._enclose(op, handed, backward)
        self.overwriter = op if any(overwritten) else self.overwriter
        place = len(self.open[-1]) - 1
        results = found if isinstance(found, tuple) else [found]
        summed = [self._summed(k, g) for k, g in zip(ends[1], results, strict=False)]
        with private.tracing_paused():
            self.open[-1][place] = replace(op, input_cotangents=self._paired(ends[1], summed))
        return found

    def _summed(self, value: int | None, gradient: Any) -> Any:
        """Autograd sums a gradient over the axes along which its input was broadcast."""
        if value is None or not isinstance(gradient, torch.Tensor) or not self.with_sources:
            return gradient
        shape = self.values.described[value].shape
        pairs = zip(shape[::-1], gradient.shape[::-1], strict=False)
        fits = len(shape) <= gradient.ndim and all(own in (1, other) for own, other in pairs)
        return gradient.sum_to_size(shape) if fits and shape != gradient.shape else gradient

    def _paired(self, values: Sequence[int | None], gradients: Any) -> tuple[tuple[int, int], ...]:
        pairs = zip(values, gradients, strict=False)
        live = ((k, g) for k, g in pairs if k is not None and isinstance(g, torch.Tensor))
        return tuple((k, self.values.kept([g])[0]) for k, g in live)

    def _hook(self, register: Any, tensor: Any, hook: Any) -> Any:
        """A hook is the rule of a step that leaves its tensor as it is."""
        if tensor.is_leaf or private.in_func_transform():
            return register(tensor, hook)
        with private.tracing_paused():
            inputs = self.values.kept([tensor])
        op = Op(name_of(hook), inputs, (), Kind.CUSTOM_GRADIENT, rerun=groups.hooked(hook))
        owner = self._enclose(replace(op, source=source_of(hook)), [], lambda: tensor)[1]

        def changed(gradient: Any) -> Any:
            return gradient if (found := hook(gradient)) is None else found

        def recorded(gradient: Any) -> Any:
            ends, proceed = (owner.outputs, owner.inputs), functools.partial(changed, gradient)
            return self._rule(owner, ends, lambda _, g: [changed(g.clone())], [gradient], proceed)

        return register(tensor, recorded)


def _is_the_users(subject: Any) -> bool:
    return not is_library(getattr(subject, "__module__", None))


def _numbered(items: Sequence[Any], numbers: Sequence[int]) -> list[int | None]:
    """For each item, its value if it is a tensor."""
    rest, found = iter(numbers), list[int | None]()
    for item in items:
        inside = [next(rest) for _ in tensors_in(item)]
        found.append(inside[0] if isinstance(item, torch.Tensor) else None)
    return found
