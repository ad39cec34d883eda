"""The quick part of the verdict set. benchmarks/verdicts.py runs all of it."""

import pytest

import gradcheck
from planted import scaled
from verdict_set import CAUSES, FUNCTIONS, variants

DTYPES = ["float32", "float64"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("number", range(len(FUNCTIONS)), ids=[f.name for f in FUNCTIONS])
def test_right_passes_and_faults_fail(number, dtype):
    x, functions = variants(FUNCTIONS[number], dtype, seed=number)
    assert gradcheck.check(functions["right"], x, seed=number)
    others = [name for name in CAUSES if name != "scale"]
    for fault in ("scale", others[(number + DTYPES.index(dtype)) % len(others)]):
        result = gradcheck.check(functions[fault], x, seed=number)
        assert result.verdict == "fail", fault
        assert result.findings[0].cause in {"unknown", *CAUSES[fault]}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", FUNCTIONS[::6], ids=lambda function: function.name)
@pytest.mark.parametrize("exhaustive", [True, False])
def test_the_resolution_is_honest(function, dtype, exhaustive):
    x, _ = variants(function, dtype, seed=1)
    resolution = gradcheck.check(function.fn, x, exhaustive=exhaustive).resolution
    for factor in (1 + 1.2 * resolution, 1 - 1.2 * resolution):
        assert (
            gradcheck.check(scaled(function.fn, factor), x, exhaustive=exhaustive).verdict == "fail"
        )
