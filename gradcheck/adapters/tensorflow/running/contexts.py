"""The situations of each context."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gradcheck.adapters.tensorflow.private import unoptimised
from gradcheck.adapters.tensorflow.running import graph_situations, situations
from gradcheck.adapters.tensorflow.running.situations import Setup, moved_arguments
from gradcheck.calls.situations import Situation

__all__ = ["WAYS", "Setup", "moved_arguments", "unoptimised"]

WAYS: dict[str, list[Callable[[Setup], Iterator[Situation]]]] = {
    "dynamic_shapes": [graph_situations.dynamic_shapes],
    "reuse": [situations.called_twice, situations.after_an_update],
    "second_backward": [situations.second_backward],
    "sparse_upstream": [situations.sparse_upstream],
    "unused_output": [situations.unused_output],
    "no_tape": [situations.no_tape],
    "vectorized": [graph_situations.jacobian_rows, graph_situations.vectorized_map],
    "saved_model": [graph_situations.saved_model],
}
