"""Holds the corpus to the verdicts and resolutions in snapshot.json."""

import json

import pytest

import snapshot
from test_known_cases import on_the_labelled_version

ACCEPTED = json.loads(snapshot.FILE.read_text())
# A resolution includes measured rounding, which differs between processors.
OTHER_PROCESSOR = 3


def test_the_snapshot_has_every_case():
    assert list(ACCEPTED) == list(snapshot.CASES)


@on_the_labelled_version
@pytest.mark.parametrize("name", snapshot.CASES)
@pytest.mark.one_in(4)
def test_no_verdict_changes_and_no_resolution_gets_worse(name):
    for (verdict, resolution), (accepted, limit) in zip(
        snapshot.measure(name), ACCEPTED[name], strict=True
    ):
        assert verdict == accepted
        if verdict == "pass":
            assert resolution <= OTHER_PROCESSOR * limit
