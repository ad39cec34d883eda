"""PyTorch's reverse and forward modes, and its compiler."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.copies import plain
from gradcheck.adapters.torch.binding.state import state_of
from gradcheck.adapters.torch.binding.tensors import dense, is_inexact
from gradcheck.frameworks.engine import Differentiate, Engine, Function, Pass


@contextmanager
def _tracking(sources: Sequence[Any], wanted: Sequence[int]) -> Iterator[None]:
    """An argument that is not wanted may still be differentiated by inside the function."""
    before = [(t, t.requires_grad, t.grad) for t in sources if t.is_leaf]
    try:
        for position, tensor in enumerate(sources):
            if tensor.is_leaf:
                tensor.requires_grad_(tensor.requires_grad or position in wanted).grad = None
        yield
    finally:
        for tensor, flag, gradient in before:
            tensor.requires_grad_(flag).grad = gradient


@contextmanager
def _taken_gradients(sources: Sequence[Any]) -> Iterator[dict[int, Any]]:
    """What reaches each source whose hook may use up its `.grad`, as an optimizer there does."""
    taken: dict[int, Any] = {}

    def take(key: int, gradient: Any) -> None:
        if gradient is not None:
            taken[key] = taken[key] + gradient if key in taken else gradient.clone()

    with ExitStack() as stack:
        for source in sources:
            if source.requires_grad and private.hooks_on(source)[1]:
                stack.enter_context(source.register_hook(functools.partial(take, id(source))))
        yield taken


def _left_or_taken(left: Any, taken: Any) -> Any:
    is_cleared = taken is not None and (left is None or not left.any())
    return taken if is_cleared else left


@dataclass
class Tape:
    """A forward pass, from which backward passes can be made."""

    outputs: list[Any]
    sources: list[Any]  # that get a gradient
    is_alone: bool  # it leads into no graph that the user built earlier
    reaches_all: bool  # a backward pass may go to every leaf, and not to `sources` alone

    def _ends(self, cotangents: Sequence[Any]) -> Any:
        pairs = zip((y for y in self.outputs if is_inexact(y.dtype)), cotangents, strict=False)
        live = [(y, u.to(y.device)) for y, u in pairs if y.requires_grad and self.sources]
        return list(zip(*live, strict=True))

    def grad(self, cotangents: Sequence[Any], **options: bool) -> list[Any]:
        if not (ends := self._ends(cotangents)):
            return [None] * len(self.sources)
        return list(
            torch.autograd.grad(ends[0], self.sources, ends[1], allow_unused=True, **options)
        )

    def backward(self, cotangents: Sequence[Any], retain_graph: bool = False) -> list[Any]:
        """As a training step does it. A reentrant checkpoint allows nothing else."""
        if not (ends := self._ends(cotangents)):
            return [None] * len(self.sources)
        for source in self.sources:
            source.grad = None  # the function may be a training step
        inputs = None if self.reaches_all else self.sources
        with _taken_gradients(self.sources) as taken:
            retain_graph = retain_graph or not self.is_alone
            torch.autograd.backward(*ends, retain_graph=retain_graph, inputs=inputs)
        return [_left_or_taken(source.grad, taken.get(id(source))) for source in self.sources]


@contextmanager
def taped(
    function: Function,
    sources: Sequence[Any],
    wanted: Sequence[int] | None = None,
    inner: bool = False,
) -> Iterator[Tape]:
    positions = range(len(sources)) if wanted is None else wanted
    own = [sources[k] for k in positions]
    with (
        _tracking(() if inner else sources, positions),
        torch.enable_grad(),
        state_of(function).without_history() as is_alone,
    ):
        if inner:
            for source in own:
                source.requires_grad_()
        outputs = [plain(y).clone() for y in function(sources)]  # a backward pass may write to them
        yield Tape(outputs, own, is_alone, reaches_all=is_alone and wanted is None)


def vjp(
    function: Function,
    sources: Sequence[Any],
    cotangents: Sequence[Any],
    backend: str = "eager",
    wanted: Sequence[int] | None = None,
    inner: bool = False,
) -> Pass:
    with taped(function, sources, wanted, inner) as tape:
        found = tape.grad(cotangents, create_graph=True) if inner else tape.backward(cotangents)
    positions = range(len(sources)) if wanted is None else wanted
    gradients = dict(zip(positions, map(dense, found), strict=True))
    return tape.outputs, [gradients.get(k) for k in range(len(sources))]


def jvp(function: Function, sources: Sequence[Any], tangents: Sequence[Any]) -> Pass:
    duals, weights = [], [leaf.variable for leaf in function.leaves if leaf.variable is not None]
    with forward_ad.dual_level():
        for leaf, source, tangent in zip(function.leaves, sources, tangents, strict=True):
            tangent = tangent.to(source.device).clone()
            if leaf.variable is None:
                duals.append(forward_ad.make_dual(source, tangent))
                continue
            # The function reads the weight itself, so that is given the tangent.
            with torch.no_grad(), private.keeping_versions(weights):
                source.copy_(forward_ad.make_dual(source.clone(), torch.zeros_like(tangent)))
            forward_ad.unpack_dual(source).tangent.copy_(tangent)
            duals.append(source)
        pairs = [forward_ad.unpack_dual(plain(y).clone()) for y in function(duals)]
    return [pair.primal for pair in pairs], [pair.tangent for pair in pairs]


def compiled(engine: Engine, tensors: list[Any], vectors: list[Any]) -> Differentiate:
    """The user's function is compiled, and autograd runs what that gives, as in training."""
    call = engine.function.root
    own, options = call.fn, {"fallback_random": True}  # so that it draws what an eager run does
    fast = torch.compile(
        lambda *args, **kwargs: own(*args, **kwargs),
        dynamic=False,
        options=options,
        isolate_recompiles=True,  # or else the ninth function would run eagerly, without a word
    )

    def run(tensors: list[Any], vectors: list[Any]) -> Pass:
        call.fn = fast
        try:
            return engine.differentiate(tensors, vectors)
        finally:
            call.fn = own

    return run
