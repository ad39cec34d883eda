"""PyTorch's random streams."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradcheck.adapters.torch import private


def default_generators() -> list[torch.Generator]:
    """The CPU's, and those of an accelerator that is in use."""
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    return [torch.default_generator, *getattr(module, "default_generators", ())]


def draws(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


class Streams:
    """Where some generators stand."""

    def __init__(self, given: Any = ()) -> None:
        """An op that is `given` a generator uses no other."""
        named = [each for each in given if isinstance(each, torch.Generator)]
        self.generators, self._are_the_defaults = named or default_generators(), not named
        with private.tracing_paused():
            self.states = [generator.get_state() for generator in self.generators]

    @property
    def key(self) -> bytes:
        with private.tracing_paused():
            return b"".join(state.numpy(force=True).tobytes() for state in self.states)

    def restore(self, generators: list[torch.Generator] | None = None) -> None:
        for generator, state in zip(generators or self.generators, self.states, strict=False):
            generator.set_state(state)
        if self._are_the_defaults and generators is None:
            # An accelerator that has started since had drawn nothing, and so stood at its seed.
            for generator in default_generators()[len(self.generators) :]:
                generator.manual_seed(generator.initial_seed())

    @contextmanager
    def resumed(self) -> Iterator[None]:
        now = Streams(self.generators)
        self.restore()
        try:
            yield
        finally:
            now.restore()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Streams) and self.key == other.key

    def __repr__(self) -> str:
        return "Streams"
