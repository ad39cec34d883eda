"""What the tests of `watch` share."""

import pytest

import gradcheck

right_and_wrong = pytest.mark.parametrize("factor", [1.0, 1.02], ids=["right", "wrong"])


def watched(train, *args, **options):
    with gradcheck.watch(**options) as seen:
        train(*args)
    return seen.result


def causes(result):
    return {finding.cause for finding in result.findings}


def assert_rule_is_judged(result, factor, name="Steeper"):
    """A right run passes. In a wrong one the rule is the only culprit, and has its line."""
    assert result.verdict == ("pass" if factor == 1 else "fail"), result
    assert len(result.culprits) == (factor != 1), result
    for culprit in result.culprits:
        assert name in f"{culprit.name} {culprit.detail}" and "tests" in culprit.source, result
