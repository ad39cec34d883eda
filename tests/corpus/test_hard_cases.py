"""What must hold in every framework, from one body of cases."""

import numpy as np
import pytest

import gradcheck
from dialects import NAMES, dialect
from hard_cases import CASES, in_16_bits, network, single
from inputs import normal


@pytest.fixture(params=NAMES)
def xp(request):
    return dialect(request.param)


@pytest.mark.parametrize("name", CASES)
def test_the_right_one_passes_and_the_wrong_one_fails(xp, name):
    right, wrong, x = CASES[name](xp)
    result = gradcheck.check(right, x, framework=xp.name)
    assert result and result.resolution <= 1e-2 and result.framework == xp.name
    assert gradcheck.check(wrong, x, framework=xp.name).verdict == "fail"


@pytest.mark.parametrize("dtype, factor", [("bfloat16", 1.02), ("float16", 1.003)])
def test_a_faint_fault_in_16_bits_is_blamed_and_rounding_is_reported_apart(xp, dtype, factor):
    right, wrong, x = in_16_bits(xp, dtype, factor)
    result = gradcheck.check(right, x)
    assert result.dtype == dtype and 1e-4 < result.rounding < 0.2
    (culprit,) = gradcheck.blame(wrong, x).culprits
    assert (culprit.name, culprit.cause) == ("planted", "scale")


def test_what_the_constants_of_a_rule_lost_to_bfloat16_is_no_fault(xp):
    third, seventh, eleventh = (xp.array(1 / n, "bfloat16") for n in (3, 7, 11))

    def verdict(slope):
        sine = xp.with_backward(xp.sin, lambda _, dy, x: dy * xp.cos(x) * slope())
        return gradcheck.check(sine, xp.array(normal(6), "bfloat16")).verdict

    assert verdict(lambda: third * 3) == "pass"
    # These terms cancel, so what their rounding lost is too large a part of the slope to pass it.
    assert verdict(lambda: third * 9 - seventh * 7 - eleventh * 11) == "inconclusive"
    assert verdict(lambda: third * 3.06) == "fail"


@pytest.mark.parametrize("options", [{"order": 2}, {"modes": ["forward"]}], ids=str)
@pytest.mark.one_in(2)
def test_other_derivatives(xp, options):
    x = xp.array(normal(2, 16), "float32")
    assert gradcheck.check(network(xp, xp.sin), x, **options)
    wrong = network(xp, lambda x: x + 0.02 * (x - xp.stop(x)))
    assert gradcheck.check(wrong, x, **options).verdict == "fail"


def test_a_rule_that_is_right_at_first_order_alone(xp):
    sine = xp.with_backward(xp.sin, lambda _, dy, x: dy * xp.stop(xp.cos(x)))
    x = xp.array(normal(4), "float64")
    assert gradcheck.check(sine, x)
    assert gradcheck.check(sine, x, order=2).verdict == "fail"


def test_complex_values(xp):
    z = xp.tensor(normal(5, dtype="complex64"))
    assert gradcheck.check(lambda z: xp.abs(xp.exp(z) * z), z, modes=["reverse", "forward"])
    assert gradcheck.check(lambda z: z * xp.stop(z), z).verdict == "fail"


def quantiser(xp, before=1.0, after=1.0, by_rule=False):
    rounded = xp.with_backward(xp.round, lambda _, dy, x: dy)

    def steeper(x, factor):
        return x if factor == 1 else xp.steeper(x, factor)

    def model(x):
        z = 3 * xp.tanh(steeper(x, before))
        return xp.sin(steeper(rounded(z) if by_rule else z + xp.stop(xp.round(z) - z), after))

    return model, rounded


def test_a_surrogate_fails_and_the_message_says_what_to_paste(xp):
    result = gradcheck.check(quantiser(xp)[0], single(4, 5), framework=xp.name)
    assert result.verdict == "fail" and 'intended=["stop_gradient"]' in str(result)
    assert "all else is right" in str(result)


@pytest.mark.parametrize("fault", [{}, {"before": 1.01}, {"after": 1.01}], ids=str)
def test_an_intended_stop_hides_nothing_beside_it(xp, fault):
    x = xp.tensor(single(4, 5))
    result = gradcheck.blame(quantiser(xp, **fault)[0], x, intended=["stop_gradient"])
    assert result.verdict == ("fail" if fault else "pass") and result.intended == ["stop_gradient"]
    assert [culprit.name for culprit in result.culprits] == ["planted"] * len(fault)


def test_an_intended_rule_and_an_item_that_matches_nothing(xp):
    (model, rounded), x = quantiser(xp, by_rule=True), xp.tensor(single(4, 5))
    assert gradcheck.check(model, x, intended=[rounded]).intended == ["planted"]
    assert gradcheck.check(model, x, intended=["planted"])
    with pytest.raises(gradcheck.UsageError, match="matches no op"):
        gradcheck.check(model, x, intended=["nothing_of_the_kind"])


def test_a_reference_vouches_only_for_what_it_alone_has(xp):
    def ideal(before):
        def model(x):
            z = 3 * xp.tanh(xp.steeper(x, before))
            return xp.sin(z + xp.stop(xp.round(z) - z))

        return model

    x = xp.tensor(single(4, 5))
    assert gradcheck.check(quantiser(xp, by_rule=True)[0], x, reference=ideal(1.0))
    shared = gradcheck.check(quantiser(xp, 1.5, by_rule=True)[0], x, reference=ideal(1.5))
    assert shared.verdict == "fail"


def test_a_reference_in_numpy(xp):
    x = xp.tensor(single(6))
    assert gradcheck.check(xp.tanh, x, reference=np.tanh)
    assert gradcheck.check(xp.scaled(xp.tanh, 1.01), x, reference=np.tanh).verdict == "fail"


@pytest.mark.parametrize("other", NAMES)
def test_a_reference_in_any_framework(xp, other):
    ops, x = dialect(other), xp.tensor(single(3, 4))
    original = ops.tanh
    assert gradcheck.check(xp.tanh, x, reference=original)
    assert gradcheck.check(xp.scaled(xp.tanh, 1.01), x, reference=original).verdict == "fail"
    assert "values differ" in str(gradcheck.check(lambda x: xp.tanh(x) + 1, x, reference=original))


def test_blame_names_the_line_that_first_gives_nan(xp):
    def entropy(logits):
        p = xp.softmax(logits)
        return -xp.sum(p * xp.log(p))

    (culprit,) = gradcheck.blame(entropy, xp.array([150, 0, -3], "float32")).culprits
    assert culprit.source == f"{__file__}:{entropy.__code__.co_firstlineno + 2}"


def test_search_finds_what_a_generic_point_hides(xp):
    specs, options = [gradcheck.array((3,))], {"framework": xp.name, "examples": 8}
    assert gradcheck.search(xp.tanh, specs, **options)
    norm = gradcheck.search(lambda x: xp.sqrt(xp.sum(x * x)), specs, **options)
    assert norm.verdict == "fail" and norm.framework == xp.name


def test_precision(xp):
    x, options = single(4, 8), {"framework": xp.name}
    assert gradcheck.check_precision(xp.softmax, x, dtype="bfloat16", **options)
    result = gradcheck.check_precision(lambda x: xp.log(xp.exp(x * 20)), abs(x) / 2, **options)
    assert result.verdict == "fail" and result.findings[0].cause == "overflow"


def test_determinism(xp):
    x = xp.tensor(single(5))
    assert gradcheck.check_determinism(xp.tanh, x)
    assert gradcheck.check_determinism(lambda x: x * np.random.rand(), x).verdict == "fail"


def test_an_inverse(xp):
    x = xp.tensor(single(5))
    assert gradcheck.check_reversible(xp.exp, xp.log, x)
    assert gradcheck.check_reversible(xp.exp, xp.log1p, x).verdict == "fail"


def test_a_backend_of_another_framework_is_refused(xp):
    other = "xla" if xp.name != "tensorflow" else "jit"
    with pytest.raises(gradcheck.UsageError, match="has no meaning"):
        gradcheck.check(xp.tanh, xp.tensor(single(2)), backend=other)


def test_two_frameworks_in_one_call_are_refused(xp):
    other = dialect(NAMES[NAMES.index(xp.name) - 1])
    with pytest.raises(gradcheck.UsageError, match="one framework"):
        gradcheck.check(lambda a, b: a * 2, (xp.tensor(single(2)), other.tensor(single(2))))
