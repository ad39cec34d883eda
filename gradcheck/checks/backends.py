"""`check_backends`: compiled values and gradients against eager ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.call import Call
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import Runner
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.errors import UsageError, require_choices, require_count
from gradcheck.numerics.compare import Slack, require_slack
from gradcheck.numerics.sampling import random_like
from gradcheck.pipeline.baseline import Baseline, draws_random, inner_eps
from gradcheck.pipeline.two_runs import tally
from gradcheck.results.inconclusive import RANDOM_REMEDY, cannot_run, inconclusive
from gradcheck.results.merging import merge
from gradcheck.results.result import Result
from gradcheck.settings import BACKENDS, BACKENDS_OF


@announced
def check_backends(
    fn: Any,
    args: Any = (),
    *,
    backends: Sequence[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Checks that values, gradients and updated state agree between backends, within rounding.

    The first of `backends` is the standard for the others. By default they are all that the
    framework has.
    """
    __tracebackhide__ = True
    backends = () if backends is None else require_choices("backends", backends, BACKENDS)
    if len(backends) == 1:
        raise UsageError(f"backends={backends!r} leaves nothing to compare: list at least two")
    require_count("seed", seed, 0)
    slack = require_slack(rtol, atol)
    bound = bind(fn, args, kwargs, wrt, variables, framework=framework, backends=backends)
    with bound as call, np.errstate(all="ignore"):
        backends = backends or BACKENDS_OF[call.framework.name]
        call.require_leaves()
        result = _compare(call, backends, slack, np.random.default_rng(seed))
    settings = {"check": "backends", "backend": "+".join(backends), "rtol": rtol, "atol": atol}
    return described(result, call, **settings, seed=seed)


def _compare(
    call: Call, backends: tuple[str, ...], slack: Slack, rng: np.random.Generator
) -> Result:
    standard, cotangents = Runner(call, backends[0]), random_like(call.outputs, rng)
    try:
        baseline = Baseline(standard, standard.point, cotangents, rng)
    except call.framework.kernels.cannot_run() as error:
        return cannot_run(f"with backend '{backends[0]}'", error)
    if not baseline.repeats():
        return inconclusive("random", RANDOM_REMEDY)
    results = []
    for backend in backends[1:]:
        runner = Runner(call, backend)
        try:
            actual = runner(runner.point, cotangents)
        except call.framework.kernels.cannot_run() as error:
            results.append(cannot_run(f"with backend '{backend}'", error))
            continue
        slots = standard.slots(backend)
        if len(actual) != len(slots):
            raise UsageError(f"fn returns other outputs with backend '{backend}': make them match")
        pairs = baseline.pairs(slots, actual, lambda: inner_eps(Engine(call)))
        result = tally(pairs, (backend, backends[0]), slack, baseline.eps)
        values_differ = any(finding.kind == "output" for finding in result.findings)
        if values_differ and backend == "xla" and draws_random(Engine(call)):
            result = inconclusive(
                "random", "XLA draws other random numbers from the same seed. Pass the noise in"
            )
        results.append(result)
    return merge(results)
