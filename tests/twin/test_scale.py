"""A model is checked one tensor at a time, in a number of runs that does not grow with it."""

import tracemalloc
import weakref

import numpy as np
import pytest

import gradcheck
from dialects import NAMES, dialect
from gradcheck import memory
from gradcheck.frameworks.loading import load
from gradcheck.judge import gradients
from gradcheck.numerics import thresholds, vectors
from gradcheck.twin import transients
from inputs import normal

DEPTH, WIDTH = 40, 512
WEIGHTS = DEPTH * WIDTH**2  # several times what a check keeps in float64


@pytest.fixture(params=NAMES)
def xp(request):
    return dialect(request.param)


def network(xp, depth, width, spoiled=None, with_shift=False):
    """A residual stack and its weights. A shift of all the logits has a gradient of zero."""
    weights = [
        xp.tensor(normal(width, width, seed=k, dtype="float32") / width) for k in range(depth)
    ]
    x = xp.tensor(normal(4, width, dtype="float32"))

    def loss(weights, shift=0.0):
        h = x
        for k, w in enumerate(weights):
            h = h + xp.tanh(xp.steeper(h @ w, 1.02) if k == spoiled else h @ w)
        return xp.sum(xp.log_softmax(h + shift) * x)

    return loss, (weights, xp.tensor(normal(4, 1, dtype="float32"))) if with_shift else (weights,)


def first_stages(xp, proofs):
    real_runs = 1 if xp.name == "tensorflow" else 2
    return {"bind": 1, "record": real_runs, "prove": proofs, "validate": 1, "twin": 2}


def test_the_runs_of_a_right_model(xp):
    result = gradcheck.check(*network(xp, DEPTH, WIDTH))
    as_given = {"as_given": 1} if xp.name == "torch" else {}
    assert result and result.resolution < 1e-3
    assert result.runs == first_stages(xp, 1) | {"compare": 5} | as_given


def test_a_gradient_of_zero_needs_no_probe_of_its_own(xp):
    result = gradcheck.check(*network(xp, DEPTH, WIDTH, with_shift=True))
    assert result and result.zero == ["shift"]
    assert result.runs["compare"] <= 6  # one more shows that it is only rounding


def test_a_gradient_that_should_not_be_zero_is_found_in_that_probe(xp):
    loss, (weights,) = network(xp, 10, 16)
    result = gradcheck.check(lambda w, b: loss(w, 1e-3 * xp.stop(b)), (weights, weights[0][0] * 1))
    assert [(f.input, f.cause) for f in result.findings] == [("b", "missing")]


def test_the_runs_of_a_failure_and_its_blame(xp):
    result = gradcheck.blame(*network(xp, DEPTH, WIDTH, spoiled=20))
    assert [culprit.name for culprit in result.culprits] == ["planted"]
    runs = dict(result.runs)
    assert runs.pop("op_alone") and runs.pop("compare") <= 25
    assert runs == first_stages(xp, 2) | {"diagnose": 1, "blame": 5}
    assert result.findings[0].cause == "scale" and len(result.right) == DEPTH - 21


def test_a_clipped_rule_in_a_model_is_not_taken_for_a_factor(xp):
    def normalised(_, dy, x):
        return dy / xp.norm(dy)

    loss, args = network(xp, 3, 1280)
    result = gradcheck.check(lambda w: xp.with_backward(lambda y: y * 1, normalised)(loss(w)), args)
    assert "upstream" in [finding.cause for finding in result.findings]


@pytest.mark.parametrize("spoiled", [None, 20])
def test_few_weights_are_in_float64_at_once(xp, spoiled, monkeypatch):
    kernels, alive, most = load(xp.name).kernels, [], []
    cast = kernels.cast

    def watched(tensor, dtype):
        found = cast(tensor, dtype)
        if dtype == np.float64 and tuple(found.shape) == (WIDTH, WIDTH):
            alive.append(weakref.ref(found))
            most.append(len({id(each()) for each in alive if each() is not None}))
        return found

    monkeypatch.setattr(kernels, "cast", watched)
    result = gradcheck.blame(*network(xp, 2 * DEPTH, WIDTH, spoiled))
    kept = thresholds.LARGEST_KEPT_WEIGHTS // WIDTH**2
    assert result.verdict == ("fail" if spoiled else "pass") and max(most) <= 3 * kept + 8


def test_no_array_holds_all_the_weights():
    """NumPy's memory can be traced, and in PyTorch it has the judge's arrays, not the model's."""
    assert gradcheck.check(*network(dialect("torch"), 2, 4))  # so that no lazy import is counted
    fn, args = network(dialect("torch"), 2 * DEPTH, WIDTH)
    tracemalloc.start()
    try:
        assert gradcheck.check(fn, args)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 14 * 2 * WEIGHTS  # the arguments, and the gradients of two real runs, take 12


@pytest.mark.parametrize("spoiled", [None, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_kept_changes_only_the_number_of_runs(xp, spoiled, dtype, monkeypatch):
    loss, (weights,) = network(xp, 10, 24, spoiled)

    def cast_and_tied(weights):
        narrow = [xp.cast(w, xp.array(0.0, dtype).dtype) for w in weights]
        wide = [xp.cast(w, weights[0].dtype) for w in narrow]
        return loss([*wide, xp.reshape(wide[0], [24, 24])])

    roomy = gradcheck.blame(cast_and_tied, (weights,))
    monkeypatch.setattr(transients, "room_for_weights", lambda _: 0)
    monkeypatch.setattr(gradients, "room_for_a_gradient", lambda *_: 0)
    monkeypatch.setattr(thresholds, "LARGEST_KEPT_WEIGHTS", 0)
    monkeypatch.setattr(vectors, "LARGEST_KEPT", 0)
    tight = gradcheck.blame(cast_and_tied, (weights,))
    assert (tight.verdict, tight.right) == ("fail" if spoiled else "pass", roomy.right)
    assert tight.resolution == pytest.approx(roomy.resolution, rel=1e-2)
    assert [c.name for c in tight.culprits] == [c.name for c in roomy.culprits]
    assert {f.input for f in tight.findings} == {f.input for f in roomy.findings}


def test_the_estimate_lets_a_model_run_in_a_few_times_its_size(xp, monkeypatch):
    fn, args = network(xp, DEPTH, WIDTH)
    # In PyTorch, weights that are passed as arguments are copied for each run.
    monkeypatch.setattr(memory, "available", lambda: (30 if xp.name == "torch" else 12) * WEIGHTS)
    assert gradcheck.check(fn, args)
    monkeypatch.setattr(memory, "available", lambda: 6 * WEIGHTS)
    refused = gradcheck.check(fn, args)
    assert refused.reason_code == "memory" and "batch size" not in refused.reason


def test_the_estimate_counts_activations(xp, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 100 << 20)
    x = xp.tensor(normal(3000, 1, dtype="float32"))
    result = gradcheck.check(lambda x: xp.sum(xp.tanh(x * xp.reshape(x, [1, -1]))), x)
    assert result.reason_code == "memory" and "twin" not in result.runs
