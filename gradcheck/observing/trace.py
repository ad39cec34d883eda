"""Keeps the calls of a training loop that depend on the weights.

Only the loop's own calls are kept. A module or a custom gradient is one call, however much it does,
since it can be called again. So the checks see the user's real code wherever that is possible, and
prove it as they prove any function. What depends on no weight, such as a batch, is a constant.
"""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradcheck.frameworks import nests
from gradcheck.frameworks.keras.layers import added_losses
from gradcheck.frameworks.protocol import Framework
from gradcheck.observing.leaks import Leaks, Number
from gradcheck.observing.nodes import Node, Place, Role, Source, Value
from gradcheck.observing.snapshots import Snapshot
from gradcheck.observing.writes import Writes

_BUILT = "a layer made its weights in this very step"
_FOREIGN = "it uses a tensor whose graph was built before this step, or where it could not be seen"


class Trace(ABC):
    """The calls since an observer was armed. Each adapter says what its tensors are."""

    def __init__(self, framework: Framework) -> None:
        self.framework, self.is_open = framework, True
        self.nodes: list[Node] = []
        self.hooks: dict[int, list[int]] = {}  # by the node whose result they were put on
        self.modules: dict[int, Any] = {}
        self.variables: dict[int, Any] = {}  # the trainable ones that were read, by their ids
        self.writes, self.leaks = Writes(self.held, self.assign), Leaks(self.is_from_the_host)
        self._last_loss = 0  # how many nodes there were at the latest backward pass
        self._values: dict[int, tuple[Callable[[], Any], Value]] = {}  # by an object's id
        self._writers: dict[Hashable, int] = {}  # the latest node that wrote to some memory

    # What an adapter supplies

    @abstractmethod
    def is_weight(self, leaf: Any) -> bool:
        """Whether it is a variable or a tensor that gradients end at."""

    @abstractmethod
    def is_attached(self, tensor: Any, maker: Node | None) -> bool:
        """Whether a gradient could now flow back from it."""

    @abstractmethod
    def setting(self) -> Any:
        """The modes that are on."""

    @abstractmethod
    def run(self, node: Node, call: Callable[[], Any], run: dict[Any, Any], reports: bool) -> Any:
        """Makes a call again, in its modes. `run` is for what the calls of one run share.

        A call that only `reports` a loss is to hand gradients on in any mode.
        """

    @abstractmethod
    def draws(self) -> Any:
        """Where the global random streams stand. Two such marks can be compared."""

    @abstractmethod
    def drawing_from(self, mark: Any) -> AbstractContextManager[Callable[[], Any]]:
        """The same numbers are drawn again in here. Yields a function that gives a new mark."""

    @abstractmethod
    def held(self, variable: Any) -> Any:
        """A tensor that keeps a variable's present value."""

    @abstractmethod
    def assign(self, variable: Any, tensor: Any) -> None: ...

    def is_lazy(self, weight: Any) -> bool:
        """Whether it gets its shape and values only in the first call."""
        return False

    def handed_on(self, item: Any, maker: Node, user: Node, loss: Node) -> Any:
        """The result of one node, as another that computes this loss is to get it."""
        return item

    def state_in(self, snapshot: Snapshot) -> list[Any]:
        """What a call may change and read again, besides the weights."""
        layers = (module for module in snapshot.modules if hasattr(module, "variables"))
        return [v for layer in layers for v in layer.variables if not v.trainable]

    def map(self, change: Callable[[Any], Any], nest: Any) -> Any:
        return nests.map_leaves(lambda _, leaf: change(leaf), nest, "")

    def leaves(self, nest: Any) -> list[Any]:
        return nests.leaves_of_any(nest)

    def copy(self, tensor: Any) -> Any:
        """One that later writes leave alone."""
        return tensor

    def stand_in(self, tensor: Any) -> Any:
        """Holds a tensor's place among the arguments, and need not keep it alive."""
        return tensor

    def memory_of(self, tensor: Any) -> Hashable:
        """The same for all that a write to it changes. None if nothing can write to it."""
        return None

    def is_from_the_host(self, tensor: Any) -> bool:
        """Whether it was made from Python's or NumPy's numbers since the leak, and unseen."""
        return False

    # Keeping calls

    def value_of(self, item: Any) -> Value | None:
        known = self._values.get(id(item))
        return known[1] if known and known[0]() is item else None

    def depends_on_weights(self, leaves: Sequence[Any], role: Role = Role.COMPUTES) -> bool:
        """What is carried over from an earlier loss does not. A scalar may yet report that loss."""

        def depends(leaf: Any) -> bool:
            if (value := self.value_of(leaf)) is not None:
                return (
                    not self._is_carried(leaf, value, role)
                    or math.prod(getattr(leaf, "shape", ())) == 1
                )
            is_foreign = role != Role.CUTS and self._is_foreign(leaf)
            return is_foreign or self.is_weight(leaf) or self._writer_of(leaf) is not None

        return any(map(depends, leaves))

    def call(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, Any],
        proceed: Callable[[], Any],
        role: Role = Role.COMPUTES,
    ) -> Any:
        """Runs an op by `proceed`, and keeps it if it depends on the weights."""
        if not self.depends_on_weights(given := self.leaves(arguments), role):
            self.leaks.note(given, self.leaves(result := proceed()))
            return result
        node = self.node(function, arguments, role)
        result = proceed()
        made = self.leaves(result)
        if role in (Role.WRITES, Role.HOOKS):
            made = self.leaves(first_of(arguments))
        if role != Role.COMPUTES or any(map(self.framework.is_tensor, made)):
            self.add(node, made)
        return result

    def call_of_users_code(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, Any],
        proceed: Callable[[Node | None], Any],
    ) -> Any:
        """The same for a module or a custom gradient, which may read and leave anything.

        `proceed` is handed the node that the call is to become, if any.
        """
        given = self.leaves(arguments)
        callables = [leaf for leaf in given if not self.framework.is_tensor(leaf)]
        snapshot = Snapshot(self.framework, function, callables)
        weights = self._weights_among(snapshot.holders)
        held = {id(item): value for item in snapshot.items() if (value := self._live(item))}
        is_unbuilt = any(getattr(module, "built", True) is False for module in snapshot.modules)
        is_lazy = any(map(self.is_lazy, weights.values()))
        if not (weights or held or is_unbuilt or self.depends_on_weights(given)):
            self.leaks.note(given, self.leaves(result := proceed(None)))
            return result
        node = self.node(function, arguments, Role.COMPUTES)
        node.snapshot, node.held, node.draws = snapshot, held, self.draws()
        known = {id(nests.unwrap(holder)) for holder in snapshot.holders}
        snapshot.keep(self.state_in(snapshot))
        self.modules.update((id(module), module) for module in snapshot.modules)
        self.variables.update(weights)
        node.variables += weights.values()
        result, made = self.results_of(lambda: proceed(node), arguments, snapshot)
        if is_lazy or any(
            nests.is_variable(leaf) and id(nests.unwrap(leaf)) not in known for leaf in made
        ):
            node.gap = _BUILT
        self.add(node, made)
        return result

    def results_of(
        self, call: Callable[[], Any], arguments: Any, snapshot: Snapshot
    ) -> tuple[Any, list[Any]]:
        """What a call returns, and all that it has made: also what it keeps, or adds as a loss."""
        __tracebackhide__ = True
        given, left_behind = self.leaves(arguments), snapshot.noting_new_items()
        with added_losses(self.framework.is_tensor) as losses:
            result = call()
        before = set(map(id, given))
        added = [leaf for leaf in self.leaves(arguments) if id(leaf) not in before]
        others = (x for x in (*losses, *added, *left_behind()) if nests.dtype_of(x) is not None)
        return result, [*self.leaves(result), *others]

    def _weights_among(self, holders: list[Any]) -> dict[int, Any]:
        frozen = {id(nests.unwrap(v)) for v in holders if not getattr(v, "trainable", True)}
        variables = filter(self.is_weight, map(nests.unwrap, holders))
        return {id(v): v for v in variables if id(v) not in frozen}

    def _live(self, item: Any) -> Value | None:
        """The value of what a module holds, unless that is carried over from an earlier loss."""
        value = self.value_of(item)
        return None if value is None or self._is_carried(item, value) else value

    def _is_carried(self, item: Any, value: Value, role: Role = Role.COMPUTES) -> bool:
        """Whether it is from before the latest backward pass, and is cut from its graph."""
        if value.node >= self._last_loss:
            return False
        is_cut = role == Role.CUTS or not self.framework.is_tensor(item)
        return is_cut or not self.is_attached(item, self.nodes[value.node])

    def _is_foreign(self, leaf: Any) -> bool:
        """Whether it has a graph that the trace does not hold."""
        is_unknown = self.framework.is_tensor(leaf) and self.value_of(leaf) is None
        return is_unknown and self.is_attached(leaf, None)

    def _writer_of(self, leaf: Any) -> int | None:
        if not self._writers or not self.framework.is_tensor(leaf):
            return None
        return self._writers.get(self.memory_of(leaf))

    def node(self, function: Callable[..., Any], arguments: tuple[Any, Any], role: Role) -> Node:
        """Before the call, which may write to its arguments."""
        node, count = Node(function, None, {}, role, self.setting(), Place.here()), 0

        def take(leaf: Any) -> Any:
            nonlocal count
            count += 1
            if (source := self._source_of(leaf, node)) is None:
                return leaf
            node.sources[count - 1] = source
            return self.stand_in(leaf) if self.framework.is_tensor(leaf) else leaf

        node.template = self.map(take, arguments)
        return node

    def _source_of(self, leaf: Any, node: Node) -> Source | None:
        """None for what is handed over as it is: a weight, or anything but a tensor."""
        if (writer := self._writer_of(leaf)) is not None:
            node.after.append(writer)
        is_tensor = self.framework.is_tensor(leaf)
        if (value := self.value_of(leaf)) is not None:
            if not self._is_carried(leaf, value, node.role):
                return Source(value)
            return Source(value, self.copy(leaf) if is_tensor else leaf)
        if self.is_weight(leaf):
            node.variables.append(variable := nests.unwrap(leaf))
            self.variables[id(variable)] = variable
            return None
        if self.leaks.may_have_made(leaf):
            node.doubt = self.leaks.doubt(node.place)
        if self._is_foreign(leaf):
            node.gap = _FOREIGN
        if isinstance(leaf, np.ndarray):
            return Source(None, leaf.copy())
        return Source(None, self.copy(leaf)) if is_tensor else None

    def add(self, node: Node, made: Sequence[Any]) -> None:
        number = len(self.nodes)
        if node.role == Role.HOOKS:
            for source in node.sources.values():
                if source.value is not None:
                    self.hooks.setdefault(source.value.node, []).append(number)
            made = []
        self.nodes.append(node)
        for position, item in enumerate(made):
            if self.framework.is_tensor(item) and (not self.is_weight(item) or self.value_of(item)):
                self._values[id(item)] = weakref.ref(item), Value(number, position)
                if node.role == Role.WRITES and (memory := self.memory_of(item)) is not None:
                    self._writers[memory] = number

    # Values that leave

    def leave(self, function: Callable[..., Any], tensor: Any, result: Any) -> Any:
        """`result` is what `function` has made of a tensor. Returns what the user is to get."""
        if not nests.is_float(tensor) or not self.depends_on_weights([tensor]):
            return result
        self.leaks.place = self.leaks.place or Place.here()
        if not isinstance(result, float | np.floating):
            return result
        if type(result) is float and function is not float:  # `float()` allows no subclass
            result = Number(result, self._arithmetic)
        return self._with_number(self.node(function, ((tensor,), {}), Role.CUTS), result)

    def _arithmetic(self, operation: Callable[..., Any], left: Any, right: Any) -> Any:
        result = operation(float(left), float(right))
        if not self.is_open:
            return result
        node = self.node(operation, ((left, right), {}), Role.COMPUTES)
        return self._with_number(node, Number(result, self._arithmetic))

    def _with_number(self, node: Node, number: Any) -> Any:
        self._values[id(number)] = lambda: number, Value(len(self.nodes), 0)
        self.nodes.append(node)
        return number

    def end_loss(self) -> None:
        """A backward pass has begun, so what has left until now was read for a log."""
        self._last_loss = len(self.nodes)
        self.leaks.clear()
        self._writers.clear()

    def before_write(self, variable: Any, by_a_layer: bool = False) -> None:
        """The loop is about to write to a weight, or a layer is, as spectral normalisation does."""
        self.writes.note(len(self.nodes) + by_a_layer, variable, by_a_layer)


def first_of(arguments: tuple[Any, Any]) -> Any:
    """The argument that a call writes to, cuts or hooks."""
    args, kwargs = arguments
    if kwargs.get("out") is not None:
        return kwargs["out"]
    return args[0] if args else next(iter(kwargs.values()))
