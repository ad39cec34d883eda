"""What PyTorch's checker tests besides the slope, such as undefined gradients.

Most of those tests it still runs itself, under a tolerance that no difference can exceed.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError

from gradcheck.adapters.torch.binding.tensors import tensors_in
from gradcheck.calls.call import Call
from gradcheck.calls.situations import Setup, Situation
from gradcheck.checks.values import check_values
from gradcheck.dropin.namesakes import original
from gradcheck.dropin.torch.inputs import as_tuple, bound, drawn, needing
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.layout import Array
from gradcheck.pipeline.contexts import defect, first_failure
from gradcheck.results.result import Result

# A step that moves nothing, so that PyTorch's differences stay inside the domain, and are zero.
_WITHOUT_SLOPES = {"eps": 1e-30, "atol": 1e300, "rtol": 0.0, "fast_mode": True}


def other_tests(
    call: Call, inputs: tuple[Any, ...], outputs: list[Any], slack: Slack, tests: dict[str, Any]
) -> list[Result]:
    """The failures among what PyTorch's checker tries, besides the slope."""
    __tracebackhide__ = True
    infinite = [y.layout == torch.strided and bool(y.isinf().any()) for y in outputs]

    def finite(*given: Any) -> tuple[Any, ...]:
        """A masked logit has no slope, and PyTorch's difference of it would be NaN."""
        pairs = zip(tensors_in(as_tuple(call.fn(*given))), infinite, strict=True)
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


def unspecified_entries(func: Any, inputs: tuple[Any, ...], dense: tuple[Any, ...]) -> list[Result]:
    """Unless it is `masked`, a sparse input must get the gradient of the one that was judged."""

    def gradients(given: tuple[Any, ...]) -> list[Any]:
        with bound(func, given) as call, call.calling():
            outputs = needing(as_tuple(func(*given)))
            found = torch.autograd.grad(outputs, needing(given), drawn(outputs), allow_unused=True)
        return [gradient.to_dense() for gradient in found if gradient is not None]

    result = check_values(gradients(inputs), gradients(dense), name="gradients")
    return [result] if result.findings else []
