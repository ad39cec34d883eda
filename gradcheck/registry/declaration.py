"""`register`: declares an op, for pytest and `gradcheck run` to check."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import FrameType
from typing import Any, TypeVar, overload

from gradcheck.calls.choice import framework_of, require_backends
from gradcheck.errors import (
    UsageError,
    require_callable,
    require_choice,
    require_choices,
    require_count,
    require_flag,
    require_tolerance,
)
from gradcheck.frameworks.discovery import packages_used
from gradcheck.frameworks.loading import require_installed
from gradcheck.frameworks.signatures import argument_names, as_list, name_of
from gradcheck.registry.drawing import as_inputs, specs_in
from gradcheck.registry.specs import dtype_name
from gradcheck.registry.subject import is_factory
from gradcheck.settings import BACKENDS, CONTEXTS, CONTEXTS_OF, DTYPES, FAULT_CLASSES, MODES
from gradcheck.versions import are_installed

CHECKS = (
    "gradient", "forward", "second_order", "precision", "no_gradient", "determinism", "search",
    "search_forward", "search_second_order", "contexts", "third_order", "search_third_order",
)  # fmt: skip
_HIGHER = re.compile(r"(search_)?order_\d+")
Names = str | Sequence[str] | None
_Fn = TypeVar("_Fn")


def _require_reason(what: str, reason: Any) -> None:
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f"{what} needs a reason: say why it is there")


def _covers(scope: Names, value: str) -> bool:
    return scope is None or value in ([scope] if isinstance(scope, str) else scope)


@dataclass(frozen=True)
class KnownFault:
    """A fault that is recorded as "fail", with its reason, without failing the run.

    `check`, `dtype` and `backend` narrow it to some cases. `args` adds a case at the input
    that shows it, and `fault_class` says what kind it is. `versions` says where it was seen. If it
    is written as requirements, such as "torch<2.14; triton>=3", it is known only where they hold.
    """

    reason: str
    _: KW_ONLY
    check: Names = None
    dtype: Names = None
    backend: Names = None
    versions: str = ""
    args: Sequence[Any] | None = None
    fault_class: str | None = None

    def __post_init__(self) -> None:
        _require_reason("a known fault", self.reason)
        for name, choices in (("check", CHECKS), ("dtype", DTYPES), ("backend", BACKENDS)):
            if (given := getattr(self, name)) is not None:
                higher = [
                    n for n in as_list(given) if name == "check" and _HIGHER.fullmatch(str(n))
                ]
                require_choices(name, given, (*choices, *higher))
        require_choice("fault_class", self.fault_class, (None, *FAULT_CLASSES))
        are_installed(self.versions)

    def covers(self, check: str, dtype: str, backend: str) -> bool:
        scopes = (self.check, check), (self.dtype, dtype), (self.backend, backend)
        return all(_covers(*scope) for scope in scopes) and are_installed(self.versions)


@dataclass(frozen=True)
class Tolerance:
    """Widens the measured bound by `atol + rtol * |numeric|`, in every dtype or in `dtype`."""

    reason: str
    _: KW_ONLY
    rtol: float | None = None
    atol: float | None = None
    dtype: Names = None

    def __post_init__(self) -> None:
        _require_reason("a tolerance", self.reason)
        if not require_tolerance("rtol", self.rtol) + require_tolerance("atol", self.atol):
            raise UsageError("a tolerance needs rtol or atol: give one above 0")
        if self.dtype is not None:
            require_choices("dtype", self.dtype, DTYPES)

    def covers(self, dtype: str) -> bool:
        return _covers(self.dtype, dtype)


@dataclass(frozen=True)
class Op:
    """A declaration. None stands for the run's default."""

    fn: Any
    name: str
    place: str
    inputs: Any
    dtypes: tuple[str, ...] | None
    backends: tuple[str, ...] | None
    order: int
    modes: tuple[str, ...] | None
    no_gradient: tuple[int | str, ...]
    reference: Any
    tolerances: tuple[Tolerance, ...]
    known_faults: tuple[KnownFault, ...]
    examples: int | None
    kwargs: Mapping[str, Any]
    contexts: tuple[str, ...] | None
    intended: tuple[Any, ...] = ()
    framework: str = "tensorflow"
    compare_values: bool = True


@overload
def register(fn: None = None, *, inputs: Any, **options: Any) -> Callable[[_Fn], _Fn]: ...
@overload
def register(fn: _Fn, *, inputs: Any, **options: Any) -> _Fn: ...
def register(  # type: ignore[misc]
    fn: Any = None,
    *,
    inputs: Any,
    name: str | None = None,
    dtypes: Any = None,
    backends: Names = None,
    order: int = 1,
    modes: Names = None,
    no_gradient: Any = (),
    reference: Any = None,
    compare_values: bool = True,
    tolerance: Any = None,
    known_faults: Any = (),
    examples: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    contexts: Names = None,
    intended: Any = None,
    framework: str | None = None,
) -> Any:
    """Declares an op in the calling module, as a call or a decorator. Returns `fn` unchanged.

    `fn` may be a factory that takes `dtype` and returns a layer. docs/registering.md describes
    each option.
    """
    __tracebackhide__ = True
    frame = _module_frame()
    place = f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def declare(fn: Any) -> Any:
        __tracebackhide__ = True
        declared: dict[str, Op] = frame.f_globals.setdefault("__gradcheck_ops__", {})
        try:
            require_callable("fn", fn)
            require_count("order", order, 1)
            if reference is not None:
                require_callable("reference", reference)
            require_flag("compare_values", compare_values)
            if examples is not None:
                require_count("examples", examples, 0)
            op = Op(
                fn,
                _name(fn, name, frame.f_lineno),
                place,
                as_inputs(inputs),
                None if dtypes is None else _dtypes(dtypes),
                None if backends is None else require_choices("backends", backends, BACKENDS),
                order,
                None if modes is None else require_choices("modes", modes, MODES),
                tuple(no_gradient if isinstance(no_gradient, Mapping) else as_list(no_gradient)),
                reference,
                _exceptions("tolerance", tolerance, Tolerance),
                _exceptions("known_faults", known_faults, KnownFault),
                examples,
                _keywords(kwargs),
                require_choices("contexts", contexts, CONTEXTS)
                if contexts
                else None
                if contexts is None
                else (),
                tuple(as_list(intended)),
                framework_of(
                    framework, fn, (inputs if isinstance(inputs, list | tuple) else (), kwargs)
                ),
                compare_values,
            )
            require_installed(op.framework)
            _require_meaning(op)
            _require_fit(op)
            if isinstance(no_gradient, Mapping):
                for reason in no_gradient.values():
                    _require_reason("no_gradient", reason)
            if op.name in declared:
                raise UsageError(duplicate_message(op, declared[op.name]))
        except UsageError as error:
            text = str(error).replace("args do not fit", "inputs do not fit").split(". A model")[0]
            raise UsageError(f"{place}: {text}") from None
        declared[op.name] = op
        return fn

    return declare if fn is None else declare(fn)


def duplicate_message(op: Op, first: Op) -> str:
    return f"duplicate name {op.name!r}, first registered at {first.place}: pass another name="


def _module_frame() -> FrameType:
    """The module being imported, so that a helper can register on its caller's behalf."""
    frame = caller = sys._getframe(2)
    while frame.f_code.co_name != "<module>":
        if frame.f_back is None or frame.f_globals.get("__name__", "").startswith("_pytest"):
            return caller
        frame = frame.f_back
    return frame


def _name(fn: Any, name: Any, line: int) -> str:
    if name is None:
        return name_of(fn).replace("<lambda>", f"lambda_{line}")
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"name={name!r} will not do: pass some text")
    return name


def _keywords(kwargs: Any) -> dict[str, Any]:
    if not isinstance(kwargs := {} if kwargs is None else kwargs, Mapping):
        raise UsageError(f"kwargs is a {type(kwargs).__name__}: pass a dict of arguments")
    if any(specs_in(list(kwargs.values()))):
        raise UsageError("kwargs holds a spec: give it values, and put what is drawn in inputs")
    return dict(kwargs)


def _dtypes(dtypes: Any) -> tuple[str, ...]:
    return require_choices("dtypes", [dtype_name("dtypes", d) for d in as_list(dtypes)], DTYPES)


def _exceptions(option: str, given: Any, kind: type[Any]) -> tuple[Any, ...]:
    found = []
    for item in as_list(given):
        try:
            if isinstance(item, Mapping):
                item = kind(**{"reason": "", **item})
        except TypeError as error:
            raise UsageError(f"{option} does not fit gradcheck.{kind.__name__}: {error}") from None
        found.append(kind(item) if isinstance(item, str) else item)
        if not isinstance(found[-1], kind):
            raise UsageError(
                f"{option} needs a reason: pass gradcheck.{kind.__name__}(reason, ...)"
            )
    return tuple(found)


def _require_meaning(op: Op) -> None:
    """Keras code is declared once for all its back ends, and each takes what it has."""
    if (op.backends or op.contexts) and "keras" not in packages_used(op.fn):
        require_backends(op.framework, op.backends or (), "backends")
        if op.contexts:
            require_choices("contexts", op.contexts, CONTEXTS_OF[op.framework])


def _require_fit(op: Op) -> None:
    if not isinstance(op.inputs, tuple) or is_factory(op.fn):
        return
    names = argument_names(op.fn, len(op.inputs), list(op.kwargs))
    if op.reference is not None:
        argument_names(op.reference, len(op.inputs), list(op.kwargs))
    for item in op.no_gradient:
        if item not in (*names, *op.kwargs, *range(len(names))):
            raise UsageError(f"no_gradient names {item!r}: use a position or one of {names}")
