"""The quick part of the verdict set. benchmarks/verdicts.py runs all of it."""

import pytest

import gradcheck
from dialects import NAMES, dialect
from verdict_set import CAUSES, functions_in, variants

DTYPES = ["float32", "float64"]
TITLES = [function.name for function in functions_in("tensorflow")]
# TensorFlow takes each function in both types, and the others in one each.
CELLS = [
    pytest.param(framework, number, dtype, id=f"{framework}-{title}-{dtype}")
    for turn, framework in enumerate(NAMES)
    for number, title in enumerate(TITLES)
    for dtype in ([DTYPES[(number + turn) % 2]] if turn else DTYPES)
]


@pytest.mark.parametrize("framework, number, dtype", CELLS)
@pytest.mark.one_in(3)
def test_right_passes_and_faults_fail(framework, number, dtype):
    x, functions = variants(functions_in(framework)[number], dtype, number, framework)
    assert gradcheck.check(functions["right"], x, seed=number, framework=framework)
    others = [name for name in CAUSES if name != "scale"]
    for fault in ("scale", others[(number + DTYPES.index(dtype)) % len(others)]):
        result = gradcheck.check(functions[fault], x, seed=number, framework=framework)
        assert result.verdict == "fail", fault
        assert result.findings[0].cause in {"unknown", *CAUSES[fault]}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", functions_in("tensorflow")[::6], ids=lambda f: f.name)
@pytest.mark.parametrize("exhaustive", [True, False])
def test_the_resolution_is_honest(function, dtype, exhaustive):
    x, options = variants(function, dtype, seed=1)[0], {"exhaustive": exhaustive}
    resolution = gradcheck.check(function.fn, x, **options, framework="tensorflow").resolution
    for factor in (1 + 1.2 * resolution, 1 - 1.2 * resolution):
        wrong = dialect("tensorflow").scaled(function.fn, factor)
        assert gradcheck.check(wrong, x, **options, framework="tensorflow").verdict == "fail"
