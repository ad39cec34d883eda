"""A user's function and its arguments, as a function of a flat list of tensors.

Those tensors are the leaves, which a check differentiates by: the float arrays among the arguments,
and the trainable variables that the function reads.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from gradcheck import counting
from gradcheck.calls.choice import choose
from gradcheck.counting import Stage
from gradcheck.errors import UsageError, require_callable
from gradcheck.frameworks import nests
from gradcheck.frameworks.discovery import reachable_state
from gradcheck.frameworks.draws import Draws
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.keras import optimizers
from gradcheck.frameworks.keras.layers import added_losses, is_layer
from gradcheck.frameworks.modules import is_module, weights_of
from gradcheck.frameworks.nests import to_numpy, unwrap
from gradcheck.frameworks.patching import ONE_AT_A_TIME, all_of
from gradcheck.frameworks.signatures import (
    LIST_HINT,
    argument_names,
    as_arguments,
    as_list,
    name_of,
)
from gradcheck.frameworks.state import Watch
from gradcheck.frameworks.tensors import Named
from gradcheck.numerics.layout import Array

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
    examples: int | None = None  # in a batch that `fn` holds itself

    def __init__(
        self, fn: Any, args: Any, kwargs: Mapping[str, Any] | None, framework: str | None = None
    ) -> None:
        __tracebackhide__ = True
        require_callable("fn", fn)
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise UsageError(f"kwargs is a {type(kwargs).__name__}: pass a dict of arguments")
        self.root = self
        self.fn, self.name, self.args = fn, name_of(fn), as_arguments(args)
        self.kwargs, self.model = dict(kwargs or {}), fn  # `model` is what a culprit lies within
        self.framework = choose(framework, fn, (self.args, self.kwargs))
        self.framework.require_eager()
        self.names = argument_names(fn, len(self.args), list(self.kwargs))
        flag = dict(zip(self.names, self.args, strict=True)).get("training")
        if is_layer(fn) and nests.is_array(flag):
            raise UsageError(f"args puts an array in the place of `training`. {LIST_HINT}")
        self.state = self.framework.state_class()
        self.evaluations, self.narrowed, self.watch = 0, False, Watch()
        self.skipped: list[str] = []
        self.leaves: list[Leaf] = []
        self.weights: list[Leaf] = []
        self.output_names: list[str] = []
        self.output_accessors: dict[str, str] = {}
        self.outputs: list[Array] = []
        self._integers: set[str] = set()
        self.candidates: list[Leaf] = []  # the float arguments, of which `wrt` may choose some
        self.draws: Draws | None = None  # if set, global random numbers repeat in every run
        self.with_losses, self.notes = True, list[str]()
        self._tensors: dict[str, tuple[Leaf | None, Any]] = {}  # of each array, by its path
        self._given = {**dict(zip(self.names, self.args, strict=True)), **self.kwargs}
        for name, value in self._given.items():
            for path, leaf in nests.leaves(value, name):
                self._adopt(name, path, leaf)

    def _adopt(self, argument: str, path: str, value: Any) -> None:
        """Notes one leaf of an argument. A float array or variable becomes a candidate."""
        if isinstance(value, float | complex) and not nests.is_array(value):
            self.skipped.append(path)
        if not nests.is_array(value) and not nests.is_variable(value):
            return
        variable = unwrap(value) if nests.is_variable(value) else None
        tensor = nests.values_of(value, self.framework) if variable is None else variable
        leaf = None
        if not nests.is_float(tensor):
            self._integers |= {argument, path}
        elif variable is None or all(c.variable is not variable for c in self.candidates):
            numbers = to_numpy(tensor) if variable is None else np.array(to_numpy(tensor))
            self.candidates.append(leaf := Leaf(path, numbers, variable, argument, tensor))
        if variable is None:
            self._tensors[path] = leaf, tensor

    def count_evaluation(self) -> None:
        """Call it before each run of `fn`."""
        self.evaluations += 1
        counting.count_runs()

    def reachable(self, *roots: Any) -> list[Any]:
        return reachable_state(self.framework, *roots)

    def _watched_run(self) -> tuple[Named, Any]:
        """Named outputs, and what `fn` returned."""
        __tracebackhide__ = True
        with counting.stage(Stage.BIND):
            self.count_evaluation()
        state, refuse = self.state, optimizers.refuse_a_step
        guards = [optimizers.refusing_optimizers(), self.framework.refusing_optimizers(refuse)]
        with all_of([] if self.runs_optimizers else guards), self.framework.running():
            (outputs, returned), self.watch = state.watched(lambda: self.run(()))
        self.outputs = [np.array(to_numpy(tensor)) for _, tensor in outputs]
        # A training step that was traced earlier runs no Python, so only its counter gives it away.
        counters = (v for v in state.variables.values() if not nests.is_float(v))
        counters = (v for v in counters if optimizers.is_a_step_counter(state.name(v)))
        if not self.runs_optimizers and any(map(state.has_changed, counters)):
            refuse()
        if state.streams:
            state.streams.note_which_are_used()
        state.restore()
        return outputs, returned

    def discover(self, wrt: Any, variables: Any) -> None:
        """Runs `fn` once, to build it and to see which variables it reads."""
        __tracebackhide__ = True
        named = as_list(variables)
        if not all(map(self.reachable, named)):
            raise UsageError("variables holds something that is no variable: list variables")
        declared = [unwrap(v) for v in self.reachable(named)]
        roots = (self.fn, self.args, self.kwargs, declared, as_list(wrt))
        self.state.add([*self.reachable(*roots), *(leaf.variable for leaf in self.candidates)])
        self.leaves = self.candidates if wrt is None else self._arguments_among(wrt)
        for _ in range(2):
            outputs, returned = self._watched_run()
            if not self.watch.created:
                break
            self.state.add(self.reachable(*roots))  # for the names of the new ones
        self.output_names = [name for name, _ in outputs]
        for name, output in nests.leaves(returned, "output"):
            self.output_accessors[name] = self.framework.accessor(output)
        read = {id(v) for v in (*self.watch.read, *declared)}
        read -= {id(v) for v in (*self.watch.created, *(c.variable for c in self.candidates))}
        own = map(unwrap, weights_of(self.fn))
        for key, variable in {id(v): v for v in (*own, *self.watch.read, *declared)}.items():
            usable = key in read and key in self.state.variables and nests.is_float(variable)
            if usable and self.state.trainable(variable) and self.state.takes_a_slope(variable):
                self.weights.append(self._weight(variable))
        self.narrowed = wrt is not None
        self.leaves = self.candidates + self.weights if wrt is None else self.select("wrt", wrt)

    def _arguments_among(self, wanted: Any) -> list[Leaf]:
        names = [self._name_for(item) for item in as_list(wanted)]
        return [leaf for leaf in self.candidates if leaf.name in names or leaf.argument in names]

    def _name_for(self, item: Any) -> str | None:
        """Of an argument, from its position or from the very tensor."""
        if isinstance(item, Integral) and -len(self.names) <= int(item) < len(self.names):
            return self.names[int(item)]
        given = (leaf.name for leaf in self.candidates if leaf.like is item)
        return item if isinstance(item, str) else next(given, None)

    def _weight(self, variable: Any) -> Leaf:
        name = base = self.state.name(variable)
        taken = {leaf.name for leaf in self.candidates + self.weights}
        for number in range(2, len(taken) + 3):
            name = f"{base}#{number}" if name in taken else name
        return Leaf(name, self.state.saved_value(variable), variable, like=variable)

    def select(self, option: str, wanted: Any, integers: bool = False) -> list[Leaf]:
        """The leaves that `wanted` names. With `integers`, naming an integer input is allowed."""
        chosen: list[Leaf] = []
        for item in (v for each in as_list(wanted) for v in self._variables_of(each)):
            known = self.candidates + self.weights
            captured = id(item) in self.state.variables and self._name_for(item) is None
            if nests.is_variable(item) or captured:
                if not nests.is_float(variable := unwrap(item)):
                    raise UsageError(f"{option} holds an integer variable: list float ones only")
                matches = [leaf for leaf in known + chosen if leaf.variable is variable]
                chosen += matches or [self._weight(variable)]
                continue
            item = self._name_for(item) or item
            if not isinstance(item, str):
                item = repr(item) if isinstance(item, Integral) else type(item).__name__
            matches = [leaf for leaf in known if item in (leaf.name, leaf.argument)]
            if not matches and item in self._integers:
                if integers:
                    continue
                raise UsageError(
                    f"{option} names '{item}', an integer or boolean input, which has no "
                    "gradient: list float inputs only"
                )
            if not matches:
                raise UsageError(
                    f"{option} names {item}, which is no float array or variable of this call: "
                    f"use a position below {len(self.names)}, a variable, or one of "
                    f"{[leaf.name for leaf in known]}"
                )
            chosen += matches
        return list(dict.fromkeys(chosen))

    def _variables_of(self, item: Any) -> list[Any]:
        """A layer or a module stands for its trainable variables."""
        if not is_module(item):
            return [item]
        self.state.add(variables := weights_of(item))
        return list(filter(nests.is_float, variables))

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
            floats = f" ({', '.join(self.skipped)}: Python floats)" if self.skipped else ""
            raise UsageError(
                f"nothing to differentiate{floats}: args or wrt must hold a float or complex "
                "NumPy array, tensor or variable, or fn must read a trainable variable"
            )
        if not self.outputs:
            raise UsageError("nothing to differentiate: fn must return a float or complex tensor")

    def arguments(self, given: Mapping[Leaf, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments, with other tensors for the leaves in `given`."""

        def value(leaf: Leaf, like: Any, own: Any) -> Any:
            if leaf in given:
                return nests.with_values(like, self.framework.as_argument(given[leaf]))
            return nests.with_values(like, self.framework.as_argument(own, leaf in self.leaves))

        return self.filled(value)

    def filled(self, value: Callable[[Leaf, Any, Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `value(leaf, as given, its tensor)` for each float array."""

        def fill(path: str, like: Any) -> Any:
            if path not in self._tensors:
                return like
            leaf, tensor = self._tensors[path]
            return nests.with_values(like, tensor) if leaf is None else value(leaf, like, tensor)

        filled = {name: nests.map_leaves(fill, given, name) for name, given in self._given.items()}
        return [filled[name] for name in self.names], {name: filled[name] for name in self.kwargs}

    @property
    def fixed_arrays(self) -> dict[str, Any]:
        """The tensors among the arguments that are not differentiated by, by their paths."""
        return {path: t for path, (leaf, t) in self._tensors.items() if leaf not in self.leaves}

    @contextmanager
    def with_arrays(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        """Puts other tensors in the places of some `fixed_arrays`, for a while."""
        before = self._tensors
        self._tensors = before | {path: (before[path][0], t) for path, t in tensors.items()}
        try:
            yield
        finally:
            self._tensors = before

    def cast_arguments(
        self, cast: Callable[[Array], Array], among: Sequence[Leaf] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with their float arrays cast. A variable is replaced, not changed."""
        leaves = self.candidates if among is None else among
        values = {leaf: cast(leaf.value) for leaf in leaves}
        variables = {
            id(leaf.variable): self.framework.variable(value, leaf.variable)
            for leaf, value in values.items()
            if leaf.variable is not None and value.dtype != leaf.value.dtype
        }
        tensors = {leaf: self.framework.tensor(value, leaf.like) for leaf, value in values.items()}
        arguments = self.arguments(tensors)
        args, kwargs = nests.map_leaves(lambda _, a: variables.get(id(unwrap(a)), a), arguments, "")
        return args, kwargs

    def calling(self, sources: Sequence[Any] = ()) -> AbstractContextManager[Any]:
        """Around the user's code. Each variable among the leaves is then read as its source."""
        pairs = zip(self.leaves, sources, strict=False)
        weights = [(leaf.variable, source) for leaf, source in pairs if leaf.variable is not None]
        return self.state.calling(weights if sources else None)

    def _apply(self, sources: Sequence[Any]) -> Any:
        """`sources` has an item for each leaf, or none for the user's point."""
        __tracebackhide__ = True
        args, kwargs = self.arguments(dict(zip(self.leaves, sources, strict=False)))
        return self.fn(*args, **kwargs)

    def raw(self) -> Any:
        """What `fn` returns at the user's point."""
        __tracebackhide__ = True
        with self.calling():
            return self._apply(())

    def run(self, sources: Sequence[Any], differentiable: bool = True) -> tuple[Named, Any]:
        """The named outputs, followed by the losses that layers add; and what `fn` returned."""
        __tracebackhide__ = True
        with self.calling(sources), added_losses(self.framework.of_this_run()) as losses:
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
        now.add([*self.state.variables.values(), *self.reachable(self.fn)])
        now.hold_streams()
        with ONE_AT_A_TIME, self.framework.session(self):
            try:
                yield
            finally:
                now.restore()

    @property
    def batch_size(self) -> int | None:
        """The length of the first array among the arguments."""
        arrays = (tensor for _, tensor in self._tensors.values() if len(tensor.shape))
        return self.examples or next((int(tensor.shape[0]) for tensor in arrays), None)

    @property
    def dtype(self) -> str:
        """The narrowest type among the arguments, or else among the weights."""
        leaves = [leaf for leaf in self.leaves if leaf.argument is not None] or self.leaves
        return min((leaf.value.dtype for leaf in leaves), key=_bits, default=np.dtype("f4")).name

    def facts(self) -> dict[str, Any]:
        """The fields of a result that describe the call."""
        return {
            "name": self.name,
            "args": nests.detached(self.args),
            "kwargs": nests.detached(self.kwargs),
            "dtype": self.dtype,
            "framework": self.framework.name,
            "skipped": self.skipped,
            "evaluations": self.evaluations,
        }


def _bits(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
