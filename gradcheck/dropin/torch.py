"""`gradcheck` and `gradgradcheck`, for those of `torch.autograd`.

gradcheck compares the derivative with its slope. PyTorch's checker also has tests that need no
slope, such as that of undefined gradients. It still runs those itself, under a tolerance that no
difference can exceed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError

from gradcheck.adapters.torch.binding.sparse import with_every_entry
from gradcheck.adapters.torch.binding.tensors import is_inexact, refilled, tensors_in
from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.situations import Setup, Situation
from gradcheck.checks.announcing import announced
from gradcheck.checks.values import check_values
from gradcheck.dropin.namesakes import original
from gradcheck.dropin.verdict import judged, named_as
from gradcheck.errors import UsageError
from gradcheck.frameworks.signatures import name_of
from gradcheck.numerics.compare import Slack, require_slack
from gradcheck.numerics.layout import Array
from gradcheck.numerics.thresholds import LARGEST_EXHAUSTIVE
from gradcheck.pipeline.contexts import defect, first_failure
from gradcheck.pipeline.options import Options
from gradcheck.results.result import GradientError, InconclusiveError, Result, amended

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]

# A step that moves nothing, so that PyTorch's differences stay inside the domain, and are zero.
_WITHOUT_SLOPES = {"eps": 1e-30, "atol": 1e300, "rtol": 0.0, "fast_mode": True}


class WrongGradientError(GradcheckError, GradientError):
    """A check has failed. It is PyTorch's exception, and also ours, with its `result`."""


class NoVerdictError(GradcheckError, InconclusiveError):
    """The same for a check that could not tell right from wrong."""


class _Default(float):
    """PyTorch's default for a tolerance. Only one that is given widens the bound."""


_ATOL, _RTOL = _Default(1e-5), _Default(1e-3)


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Whether the gradients to those `inputs` that need one are right, in any float type.

    `eps` is ignored. `atol` and `rtol` only widen the measured bound. With `fast_mode`, a large
    input is probed, and otherwise each entry is moved alone.
    """
    __tracebackhide__ = True
    tests = {
        "nondet_tol": nondet_tol,
        "check_undefined_grad": check_undefined_grad,
        "check_grad_dtypes": check_grad_dtypes,
        "check_batched_grad": check_batched_grad,
        "check_batched_forward_grad": check_batched_forward_grad,
        "check_forward_ad": check_forward_ad,
        "check_backward_ad": check_backward_ad,
        "masked": masked,
    }
    result = check_gradient(func, _as_tuple(inputs), rtol, atol, fast_mode, tests)
    return _concluded(result, raise_exception)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """The same for the gradient of `func`, as a function of `inputs` and of `grad_outputs`.

    Like its namesake, it does not ask whether that first gradient is right.
    """
    __tracebackhide__ = True
    if check_undefined_grad and not check_rev_over_rev:
        raise AssertionError("check_undefined_grad needs check_rev_over_rev: set both, or neither")
    tests = {
        "nondet_tol": nondet_tol,
        "check_undefined_grad": check_undefined_grad,
        "check_grad_dtypes": check_grad_dtypes,
        "check_batched_grad": check_batched_grad,
        "check_forward_ad": check_fwd_over_rev,
        "check_backward_ad": check_rev_over_rev,
        "masked": masked,
    }
    inputs = _as_tuple(inputs)
    if grad_outputs is None:
        grad_outputs = _drawn_upstream(func, inputs, gen_non_contig_grad_outputs)
    given = (*inputs, *_as_tuple(grad_outputs))
    gradient = _gradient_of(func, given, len(inputs))
    return _concluded(
        check_second_order(gradient, given, rtol, atol, fast_mode, tests), raise_exception
    )


def _concluded(result: Result, raise_exception: bool) -> bool:
    __tracebackhide__ = True
    if result or not raise_exception:
        return bool(result)
    error = WrongGradientError(str(result)) if result.findings else NoVerdictError(str(result))
    error.result = result
    raise error


@announced
def check_second_order(*given: Any) -> Result:
    __tracebackhide__ = True
    return amended(check_gradient(*given), check="second_order")


@announced
def check_gradient(
    func: Any, inputs: tuple[Any, ...], rtol: float, atol: float, fast: bool, tests: dict[str, Any]
) -> Result:
    __tracebackhide__ = True
    slack = require_slack(
        *(None if isinstance(given, _Default) else given for given in (rtol, atol))
    )
    with _bound(func, inputs) as call:
        outputs = _outputs(call, inputs)
        floats = [is_inexact(y.dtype) for y in outputs]
        kept = (
            [y.requires_grad for y in outputs] if any(y.requires_grad for y in outputs) else floats
        )
        other = _other_tests(call, inputs, outputs, slack, tests)
    judge = func if kept == floats else _keeping(func, kept)
    modes = {"reverse": tests["check_backward_ad"], "forward": tests["check_forward_ad"]}
    entries = sum(2 ** x.is_complex() * x.numel() for x in _needing(inputs))
    exhaustive = None if fast or entries > LARGEST_EXHAUSTIVE else True
    options = Options(1, tuple(filter(modes.get, modes)), exhaustive=exhaustive, slack=slack)
    dense = inputs if tests["masked"] else refilled(inputs, with_every_entry)
    result = judged(judge, dense, _positions(inputs), options, "torch")
    if result and modes["reverse"] and any(x.layout != torch.strided for x in _needing(inputs)):
        other = other or _unspecified_entries(judge, inputs, dense)
    if result.findings or not other:
        return result
    return amended(
        result, **{key: getattr(other[0], key) for key in ("verdict", "findings", "error")}
    )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _needing(nest: Any) -> list[Any]:
    return [tensor for tensor in tensors_in(nest) if tensor.requires_grad]


def _positions(inputs: Sequence[Any]) -> list[int]:
    return [k for k, item in enumerate(inputs) if _needing(item)]


def _bound(func: Any, inputs: tuple[Any, ...]) -> Any:
    """Whatever runs inside leaves the function's state and the random streams as they were."""
    if not (wrt := _positions(inputs)):
        raise UsageError("no tensor in `inputs` needs a gradient: set requires_grad on one")
    return bind(func, inputs, wrt=wrt, own_stream=True, framework="torch")


def _outputs(call: Call, inputs: Sequence[Any]) -> list[Any]:
    with call.calling():
        outputs = tensors_in(_as_tuple(call.fn(*inputs)))
    call.state.restore()
    return outputs


def _keeping(func: Any, kept: Sequence[bool]) -> Callable[..., Any]:
    """An output that is declared to have no gradient, such as a saved mean, is not judged."""

    def keeping(*inputs: Any) -> list[Any]:
        outputs = tensors_in(_as_tuple(func(*inputs)))
        return [y for y, is_kept in zip(outputs, kept, strict=True) if is_kept]

    return named_as(func, keeping)


def _other_tests(
    call: Call, inputs: tuple[Any, ...], outputs: list[Any], slack: Slack, tests: dict[str, Any]
) -> list[Result]:
    """The failures among what PyTorch's checker tries, besides the slope."""
    __tracebackhide__ = True
    infinite = [y.layout == torch.strided and bool(y.isinf().any()) for y in outputs]

    def finite(*given: Any) -> tuple[Any, ...]:
        """A masked logit has no slope, and PyTorch's difference of it would be NaN."""
        pairs = zip(tensors_in(_as_tuple(call.fn(*given))), infinite, strict=True)
        return tuple(y.masked_fill(y.isinf(), 0) if is_infinite else y for y, is_infinite in pairs)

    try:
        with call.calling(), warnings.catch_warnings(action="ignore"):  # that it needs float64
            original(torch.autograd.gradcheck)(finite, inputs, **_WITHOUT_SLOPES, **tests)
    except GradcheckError as error:
        said = " ".join(str(error).partition("\n\n")[0].split())[:400]
        return [defect(call, "error", f"one of PyTorch's own tests fails: {said}")]
    if not tests["check_backward_ad"] or not call.outputs:
        return []
    # It builds its Jacobian from one graph, with one output and one entry of that at a time.
    setup = Setup(
        call, np.random.default_rng(0), Slack(slack.rtol, slack.atol + tests["nondet_tol"])
    )
    ways = call.framework.contexts.ways
    contexts = {
        "second_backward": ways["second_backward"],
        "unused_output": [*ways["unused_output"], _one_entry_and_the_rest],
    }
    failures = (first_failure(setup, *context) for context in contexts.items())
    return [failure for failure in failures if failure is not None]


def _one_entry_and_the_rest(setup: Setup) -> Iterator[Situation]:
    """A rule may take a shortcut for the zeros in its cotangent. The parts must add up."""

    def actual() -> list[Array]:
        first = [u * (np.arange(u.size).reshape(u.shape) == 0) for u in setup.cotangents]
        parts = first, list(map(np.subtract, setup.cotangents, first))
        one, rest = (setup.plain_gradients(setup.point, list(map(np.asarray, p))) for p in parts)
        return [np.asarray(a + b) for a, b in zip(one, rest, strict=True)]

    slots, how = setup.slots[len(setup.value_slots) :], "with one entry used, and then the rest"
    yield Situation(slots, actual, setup.plain_gradients, setup.point, setup.cotangents, how, True)


def _unspecified_entries(
    func: Any, inputs: tuple[Any, ...], dense: tuple[Any, ...]
) -> list[Result]:
    """Unless it is `masked`, a sparse input must get the gradient of the one that was judged."""

    def gradients(given: tuple[Any, ...]) -> list[Any]:
        with _bound(func, given) as call, call.calling():
            outputs = _needing(_as_tuple(func(*given)))
            found = torch.autograd.grad(
                outputs, _needing(given), _drawn(outputs), allow_unused=True
            )
        return [gradient.to_dense() for gradient in found if gradient is not None]

    result = check_values(gradients(inputs), gradients(dense), name="gradients")
    return [result] if result.findings else []


def _drawn(outputs: Sequence[Any], with_gaps: bool = False) -> list[Any]:
    """An upstream gradient for each output, the same in every call."""
    generator, found = torch.Generator().manual_seed(0), []
    for y in outputs:
        pairs = torch.randn(*y.shape, 2, generator=generator, dtype=y.dtype, device="cpu").to(
            y.device
        )
        found.append(pairs[..., 0].detach() if with_gaps else pairs[..., 0].contiguous().clone())
    return found


def _drawn_upstream(func: Any, inputs: tuple[Any, ...], with_gaps: bool) -> list[Any]:
    with _bound(func, inputs) as call:
        return [u.requires_grad_() for u in _drawn(_needing(_outputs(call, inputs)), with_gaps)]


def _gradient_of(func: Any, given: tuple[Any, ...], count: int) -> Callable[..., Any]:
    """A function of the `count` inputs of `func`, and then of its upstream gradients."""
    needs = [tensor.requires_grad for tensor in tensors_in(given)]

    def gradient(*args: Any) -> tuple[Any, ...]:
        for tensor, needs_gradient in zip(tensors_in(args), needs, strict=True):
            if needs_gradient:
                tensor.requires_grad_()  # forward mode hands it over detached
        pairs = zip(tensors_in(args[:count]), needs, strict=False)
        sources = [tensor for tensor, needs_gradient in pairs if needs_gradient]
        outputs = _needing(_as_tuple(func(*args[:count])))
        found = torch.autograd.grad(
            outputs, sources, args[count:], create_graph=True, allow_unused=True
        )
        return tuple(each for each in found if each is not None)

    gradient.__name__ = name_of(func)
    return gradient
