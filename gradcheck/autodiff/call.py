"""Binds a user's function and arguments into a function of a flat list of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from gradcheck.autodiff import nests
from gradcheck.autodiff.devices import full_float32
from gradcheck.autodiff.discovery import reachable_variables
from gradcheck.autodiff.draws import Draws, sparing_global_stream
from gradcheck.autodiff.failures import lacks_rule
from gradcheck.autodiff.layers import added_losses, is_layer, require_tensorflow_backend
from gradcheck.autodiff.nests import to_numpy
from gradcheck.autodiff.private import around_concrete_functions, identity, keras_global_seed
from gradcheck.autodiff.signatures import LIST_HINT, argument_names, as_arguments, as_list, name_of
from gradcheck.autodiff.state import State
from gradcheck.autodiff.tape import unwrap
from gradcheck.autodiff.trace import functions_opened
from gradcheck.errors import UsageError, require_callable
from gradcheck.numerics.layout import Array

LOSS = "added_losses"


@dataclass(eq=False)
class Leaf:
    """A tensor to differentiate by: an argument's array, or a variable."""

    name: str
    value: Array
    variable: Any = None
    argument: str | None = None

    @property
    def kind(self) -> str:
        return "weight" if self.argument is None else "input"


class Program(Protocol):
    """A function of its leaves. Variables among them are read, not passed."""

    leaves: list[Leaf]
    output_names: list[str]
    outputs: list[Array]  # at the user's point

    @property
    def root(self) -> Call: ...

    def __call__(self, sources: Sequence[Any]) -> list[Any]: ...


class Call:
    """`fn(*args, **kwargs)`, with the state that it touches. Use it through `bind`."""

    def __init__(self, fn: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        require_callable("fn", fn)
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise UsageError(f"kwargs is a {type(kwargs).__name__}: pass a dict of arguments")
        if not tf.executing_eagerly():
            raise UsageError(
                "gradcheck must be called eagerly: call it outside tf.function, and choose a "
                "compiled gradient with backend='function', 'graph' or 'xla'"
            )
        if is_layer(fn) and not isinstance(fn, tf.Module):
            require_tensorflow_backend()
        self.fn, self.name, self.args = fn, name_of(fn), as_arguments(args)
        self.kwargs = dict(kwargs or {})
        self.names = argument_names(fn, len(self.args), list(self.kwargs))
        flag = dict(zip(self.names, self.args, strict=True)).get("training")
        if is_layer(fn) and nests.is_array(flag):
            raise UsageError(f"args puts an array in the place of `training`. {LIST_HINT}")
        self.state, self.evaluations, self.narrowed = State(), 0, False
        self.runs_graphs = False  # whether `fn` calls a `tf.function` or a concrete one
        self.skipped: list[str] = []
        self.leaves: list[Leaf] = []
        self.weights: list[Leaf] = []
        self.output_names: list[str] = []
        self.output_accessors: dict[str, str] = {}
        self.outputs: list[Array] = []
        self._integers: set[str] = set()
        self._candidates: list[Leaf] = []
        self.draws: Draws | None = None  # if set, global random numbers repeat in every run
        self.with_losses, self.notes = True, list[str]()
        self._tensors: dict[str, tuple[Leaf | None, Any]] = {}  # of each array, by its path
        self._given = {**dict(zip(self.names, self.args, strict=True)), **self.kwargs}
        for name, value in self._given.items():
            for path, leaf in nests.leaves(value, name):
                self._adopt(name, path, leaf)

    @property
    def root(self) -> Call:
        return self

    def _adopt(self, argument: str, path: str, value: Any) -> None:
        if isinstance(value, float | complex) and not nests.is_array(value):
            self.skipped.append(path)
        if not nests.is_array(value) and not nests.is_variable(value):
            return
        variable = unwrap(value) if nests.is_variable(value) else None
        tensor, leaf = nests.values_of(value) if variable is None else variable, None
        if not nests.is_differentiable(tensor.dtype):
            self._integers |= {argument, path}
        elif variable is None or all(c.variable is not variable for c in self._candidates):
            self._candidates.append(leaf := Leaf(path, to_numpy(tensor), variable, argument))
        if variable is None:
            self._tensors[path] = leaf, tensor

    def _watched_run(self) -> tuple[list[tuple[str, Any]], Any, list[Any], Sequence[Any]]:
        """Named outputs, what `fn` returned, and the variables that it made and that it read."""
        __tracebackhide__ = True
        self.evaluations += 1

        def noted(run: Any, *args: Any, **kwargs: Any) -> Any:
            self.runs_graphs = True
            return run(*args, **kwargs)

        graphs = around_concrete_functions(noted)
        with self.state.watching_creation() as created, tf.GradientTape() as tape, graphs:
            outputs, returned = self.run(())
        self.state.add(tape.watched_variables())
        self.state.restore()
        return outputs, returned, created, tape.watched_variables()

    def discover(self, wrt: Any, variables: Any) -> None:
        """Runs `fn` once, to build it and to see which variables it reads."""
        __tracebackhide__ = True
        named = as_list(variables)
        declared = [v for item in named for v in reachable_variables(item)]
        if not all(map(reachable_variables, named)):
            raise UsageError("variables holds something that is no variable: list tf.Variables")
        roots = (self.fn, self.args, self.kwargs, declared, as_list(wrt))
        self.state.add(reachable_variables(*roots))
        for _ in range(2):
            try:
                outputs, returned, created, watched = self._watched_run()
            except LookupError as error:  # under a tape, a tf.function builds its gradient at once
                if not lacks_rule(error):
                    raise
                with functions_opened():
                    outputs, returned, created, watched = self._watched_run()
            if not created:
                break
            self.state.add(reachable_variables(*roots))  # for the names of the new ones
        self.output_names = [name for name, _ in outputs]
        self.output_accessors = {n: nests.accessor(y) for n, y in nests.leaves(returned, "output")}
        self.outputs = [to_numpy(tensor) for _, tensor in outputs]
        read = {id(v) for v in (*watched, *map(unwrap, declared))}
        read -= {id(v) for v in (*created, *(leaf.variable for leaf in self._candidates))}
        own = [unwrap(v) for v in getattr(self.fn, "trainable_variables", ())]
        in_order = {id(v): v for v in (*own, *watched, *map(unwrap, declared))}
        for key, variable in in_order.items():
            usable = key in read and key in self.state.variables
            if (
                usable
                and self.state.trainable(variable)
                and nests.is_differentiable(variable.dtype)
            ):
                self.weights.append(self._weight(variable))
        self.narrowed = wrt is not None
        self.leaves = self._candidates + self.weights if wrt is None else self.select("wrt", wrt)

    def _weight(self, variable: Any) -> Leaf:
        name = base = self.state.name(variable)
        taken = {leaf.name for leaf in self._candidates + self.weights}
        for number in range(2, len(taken) + 3):
            name = f"{base}#{number}" if name in taken else name
        return Leaf(name, self.state.saved_value(variable), variable)

    def select(self, option: str, wanted: Any, integers: bool = False) -> list[Leaf]:
        """The leaves that `wanted` names. With `integers`, naming an integer input is allowed."""
        chosen: list[Leaf] = []
        for item in as_list(wanted):
            known = self._candidates + self.weights
            if nests.is_variable(item):
                variable = unwrap(item)
                if not nests.is_differentiable(variable.dtype):
                    raise UsageError(f"{option} holds an integer variable: list float ones only")
                matches = [leaf for leaf in known + chosen if leaf.variable is variable]
                chosen += matches or [self._weight(variable)]
                continue
            if isinstance(item, Integral) and -len(self.names) <= int(item) < len(self.names):
                item = self.names[int(item)]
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

    def argument_for(self, item: Any) -> Any:
        """The name of a variable that is an argument; anything else as it is."""
        found = (leaf for leaf in self._candidates if leaf.variable is unwrap(item))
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
            if leaf not in given and tf.executing_eagerly():
                own = identity(own)  # a cache, such as a bijector's, goes by the object
            return nests.with_values(like, given.get(leaf, own))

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
        leaves = self._candidates if among is None else among
        values = {leaf: cast(leaf.value) for leaf in leaves}
        variables = {
            id(leaf.variable): tf.Variable(value)
            for leaf, value in values.items()
            if leaf.variable is not None and value.dtype != leaf.value.dtype
        }
        arguments = self.arguments({leaf: tf.constant(value) for leaf, value in values.items()})
        args, kwargs = nests.map_leaves(lambda _, a: variables.get(id(unwrap(a)), a), arguments, "")
        return args, kwargs

    def raw(self, sources: Sequence[Any]) -> Any:
        """What `fn` returns. `sources` has an item for each leaf, or none for the user's point."""
        __tracebackhide__ = True
        args, kwargs = self.arguments(dict(zip(self.leaves, sources, strict=False)))
        with self.draws.held() if self.draws else nullcontext():
            return self.fn(*args, **kwargs)

    def run(
        self, sources: Sequence[Any], differentiable: bool = True
    ) -> tuple[list[tuple[str, Any]], Any]:
        """The named outputs, followed by the losses that layers add; and what `fn` returned."""
        __tracebackhide__ = True
        with added_losses() as losses:
            returned = self.raw(sources)
        named = [(f"{LOSS}[{k}]", loss) for k, loss in enumerate(losses) if self.with_losses]
        return nests.output_tensors(returned, differentiable) + named, returned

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
    def counterpart(self, fn: Any, cast: Callable[[Array], Array] | None = None) -> Iterator[Call]:
        """Another function on the same arguments, with leaves and outputs in the same order.

        Its weights are this call's own, or else stand in for them one by one.
        """
        __tracebackhide__ = True
        self.state.restore()
        args, kwargs = self.cast_arguments(cast) if cast else self.arguments({})
        with bind(fn, args, kwargs) as other:
            matched = dict(zip(self._candidates, other._candidates, strict=True))
            shared = {id(leaf.variable): leaf for leaf in other.weights}
            own = {id(leaf.variable) for leaf in self.weights}
            spare = [leaf for leaf in other.weights if id(leaf.variable) not in own]
            for leaf in dict.fromkeys(self.weights + self.leaves):
                fits = (w for w in spare if w.value.shape == leaf.value.shape)
                match = matched.get(leaf) or shared.get(id(leaf.variable)) or next(fits, None)
                if match is None:  # the other function does not read it: its gradient is zero
                    other.state.add([leaf.variable])
                spare = [weight for weight in spare if weight is not match]
                matched[leaf] = match or leaf
            other.leaves = [matched[leaf] for leaf in self.leaves]
            if len(other.outputs) != len(self.outputs) or not self.with_losses:
                for call in (self, other):
                    call.drop_losses("the reference has other ones")
            other.draws = self.draws
            shapes = [[output.shape for output in call.outputs] for call in (other, self)]
            if shapes[0] != shapes[1]:
                raise UsageError(
                    f"reference returns shapes {shapes[0]} and fn {shapes[1]}: they must match"
                )
            yield other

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
            "skipped": self.skipped,
            "evaluations": self.evaluations,
        }


def _bits(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize


@contextmanager
def bind(
    fn: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    own_stream: bool = False,
) -> Iterator[Call]:
    """A call whose variables are put back on leaving, also after an exception.

    With `own_stream`, so are the global random streams of TensorFlow and Keras.
    """
    __tracebackhide__ = True
    call = Call(fn, args, kwargs)
    try:
        call.state.add(keras_global_seed() if own_stream else ())
        with full_float32(), sparing_global_stream() if own_stream else nullcontext():
            call.discover(wrt, variables)
            yield call
    finally:
        call.state.restore()
