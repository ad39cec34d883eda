"""`check_replicas`: a `tf.distribute` run against one device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradcheck.calls.bind import bind
from gradcheck.calls.choice import framework_of
from gradcheck.calls.engine import Engine
from gradcheck.calls.runs import Slot, gradient_slots
from gradcheck.checks.announcing import announced
from gradcheck.checks.facts import described
from gradcheck.errors import require_choice, require_count
from gradcheck.frameworks.loading import part_of_tensorflow
from gradcheck.numerics.compare import Slack, require_slack
from gradcheck.numerics.layout import Array, widen
from gradcheck.numerics.sampling import random_like
from gradcheck.pipeline.baseline import Baseline, draws_random, inner_eps
from gradcheck.pipeline.two_runs import tally
from gradcheck.results.inconclusive import RANDOM_REMEDY, cannot_run, inconclusive
from gradcheck.results.result import Result, Verdict, amended
from gradcheck.text import listing

# These are TensorFlow's, which is loaded only for its own functions.
Mirror: TypeAlias = Any
Share: TypeAlias = Any
_TOO_FEW_DEVICES = (
    "TensorFlow started with fewer than {0} devices, which cannot be changed now. Call "
    "gradcheck.use_logical_cpus({0}) before any op runs, as at the top of conftest.py. It calls "
    "tf.config.set_logical_device_configuration(tf.config.list_physical_devices('CPU')[0], "
    "[tf.config.LogicalDeviceConfiguration()] * {0})"
)


@announced
def check_replicas(
    fn: Any,
    args: Any = (),
    *,
    replicas: int = 2,
    expect: str = "per_shard",
    shards: Sequence[int] | None = None,
    batched: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Any = None,
    variables: Any = None,
    backend: str = "eager",
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    framework: str | None = None,
) -> Result:
    """Checks a MirroredStrategy run against one device, on each shard or on the full batch.

    Arrays as long as the first one are split along axis 0 (or those that `batched` names), into
    `shards` examples each. It compares outputs, gradients, and every replica's copy of the state.
    """
    __tracebackhide__ = True
    require_count("replicas", replicas, 2)  # one would be compared with itself
    require_count("seed", seed, 0)
    require_choice("expect", expect, ("per_shard", "full_batch"))
    slack = require_slack(rtol, atol)
    framework = framework_of(framework, fn, (args, kwargs))
    mirrored = part_of_tensorflow("check_replicas", framework, "mirrored")
    mirrored.use_logical_cpus(replicas)  # before binding runs the first op
    bound = bind(fn, args, kwargs, wrt, variables, framework=framework, backends=[backend])
    with bound as call, np.errstate(all="ignore"):
        call.require_leaves()
        if expect == "full_batch":
            call.drop_losses("only you know how they combine over replicas")
        batch = mirrored.Batch(call, batched, shards, replicas)
        strategy = mirrored.Mirror.strategy_for(call, replicas)
        if backend in ("graph", "xla"):
            reason = f"replicas run with backend 'eager' or 'function', not '{backend}'"
            result = inconclusive("unsupported", reason)
        elif not strategy:
            result = inconclusive("unsupported", _TOO_FEW_DEVICES.format(replicas))
        else:
            mirror = mirrored.Mirror(batch, strategy, compiled=backend == "function")
            result = _compare(mirror, expect == "per_shard", slack, np.random.default_rng(seed))
    sizes = [span.stop - span.start for span in batch.spans]
    details = {**result.details, "expect": expect, "shards": sizes}
    settings = {"check": "replicas", "backend": backend, "rtol": rtol, "atol": atol, "seed": seed}
    return described(result, call, **settings, details=details)


def _compare(mirror: Mirror, per_shard: bool, slack: Slack, rng: np.random.Generator) -> Result:
    batch, call = mirror.batch, mirror.batch.call
    point, cotangents = [leaf.value for leaf in call.leaves], random_like(call.outputs, rng)
    names = [call.state.name(variable) for variable in batch.state_variables]

    def laid_out(shares: list[Share], outputs: list[Array], combined: list[Array]) -> list[Array]:
        own = [t for s in shares for t in (*s.outputs, *s.gradients)] if per_shard else outputs
        return [*own, *combined, *(value for share in shares for value in share.state)]

    def on_one_device(point: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        whole = batch.alone(point, cotangents, batch.whole)
        if not per_shard:
            return laid_out([whole] * len(batch.spans), whole.outputs, whole.gradients)
        shares = [batch.alone(point, cotangents, span) for span in batch.spans]
        combined = [
            np.concatenate(parts) if leaf.name in batch.paths else np.asarray(sum(parts))
            for leaf, *parts in zip(call.leaves, *(s.gradients for s in shares), strict=True)
        ]
        shares = [type(s)(*map(_healed, vars(s).values(), vars(whole).values())) for s in shares]
        return laid_out(shares, [], _healed(combined, whole.gradients))

    try:
        baseline = Baseline(on_one_device, point, cotangents, rng)
        shares, combined = mirror.run(cotangents)
        outputs, weights = _gathered(shares, call.outputs)
        if not per_shard and any(weight != 1 for weight in weights):
            scaled = [np.asarray(u * w, u.dtype) for u, w in zip(cotangents, weights, strict=True)]
            combined = mirror.run(scaled)[1]
    except mirror.batch.call.framework.kernels.cannot_run() as error:
        return cannot_run("on replicas", error)
    if not baseline.repeats():
        return inconclusive("random", RANDOM_REMEDY)
    places = [f"replica {number}" for number in range(len(shares))]
    slots = [
        slot
        for where in (places if per_shard else ["all replicas"])
        for slot in (
            *(Slot(name, "output", where) for name in call.output_names),
            *gradient_slots(call.leaves if per_shard else [], where),
        )
    ]
    slots += gradient_slots(call.leaves, "combined")
    slots += [Slot(name, "state", where) for where in places for name in names]
    actual = laid_out(shares, outputs, combined)
    pairs = baseline.pairs(slots, actual, lambda: inner_eps(Engine(call)))
    # Replicas update a variable that has no copies in turn, so only its finiteness means much.
    shared = [
        name
        for name, variable, after in zip(names, batch.state_variables, shares[0].state, strict=True)
        if not mirror.has_copies(variable)
        and not np.array_equal(after, call.state.saved_value(variable))
    ]
    for pair in pairs:
        if pair.slot.kind == "state" and pair.slot.name in shared:
            pair.expected = np.where(np.isfinite(widen(pair.actual)), pair.actual, pair.expected)
    result = tally(pairs, ("replicas", "one device"), slack, baseline.eps)
    notes = list(result.notes)
    if result.verdict == Verdict.FAIL:
        if (shared or not per_shard) and draws_random(Engine(call)):
            return inconclusive("random", "replicas draw other random numbers. Pass the noise in")
        notes.append(
            "a layer that pools over replicas, such as synchronized batch norm, needs "
            "expect='full_batch'"
            if per_shard
            else "plain batch norm and a mean over the shard need expect='per_shard'"
        )
    if shared:
        notes.append(
            f"checked only for finiteness, having no copy on each replica: {listing(shared)}. "
            "Pass the layer itself as fn, or build it under a strategy"
        )
    return amended(result, notes=notes)


def _healed(values: list[Array], whole: list[Array]) -> list[Array]:
    """An empty shard may give NaN on one device too. That does not make NaN right."""
    return [
        np.where(np.isfinite(widen(value)), value, full) if value.shape == full.shape else value
        for value, full in zip(values, whole, strict=True)
    ]


def _gathered(shares: list[Share], like: list[Array]) -> tuple[list[Array], list[float]]:
    """Outputs over the full batch, and each replica's part in their upstream gradient.

    Rows are joined and partial sums added. A value that was all-reduced counts once.
    """
    outputs, weights = [], []
    for full, *parts in zip(like, *(share.outputs for share in shares), strict=True):
        same = all(np.array_equal(part, parts[0]) for part in parts)
        if any(part.shape != full.shape for part in parts):
            outputs.append(np.concatenate(parts))
            same = False
        elif same := same and np.abs(parts[0] - full).sum() < np.abs(sum(parts) - full).sum():
            outputs.append(parts[0])
        else:
            outputs.append(np.asarray(sum(parts)))
        weights.append(1 / len(parts) if same else 1.0)
    return outputs, weights
