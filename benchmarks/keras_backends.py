"""The audit's Keras layers and functions on PyTorch and JAX."""

import importlib
import os
import re
import warnings
from collections import Counter
from unittest import mock

import numpy as np

from measuring import on_every_core, table

MODULES = ("gradcheck.audit.keras_layers", "gradcheck.audit.keras_parts")
SHARES = 4


def cases(seed):
    """One generic point for each, in float32."""
    from gradcheck.registry.cases import cases_of
    from gradcheck.settings import Settings

    ops = (
        op for name in MODULES for op in importlib.import_module(name).__gradcheck_ops__.values()
    )
    every = (case for op in ops for case in cases_of(op, Settings(seed=seed)))
    return [c for c in every if (c.check, c.dtype, c.example) == ("gradient", "float32", None)]


def unnumbered(name):
    return re.sub(r"_\d+/", "/", name)


def is_confirmed(case, result):
    """By a plain central difference in the entry that was found, at three step sizes."""
    from gradcheck.calls.bind import bind
    from gradcheck.calls.engine import Engine
    from gradcheck.registry.subject import subject

    op, finding = case.op, result.findings[0]
    fn = subject(op.fn, op.inputs, "float32", result.args, result.seed, op.kwargs, op.framework)
    with bind(fn, result.args, op.kwargs, own_stream=True, framework=op.framework) as call:
        # A layer that is built anew has another number in its name.
        own = unnumbered(finding.input)
        call.leaves = [next(leaf for leaf in call.leaves if unnumbered(leaf.name) == own)]
        engine, rng = Engine(call), np.random.default_rng(0)
        upstream = [rng.normal(size=y.shape).astype(y.dtype) for y in call.outputs]
        move = np.zeros_like(x := engine.point[0])
        move[finding.input_index] = 1
        try:
            (gradient,) = engine.derivatives([x], upstream)[1]
        except (RuntimeError, TypeError, ValueError):
            return True
        claim = 0.0 if gradient is None else gradient[finding.input_index]

        def value(step):
            return sum(map(np.vdot, upstream, engine.values([x + step * move])))

        slopes = [(value(step) - value(-step)) / (2 * step) for step in (1e-2, 3e-3, 1e-3)]
    return not abs(claim - np.median(slopes)) <= 3 * np.ptp(slopes)


def judge(task):
    from gradcheck.registry.cases import run_case

    warnings.simplefilter("ignore")
    share, seed = task
    counts, real = Counter(), []
    for case in cases(seed)[share::SHARES]:
        try:
            result = run_case(case)
        except (RuntimeError, TypeError, ValueError, ImportError) as error:  # in Keras's own call
            counts["cannot run"] += 1
            print(case.id, repr(error)[:200], flush=True)
            continue
        confirmed = result.findings and is_confirmed(case, result)
        counts["real" if confirmed else str(result.verdict)] += 1
        real += [[f"`{case.op.name}`", result.findings[0].cause]] if confirmed else []
        if not result:
            print(case.id, confirmed, str(result)[:400], flush=True)
    return counts, real


def run(seed):
    rows, failures = [], []
    for backend in ("torch", "jax"):
        with mock.patch.dict(os.environ, KERAS_BACKEND=backend):
            counts, real = zip(
                *on_every_core(judge, [(k, seed) for k in range(SHARES)]), strict=True
            )
        kinds = ("pass", "real", "fail", "inconclusive", "cannot run")
        rows.append([backend, *map(sum(counts, Counter()).__getitem__, kinds)])
        failures += [[backend, *row] for row in sorted(sum(real, []))]
    yield table(
        ["Back end", "Pass", "Real failures", "False alarms", "Inconclusive", "Cannot run"], rows
    )
    yield table(["Back end", "Layer or function that really fails", "Cause"], failures)
