"""What gradcheck asks of a framework. Each adapter has one subclass of `Framework`.

A method stands here only if at least two frameworks need it. Three things go around it. Each
adapter's observer of training loops is loaded by `observing/attaching.py`. What has a meaning in
TensorFlow alone, such as replicas, sessions and coverage, uses that adapter directly. So does the
drop-in for PyTorch's checker.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

from gradcheck.frameworks.draws import Draws
from gradcheck.frameworks.emitter import Emitter
from gradcheck.frameworks.engine import BoundCall, Differentiate, Engine, Function, Keep, Pass
from gradcheck.frameworks.modules import Modules
from gradcheck.frameworks.state import State
from gradcheck.frameworks.tensors import Named, Tensors
from gradcheck.numerics.layout import Array
from gradcheck.program.kernels import Kernels
from gradcheck.program.program import Recording, RuleCall, Tensor

STOP = "stop_gradient"  # the item of `intended` that stands for every stop
CHECKPOINT = "checkpoint"  # that for every checkpoint, which computes a block again
PADDING = "padding_idx"  # and that for the row of an embedding which is defined to get no gradient


class Failure(Flag):
    """What an exception from a framework means, as far as its type and text tell."""

    OTHER = 0
    NO_KERNEL = auto()  # it could not run something, as opposed to running it wrongly
    NO_RULE = auto()  # an op has no gradient
    WRONG_SHAPE = auto()  # a compiler refused the shape of a gradient


@dataclass(frozen=True)
class Site:
    """One call of a stop, a custom gradient, a layer or an op, which `intended` could list."""

    names: tuple[str, ...]  # as `blame` may print them, the usual one first
    subject: Any = None  # the layer, the module, or what `Framework.identity_of` gives
    code: Any = None  # tells a stop or a custom gradient from those written elsewhere


Around = Callable[[Site, Any, Callable[[], Any]], Any]  # takes its arguments, and how to proceed
Interceptor = Callable[[Sequence[Tensor], Around], Named]  # runs a call, with `around` at each site


Way = Callable[[Any], Iterator[Any]]  # makes the situations of `calls/situations.py` for one call


@dataclass(frozen=True)
class Contexts:
    """The ways in which a framework's programs use a function, by the name of each context."""

    ways: Mapping[str, Sequence[Way]]
    of_every_check: Mapping[str, Sequence[Way]] = field(default_factory=dict)  # too usual to miss
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext  # while they are compared


class Framework(Tensors):
    """One framework: its facts, the classes that it supplies, and how it runs a derivative."""

    name: str  # as `framework=` takes it
    title: str  # as messages print it
    out_of_memory: tuple[type[Exception], ...] = (MemoryError,)
    atoms: tuple[type, ...] = ()  # the types that discovery need not look inside
    samplers: tuple[str, ...] = ()  # ops whose gradient holds a quantile fixed, and not a seed
    checkpoints: tuple[str, ...] = ()  # its own custom gradients that compute a block again
    # How a block that is computed again comes to draw the same numbers.
    random_state_advice = "draw them outside the block, or from a seed or key that it is passed"
    passes_weights = False  # a run is handed its weights' values, and does not read variables
    nests_forward_mode = True
    marks_inputs = False  # each tensor says itself whether it needs a gradient
    has_identity = True  # a tensor that is passed twice gets one gradient, the sum of both uses

    kernels: Kernels
    contexts: Contexts
    draws_class: type[Draws] = Draws  # repeats the numbers of the global streams
    modules: Modules = Modules()
    state_class: type[State]
    emitter_class: type[Emitter]
    # Takes a call, and the items of `intended`, among which are the modules and ops to watch for.
    interceptor_class: Callable[[BoundCall, Sequence[Any]], Interceptor]

    # Binding a call

    @property
    @abstractmethod
    def holders(self) -> tuple[type, ...]:
        """The types that hold state, which discovery looks for."""

    def require_eager(self) -> None:
        """Raises `UsageError` inside a trace or a graph, where a check cannot run."""
        return

    @abstractmethod
    def session(self, call: BoundCall) -> AbstractContextManager[Any]:
        """The settings that hold for as long as a call is bound."""

    def refusing_optimizers(self, refuse: Callable[..., None]) -> AbstractContextManager[Any]:
        """Calls `refuse` if one of its own optimizers runs. Keras's are handled elsewhere."""
        return nullcontext()

    def of_this_run(self) -> Callable[[Any], bool]:
        """Tells the tensors of the call that starts now from those of an inner graph or trace."""
        return self.is_tensor

    def made(self, factory: Any, dtype: str, seed: int) -> Any:
        """What a registered factory gives for a type, with weights that follow from the seed."""
        return factory(dtype=dtype)

    # Running a derivative

    @abstractmethod
    def running(self) -> AbstractContextManager[Any]:
        """Around one run. It keeps the time limit, and raises MemoryError if memory runs out."""

    def source(self, array: Array, like: Tensor) -> Tensor:
        """A tensor to differentiate by."""
        return self.tensor(array, like)

    @staticmethod
    @abstractmethod
    def vjp(
        function: Function,
        sources: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        backend: str = "eager",
        wanted: Sequence[int] | None = None,
        inner: bool = False,
    ) -> Pass:
        """The outputs, and a gradient for each source: None if it has none, or is not `wanted`.

        `cotangents` has an item for each float output. An `inner` gradient is dense, and can be
        differentiated in its turn.
        """

    @staticmethod
    @abstractmethod
    def jvp(function: Function, sources: Sequence[Tensor], tangents: Sequence[Tensor]) -> Pass:
        """The outputs, and the tangent of each."""

    @staticmethod
    @abstractmethod
    def compiled(engine: Engine, tensors: list[Tensor], vectors: list[Tensor]) -> Differentiate:
        """`engine.differentiate`, compiled by the engine's backend for arguments like these."""

    @staticmethod
    def for_probes(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
        """The function in a form that compiles nothing twice, and whose loops can be ended.

        It is asked for only if a recording `has_compiled_parts`.
        """
        return function

    @staticmethod
    @abstractmethod
    def record(
        engine: Engine, tensors: list[Tensor], vectors: list[Tensor], keep: Keep
    ) -> Recording:
        """Runs the engine once, and gives that run as a program."""

    @staticmethod
    @abstractmethod
    def hidden_rules(engine: Engine, tensors: list[Tensor]) -> list[RuleCall]:
        """The last and the first call of each of the user's custom gradients that lies in another.

        A solver often starts at zero, where a wrong rule may not show.
        """

    @staticmethod
    @abstractmethod
    def failure_of(error: BaseException) -> Failure: ...

    # The rest

    @abstractmethod
    def identity_of(self, item: Any) -> Any:
        """What an item of `intended` stands for: STOP, a name, or the `subject` of a site."""

    @staticmethod
    @abstractmethod
    def project(value: Tensor, structure: str) -> Tensor:
        """The nearest tensor with the structure that a spec names, such as "symmetric"."""

    @abstractmethod
    def environment(self) -> dict[str, Any]:
        """The versions and settings that a result depends on."""
