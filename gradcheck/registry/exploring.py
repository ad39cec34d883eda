"""Draws from a Hypothesis strategy by a seed alone. The only use of Hypothesis's private API."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import hypothesis
from hypothesis import control
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

Arguments = tuple[Any, ...]


@contextlib.contextmanager
def _without_local_constants() -> Iterator[None]:
    """Hypothesis borrows literals from every imported module, and caches them in a folder."""
    replacements = {
        "_get_local_constants": vars(providers)["Constants"],
        "CONSTANTS_CACHE": type(providers.CONSTANTS_CACHE)(1024),
    }
    with mock.patch.dict(vars(providers), replacements):
        yield


def explore(
    examples: st.SearchStrategy[Any], wanted: Callable[[Arguments], bool], count: int, seed: int
) -> None:
    """Shows `wanted` up to `count` examples, and smaller ones once it has said yes."""
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    errors = hypothesis.errors
    with (
        _without_local_constants(),
        control._current_build_context.with_value(None),  # as if outside any `@given`
        contextlib.suppress(errors.NoSuchExample, errors.Unsatisfiable),
    ):
        hypothesis.find(examples, wanted, settings=settings, random=random.Random(seed))
