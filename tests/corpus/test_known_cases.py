import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from known_cases import CORRECT, KINKS, WRONG, WRONG_IN_16_BITS

on_the_labelled_version = pytest.mark.skipif(
    not tf.__version__.startswith("2.22."), reason="the cases were labelled on TensorFlow 2.22"
)


def check(fn, args, options):
    return gradcheck.check(fn, [np.asarray(arg) for arg in args], **options)


@on_the_labelled_version
@pytest.mark.parametrize("name", WRONG)
def test_real_faults_fail(name):
    assert check(*WRONG[name]).verdict == "fail"


@on_the_labelled_version
@pytest.mark.parametrize("name", WRONG_IN_16_BITS)
def test_real_faults_in_16_bits_fail_with_their_cause(name):
    fn, args, dtype, cause = WRONG_IN_16_BITS[name]
    result = gradcheck.check_precision(fn, [np.asarray(arg) for arg in args], dtype=dtype)
    assert result.verdict == "fail" and result.findings[0].cause == cause


@on_the_labelled_version
@pytest.mark.parametrize("name", CORRECT)
def test_other_checkers_false_alarms_pass(name):
    assert check(*CORRECT[name])


@pytest.mark.parametrize("name", KINKS)
def test_a_point_on_a_kink_is_inconclusive(name):
    result = check(*KINKS[name])
    assert (result.verdict, result.reason_code, result.left_out) == ("inconclusive", "kink", 1)


def test_cholesky_fails_along_unsymmetric_directions():
    assert check(tf.linalg.cholesky, CORRECT["cholesky_symmetric"][1], {}).verdict == "fail"


@on_the_labelled_version
@pytest.mark.parametrize(
    "name",
    [
        "tnp_logaddexp_tie",
        "tnp_vander_zero",
        "eigh_repeated_values",
        "where_dead_branch",
        "clip_by_global_norm_zero",
        "function_unused_output",
    ],
)
def test_search_finds_what_a_generic_point_hides(name):
    fn, args, _ = WRONG[name]
    shapes = [np.shape(arg) for arg in args]
    rng = np.random.default_rng(0)
    assert gradcheck.check(fn, [rng.normal(size=shape) for shape in shapes])
    result = gradcheck.search(fn, [gradcheck.array(shape) for shape in shapes])
    assert result.verdict == "fail"
    assert gradcheck.check(fn, result.args).verdict == "fail"
