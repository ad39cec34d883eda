"""What a trace must know of TensorFlow's tensors, tapes and random ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.adapters.tensorflow.binding.draws import what_is_drawn
from gradcheck.adapters.tensorflow.binding.op_kinds import GLOBAL_DRAWS, SEEDED_DRAWS
from gradcheck.adapters.tensorflow.binding.state import assign, copies_of
from gradcheck.adapters.tensorflow.binding.tape import unwrap
from gradcheck.adapters.tensorflow.binding.users_code import functions_opened
from gradcheck.frameworks import nests
from gradcheck.frameworks.protocol import Framework
from gradcheck.observing.nodes import Node, Place
from gradcheck.observing.snapshots import Snapshot
from gradcheck.observing.trace import Trace

_DRAWS = GLOBAL_DRAWS | SEEDED_DRAWS
_ASTRAY = -1  # the mark of a run that has drawn something else than the loop did


class Tapes(NamedTuple):
    """The tapes that were recording a call. Each goes by a number."""

    open: tuple[int, ...]
    own: int | None = None  # the one that the call is made on


def _is_composite(leaf: Any) -> bool:
    return isinstance(leaf, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices)


def _what_is_drawn(op_type: str, result: Any) -> tuple[Any, ...] | None:
    return what_is_drawn(op_type, result) if op_type in _DRAWS else None


class TensorFlowTrace(Trace):
    def __init__(self, framework: Framework, tapes: Callable[[], Tapes]) -> None:
        super().__init__(framework)
        self._tapes = tapes
        self._drawn: list[tuple[Any, Any]] = []  # what each random op was, and its result
        self._newest_at_leak = 0

    def is_weight(self, leaf: Any) -> bool:
        variable = unwrap(leaf)
        return isinstance(variable, tf.Variable) and bool(leaf.trainable)

    def is_attached(self, tensor: Any, maker: Node | None) -> bool:
        now = self._tapes()
        return maker is not None and not {*now.open, now.own}.isdisjoint(maker.setting.open)

    def setting(self) -> Tapes:
        return self._tapes()

    def map(self, change: Callable[[Any], Any], nest: Any) -> Any:
        def one(leaf: Any) -> Any:
            if _is_composite(leaf):
                return tf.nest.map_structure(change, leaf, expand_composites=True)
            return change(leaf)

        return super().map(one, nest)

    def leaves(self, nest: Any) -> list[Any]:
        found = super().leaves(nest)
        parts = (
            tf.nest.flatten(x, expand_composites=True) if _is_composite(x) else [x] for x in found
        )
        return [leaf for each in parts for leaf in each]

    def run(self, node: Node, call: Callable[[], Any], run: dict[Any, Any], reports: bool) -> Any:
        """The tape of the loss is the check's own. Those inside the loss are opened anew."""
        __tracebackhide__ = True
        if "tapes" not in run:
            needed = {
                each.setting.own for each in run["nodes"].values() if each.function is gradient
            }
            run["tapes"] = {number: tf.GradientTape(persistent=True) for number in needed}
        with ExitStack() as stack:
            for number in node.setting.open:
                if number in run["tapes"] and (
                    node.function is not gradient or number != node.setting.own
                ):
                    stack.enter_context(run["tapes"][number])
            stack.enter_context(_using(run["tapes"].get(node.setting.own)))
            if node.snapshot is not None and node.draws != node.last_draws:
                stack.enter_context(functions_opened())  # a graph would draw numbers of its own
            return call()

    def handed_on(self, tensor: Any, maker: Node, user: Node, loss: Node) -> Any:
        """What was computed outside the tape of a loss is behind a stop."""
        is_taped = user is loss or loss.setting.own in user.setting.open
        if not is_taped or loss.setting.own in maker.setting.open:
            return tensor
        if not isinstance(tensor, tf.Tensor) or not nests.is_float(tensor):
            return tensor
        return (maker.place or Place(__file__, 1, "")).call(tf.stop_gradient, [tensor], {})

    def note_op(self, op_type: str, result: Any) -> None:
        """Each op of the loop is reported here, also one inside a layer."""
        if (what := _what_is_drawn(op_type, result)) is not None:
            self._drawn.append((what, result))

    def draws_in_layers(self, backend: str) -> bool:
        """Whether a layer has drawn numbers that this backend would not draw again."""
        spans = (self._drawn[n.draws : n.last_draws] for n in self.nodes if n.snapshot is not None)
        return any(
            backend == "xla" or what[0] in GLOBAL_DRAWS for span in spans for what, _ in span
        )

    def draws(self) -> int:
        return len(self._drawn)

    @contextmanager
    def drawing_from(self, mark: int) -> Iterator[Callable[[], int]]:
        def around(run: Any, context: Any, op_type: str, *arguments: Any) -> Any:
            nonlocal mark
            result = run(context, op_type, *arguments)
            if mark == _ASTRAY or (what := _what_is_drawn(op_type, result)) is None:
                return result
            fits = mark < len(self._drawn) and self._drawn[mark][0] == what
            mark = mark + 1 if fits else _ASTRAY
            return self._drawn[mark - 1][1] if fits else result

        with private.around_ops(around):
            yield lambda: mark

    def held(self, variable: Any) -> Any:
        return copies_of(variable)[0].value()

    def assign(self, variable: Any, tensor: Any) -> None:
        for copy in copies_of(variable):
            assign(copy, tensor)

    def state_in(self, snapshot: Snapshot) -> list[Any]:
        own = super().state_in(snapshot)
        return own if snapshot.modules else [v for v in snapshot.holders if not self.is_weight(v)]

    def memory_of(self, tensor: Any) -> Hashable:
        return private.serial(tensor) if getattr(tensor, "dtype", None) == tf.resource else None

    def leave(self, function: Callable[..., Any], tensor: Any, result: Any) -> Any:
        if self.leaks.place is None:
            self._newest_at_leak = private.serial(tf.zeros([1]))
        return super().leave(function, tensor, result)

    def is_from_the_host(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Tensor) and private.serial(tensor) > self._newest_at_leak


_tape: list[Any] = [None]  # the one that the running node is made on


@contextmanager
def _using(tape: Any) -> Iterator[None]:
    _tape.append(tape)
    try:
        yield
    finally:
        _tape.pop()


def gradient(*args: Any, **kwargs: Any) -> Any:
    """`tape.gradient`, as a node."""
    return _tape[-1].gradient(*args, **kwargs)


def watch(tensors: Any) -> Any:
    """`tape.watch`, as a node. It gives its tensors, so that it runs before all that uses them."""
    if _tape[-1] is not None:
        _tape[-1].watch(tensors)
    return tensors


def op_again(op_type: str, attrs: dict[str, Any], outputs: int, by_the_user: bool) -> Any:
    """An op as a node. A variable among its inputs stands for its handle."""
    if op_type == "StopGradient" and by_the_user:
        return lambda *inputs: tf.stop_gradient(*inputs)
    run = private.raw_op(op_type, attrs, outputs)
    return lambda *inputs: run(
        *(private.handle_of(x) if nests.is_variable(x) else x for x in inputs)
    )
