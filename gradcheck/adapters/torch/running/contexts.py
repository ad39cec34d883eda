"""The situations of each context."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.state import state_of
from gradcheck.adapters.torch.running import autodiff, strides
from gradcheck.calls import contexts
from gradcheck.calls.situations import OfSources
from gradcheck.frameworks.engine import Function, Pass
from gradcheck.frameworks.protocol import Contexts


def _pulling(function: Function, sources: list[Any], each_time: list[list[Any]]) -> Pass:
    with autodiff.taped(function, sources) as tape:
        for cotangents in each_time[:-1]:
            tape.backward(cotangents, retain_graph=True)
        return tape.outputs, tape.backward(each_time[-1])


def _pull_rows(function: Function, sources: list[Any], rows: list[Any]) -> list[Any]:
    with autodiff.taped(function, sources) as tape, warnings.catch_warnings(action="ignore"):
        return tape.grad(rows, is_grads_batched=True)


def _vmap(one: OfSources, stacked: list[Any]) -> Sequence[Any]:
    with warnings.catch_warnings(action="ignore"):  # that an op with no batching rule is slow
        return list(torch.vmap(lambda _, own: one(own))(torch.arange(2), stacked))


@contextmanager
def _freezing(tensors: list[Any]) -> Iterator[None]:
    needing = [tensor for tensor in tensors if tensor.requires_grad]
    try:
        for tensor in needing:
            tensor.requires_grad_(False)
        yield
    finally:
        for tensor in needing:
            tensor.requires_grad_()


@contextmanager
def _updating(call: Function) -> Iterator[None]:
    """An optimizer raises the version of a weight, by which a cache may know that it is stale."""
    weights = [leaf.variable for leaf in call.leaves if leaf.variable is not None]
    state_of(call).around.streams.restore()
    with private.keeping_versions(weights):
        torch.autograd.graph.increment_version(weights)
        yield


CONTEXTS = Contexts(
    {
        "reuse": [contexts.called_twice, partial(contexts.after_an_update, updating=_updating)],
        "second_backward": [partial(contexts.second_backward, pulling=_pulling)],
        "unused_output": [contexts.unused_output],
        "no_tape": [partial(contexts.no_tape, untaped=torch.no_grad)],
        "frozen_inputs": [partial(contexts.frozen_inputs, freezing=_freezing)],
        "strided_inputs": [strides.of_inputs],
        "strided_upstream": [strides.like_the_outputs, strides.of_upstream],
        "vectorized": [
            partial(contexts.jacobian_rows, name="is_grads_batched", pull_rows=_pull_rows),
            partial(contexts.mapped_examples, name="torch.vmap", vmap=_vmap),
        ],
    },
    of_every_check={"strided_upstream": [strides.like_the_outputs]},
    settings=private.uncompiled,  # each situation would use up one of a function's compilations
)
