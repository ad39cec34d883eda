"""All that the rest of gradcheck may ask of a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Protocol, TypeAlias

import numpy as np

from gradcheck.numerics.layout import Array
from gradcheck.program.kernels import Kernels
from gradcheck.program.program import Op, Recording, Tensor

# These belong to gradcheck.calls, which builds on this module.
Call: TypeAlias = Any
Function: TypeAlias = Any
State: TypeAlias = Any
Draws: TypeAlias = Any
Training: TypeAlias = Any

Parts = tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]]  # items by path, and a rebuilder
Pass = tuple[list[Tensor], list[Tensor | None]]  # outputs, and gradients or tangents
Named = list[tuple[str, Tensor]]
STOP = "stop_gradient"


@dataclass(eq=False)
class Leaf:
    """A tensor to differentiate by: an argument's array, or a variable."""

    name: str
    value: Array
    variable: Any = None
    argument: str | None = None
    like: Tensor = None  # the user's own, for its device and its layout

    @property
    def kind(self) -> str:
        return "weight" if self.argument is None else "input"


@dataclass(frozen=True)
class Defect:
    """A gradient that is unusable whatever its values are."""

    cause: str  # "shape", "dtype", "error", "overwritten", or "missing" for an op with no rule
    explanation: str
    unsummed: bool = False  # it has the shape of the input after broadcasting
    raised_by_library: bool = False


class UnsupportedError(Exception):
    """The framework has no kernel or rule for what the check needs."""


class Keep(Flag):
    """What a recording holds besides its constants, and what a proof needs."""

    VALUES = auto()
    SOURCES = auto()  # each step's line and layers, and the gradients that each rule saw
    OPENED = auto()  # the user's compiled functions run as plain ones, so their steps have places


@dataclass
class Watch:
    """What a first run showed."""

    read: list[Any] = field(default_factory=list)  # variables
    created: list[Any] = field(default_factory=list)
    entries: int = 0  # that its ops computed
    largest: int = 0

    def count(self, size: int) -> None:
        self.entries, self.largest = self.entries + size, max(self.largest, size)


@dataclass(frozen=True)
class Site:
    """One call of a step that could be taken at its word."""

    names: tuple[str, ...]  # as `blame` may print them, the usual one first
    subject: Any = None  # the layer, the module, or what `Framework.identity_of` gives
    code: Any = None  # tells a stop or a custom gradient from those written elsewhere


Around = Callable[[Site, Any, Callable[[], Any]], Any]  # takes its arguments, and how to proceed
Interceptor = Callable[[Sequence[Tensor], Around], Named]  # runs a call on these sources


class Engine(Protocol):
    """One function with one of its derivatives, run from the same state each time."""

    backend: str
    mode: str  # "reverse" or "forward"
    kernels: Kernels
    wanted: list[int] | None  # the leaves whose gradients are asked for, if not all
    takes_cotangents: bool  # false where the derivative is given, and a seed only multiplies it

    @property
    def leaves(self) -> list[Leaf]: ...

    @property
    def outputs(self) -> list[tuple[str, Array]]:
        """Their names, and arrays like them."""

    @property
    def order(self) -> int:
        """How many derivatives of the user's function its own function is."""

    @property
    def point(self) -> list[Array]: ...

    def restore(self) -> None:
        """Puts back the state that the function reads."""

    def values(self, point: Sequence[Array]) -> list[Array]: ...

    def derivatives(
        self, point: Sequence[Array], vectors: Sequence[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        """The outputs, and the VJP of `vectors`, or in forward mode their JVP."""

    def record(self, point: Sequence[Array], vectors: Sequence[Array], keep: Keep) -> Recording:
        """The same run, as a program."""

    def eager(self) -> Engine:
        """The same function, run eagerly and in reverse mode."""

    def defects(self, error: Exception, vectors: Sequence[Array]) -> dict[int, Defect]:
        """Why `derivatives` raised, for each leaf that it concerns.

        Raises `UnsupportedError` if that is no fault of the gradient.
        """


class Tensors(ABC):
    """A framework's tensors and variables. Each method is handed only its own."""

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def is_variable(self, value: Any) -> bool: ...

    def unwrap(self, value: Any) -> Any:
        """The variable to differentiate by, where a Keras one stands for it."""
        return value

    @abstractmethod
    def dtype_of(self, value: Any) -> np.dtype[Any] | None:
        """None if it holds no numbers."""

    @abstractmethod
    def numbers(self, value: Any) -> Array:
        """Perhaps without a copy: treat them as read-only."""

    @abstractmethod
    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        """It leaves `array` as it is, whatever is done to the tensor."""

    @abstractmethod
    def variable(self, array: Array, like: Any) -> Any: ...

    def converted(self, value: Any) -> Tensor:
        """From a tensor, a variable, an array, or lists of numbers."""
        own = self.is_tensor(value) or self.is_variable(value)
        return self.values_of(value) if own else self.tensor(np.asarray(value))

    def values_of(self, value: Any) -> Tensor:
        """The dense tensor that holds the numbers of a variable, or a sparse or ragged tensor."""
        return value

    def with_values(self, like: Any, values: Tensor) -> Any:
        """The reverse of `values_of`."""
        return values

    def accessor(self, value: Any) -> str:
        """`values_of`, as the attribute to write in source code."""
        return ""

    def structure(self, value: Any) -> Named:
        """The integer tensors that say where a sparse or ragged tensor's numbers lie."""
        return []

    def fits_an_array(self, value: Any) -> bool:
        """Whether a NumPy array can stand for all of it."""
        return True

    def parts(self, nest: Any) -> Parts | None:
        """Of a container that only this framework can open. It is handed any object."""
        return None

    def renewed(self, tensor: Tensor) -> Tensor:
        """A tensor of its own with these values, through which gradients flow."""
        return tensor

    def as_argument(self, source: Tensor) -> Tensor:
        """For the user's code to do with as it likes."""
        return source

    def afresh(self, own: Tensor, watched: bool) -> Tensor:
        """The same for one of the user's own tensors, whose past plays no part."""
        return self.renewed(own)

    @abstractmethod
    def total(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def cast(self, tensor: Tensor, like: Tensor) -> Tensor: ...

    @abstractmethod
    def where(self, flags: Tensor | Array, number: float, tensor: Tensor) -> Tensor:
        """`tensor`, with `number` at the flags."""


class Framework(Tensors):
    name: str  # as `framework=` takes it
    title: str
    kernels: Kernels
    out_of_memory: tuple[type[Exception], ...] = (MemoryError,)
    holders: tuple[type, ...] = ()  # of state: what discovery looks for
    atoms: tuple[type, ...] = ()  # what holds no state, so discovery need not look inside
    samplers: tuple[str, ...] = ()  # steps whose gradient holds a quantile fixed, and not a seed
    passes_weights = False  # a run is handed its weights' values, and does not read variables
    nests_forward_mode = True
    project: Callable[[Tensor, str], Tensor]  # onto a structure that a spec names

    # Modules

    def is_module(self, value: Any) -> bool:
        """Besides Keras's layers."""
        return False

    def weights_of(self, module: Any) -> list[Any]:
        """The trainable ones."""
        return list(module.trainable_variables)

    def entry_of(self, module: Any) -> Any:
        """The method that takes its arguments."""
        return module

    def name_within(self, module: Any, outer: Any) -> str | None:
        return None

    def in_type(self, fn: Any, dtype: str) -> Any:
        """`fn`, with a copy of its module that computes in `dtype`, if it needs one."""
        return fn

    def in_float32(self, fn: Any) -> Any:
        """The same, and with nothing that narrows types on the way."""
        return self.in_type(fn, "float32")

    def made(self, factory: Any, dtype: str, seed: int) -> Any:
        """What a registered factory gives for a type, with weights that follow the seed."""
        return factory(dtype=dtype)

    # Binding

    @abstractmethod
    def new_state(self) -> State: ...

    @abstractmethod
    def new_draws(self, seeded_too: bool = False) -> Draws: ...

    def require_eager(self) -> None:
        """Raises where a check cannot run at all."""
        return

    @abstractmethod
    def session(self, call: Call) -> AbstractContextManager[Any]:
        """The settings that hold for as long as a call is bound."""

    @abstractmethod
    def watched(self, call: Call, run: Callable[[], Any]) -> tuple[Any, Watch]:
        """What `run` returns, and what it touched, which is added to the call's state."""

    def refusing_optimizers(self, refuse: Callable[..., None]) -> AbstractContextManager[Any]:
        """Its own, besides Keras's."""
        return nullcontext()

    def reading(
        self, state: State, weights: Sequence[tuple[Any, Tensor]]
    ) -> AbstractContextManager[Any]:
        """Has each variable read as its source."""
        return nullcontext()

    def calling(self, call: Call) -> AbstractContextManager[Any]:
        """Around the user's code alone."""
        return nullcontext()

    def of_this_run(self) -> Callable[[Any], bool]:
        """Tells the tensors of the call that starts now from those of an inner graph or trace."""
        return self.is_tensor

    # Running

    @abstractmethod
    def running(self) -> AbstractContextManager[Any]:
        """Around one run: keeps the time limit, and raises MemoryError if memory runs out."""

    def source(self, array: Array, like: Tensor) -> Tensor:
        """A tensor to differentiate by."""
        return self.tensor(array, like)

    @abstractmethod
    def vjp(
        self,
        function: Function,
        sources: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        backend: str = "eager",
        wanted: Sequence[int] | None = None,
        inner: bool = False,
    ) -> Pass:
        """None where there is no gradient, or it is not wanted.

        `cotangents` has an item for each float output. An `inner` gradient is dense, and can be
        differentiated in its turn.
        """

    @abstractmethod
    def jvp(
        self, function: Function, sources: Sequence[Tensor], tangents: Sequence[Tensor]
    ) -> Pass: ...

    def dense(self, gradient: Tensor) -> Tensor:
        """None stays None."""
        return gradient

    @abstractmethod
    def compiled(self, engine: Any, tensors: list[Tensor], vectors: list[Tensor]) -> Any:
        """`engine.differentiate`, as the engine's backend runs it."""

    @abstractmethod
    def record(
        self, engine: Any, tensors: list[Tensor], vectors: list[Tensor], keep: Keep
    ) -> Recording: ...

    @abstractmethod
    def lacks_kernel(self, error: BaseException) -> bool:
        """Whether it could not run something, as opposed to running it wrongly."""

    @abstractmethod
    def lacks_rule(self, error: BaseException) -> bool: ...

    def refuses_gradient_shape(self, error: BaseException) -> bool:
        """As only a compiled backend does."""
        return False

    # Blame, steps and scripts

    @abstractmethod
    def interceptor(self, call: Call, items: Sequence[Any]) -> Interceptor:
        """For stops, custom gradients, layers, and the modules and ops that `items` names."""

    @abstractmethod
    def identity_of(self, item: Any) -> Any:
        """What an item of `intended` stands for: STOP, or the `subject` of a place."""

    def rule_of(self, op: Op) -> Any:
        """The function that the user registered as an op's gradient, if there is one."""
        return None

    @abstractmethod
    def training(self, step: Any, batch: Any, loss: Any) -> Training: ...

    @abstractmethod
    def emitter(self, state: State, prefer_imports: bool = False, reserved: str = "") -> Any: ...

    @abstractmethod
    def environment(self) -> dict[str, Any]:
        """The versions and settings that a result depends on."""

    def makes_room_for_a_process(self) -> bool:
        """False if this process holds a whole GPU already."""
        return True
