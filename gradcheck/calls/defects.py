"""The ways in which a derivative can be unusable, whatever its values are."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Defect:
    """A gradient of the wrong form, or a backward pass that raises or does harm."""

    cause: str  # "shape", "dtype", "error", "overwritten", or "missing" for an op with no rule
    explanation: str
    unsummed: bool = False  # it has the shape of the input after broadcasting
    raised_by_library: bool = False  # no code of the user's was on the way


class UnsupportedError(Exception):
    """The framework has no kernel or rule for what the check needs. That is no fault."""
