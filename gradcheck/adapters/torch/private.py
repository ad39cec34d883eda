"""The only uses of PyTorch's private API. A test guards each one."""

from __future__ import annotations

import functools
import gc
import inspect
import operator
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.utils import _python_dispatch

from gradcheck.adapters.torch.methods_in_c import ClassMethodInC
from gradcheck.frameworks.patching import all_of, patched

Around = Callable[..., Any]  # takes the original function, and then its arguments
OP_TYPES = (torch._ops.OpOverload,)
PLAIN_MODULE = dict(vars(torch.nn.Module()))
_GENERATED = "GeneratedBackwardFor_"
_COMPILE_WRAPPER = "compile_wrapper"
_STEP_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"
SAMPLERS = ("_standard_gamma", "_Dirichlet")  # an op, and a custom function


class _BetweenOps(_python_dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, around: Around) -> None:
        super().__init__()
        self._around = around

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first op imports the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._around(op, args, kwargs or {})


class _BesideTheCompiler(_BetweenOps):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextmanager
def around_ops(around: Around) -> Iterator[None]:
    """Routes this thread's ops, below autograd, through `around(op, args, kwargs)`."""
    opened = patched(torch._ops.HigherOrderOperator, "__call__", _op_by_op)
    with uncompiled(), torch.jit.optimized_execution(False), opened, _BetweenOps(around):
        yield


def _op_by_op(_: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs `torch.cond` or one of its kind by its plain Python, whose ops autograd then follows."""
    kernel = op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
    if kernel is None:
        raise NotImplementedError(f"the ops inside {op.name()} cannot be followed")
    module, name = sys.modules[kernel.__module__], "_get_current_dispatch_mode"
    # That code asserts that nothing listens, though it does not depend on it.
    with patched(module, name, lambda _: None) if hasattr(module, name) else nullcontext():
        return kernel(*args, **kwargs)


@contextmanager
def above_autograd(op: Any, around: Around) -> Iterator[None]:
    """Within `around_ops`, routes one op through `around(run, *args)` before autograd sees it.

    Unlike a patch of a Python function, this reaches TorchScript and exported graphs too.
    """
    _, handler = _routed(op)
    token = handler.set(around)
    try:
        yield
    finally:
        handler.reset(token)


@functools.cache
def _routed(op: Any) -> tuple[torch.library.Library, ContextVar[Around | None]]:
    """The cache keeps the kernel registered: removing it would crash a thread that is inside it."""
    key = "PythonTLSSnapshot"  # plain eager code never dispatches to it
    library, original = torch.library.Library("aten", "IMPL"), torch.library.get_kernel(op, key)
    handler = ContextVar[Around | None](str(op), default=None)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        run, around = functools.partial(original.call_boxed, keys), handler.get()
        return run(*args, **kwargs) if around is None else around(run, *args, **kwargs)

    library.impl(op, kernel, key, with_keyset=True)
    return library, handler


def ops_named(name: str) -> list[Any]:
    """The overloads of one of PyTorch's own ops that its dispatcher knows, if there is such."""
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    if torch._C._should_allow_numbers_as_tensors(name):  # plain arithmetic, which cannot be routed
        return []
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return [op for op in overloads if torch._C._dispatch_has_kernel(op.name())]


def around_uncompiled_ops(around: Around) -> AbstractContextManager[Any]:
    """The same, while what is compiled stays so."""
    return _BesideTheCompiler(torch.compiler.disable(around) if _has_compiler() else around)


def run_kernel(op: Any, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    """For a handler: runs an op's own kernel, so that a mode sees only the ops inside it."""
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors))
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
    return op.redispatch(keys & below, *args, **kwargs)


def compiler_types() -> tuple[type, ...]:
    """Through these a compiled function leads to the whole compiler, which holds no weights."""
    if not _has_compiler():
        return ()
    dynamo = torch._dynamo
    return dynamo.eval_frame._TorchDynamoContext, dynamo.convert_frame.CatchErrorsWrapper


def _has_compiler() -> bool:
    return "torch._dynamo" in sys.modules


@contextmanager
def uncompiled() -> Iterator[None]:
    """The compiler takes seconds to import, so it is switched off only once something calls it."""
    with ExitStack() as stack:

        def switch_off() -> None:
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        def compiling(compile: Any, *args: Any, **kwargs: Any) -> Any:
            switch_off()
            return compile(*args, **kwargs)

        if _has_compiler():
            switch_off()
        else:
            stack.enter_context(patched(torch, "compile", compiling))
        yield


def keeping_activations(unless: Callable[[], bool] = lambda: False) -> AbstractContextManager[None]:
    """A checkpoint that is not reentrant then saves what a plain call does, and runs once."""

    def around(hook: Any, *args: Any) -> Any:
        return hook(*args) if unless() else nullcontext()

    return patched(torch.utils.checkpoint, "_checkpoint_hook", around)


def tracing_paused() -> AbstractContextManager[Any]:
    """Ops in here pass `around_ops` by."""
    return torch._C._DisableTorchDispatch()


def allow_tf32_in_cudnn(is_allowed: bool) -> None:
    """The public attribute refuses to be set once `torch.testing._internal` has been imported."""
    torch._C._set_cudnn_allow_tf32(is_allowed)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_func_transform() -> bool:
    """Inside `torch.vmap` or `torch.func.grad`, Python sees wrappers of what ops get."""
    return torch._C._are_functorch_transforms_active()


def alias(tensor: Any) -> Any:
    """`tensor.detach()`, whoever stands in for that method."""
    return torch._C.TensorBase.detach(tensor)


def untracked(tensor: Any) -> Any:
    """`tensor.data`, likewise. A write to it leaves the user's pending graphs usable."""
    return vars(torch._C.TensorBase)["data"].__get__(tensor)


def keeping_versions(tensors: Iterable[Any]) -> AbstractContextManager[Any]:
    """Autograd is not to take what happens in here for a write to these."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def hooks_on(tensor: Any) -> tuple[Any, Any]:
    """Those on its gradient, and those that run once it is accumulated. Each is a dict or None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def replace_hooks_on(tensor: Any, replacement: Callable[[Any], Any]) -> None:
    """Each hook on its gradient becomes `replacement(hook)`, until the state is put back."""
    hooks = tensor._backward_hooks or {}
    hooks.update({key: replacement(hook) for key, hook in hooks.items()})


@contextmanager
def replacing_module_hooks(replacement: Callable[[Any], Any]) -> Iterator[None]:
    """The same for the backward hooks of each module that is called in here."""

    def before(read: Any, module: Any) -> list[Any]:
        return list(map(replacement, read(module)))

    def after(read: Any, module: Any) -> list[list[Any]]:
        return [list(map(replacement, hooks)) for hooks in read(module)]

    with (
        patched(torch.nn.Module, "_get_backward_pre_hooks", before),
        patched(torch.nn.Module, "_get_backward_hooks", after),
    ):
        yield


def next_node_number() -> int:
    """Autograd numbers the nodes of a thread's graphs in the order that it makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def leaves_behind(outputs: Iterable[Any], first_node: int) -> Iterator[Any]:
    """The tensors that a backward pass would reach through the nodes from that number on."""
    pending = list(dict.fromkeys(y.grad_fn for y in outputs if y.grad_fn is not None))
    seen = set(pending)
    for node in pending:
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node.variable
        elif node._sequence_nr() >= first_node:
            new = [n for n, _ in node.next_functions if n is not None and n not in seen]
            seen.update(new)
            pending += dict.fromkeys(new)


@contextmanager
def detached_in_place(tensor: Any) -> Iterator[bool]:
    """Gives this very object a new, empty history for a while. Yields whether it could.

    It cannot for a tensor that retains its gradient.
    """
    with tracing_paused(), torch.enable_grad():
        other = torch.ops.aten._unsafe_view(untracked(tensor).requires_grad_(), tensor.shape)
    try:
        torch._C._swap_tensor_impl(tensor, other)
    except RuntimeError:
        yield False
        return
    try:
        yield True
    finally:
        torch._C._swap_tensor_impl(tensor, other)


def has_memory(tensor: Any) -> bool:
    """Not so a sparse tensor, a wrapper of others, or forward mode's symbolic zero."""
    plain = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested
    return plain and not tensor._is_zerotensor() and not is_wrapper(tensor)


def is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_symbolic_zero(tensor: Any) -> bool:
    return bool(tensor._is_zerotensor())


class Signature(NamedTuple):
    name: str  # with its namespace, unless that is "aten"
    arguments: tuple[str, ...]
    written: frozenset[str]
    outs: frozenset[str]  # written, and never read
    is_view: bool


@functools.cache
def signature_of(op: Any) -> Signature:
    schema = op._schema
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    return Signature(
        schema.name.removeprefix("aten::"),
        tuple(a.name for a in schema.arguments),
        frozenset(a.name for a in written),
        frozenset(a.name for a in written if a.is_out),
        bool(op.is_view),
    )


def around_functions(around: Around) -> AbstractContextManager[None]:
    """Routes each `autograd.Function` through `around(apply, cls, *args, **kwargs)`.

    `Function.apply` itself is no place for that, as users bind it to a name at import. Where it is
    written in Python, it calls that of its base class.
    """
    if inspect.ismethod(torch.autograd.Function.apply):
        return patched(_SingleLevelFunction, "apply", around)
    method = _apply_in_c()
    return all_of([method.routed(), patched(method, "run", around)])


@functools.cache
def _apply_in_c() -> ClassMethodInC:
    return ClassMethodInC(torch.autograd.Function.apply)


def around_backwards(around: Around) -> AbstractContextManager[None]:
    """Routes the backward pass of each through `around(run, context, *cotangents)`."""
    unboxed = patched(BackwardCFunction, "apply_boxed", lambda _, context, box: context.apply(*box))
    return all_of([patched(BackwardCFunction, "apply", around), unboxed])


def run_backward(context: Any, cotangents: Iterable[Any]) -> Any:
    return context.apply(*cotangents)


def custom_op_behind(function: type[Any]) -> tuple[str, Any] | None:
    """For the Function that `torch.library` makes: its op's name, and its backward or None."""
    if not function.__name__.startswith(_GENERATED):
        return None
    forward, backward = function.forward, function.backward
    while "op" not in (known := inspect.getclosurevars(forward).nonlocals):  # it takes lists
        forward = known["orig_forward"]
        backward = inspect.getclosurevars(backward).nonlocals["orig_backward"]
    return signature_of(known["op"]).name, known["info"]._backward_fn


def name_of_op(item: Any) -> str | None:
    """Of a custom op, or of `torch.ops.namespace.name`."""
    if isinstance(item, torch.library.CustomOpDef):
        return str(item._qualname)
    if isinstance(item, torch._ops.OpOverloadPacket):
        return str(item._qualified_op_name).removeprefix("aten::")
    return signature_of(item).name if isinstance(item, OP_TYPES) else None


def parts_of_custom_op(op: Any) -> tuple[str, Any, Any, Any]:
    """Its schema, its kernel, its backward, and what sets up the context for that."""
    return op._schema, op._init_fn, op._backward_fn, op._setup_context_fn


def registries_of(module: Any) -> list[dict[str, Any]]:
    """Where a module keeps its parameters, buffers and parts. TorchScript keeps them in C++."""
    registries = module._parameters, module._buffers, module._modules
    return [registry for registry in registries if isinstance(registry, dict)]


def before_compiling(value: Any) -> Any:
    """The module or function that `torch.compile` was given, or else None."""
    if isinstance(value, torch.nn.Module):
        return dict(value.named_children()).get("_orig_mod")
    return getattr(value, "__dict__", {}).get("_torchdynamo_orig_callable")


def fields_of(module: Any) -> tuple[dict[str, Any], str]:
    """What sets it apart from a new `Module`, and the method that makes the rest, if any."""
    own = {k: v for k, v in vars(module).items() if k not in PLAIN_MODULE or v != PLAIN_MODULE[k]}
    if not isinstance(module, torch.nn.RNNBase):
        return own, ""
    return {k: v for k, v in own.items() if k != "_flat_weight_refs"}, "_init_flat_weights"


def base_of(tensor: Any) -> Any:
    """The tensor that it is a view of, or None."""
    return tensor._base


def storage_of(tensor: Any) -> int | None:
    """The same number for all the views of one block of memory, for as long as that lives."""
    return int(tensor.untyped_storage()._cdata) if has_memory(tensor) else None


@contextmanager
def function_mode(mode: Any) -> Iterator[None]:
    """`with mode`, which may end in the middle of the user's own modes, or inside its handler."""
    torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        _replace_modes([each for each in _modes() if each is not mode])


@contextmanager
def without_function_mode(mode: Any) -> Iterator[None]:
    before = _modes()
    _replace_modes([each for each in before if each is not mode])
    try:
        yield
    finally:
        _replace_modes(before)


def _modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def _replace_modes(modes: list[Any]) -> None:
    for _ in _modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def around_transforms(around: Around) -> AbstractContextManager[None]:
    """Routes what `torch.vmap` and `torch.func.grad` return through `around(run, *args)`."""
    parts = torch._functorch
    places = [(parts.apis, "vmap_impl"), (parts.eager_transforms, "grad_and_value_impl")]
    return all_of(patched(module, name, around) for module, name in places)


@contextmanager
def around_compiled_functions(around: Around) -> Iterator[None]:
    """Routes each function that `torch.compile` has returned through `around(compiled, *args)`.

    Users hold such a function by name, so it is changed in place: the function that it wraps is
    replaced by one that the compiler leaves alone, and which is handed a copy of the wrapper.
    """
    with ExitStack() as stack:

        def route(wrapper: Any) -> Any:
            if getattr(getattr(wrapper, "__code__", None), "co_name", "") != _COMPILE_WRAPPER:
                return wrapper
            cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True))
            cell, body = cells["fn"], cells["fn"].cell_contents
            closure = tuple({**cells, "fn": types.CellType(body)}.values())
            copy = types.FunctionType(wrapper.__code__, wrapper.__globals__, closure=closure)
            vars(copy).update(vars(wrapper))
            cell.cell_contents = torch.compiler.disable(lambda *a, **k: around(copy, *a, **k))
            stack.callback(setattr, cell, "cell_contents", body)
            return wrapper

        if _has_compiler():
            constants = torch._dynamo.eval_frame._TorchDynamoContext.__call__.__code__.co_consts
            codes = [c for c in constants if getattr(c, "co_name", "") == _COMPILE_WRAPPER]
            for referrer in gc.get_referrers(*codes):
                if type(referrer) is types.FunctionType:
                    route(referrer)
        stack.enter_context(patched(torch, "compile", lambda run, *a, **k: route(run(*a, **k))))
        yield


def body_of(function: Any) -> Any:
    """What a call of a module or a compiled function runs, past the hooks on such calls."""
    if isinstance(function, torch.nn.Module):
        return function._call_impl
    return before_compiling(function) or function


def hidden_from_the_compiler(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled step then breaks its graph at the hook, and runs that as it is written."""

    def call(*args: Any) -> Any:
        return (torch.compiler.disable(hook) if _has_compiler() else hook)(*args)

    return torch.compiler.disable(hook) if _has_compiler() else call


def _frames_named(name: str) -> int:
    return sum(frame.f_code.co_qualname.endswith(name) for frame, _ in traceback.walk_stack(None))


def is_in_compiled_code() -> bool:
    """There the compiler would trace any hook that is set."""
    return _frames_named(_COMPILE_WRAPPER) > 0


def is_within_a_step() -> bool:
    """For a hook: whether another optimizer's step has called this one's, or a subclass's has."""
    return _frames_named(_STEP_WRAPPER) > 1


def skip_step(optimizer: Any, returned: Any) -> None:
    """For a hook before a step: the step is then not run, and the call returns this."""
    for kind in type(optimizer).__mro__:
        step = vars(kind).get("step")
        while step is not None and step.__code__.co_qualname != _STEP_WRAPPER:
            step = getattr(step, "__wrapped__", None)
        if step is not None:
            break
    assert step is not None
    cell = step.__closure__[step.__code__.co_freevars.index("func")]
    own = cell.cell_contents

    def once(*_: Any, **__: Any) -> Any:
        cell.cell_contents = own
        return returned

    cell.cell_contents = once


def around_backward_passes(around: Around) -> AbstractContextManager[None]:
    """Routes each run of autograd's engine through `around(run, *args, **kwargs)`."""
    return patched(torch.autograd, "_engine_run_backward", around)


def communication_hooks(wrapper: Any) -> list[str]:
    """The names of those of a `DistributedDataParallel`."""
    return [getattr(hook, "__name__", "hook") for hook, _ in wrapper._comm_hooks]


@contextmanager
def around_collectives(around: Around | None) -> Iterator[None]:
    """Routes the functions of `torch.distributed` through `around(func, *args, **kwargs)`, however
    they were imported. With None they run as they are."""
    module = torch.distributed.distributed_c10d

    def route(_: Any, func: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        assert around is not None
        return around(func, *args, **kwargs)

    with (
        patched(module, "has_torch_function", lambda *_: around is not None),
        patched(module, "handle_torch_function", route),
    ):
        yield


def store_of(group: Any) -> Any:
    """The keys and values that the ranks of a process group share. None is the default group."""
    module = torch.distributed.distributed_c10d
    return module._get_process_group_store(group or module._get_default_group())
