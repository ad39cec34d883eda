"""`check_backends`: compiled values and gradients against eager ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradcheck.autodiff.backends import random_like
from gradcheck.autodiff.call import Call, bind
from gradcheck.autodiff.failures import CANNOT_RUN
from gradcheck.autodiff.inside import Ops
from gradcheck.autodiff.runs import Runner
from gradcheck.checks.baseline import Baseline
from gradcheck.checks.comparison import tally
from gradcheck.checks.verdicts import RANDOM_REMEDY, cannot_run, described, inconclusive, merge
from gradcheck.errors import UsageError, require_choices, require_count, require_slack
from gradcheck.numerics.compare import Slack
from gradcheck.recording import recorded
from gradcheck.result import Result
from gradcheck.settings import BACKENDS


@recorded
def check_backends(
    fn: Any,
    args: Any,
    *,
    backends: Sequence[str] = BACKENDS,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_limit: float | None = None,
) -> Result:
    """Checks that values, gradients and updated state agree between backends, within rounding.

    The first of `backends` is the standard for the others.
    """
    __tracebackhide__ = True
    backends = require_choices("backends", backends, BACKENDS)
    if len(backends) < 2:
        raise UsageError(f"backends={backends!r} leaves nothing to compare: list at least two")
    require_count("seed", seed, 0)
    slack = require_slack(rtol, atol)
    with bind(fn, args, kwargs, wrt, variables) as call, np.errstate(all="ignore"):
        call.require_leaves()
        result = _compare(call, backends, slack, np.random.default_rng(seed))
    settings = {"check": "backends", "backend": "+".join(backends), "rtol": rtol, "atol": atol}
    return described(result, call, **settings, seed=seed)


def _compare(
    call: Call, backends: tuple[str, ...], slack: Slack, rng: np.random.Generator
) -> Result:
    standard, upstream = Runner(call, backends[0]), random_like(call.outputs, rng)
    try:
        baseline = Baseline(standard, standard.point, upstream, rng)
    except CANNOT_RUN as error:
        return cannot_run(f"with backend '{backends[0]}'", error)
    if not baseline.repeats():
        return inconclusive("random", RANDOM_REMEDY)
    results = []
    for backend in backends[1:]:
        runner = Runner(call, backend)
        try:
            actual = runner(runner.point, upstream)
        except CANNOT_RUN as error:
            results.append(cannot_run(f"with backend '{backend}'", error))
            continue
        slots = standard.slots(backend)
        if len(actual) != len(slots):
            raise UsageError(f"fn returns other outputs with backend '{backend}': make them match")
        pairs = baseline.pairs(slots, actual, lambda: Ops(call).eps)
        result = tally(pairs, (backend, backends[0]), slack, baseline.eps)
        values_differ = any(finding.kind == "output" for finding in result.findings)
        if values_differ and backend == "xla" and Ops(call).draws_random:
            result = inconclusive(
                "random", "XLA draws other random numbers from the same seed. Pass the noise in"
            )
        results.append(result)
    return merge(results)
