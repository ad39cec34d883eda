"""`gradcheck` and `gradgradcheck`, for those of `torch.autograd`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.autograd.gradcheck import GradcheckError

from gradcheck.dropin.torch.inputs import as_tuple
from gradcheck.dropin.torch.judging import check_gradient, check_second_order
from gradcheck.dropin.torch.second_order import drawn_upstream, gradient_of
from gradcheck.numerics.compare import Slack, require_slack
from gradcheck.results.result import GradientError, InconclusiveError, Result

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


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
    result = check_gradient(func, as_tuple(inputs), _slack(rtol, atol), fast_mode, tests)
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
    inputs = as_tuple(inputs)
    if grad_outputs is None:
        grad_outputs = drawn_upstream(func, inputs, gen_non_contig_grad_outputs)
    given = (*inputs, *as_tuple(grad_outputs))
    gradient = gradient_of(func, given, len(inputs))
    result = check_second_order(gradient, given, _slack(rtol, atol), fast_mode, tests)
    return _concluded(result, raise_exception)


def _slack(*tolerances: float) -> Slack:
    return require_slack(*(None if isinstance(each, _Default) else each for each in tolerances))


def _concluded(result: Result, raise_exception: bool) -> bool:
    __tracebackhide__ = True
    if result or not raise_exception:
        return bool(result)
    error = WrongGradientError(str(result)) if result.findings else NoVerdictError(str(result))
    error.result = result
    raise error
