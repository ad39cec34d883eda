"""The tolerances that a report recommends hold on fresh draws, and are not far looser."""

import jax
import jax.numpy as jnp
import keras
import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
import numpy as np
import pytest
import tensorflow as tf
import torch

import gradcheck
from gradcheck import array
from gradcheck.checks import announcing
from gradcheck.checks.for_reports import for_a_report
from gradcheck.checks.origin import origin_of
from gradcheck.registry.cases import Case, run_case
from gradcheck.report.markdown import render_markdown
from gradcheck.results.entry import entry_of
from gradcheck.settings import Settings

SHAPE, DRAWS = (3, 4), 100


@pytest.fixture
def reported(monkeypatch):
    """The results as a report gets them."""
    results = []
    monkeypatch.setattr(announcing, "completers", [for_a_report])
    monkeypatch.setattr(announcing, "listeners", [results.append])
    return results


def registered(fn, inputs, dtype, backend="eager", check="gradient", **options):
    module = {"__name__": "ops", "gradcheck": gradcheck, "given": (fn, inputs, options)}
    exec("gradcheck.register(given[0], name='op', inputs=given[1], **given[2])", module)
    return run_case(Case(module["__gradcheck_ops__"]["op"], check, dtype, backend, Settings()))


def in_tensorflow(fn, args, upstream):
    args = list(map(tf.constant, args))
    with tf.GradientTape() as tape:
        tape.watch(args)
        y = fn(*args)
    return y, tape.gradient(y, args, tf.constant(upstream))


def in_torch(fn, args, upstream):
    kind = getattr(torch, upstream.dtype.name)
    upstream, *args = (torch.tensor(a.astype("f8")).to(kind) for a in (upstream, *args))
    y = fn(*(a.requires_grad_() for a in args))
    return y.detach().double(), [g.double() for g in torch.autograd.grad(y, args, upstream)]


def in_jax(fn, args, upstream):
    with jax.enable_x64(upstream.dtype == "f8"):
        y, vjp = jax.vjp(fn, *args)
        return y, vjp(jnp.asarray(upstream))


def shares_used(run, fn, exact, count, dtype, measured, shape=SHAPE):
    """The largest share of the tolerance that the gradients need, and that the values need."""
    rng, shares = np.random.default_rng(2028), []

    def share(actual, expected, tolerance):
        actual, expected = (np.asarray(a).astype("f8") for a in (actual, expected))
        return np.max(
            abs(actual - expected) / (tolerance["atol"] + tolerance["rtol"] * abs(expected))
        )

    for number in range(DRAWS):
        args = [rng.normal(size=shape).astype(dtype) for _ in range(count)]
        upstream = (rng.normal(size=shape) if number % 5 else np.ones(shape)).astype(dtype)
        y, gradients = run(fn, args, upstream)
        wide = run(exact, [a.astype("f8") for a in args], upstream.astype("f8"))
        worst = max(share(*pair, measured) for pair in zip(gradients, wide[1], strict=True))
        shares.append((worst, share(y, wide[0], measured["values"])))
    return np.max(shares, axis=0)


def assert_fitting(shares):
    assert (shares <= 1).all() and (shares >= 1 / 10).all(), shares


@tf.custom_gradient
def sine_in_numpy(x):
    y = tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape)
    return y, lambda dy: dy * tf.numpy_function(np.cos, [x], x.dtype)


def branching(x):
    return x.exp() if x[0, 0] > 0 else x.sin()


OPS = {
    "tanh": (in_tensorflow, tf.tanh, 1),
    "softmax": (in_tensorflow, tf.nn.softmax, 1),
    "sine_in_numpy": (in_tensorflow, sine_in_numpy, 1),
    "swiglu": (in_torch, lambda a, b: torch.nn.functional.silu(a) * b, 2),
    "branching": (in_torch, branching, 1),
    "gelu": (in_jax, jax.nn.gelu, 1),
    "log_softmax": (in_jax, jax.nn.log_softmax, 1),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name in OPS
        for dtype in ("float32", "float16", "bfloat16")
        if dtype == "float32" or name != "sine_in_numpy"  # in 16 bits it has no verdict
    ],
)
def test_a_registered_op_gets_tolerances_that_hold_and_are_tight(reported, name, dtype):
    run, fn, count = OPS[name]
    framework = run.__name__.removeprefix("in_")
    assert registered(fn, [array(SHAPE)] * count, dtype, framework=framework)
    measured = reported[-1].details["allclose"]
    assert_fitting(shares_used(run, fn, fn, count, dtype, measured))
    assert list(measured["shapes"].values()) == [SHAPE] * count
    assert all(-5 < low < -2 < 2 < high < 5 for low, high in measured["ranges"].values())


def test_each_backend_is_measured_as_it_runs(reported):
    registered(tf.tanh, [array(SHAPE)], "float32", "xla")
    compiled, measured = tf.function(tf.tanh, jit_compile=True), reported[-1].details["allclose"]
    assert_fitting(shares_used(in_tensorflow, compiled, tf.tanh, 1, "float32", measured))


@pytest.mark.parametrize("check", [gradcheck.check, gradcheck.check_precision])
def test_a_loss_scale_does_not_leak_into_the_tolerance_of_a_layer(reported, check):
    narrow, wide = (
        keras.layers.BatchNormalization(dtype=kind) for kind in ("mixed_float16", "float64")
    )
    x = np.random.default_rng(0).normal(size=(64, 8)).astype("float16")
    assert check(narrow, x, kwargs={"training": True}, wrt=[0])
    measured = reported[-1].details["allclose"]
    layers = (lambda x, layer=layer: layer(x, training=True) for layer in (narrow, wide))
    assert_fitting(shares_used(in_tensorflow, *layers, 1, "float16", measured, x.shape))
    assert measured["atol"] < 0.01 and measured["ranges"] == {"inputs": (x.min(), x.max())}


def test_an_input_that_needs_far_less_than_a_weight_gets_its_own(reported):
    def scaled(x, gain):
        return x.tanh() * gain

    x, gain = torch.randn(4096, 16).bfloat16(), torch.ones(16).bfloat16()
    assert gradcheck.check(scaled, (x, gain))
    measured = reported[-1].details["allclose"]
    (own,) = measured["tighter"].values()
    assert own["atol"] < measured["atol"] / 10 and measured["rtol"] < 0.05
    own |= {"values": measured["values"]}
    assert_fitting(shares_used(in_torch, torch.tanh, torch.tanh, 1, "bfloat16", own, (4096, 16)))
    page = render_markdown({"environment": {}, "results": [entry_of(reported[-1], "id", "op")]})
    assert "<br>x alone: `rtol=" in page


def test_a_function_that_narrows_inside_is_compared_with_true_float64(reported):
    def norm(x):
        return (x.float() * x.float().square().mean(-1, True).rsqrt()).to(x.dtype)

    def exact(x):
        return x * x.square().mean(-1, True).rsqrt()

    assert registered(norm, [array((8, 32))], "float32", framework="torch")
    measured = reported[-1].details["allclose"]
    assert_fitting(shares_used(in_torch, norm, exact, 1, "float32", measured, (8, 32)))


@pytest.mark.parametrize(("dtype", "pair"), [("float32", (6e-8, 0)), ("float16", (5e-4, 6e-8))])
def test_an_exact_op_gets_half_an_ulp(reported, dtype, pair):
    gradcheck.assert_gradients(tf.transpose, np.array([[1, 2], [3, 4]], dtype))
    measured = reported[-1].details["allclose"]
    assert (measured["rtol"], measured["atol"]) == tuple(measured["values"].values()) == pair


def test_values_at_the_limit_of_each_type_get_none(reported):
    """The maximum of an empty segment is the lowest number that its type has."""
    assert gradcheck.check(lambda x: tf.math.unsorted_segment_max(x, [0, 0], 2), np.float32([1, 2]))
    measured = reported[-1].details["allclose"]
    assert measured["values"] is None and measured["atol"] == 0


def test_a_search_and_float64_measure_nothing(reported):
    assert gradcheck.search(tf.tanh, [array("n")], dtype="float32", examples=3)
    assert registered(tf.tanh, [array("n")], "float32", check="search", examples=3)
    assert gradcheck.check(tf.tanh, np.ones(3))
    assert not any("allclose" in result.details for result in reported)
    assert not any("tolerance" in note for result in reported for note in result.notes)


def test_a_note_says_why_there_is_none(reported):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(9)))
    assert gradcheck.check(model, torch.ones(2))
    assert gradcheck.check(lambda x: x.softmax(0).sum(), torch.randn(5))
    reasons = ["tensors of a model", "would accept a gradient of zero"]
    for result, reason in zip(reported, reasons, strict=True):
        assert "allclose" not in result.details and reason in result.notes[-1]


def test_a_function_that_raises_at_other_inputs_keeps_its_pass(reported):
    def fussy(x):
        if (x - 2).abs().max() > 0.2:
            raise KeyError("too far")
        return x.sin()

    assert gradcheck.check(fussy, torch.tensor([2.0]))
    assert reported[-1] and "does not run on most inputs" in reported[-1].notes[-1]


def test_the_caller_gets_the_same_result_and_keeps_its_state(reported):
    layer = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5))
    x = torch.randn(16, 4)
    before, stream = [t.clone() for t in (x, *layer.state_dict().values())], torch.get_rng_state()
    result = gradcheck.check(layer, x)
    assert reported[-1].details["allclose"]["rtol"] < 1e-4
    assert all(map(torch.equal, before, (x, *layer.state_dict().values())))
    assert torch.equal(stream, torch.get_rng_state()) and not jax.enable_x64.value
    announcing.completers.clear()
    assert result == gradcheck.check(layer, x) and origin_of(result) is None
