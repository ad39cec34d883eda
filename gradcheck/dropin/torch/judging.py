"""The one check behind both drop-ins."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradcheck.adapters.torch.binding.sparse import with_every_entry
from gradcheck.adapters.torch.binding.tensors import is_inexact, refilled, tensors_in
from gradcheck.checks.announcing import announced
from gradcheck.dropin.torch.inputs import as_tuple, bound, needing, outputs_of, positions
from gradcheck.dropin.torch.other_tests import other_tests, unspecified_entries
from gradcheck.dropin.verdict import judged, named_as
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.thresholds import LARGEST_EXHAUSTIVE
from gradcheck.pipeline.options import Options
from gradcheck.results.result import Result, amended


@announced
def check_second_order(*given: Any) -> Result:
    __tracebackhide__ = True
    return amended(check_gradient(*given), check="second_order")


@announced
def check_gradient(
    func: Any, inputs: tuple[Any, ...], slack: Slack, is_fast: bool, tests: dict[str, Any]
) -> Result:
    """`tests` has the options of the namesake that choose what is tested."""
    __tracebackhide__ = True
    with bound(func, inputs) as call:
        outputs = outputs_of(call, inputs)
        failures = other_tests(call, inputs, outputs, slack, tests)
    kept = [y.requires_grad for y in outputs]
    if any(kept) and kept != [is_inexact(y.dtype) for y in outputs]:
        func = _keeping(func, kept)
    modes = {"reverse": tests["check_backward_ad"], "forward": tests["check_forward_ad"]}
    entries = sum(x.numel() * (2 if x.is_complex() else 1) for x in needing(inputs))
    exhaustive = None if is_fast or entries > LARGEST_EXHAUSTIVE else True
    options = Options(1, tuple(filter(modes.get, modes)), exhaustive=exhaustive, slack=slack)
    dense = inputs if tests["masked"] else refilled(inputs, with_every_entry)
    result = judged(func, dense, positions(inputs), options, "torch")
    if result and modes["reverse"] and any(x.layout != torch.strided for x in needing(inputs)):
        failures += unspecified_entries(func, inputs, dense)
    if result.findings or not failures:
        return result
    fields = ("verdict", "reason", "reason_code", "findings", "error")
    return amended(result, **{field: getattr(failures[0], field) for field in fields})


def _keeping(func: Any, kept: Sequence[bool]) -> Callable[..., Any]:
    """An output that is declared to have no gradient, such as a saved mean, is not judged."""

    def keeping(*inputs: Any) -> list[Any]:
        outputs = tensors_in(as_tuple(func(*inputs)))
        return [y for y, is_kept in zip(outputs, kept, strict=True) if is_kept]

    return named_as(func, keeping)
