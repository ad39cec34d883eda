"""A user's function and its arguments, as a function of a flat list of tensors.

Those tensors are the leaves, which a check differentiates by: the float arrays among the arguments,
and the trainable variables that the function reads.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck import counting, memory
from gradcheck.calls.arguments import Arguments, Filled
from gradcheck.calls.choice import choose
from gradcheck.calls.selection import Selector
from gradcheck.errors import UsageError, require_callable
from gradcheck.frameworks import nests
from gradcheck.frameworks.discovery import reach_of, reachable_state
from gradcheck.frameworks.draws import Draws
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.keras.layers import added_losses, is_layer
from gradcheck.frameworks.nests import to_numpy, unwrap
from gradcheck.frameworks.patching import ONE_AT_A_TIME
from gradcheck.frameworks.signatures import LIST_HINT, argument_names, as_call, name_of
from gradcheck.frameworks.state import Watch, Weights
from gradcheck.frameworks.tensors import Named
from gradcheck.numerics.layout import Array
from gradcheck.numerics.thresholds import MODEL_TENSORS

LOSS = "added_losses"


class BoundFunction(ABC):
    """A function of a flat list of tensors: a call, a call with ops cut out, or a derivative."""

    root: Call  # the call that it is made from
    leaves: list[Leaf]
    output_names: list[str]
    outputs: list[Array]  # at the user's point
    modes: tuple[str, ...] = ()  # of the derivatives that it consists of, the last one first

    @property
    def order(self) -> int:
        """How many derivatives of the user's function it is."""
        return len(self.modes)

    @abstractmethod
    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        """The float outputs. `sources` has a tensor or a variable for each leaf."""


class Call(BoundFunction):
    """`fn(*args, **kwargs)`, with the state that it touches. Use it through `bind`."""

    runs_optimizers = False

    def __init__(
        self, fn: Any, args: Any, kwargs: Mapping[str, Any] | None, framework: str | None = None
    ) -> None:
        __tracebackhide__ = True
        require_callable("fn", fn)
        self.root = self
        self.fn, self.name, self.model = fn, name_of(fn), fn  # a culprit lies within `model`
        self.args, self.kwargs = as_call(args, kwargs)
        self.framework = choose(framework, fn, (self.args, self.kwargs))
        self.framework.require_eager()
        self.names = argument_names(fn, len(self.args), list(self.kwargs))
        positional = dict(zip(self.names, self.args, strict=True))
        if is_layer(fn) and nests.is_array(positional.get("training")):
            raise UsageError(f"args puts an array in the place of `training`. {LIST_HINT}")
        self.given = Arguments(positional, self.kwargs, self.framework)
        self.candidates = self.given.candidates  # the float arguments, of which some are leaves
        self.state = self.framework.state_class()
        self.evaluations, self.narrowed, self.watch = 0, False, Watch()
        self.skipped = list(self.given.python_floats)
        self.leaves: list[Leaf] = []
        self.weights: list[Leaf] = []
        self.output_names: list[str] = []
        self.output_accessors: dict[str, str] = {}
        self.outputs: list[Array] = []
        self.draws: Draws | None = None  # if set, global random numbers repeat in every run
        self.with_losses, self.notes = True, list[str]()
        self._written: set[Leaf] = set()  # the arguments that `fn` writes to
        self._untouched: dict[Leaf, Any] = {}  # those that `fn` is handed with no copy made

    def count_evaluation(self) -> None:
        """Call it before each run of `fn`."""
        self.evaluations += 1
        counting.count_runs()

    def reachable(self, *roots: Any) -> list[Any]:
        return reachable_state(self.framework, *roots)

    def holding_draws(self) -> AbstractContextManager[Any]:
        """Around one run, its backward pass included."""
        return self.draws.held() if self.draws else nullcontext()

    def new_weight(self, variable: Any) -> Leaf:
        name = base = self.state.name(variable)
        taken = {leaf.name for leaf in self.candidates + self.weights}
        for number in range(2, len(taken) + 3):
            name = f"{base}#{number}" if name in taken else name
        value, trainable = self.state.saved_value(variable), self.state.trainable(variable)
        return Leaf(name, value, variable, like=variable, needs_gradient=trainable)

    @property
    def selector(self) -> Selector:
        return Selector(self.given, self.names, self.weights, self.state, self.new_weight)

    def select(self, option: str, wanted: Any, integers: bool = False) -> list[Leaf]:
        """The leaves that `wanted` names. With `integers`, naming an integer input is allowed."""
        return self.selector.select(option, wanted, integers)

    def with_leaves(self, leaves: list[Leaf]) -> Call:
        """The same call, as a function of other leaves. It shares the state."""
        other = copy.copy(self)
        other.leaves = leaves
        return other

    def as_given(self, leaves: list[Leaf]) -> Call:
        """The same, with the user's very tensors wherever `fn` does not write to them."""
        other = self.with_leaves(leaves)
        if not self.framework.marks_inputs:  # a tensor cannot change, so a copy is as good
            return other
        other._untouched = {
            leaf: self.state.as_given(tensor, leaf in leaves or leaf.needs_gradient)
            for leaf, tensor in self.given.tensors.values()
            if leaf is not None and leaf not in self._written
        }
        # Like a variable, such a tensor is read where it is, and receives its gradient there.
        held = other._untouched
        other.leaves = [replace(v, variable=held[v]) if v in held else v for v in leaves]
        return other

    def handing(self, tensors: dict[Leaf, Any]) -> Call:
        """The same, with these very tensors for some of the arguments."""
        other = copy.copy(self)
        other._untouched = tensors
        return other

    def others(self) -> Iterator[tuple[str, str, Array]]:
        """The name, kind and value of each array and variable that is not differentiated by."""
        for path, tensor in self.fixed_arrays.items():
            yield path, "input", to_numpy(tensor)
        for variable in self.state.variables.values():
            yield self.state.name(variable), "weight", self.state.saved_value(variable)

    def argument_for(self, item: Any) -> Any:
        """The name of a variable that is an argument; anything else as it is."""
        found = (leaf for leaf in self.candidates if leaf.variable is unwrap(item))
        return next((leaf.name for leaf in found if item is not None), item)

    def require_leaves(self) -> None:
        if not self.leaves:
            skipped = self.given.python_floats
            floats = f" ({', '.join(skipped)}: Python floats)" if skipped else ""
            raise UsageError(
                f"nothing to differentiate{floats}: args or wrt must hold a float or complex "
                "NumPy array, tensor or variable, or fn must read a trainable variable"
            )
        if not self.outputs:
            raise UsageError("nothing to differentiate: fn must return a float or complex tensor")

    def _handed(self, sources: Mapping[Leaf, Any]) -> dict[Leaf, Any]:
        """For each float array among the arguments, the tensor that `fn` gets."""
        handed, as_argument = dict(self._untouched), self.framework.as_argument
        for leaf, own in self.given.tensors.values():
            if leaf is None or leaf in handed:
                continue
            if leaf in sources:
                handed[leaf] = as_argument(sources[leaf], like=own)
            else:
                handed[leaf] = as_argument(own, leaf in self.leaves or leaf.needs_gradient)
        return handed

    def arguments(self, given: Mapping[Leaf, Any]) -> Filled:
        """Positional and keyword arguments, with other tensors for the leaves in `given`."""
        return self.given.holding(self._handed(given))

    @property
    def fixed_arrays(self) -> dict[str, Any]:
        """The tensors among the arguments that are not differentiated by, by their paths."""
        tensors = self.given.tensors.items()
        return {path: t for path, (leaf, t) in tensors if leaf not in self.leaves}

    def cast_arguments(
        self, cast: Callable[[Array], Array], among: Sequence[Leaf] | None = None
    ) -> Filled:
        """The arguments with their float arrays cast. A variable is replaced, not changed."""
        leaves, framework = self.candidates if among is None else among, self.framework
        values = {leaf: cast(leaf.value) for leaf in leaves}
        variables = {
            id(leaf.variable): framework.variable(value, leaf.variable)
            for leaf, value in values.items()
            if leaf.variable is not None and value.dtype != leaf.value.dtype
        }
        tensors = {
            leaf: (framework.source if leaf.needs_gradient else framework.tensor)(value, leaf.like)
            for leaf, value in values.items()
        }
        arguments = self.arguments(tensors)
        args, kwargs = nests.map_leaves(lambda _, a: variables.get(id(unwrap(a)), a), arguments, "")
        return args, kwargs

    def _weights(self, sources: Sequence[Any]) -> Weights | None:
        pairs = zip(self.leaves, sources, strict=False)
        return (
            [(v.variable, source) for v, source in pairs if v.variable is not None]
            if sources
            else None
        )

    def calling(self, sources: Sequence[Any] = ()) -> AbstractContextManager[Any]:
        """Around the user's code. Each variable among the leaves is then read as its source."""
        return self.state.calling(self._weights(sources))

    def _apply(self, sources: Sequence[Any]) -> Any:
        """`sources` has an item for each leaf, or none for the user's point."""
        __tracebackhide__ = True
        handed = self._handed(dict(zip(self.leaves, sources, strict=False)))
        versions = {leaf: self.state.version(tensor) for leaf, tensor in handed.items()}
        args, kwargs = self.given.holding(handed)
        returned = self.fn(*args, **kwargs)
        self._written.update(v for v in handed if self.state.version(handed[v]) != versions[v])
        return returned

    def raw(self) -> Any:
        """What `fn` returns at the user's point."""
        __tracebackhide__ = True
        with self.calling():
            return self._apply(())

    def run(
        self, sources: Sequence[Any], differentiable: bool = True, weights: Weights | None = None
    ) -> tuple[Named, Any]:
        """The named outputs, followed by the losses that layers add; and what `fn` returned."""
        __tracebackhide__ = True
        calling = self.state.calling(weights or self._weights(sources))
        with calling, added_losses(self.framework.of_this_run()) as losses:
            returned = self._apply(sources)
            losses = list(filter(nests.is_float, losses))
            outputs = nests.output_tensors(returned, self.framework, differentiable)
        named = [(f"{LOSS}[{k}]", loss) for k, loss in enumerate(losses) if self.with_losses]
        return outputs + named, returned

    def __call__(self, sources: Sequence[Any]) -> list[Any]:
        __tracebackhide__ = True
        return [tensor for _, tensor in self.run(sources)[0]]

    def drop_losses(self, why: str) -> None:
        count = sum(not name.startswith(LOSS) for name in self.output_names)
        if count < len(self.outputs):
            self.notes.append(f"not compared, as {why}: the losses that layers add")
        self.with_losses = False
        del self.outputs[count:], self.output_names[count:]

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Binds the call again after its check, and leaves its state as it is now."""
        now = self.framework.state_class()
        now.add(self.state.variables.values())
        now.add_reach(reach_of(self.framework, self.fn))
        now.hold_streams()
        with ONE_AT_A_TIME, self.framework.session(self):
            try:
                yield
            finally:
                now.restore()

    def require_room(self, passes: int = 1, watch: Watch | None = None) -> None:
        """Raises before the costly part of a check that will not fit into memory."""
        weights, inputs = (
            [leaf.value.size for leaf in self.leaves if leaf.kind == kind]
            for kind in ("weight", "input")
        )
        batch, own = self.batch_size, {id(leaf.variable) for leaf in self.leaves}
        if len(inputs) > MODEL_TENSORS:  # a model's weights, as JAX passes them
            weights, inputs, batch = weights + inputs, [], None
        frozen = [self.state.size(v) for key, v in self.state.variables.items() if key not in own]
        sizes = memory.Sizes(weights, inputs, frozen, sum(y.size for y in self.outputs))
        on_device = self.state.free_on_device([leaf.like for leaf in self.leaves])
        memory.require_room(watch or self.watch, sizes, passes, batch, on_device)

    @property
    def batch_size(self) -> int | None:
        """The length of the first array among the arguments."""
        arrays = (tensor for _, tensor in self.given.tensors.values() if len(tensor.shape))
        return next((int(tensor.shape[0]) for tensor in arrays), None)

    @property
    def dtype(self) -> str:
        """The narrowest type among the arguments, or else among the weights."""
        leaves = [leaf for leaf in self.leaves if leaf.argument is not None] or self.leaves
        return min((leaf.value.dtype for leaf in leaves), key=_bits, default=np.dtype("f4")).name

    def facts(self) -> dict[str, Any]:
        """The fields of a result that describe the call."""
        args, kwargs = self.given.for_a_result()
        return {
            "name": self.name,
            "args": args,
            "kwargs": kwargs,
            "dtype": self.dtype,
            "framework": self.framework.name,
            "skipped": self.skipped,
            "evaluations": self.evaluations,
        }


def _bits(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
