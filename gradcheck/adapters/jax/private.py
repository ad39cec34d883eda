"""The only uses of what JAX and flax do not promise, such as the parameters of equations.

A test guards each one.
"""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import jax
from jax._src import api, pjit
from jax._src.lax import lax
from jax.extend.core import ClosedJaxpr

from gradcheck.frameworks.patching import all_of, patched

T = TypeVar("T")
_HIJAX = "call_hi_primitive"  # a class with rules of its own, which expands into plain primitives
CUSTOM = ("custom_vjp_call", "custom_jvp_call", "custom_linear_solve", _HIJAX)
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_CALLS["eval_jaxpr"] = "call_jaxpr"
_CUSTOM_GRADIENT = "custom_gradient.<locals>."
_EQUINOX_WRAPPERS = ("fn_wrapped", "fn_wrapper")
_EQUINOX_RULES = ("fn_bwd_wrapped", "fn_jvp_wrapper")
RULE = "rule"  # the name in a signature that goes by the place of the rule alone
_REACH = 12  # how many references lie between an equation and the user's function


def closed(jaxpr: Any) -> Any:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, [])


def called_by(eqn: Any) -> Any:
    """The jaxpr that an equation merely calls, if it does."""
    key = _CALLS.get(eqn.primitive.name)
    return key and closed(eqn.params[key])


@functools.lru_cache(1 << 10)
def function_of_bits(eqn: Any) -> Callable[..., Any] | None:
    """For one of JAX's own functions with a rule, if it computes with the bits of its floats.

    It is one kernel to a twin: in another type, it has another jaxpr.
    """
    if eqn.primitive.name == _HIJAX and _casts_bits(_expanded(eqn)):
        return functools.partial(eqn.primitive.to_lojax, **eqn.params)
    if eqn.primitive.name != "custom_jvp_call" or not _casts_bits(body := eqn.params["call_jaxpr"]):
        return None
    name, source = defined_at(body)
    file = source.rpartition(":")[0]
    modules = (m for key, m in list(sys.modules.items()) if key.startswith("jax._src."))
    found = next((vars(m).get(name) for m in modules if vars(m).get("__file__") == file), None)
    return found if isinstance(found, jax.custom_jvp) and not found.nondiff_argnums else None


def _casts_bits(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name == "bitcast_convert_type" or any(map(_casts_bits, jaxprs_in(eqn)))
        for eqn in jaxpr.eqns
    )


def body_of(eqn: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
    """The jaxpr that gives the values of an equation in CUSTOM, and its inputs."""
    if "call_jaxpr" in eqn.params:
        return eqn.params["call_jaxpr"], inputs
    if eqn.primitive.name == _HIJAX:
        return _expanded(eqn), inputs
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return eqn.params["jaxprs"].solve, inputs[start : start + lengths.solve] + inputs[
        sum(lengths) :
    ]


@functools.lru_cache(1 << 10)
def _expanded(eqn: Any) -> Any:
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))


def jaxprs_in(eqn: Any) -> list[Any]:
    """Those that an equation runs."""
    if eqn.primitive.name == _HIJAX:
        return [_expanded(eqn).jaxpr]
    return list(jax.extend.core.jaxprs_in_params(eqn.params))


def parts_of_while(params: dict[str, Any], inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
    """The constants of its test, those of its body, and what it carries."""
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return inputs[:first], inputs[first:second], inputs[second:]


def parts_of_scan(params: dict[str, Any], inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
    """Its constants, what it carries, and the arrays whose rows it goes through."""
    if "ft_in" in params:  # from JAX 0.11 on
        fixed, carried, arrays = map(list, params["ft_in"].update(inputs).unpack())
        return fixed, carried, arrays
    first, second = params["num_consts"], params["num_consts"] + params["num_carry"]
    return inputs[:first], inputs[first:second], inputs[second:]


def bind(primitive: Any, params: dict[str, Any], *inputs: Any) -> list[Any]:
    found = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return list(found) if primitive.multiple_results else [found]


def is_third_party(primitive: Any) -> bool:
    implementation = getattr(primitive.impl, "func", primitive.impl)
    return not str(getattr(implementation, "__module__", "")).startswith("jax.")


def frames_of(eqn: Any) -> Iterator[tuple[str, int, str]]:
    """The file, line and function of each, from the innermost."""
    if traceback := eqn.source_info.traceback:
        for frame in traceback.frames:
            yield frame.file_name, frame.line_num, frame.function_name


def scopes_of(eqn: Any) -> str:
    return str(eqn.source_info.name_stack)


def defined_at(jaxpr: Any) -> tuple[str, str]:
    """The name of the function that was traced, and its "file:line"."""
    name, _, source = jaxpr.jaxpr.debug_info.func_src_info.partition(" at ")
    return name, source


def _signed(function: Any) -> tuple[str, str]:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    name = getattr(function, "__name__", type(function).__name__)
    return name, f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _closed_over(item: Any, qualified_name: str, variable: str) -> Any:
    """A wrapper keeps the user's function in a closure alone. This finds it behind `item`."""
    level = [item]
    for _ in range(_REACH):
        for each in level:
            code = each.__code__ if isinstance(each, types.FunctionType) else None
            if code and qualified_name in code.co_qualname and variable in code.co_freevars:
                return inspect.getclosurevars(each).nonlocals[variable]
        level = [
            part
            for each in level
            for part in (
                (each.__closure__ or ())
                if isinstance(each, types.FunctionType)
                else gc.get_referents(each)
            )
            if not isinstance(part, type | types.ModuleType | jax.Array)
        ][:1000]
    return None


def _behind_custom_gradient(item: Any) -> Any:
    return _closed_over(item, _CUSTOM_GRADIENT, "fun")


def _behind_equinox(rule: Any) -> Any:
    """The rule that was given to `filter_custom_vjp` or `filter_custom_jvp`, from its wrapper."""
    if (owner := _closed_over(rule, "fn_bwd_wrapped", "self")) is not None:
        found = owner.fn_bwd
    else:
        found = _closed_over(rule, "fn_jvp_wrapper", "fn_jvp")
    if isinstance(found, types.FunctionType) and found.__name__ in ("_fn_bwd", "_fn_jvp"):
        return inspect.getclosurevars(found).nonlocals[found.__name__[1:]]  # from `defvjp`
    return found


def _called_by_wrapper(closed: Any, wrapper: str) -> str | None:
    """The name of the function that a traced wrapper called, if that ran any primitive."""
    for eqn in closed.jaxpr.eqns:
        names = [name.rpartition(".")[2] for _, _, name in frames_of(eqn)]
        if wrapper in names[1:]:
            return names[names.index(wrapper, 1) - 1]
    return None


@functools.lru_cache(1 << 10)
def custom_rule_of(eqn: Any) -> tuple[str, str, str]:
    """Of an equation in CUSTOM: its function's name and place, and the place of its rule."""
    if eqn.primitive.name == _HIJAX:
        kind = type(eqn.params["_prim"])
        source = _signed(kind.expand)[1]
        return kind.__name__, source, source
    if "call_jaxpr" not in eqn.params:
        return eqn.primitive.name, "", ""
    name, source = defined_at(eqn.params["call_jaxpr"])
    is_a_wrapper = source.rpartition(":")[0].endswith("custom_derivatives.py")
    if is_a_wrapper and (own := _behind_custom_gradient(eqn.params.get("fwd_jaxpr_thunk"))):
        name, source = _signed(own)
        return name, source, source
    rule = eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]
    if name in _EQUINOX_WRAPPERS and (own := _behind_equinox(rule)):
        rule_name, source = _signed(own)
        if (owner := _closed_over(rule, "fn_bwd_wrapped", "self")) is not None:
            return _signed(owner.fn)[0], source, source
        return _called_by_wrapper(eqn.params["call_jaxpr"], name) or rule_name, source, source
    return name, source, rule.debug_info.func_src_info.partition(" at ")[2]


def custom_gradient_body(item: Any) -> Any:
    """The function that `jax.custom_gradient`, or Keras's, was applied to; else None."""
    code = getattr(getattr(item, "fun", item), "__code__", None)
    made = code is not None and _CUSTOM_GRADIENT in code.co_qualname
    return _behind_custom_gradient(item) if made else None


def signature_of_custom(item: Any) -> tuple[str, str] | None:
    """The name and the "file:line" under which `custom_rule_of` knows a function."""
    if (own := custom_gradient_body(item)) is not None:
        return _signed(own)
    if type(item).__name__ in ("filter_custom_vjp", "filter_custom_jvp"):
        return RULE, place_of_rule(getattr(item, "fn_wrapped", item.fn))
    return _signed(item.fun) if isinstance(item, jax.custom_vjp | jax.custom_jvp) else None


def place_of_rule(function: Any) -> str:
    """The "file:line" of the rule of a `custom_jvp` or a `custom_vjp`, behind any wrapper."""
    rule = function.jvp if isinstance(function, jax.custom_jvp) else function.bwd
    name, source = _signed(rule)
    if name in _EQUINOX_RULES:
        return _signed(_behind_equinox(rule))[1]
    if _CUSTOM_GRADIENT in str(getattr(rule, "__qualname__", "")):
        return _signed(_behind_custom_gradient(function.fwd))[1]
    if name == "jvp" and "jvps" in (known := inspect.getclosurevars(rule).nonlocals):  # `defjvps`
        return _signed(next(filter(None, known["jvps"])))[1]
    return source


def inputs_read(closed: Any) -> list[bool]:
    """For each input of a jaxpr, whether an equation or an output takes it."""
    jaxpr = closed.jaxpr
    used = {id(var) for each in (*(e.invars for e in jaxpr.eqns), jaxpr.outvars) for var in each}
    return [id(var) in used for var in jaxpr.invars]


def nnx_at_any_trace_level() -> AbstractContextManager[None]:
    """nnx refuses to change a module inside a transformation that was not handed that module."""
    return patched(sys.modules["flax.nnx.tracers"].TraceState, "is_valid", lambda *_: True)


def set_nnx_value(variable: Any, value: Any) -> None:
    """At whichever trace level."""
    object.__setattr__(variable, "_raw_value", value)


def transformation_of(item: Any) -> tuple[str, Callable[..., Any], dict[str, Any]] | None:
    """For what `jit`, `vmap` or `checkpoint` gave: that name, the function, and the options."""
    if type(item).__name__ == "PjitFunction":
        info = item._jit_info
        options = {"static_argnums": info.static_argnums, "static_argnames": info.static_argnames}
        return "jit", item._fun, options
    while isinstance(item, types.FunctionType) and item.__code__.co_filename.startswith(
        jax.__path__[0]
    ):
        known = inspect.getclosurevars(item).nonlocals
        if "in_axes" in known:
            return "vmap", known["fun"], {k: known[k] for k in ("in_axes", "out_axes")}
        if "prevent_cse" in known:
            return "checkpoint", known["fun"], {"static_argnums": known["static_argnums"]}
        item = known.get("fun")
    return None


def is_outside_traces() -> bool:
    """Whether no `jit`, `grad` or `vmap` is tracing the code that runs."""
    here = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(here == jax.extend.core.get_opaque_trace_state())


def filling_empty(filler: float) -> AbstractContextManager[None]:
    """`lax.empty` then gives this number, in what is traced or run eagerly."""

    def around(bind: Any, **params: Any) -> Any:
        is_float = jax.dtypes.issubdtype(params["dtype"], jax.numpy.inexact)
        return jax.lax.full_like(bind(**params), filler) if is_float else bind(**params)

    return patched(lax.empty_p, "bind", around)


def around_vjp(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes `jax.vjp` through `around(vjp, fun, *primals)`, also where `jax.grad` calls it."""
    return all_of(patched(owner, "vjp", around) for owner in (api, jax))


@contextmanager
def around_jitted_calls(around: Callable[..., tuple[Any, bool]]) -> Iterator[None]:
    """Routes each call of a jitted function through `around(jaxpr, run)`.

    That returns what `run` does, and whether later calls like it may take JAX's fast path, which
    no Python sees. Nothing is traced or compiled anew.
    """
    may_be_fast = [True]

    def call(run: Any, traced: Any, *args: Any) -> Any:
        proceed = functools.partial(run, traced, *args)
        result, may_be_fast[0] = around(traced.params["jaxpr"], proceed)
        return result

    def fast_path(prepare: Any, *args: Any) -> Any:
        return prepare(*args) if may_be_fast[0] else None

    with patched(pjit, "_run_python_pjit", call), patched(pjit, "_get_fastpath_data", fast_path):
        _forget_fast_paths()
        try:
            yield
        finally:
            _forget_fast_paths()


@contextmanager
def without_donation() -> Iterator[None]:
    """A jitted function then leaves the arrays that it would delete, which the next run needs."""
    donates, cache = [False], pjit._cpp_pjit_cache_explicit_attributes

    def call(run: Any, traced: Any, *rest: Any) -> Any:
        flags = traced.params["donated_invars"]
        if any(flags):
            traced = traced._replace(
                params=traced.params | {"donated_invars": (False,) * len(flags)}
            )
        result, donates[0] = run(traced, *rest), any(flags)
        return result

    def fast_path(prepare: Any, *args: Any) -> Any:
        return None if donates[0] else prepare(*args)

    with patched(pjit, "_run_python_pjit", call), patched(pjit, "_get_fastpath_data", fast_path):
        cache.clear()  # it has the fast paths of all the functions that donate
        try:
            yield
        finally:
            cache.clear()


def _forget_fast_paths() -> None:
    """Both those that were taken and those that were refused. What is compiled stays."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()


def functions_behind(jaxpr: Any) -> Iterator[types.CodeType]:
    """Those that were running as each of its equations was traced, from the last one back."""
    pending, seen = [closed(jaxpr).jaxpr], set[int]()
    for each in pending:
        for eqn in reversed(each.eqns):
            if eqn.source_info.traceback is not None:
                codes = {id(code): code for code in eqn.source_info.traceback.raw_frames()[0]}
                yield from (codes[key] for key in codes.keys() - seen)
                seen.update(codes)
            pending += jax.extend.core.jaxprs_in_params(eqn.params)
